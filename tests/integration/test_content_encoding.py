"""GCS objects stored with `Content-Encoding: gzip`, as `gcloud storage cp -Z` uploads them."""

import bz2
import gzip
import io
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.conversions import SMALL_SIZES
from support.datasets import NUMBERED_SCHEMA, make_records, read_parquet_ids
from support.records import frame_records
from tfrecast.errors import DataError

pytestmark = pytest.mark.usefixtures("loop_executor")

IDS = list(range(2000))


def upload_encoded(gcs, key, content, compress=gzip.compress):
    blob = gcs.client.bucket(gcs.bucket).blob(key)
    blob.content_encoding = "gzip"
    blob.upload_from_string(compress(content))
    return gcs.get_url(key)


def build_parquet():
    file = io.BytesIO()
    table = pa.table({"id": IDS, "name": [f"row {index}" for index in IDS]})
    pq.write_table(table, file, row_group_size=100, compression="none")
    return file.getvalue()


FILES = {
    "parquet": build_parquet,
    "tfrecord": lambda: frame_records(make_records(IDS)),
    "tfrecord.gz": lambda: gzip.compress(frame_records(make_records(IDS))),
    "tfrecord.zz": lambda: zlib.compress(frame_records(make_records(IDS))),
    "tfrecord.bz2": lambda: bz2.compress(frame_records(make_records(IDS))),
}


@pytest.mark.parametrize("compress", [gzip.compress, bytes], ids=["encoded", "only_labelled"])
@pytest.mark.parametrize("suffix", FILES)
def test_encoded_shard_and_schema_convert(cli, gcs, tmp_path, suffix, compress):
    upload_encoded(gcs, f"in/data.{suffix}", FILES[suffix](), compress)
    upload_encoded(gcs, "in/README.md", b"# Data\n", compress)
    schema = upload_encoded(gcs, "schema.yaml", NUMBERED_SCHEMA.encode(), compress)
    paths = "--input", gcs.get_url("in"), "--schema", schema, "--output", tmp_path / "out"
    result = cli("convert", *paths, "--num_shards=2", sizes=SMALL_SIZES)
    assert result.code == 0, result.err
    assert read_parquet_ids(tmp_path / "out") == [IDS[:1000], IDS[1000:]]


def test_read_counts_inflated_bytes(gcs):
    content = bytes(range(256)) * 1000
    path = upload_encoded(gcs, "file", content)
    assert gcs.storage.read_bytes(path) == gcs.storage.read_with_version(path).content == content
    for start in (0, 5, 200_001, len(content) - 3, len(content) + 1):
        assert gcs.storage.read_bytes(path, start, 10) == content[start : start + 10]


def test_truncated_encoding_is_a_data_error(gcs):
    path = upload_encoded(gcs, "file", b"text" * 100, lambda content: gzip.compress(content)[:-4])
    with pytest.raises(DataError, match="cannot be inflated"):
        gcs.storage.read_bytes(path)


def test_read_to_the_end_is_bounded(gcs, monkeypatch):
    monkeypatch.setattr("tfrecast.storage.content_encoding.MAX_INFLATED_BYTES_IN_MEMORY", 1000)
    with pytest.raises(DataError, match="more than 1,000 bytes"):
        gcs.storage.read_bytes(upload_encoded(gcs, "file", bytes(1001)))
