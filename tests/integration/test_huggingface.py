"""`datasets` loads what `--huggingface` writes, with the documented calls."""

import io
import os
import re

import duckdb
import polars
import pyarrow.parquet as pq
import pytest

from support.conversions import convert_in_bundles
from support.datasets import PROJECT
from support.records import EmptyList, make_example, write_tfrecords
from tfrecast import Schema, UsageError

pytestmark = pytest.mark.usefixtures("loop_executor")

# Read once, on import.
os.environ["HF_HUB_OFFLINE"] = "1"
datasets = pytest.importorskip("datasets")
Image = pytest.importorskip("PIL.Image")

WITH_SPLITS, WITHOUT_SPLITS = re.findall(
    r"^```python\n(.*?)^```", (PROJECT / "docs/tfds.md").read_text(), re.DOTALL | re.MULTILINE
)
SCHEMA = Schema.parse("""
features:
  id: int64
  label: {dtype: int8, labels: ["007", cat]}
  tags: {dtype: int64, shape: [-1], labels: [a, b, é]}
  image: {dtype: bytes, media: image, nullable: true}
  frames: {dtype: bytes, shape: [-1], media: image, nullable: true}
  sound: {dtype: bytes, media: audio}
  film: {dtype: bytes, media: video}
  seen: {dtype: timestamp, unit: s}
sequence_features:
  takes: {dtype: bytes, shape: [2], media: audio}
""")
ROW_COUNT = 60


def make_png(gray_level):
    file = io.BytesIO()
    Image.new("L", (1, 1), gray_level).save(file, "png")
    return file.getvalue()


def make_row(n):
    return {
        "id": n,
        "label": n % 3 - 1,
        "tags": [k % 3 for k in range(n % 4)],
        "image": make_png(n) if n % 5 else None,
        "frames": [make_png(n + k) for k in range(n % 3)] if n % 7 else None,
        "sound": b"sound %d" % n,
        "film": b"film %d" % n,
        "takes": [[b"left %d" % n, b"right %d" % k] for k in range(n % 3)],
    }


def to_media_structs(value):
    if isinstance(value, list):
        return list(map(to_media_structs, value))
    return {"bytes": value, "path": None} if isinstance(value, bytes) else value


EXPECTED_ROWS = [
    {name: to_media_structs(value) for name, value in make_row(n).items()} for n in range(ROW_COUNT)
]


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    def make_record(n):
        values = {
            name: EmptyList("bytes_list") if v == [] else v for name, v in make_row(n).items()
        }
        del values["takes"]
        return make_example(values | {"seen": n}, {"takes": make_row(n)["takes"]})

    write_tfrecords(tmp_path / "data", map(make_record, range(ROW_COUNT)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def convert_dataset(**options):
    return convert_in_bundles("data", "out", SCHEMA, huggingface=True, **options)


def load_dataset(snippet):
    namespace = {}
    exec(snippet, namespace)
    return namespace["dataset"]


def sort_rows(rows):
    return sorted(
        ({k: v for k, v in r.items() if k != "seen"} for r in rows), key=lambda r: r["id"]
    )


@pytest.mark.parametrize(
    "options", [{}, {"shuffle_seed": 1, "num_shards": 3}, {"rows_per_shard": 7}], ids=str
)
def test_splits_load_with_their_types(options):
    report = convert_dataset(split="train=0.7,test=0.3", **options)
    loaded = load_dataset(WITH_SPLITS)
    assert loaded.num_rows == report["splits"]
    assert sort_rows(row for split in loaded.values() for row in split.to_list()) == EXPECTED_ROWS
    assert loaded["test"].features == {
        "id": datasets.Value("int64"),
        "label": datasets.ClassLabel(names=["007", "cat"]),
        "tags": datasets.List(datasets.ClassLabel(names=["a", "b", "é"])),
        "image": datasets.Image(),
        "frames": datasets.List(datasets.Image()),
        "sound": datasets.Audio(),
        "film": datasets.Video(),
        "seen": datasets.Value("timestamp[ms, tz=UTC]"),
        "takes": datasets.List(datasets.List(datasets.Audio())),
    }


def test_images_decode():
    convert_dataset()
    decoded = load_dataset(WITHOUT_SPLITS)["train"].select_columns(["image", "frames"])
    assert decoded[0] == {"image": None, "frames": None}
    assert [image.getpixel((0, 0)) for image in (decoded[2]["image"], *decoded[2]["frames"])] == [
        2,
        2,
        3,
    ]


def test_empty_shards_load():
    convert_dataset(where="id < 2", num_shards=4)
    assert sort_rows(load_dataset(WITHOUT_SPLITS)["train"].to_list()) == EXPECTED_ROWS[:2]


def test_feature_types_reflect_operations():
    convert_dataset(add=["tags=len(tags)"], columns="tags,label")
    assert load_dataset(WITHOUT_SPLITS)["train"].features == {
        "tags": datasets.Value("int64"),
        "label": datasets.ClassLabel(names=["007", "cat"]),
    }


def test_pyarrow_polars_and_duckdb_read_output():
    convert_dataset(num_shards=2)
    assert sort_rows(pq.read_table("out").to_pylist()) == EXPECTED_ROWS
    assert sort_rows(polars.read_parquet("out").to_dicts()) == EXPECTED_ROWS
    actual = duckdb.sql("select image.bytes from 'out/*.parquet' order by id").fetchall()
    assert actual == [(make_row(n)["image"],) for n in range(ROW_COUNT)]


def test_media_columns_use_same_compression_as_plain_output():
    def get_codecs(output):
        group = pq.read_metadata(f"{output}/part-00000-of-00001.parquet").row_group(0)
        chunks = map(group.column, range(group.num_columns))
        return [c.compression for c in chunks if not c.path_in_schema.endswith(".path")]

    convert_dataset(num_shards=1)
    convert_in_bundles("data", "plain", SCHEMA, num_shards=1)
    assert get_codecs("out") == get_codecs("plain")


def test_tfrecord_format_is_rejected():
    with pytest.raises(UsageError, match="only to Parquet"):
        convert_dataset(format="tfrecord")
