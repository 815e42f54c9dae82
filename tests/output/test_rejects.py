import json

import duckdb
import pytest

from support.api import convert, validate
from support.conversions import (
    PARSED_NUMBERED_SCHEMA,
    SMALL_SIZES,
    convert_in_bundles,
    flip_bits,
    list_names,
    parametrize_readers,
    read_ids,
    read_rejects,
    read_report,
)
from support.datasets import make_records
from support.records import frame_records, make_example, write_tfrecords
from tfrecast.errors import DataError
from tfrecast.validation.metrics import ReadMetrics

pytestmark = pytest.mark.usefixtures("loop_executor")

VALID_RECORDS = make_records(range(6))
INVALID_CASES = [
    (make_example({"id": 1}), "name", "missing"),
    (make_example({"id": 1.5, "name": "x"}), "id", "wrong_kind"),
    (make_example({"id": [1, 2], "name": "x"}), "id", "wrong_shape"),
    (make_example({"id": 1, "name": b"\xff"}), "name", "invalid_utf8"),
    (make_example({"id": 1, "name": "x", "more": 1}), "more", "undeclared"),
    (b"\xff\xff", None, "not_example"),
]
MIXED_RECORDS = [
    record
    for valid, (invalid, *_) in zip(VALID_RECORDS, INVALID_CASES, strict=True)
    for record in (valid, invalid)
]


@pytest.fixture
def data(tmp_path):
    return write_tfrecords(tmp_path / "in", MIXED_RECORDS, "gzip")


@parametrize_readers
def test_reject_stores_bytes_location_and_reason(reader, rebuild, data, output, meta):
    outcome = rebuild("--max_rejects", 6, "--reader", reader)
    assert (outcome.code, read_ids(output)) == (0, list(range(6)))
    query = f"select * exclude message from read_parquet('{meta}/rejects/*') order by record_index"
    assert duckdb.sql(query).fetchall() == [
        (
            str(data),
            2 * n + 1,
            len(frame_records(MIXED_RECORDS[: 2 * n + 1])),
            feature,
            reason,
            record,
        )
        for n, (record, feature, reason) in enumerate(INVALID_CASES)
    ]
    for reject in read_rejects(meta):
        assert f"{reject['reason']} in 1 record" in outcome.err
        assert reject["message"] in outcome.err


@parametrize_readers
@pytest.mark.parametrize("position", [-1, -5], ids=["in the CRC", "in the payload"])
def test_crc_mismatch_is_rejected(position, reader, rebuild, data, output, meta):
    corrupt = flip_bits(frame_records(VALID_RECORDS[1:2]), position, 1)
    data.write_bytes(frame_records(VALID_RECORDS[:1]) + corrupt + frame_records(VALID_RECORDS[2:]))
    refused = rebuild("--reader", reader, "--allow_damaged")
    assert refused.code == 1
    assert f"{data}, record 1 (byte {len(corrupt)})\n  the record fails its CRC" in refused.err
    assert rebuild("--reader", reader, "--max_rejects", 1).code == 0
    assert read_ids(output) == [0, 2, 3, 4, 5]
    assert [(r["reason"], r["record"]) for r in read_rejects(meta)] == [
        ("bad_checksum", corrupt[12:-4])
    ]


@pytest.mark.parametrize(
    ("max_rejects", "code"), [("0", 1), ("0%", 1), ("19", 1), ("20", 0), ("1.99%", 1), ("2%", 0)]
)
def test_reject_limit_applies_to_entire_dataset(max_rejects, code, rebuild, data, output):
    records = [b"\xff" if n % 50 == 0 else r for n, r in enumerate(make_records(range(1000)))]
    write_tfrecords(data, records)
    outcome = rebuild("--max_rejects", max_rejects, sizes=SMALL_SIZES)
    assert (outcome.code, output.exists()) == (code, not code)
    assert f"{data}, record 0 (byte 0)" in outcome.err


def test_failure_report_and_rejects_persist_until_success(rebuild, data, meta):
    assert rebuild("--max_rejects", 5).code == 1
    report = read_report(meta / "failed")
    assert (report["status"], report["records_rejected"], report["shards"]) == ("failed", 6, [])
    assert "exceeds --max_rejects 5" in report["error"]["message"]
    assert (list_names(meta), len(read_rejects(meta / "failed"))) == (["failed"], 6)

    write_tfrecords(data, [])
    assert rebuild().code == 1
    assert list_names(meta / "failed") == ["report.json"]

    write_tfrecords(data, MIXED_RECORDS)
    assert rebuild("--max_rejects", 6).code == 0
    assert list_names(meta) == ["pieces.ledger", "rejects", "report.json", "schema.yaml"]

    write_tfrecords(data, VALID_RECORDS)
    assert rebuild("--overwrite").code == 0
    assert list_names(meta) == ["pieces.ledger", "report.json", "schema.yaml"]


def test_record_with_two_violations_is_rejected_once(data, output, meta):
    write_tfrecords(data, [*VALID_RECORDS, make_example({"id": "x"})])
    report = convert(data, output, PARSED_NUMBERED_SCHEMA, max_rejects=1)
    assert (report["records_rejected"], len(read_rejects(meta))) == (1, 1)
    assert {group["feature"] for group in report["violations"]} == {"id", "name"}


def test_dataset_with_only_invalid_records(data, output, meta):
    write_tfrecords(data, [make_example({"id": 1})] * 3000)
    with pytest.raises(DataError, match="record 0"):
        convert_in_bundles(data, output, PARSED_NUMBERED_SCHEMA, direct_num_workers=1)
    assert read_report(meta / "failed")["records_read"] < 100
    with pytest.raises(DataError, match="found 0 good records"):
        convert_in_bundles(data, output, PARSED_NUMBERED_SCHEMA, max_rejects="100%")
    report = convert_in_bundles(
        data, output, PARSED_NUMBERED_SCHEMA, max_rejects="100%", min_rows=0
    )
    assert (read_ids(output), len(read_rejects(meta))) == ([], 3000)
    assert [group["count"] for group in report["violations"]] == [3000]


def test_excess_undeclared_keys_share_one_violation_group():
    shared_keys = [f"key {index}" for index in range(998)]
    merged = ReadMetrics()
    for keys in ([*shared_keys, "a"], [*shared_keys, "b", "c", "d", "a", "e"]):
        bundle = ReadMetrics()
        for key in keys:
            bundle.add_violations(1, DataError("", reason="undeclared", feature=key))
        merged.merge_metrics(bundle)
    counts = {feature: group.count for (feature, _), group in merged.violation_groups.items()}
    assert counts == dict.fromkeys(shared_keys, 2) | {"a": 1, "b": 1, None: 4}


@parametrize_readers
def test_validate_reads_everything_and_writes_nothing(reader, cli, schema_file, tmp_path):
    for name in "ac":
        write_tfrecords(tmp_path / "in" / name, MIXED_RECORDS)
    (tmp_path / "in/b").write_bytes(frame_records(VALID_RECORDS)[:-1])
    command = ["validate", "--input", tmp_path / "in", "--schema", schema_file, "--reader", reader]
    outcome = cli(*command, "--json")
    report = json.loads(outcome.out)
    assert (outcome.code, report["status"]) == (1, "failed")
    assert (report["records_read"], report["records_rejected"]) == (29, 12)
    assert {
        (group["feature"], group["reason"]): (group["count"], group["first"]["record_index"])
        for group in report["violations"]
    } == {(feature, reason): (2, 2 * n + 1) for n, (_, feature, reason) in enumerate(INVALID_CASES)}
    assert all(group["first"]["hint"] for group in report["violations"])
    assert [damage["reason"] for damage in report["damaged"]] == ["truncated_file"]
    assert cli(*command, "--max_rejects", 12, "--allow_damaged").code == 0
    assert list_names(tmp_path) == ["in", "schema.yaml"]


def test_validate_continues_after_first_invalid_bundle(data):
    report = validate(
        write_tfrecords(data, MIXED_RECORDS * 100), PARSED_NUMBERED_SCHEMA, sizes=SMALL_SIZES
    )
    assert (report["records_read"], report["records_rejected"]) == (1200, 600)
