"""A field that the job drops reaches neither the rejects nor any message."""

import hashlib

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

from support.conversions import flip_bits, read_rejects
from support.datasets import read_files
from support.records import frame_records, make_example, write_tfrecords
from tfrecast import Schema, to_dict
from tfrecast.transforms import DecodeExamples

pytestmark = pytest.mark.usefixtures("loop_executor")

SECRET = "ann@example.invalid"
VALID_RECORD = make_example({"id": 1, "name": "a", "email": SECRET})
INVALID_RECORD = make_example({"id": [1, 2], "name": "b", "email": SECRET})
DECLARED = "features: {id: int64, name: string, email: string}"
IGNORED = "features: {id: int64, name: string}\nignore: [email]"
# The schema, and the flags that drop the email.
DROPS = {
    "ignore": (IGNORED, []),
    "a wildcard": (IGNORED.replace("email", '"*"'), []),
    "columns": (DECLARED, ["--columns=id,name"]),
    "output schema": (DECLARED, ["--output_schema=narrow.yaml"]),
    "replaced": (DECLARED, ["--add=email=md5(email)"]),
}


@pytest.fixture
def run_convert(rebuild, data, schema_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "narrow.yaml").write_text("features: {id: int64, name: string}")

    def run_convert(schema, content, *flags):
        schema_file.write_text(schema)
        data.write_bytes(content)
        outcome = rebuild("--json", *flags)
        assert SECRET not in outcome.out + outcome.err
        assert not [
            n for n, text in read_files(tmp_path / "site").items() if SECRET.encode() in text
        ]
        return outcome.code

    return run_convert


@pytest.fixture
def data(tmp_path):
    return write_tfrecords(tmp_path / "in", [])


@pytest.mark.parametrize("drop", DROPS)
@pytest.mark.parametrize(("max_rejects", "directory"), [(0, "failed"), (1, ".")])
def test_rejected_record_omits_dropped_fields(drop, max_rejects, directory, run_convert, meta):
    schema, flags = DROPS[drop]
    assert (
        run_convert(
            schema,
            frame_records([VALID_RECORD, INVALID_RECORD]),
            f"--max_rejects={max_rejects}",
            *flags,
        )
        == 1 - max_rejects
    )
    (reject,) = read_rejects(meta / directory)
    assert to_dict(reject["record"]) == {"id": [1, 2], "name": "b"}


def test_map_job_stores_only_offending_key(run_convert, meta, tmp_path):
    (tmp_path / "mask.py").write_text(
        "def mask(batch):\n    return batch.set_column(2, 'email', batch['name'])"
    )
    assert (
        run_convert(
            DECLARED,
            frame_records([VALID_RECORD, INVALID_RECORD]),
            "--max_rejects=1",
            "--map=mask.py:mask",
        )
        == 0
    )
    assert to_dict(read_rejects(meta)[0]["record"]) == {"id": [1, 2]}


@pytest.mark.parametrize(("max_rejects", "directory"), [(0, "failed"), (1, ".")])
@pytest.mark.parametrize(
    ("bad_record", "condition", "expected"),
    [(INVALID_RECORD, "name = 'c'", {"id": [1, 2]}), (VALID_RECORD, "name::INT > 0", {})],
    ids=["schema violation", "failed condition"],
)
def test_filtered_job_stores_only_the_offending_key(
    bad_record, condition, expected, max_rejects, directory, run_convert, meta
):
    flags = f"--max_rejects={max_rejects}", "--min_rows=0", f"--where={condition}"
    assert run_convert(DECLARED, frame_records([bad_record]), *flags) == 1 - max_rejects
    (reject,) = read_rejects(meta / directory)
    assert to_dict(reject["record"]) == expected


def test_filtered_payload_is_not_stored_when_an_expression_fails(run_convert, meta):
    flags = "--max_rejects=1", "--min_rows=0", "--add=text=(len(text) * 100)::TINYINT"
    assert (
        run_convert(
            "record: {text: string}", frame_records([SECRET.encode()]), "--where=true", *flags
        )
        == 0
    )
    assert read_rejects(meta)[0]["record"] is None


def test_offending_key_is_stored_even_if_dropped(run_convert, meta):
    undeclared = make_example(
        {"id": 1, "name": "b", "email": SECRET, "extra": 7}, {"email": [SECRET]}
    )
    assert (
        run_convert(
            IGNORED,
            frame_records([VALID_RECORD, undeclared, INVALID_RECORD]),
            "--max_rejects=2",
            "--columns=name",
        )
        == 0
    )
    stored = [to_dict(reject["record"]) for reject in read_rejects(meta)]
    assert stored == [{"name": "b", "extra": 7}, {"id": [1, 2], "name": "b"}]


@pytest.mark.parametrize(
    "corrupt_record",
    [
        frame_records([VALID_RECORD + b"\xff"]),
        flip_bits(frame_records([VALID_RECORD]), -1),
        frame_records([make_example({f"\1{SECRET}": 1})]),
    ],
    ids=["malformed", "bad checksum", "a key that is not text"],
)
def test_unparsable_record_stores_only_its_location(corrupt_record, run_convert, meta):
    assert (
        run_convert(IGNORED, frame_records([VALID_RECORD]) + corrupt_record, "--max_rejects=1") == 0
    )
    assert [(r["record_index"], r["record"]) for r in read_rejects(meta)] == [(1, None)]


def test_dead_letters_omit_ignored_keys():
    with beam.Pipeline(FnApiRunner()) as pipeline:
        records = pipeline | beam.Create([INVALID_RECORD, VALID_RECORD + b"\xff"])
        dead_letters = (records | DecodeExamples(Schema.parse(IGNORED), dead_letter=True)).rejects
        stored = dead_letters | beam.Map(lambda dead_letter: dead_letter["record"])
        assert_that(stored, equal_to([make_example({"id": [1, 2], "name": "b"}), None]))


def test_transform_error_omits_ignored_keys():
    pipeline = beam.Pipeline(FnApiRunner())
    pipeline | beam.Create([VALID_RECORD, INVALID_RECORD]) | DecodeExamples(Schema.parse(IGNORED))
    digest = hashlib.sha256(INVALID_RECORD).hexdigest()[:16]
    with pytest.raises(Exception, match=f'SHA-256 starts {digest}, with name="b"') as raised:
        pipeline.run()
    assert SECRET not in str(raised.value)


def test_replaced_column_is_not_stored_as_offending_key(run_convert, meta):
    large = make_example({"id": 300, "name": "b", "email": SECRET})
    masking = "--add=email=md5(email) || id::UTINYINT"
    assert (
        run_convert(DECLARED, frame_records([VALID_RECORD, large]), "--max_rejects=1", masking) == 0
    )
    assert to_dict(read_rejects(meta)[0]["record"]) == {"id": 300, "name": "b"}
