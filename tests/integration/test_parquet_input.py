"""Other tools' Parquet becomes records that TensorFlow parses, on any runner and store."""

import random

import duckdb
import pandas
import polars
import pyarrow as pa
import pytest

from support.datasets import CORPUS_DATASETS, needs_corpus, read_files
from support.parquet import (
    assert_lossless_conversion,
    convert_to_features,
    make_portable_table,
    read_records,
    write_parquet,
)
from tfrecast import Schema
from tfrecast.pipelines import convert, read
from tfrecast.pipelines.launch.beam_options import format_flags


def write_with_duckdb(table, path):
    duckdb.from_arrow(table).write_parquet(str(path))


def write_with_polars(table, path):
    polars.from_arrow(table).cast({"name": polars.Categorical}).write_parquet(path)


def write_with_pandas(table, path):
    frame = table.to_pandas(types_mapper={pa.int32(): pandas.Int32Dtype()}.get)
    frame.astype({"name": "category"}).set_index("id").to_parquet(path, index=True)


def write_with_datasets(table, path):
    import datasets

    datasets.Dataset(table).to_parquet(path)


@pytest.mark.parametrize(
    "write", [write_with_duckdb, write_with_polars, write_with_pandas, write_with_datasets]
)
def test_parquet_of_each_writer_converts_losslessly(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    write(make_portable_table(), tmp_path / "in.parquet")
    assert_lossless_conversion(tmp_path / "in.parquet", tmp_path / "out")


def test_huggingface_features_become_columns(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets

    features = {
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "grid": datasets.Array2D((2, 1), "int8"),
        "image": datasets.Image(decode=False),
    }
    columns = {"label": [1], "grid": [[[1], [2]]], "image": [{"bytes": b"\xff", "path": None}]}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet(tmp_path / "in")
    assert convert_to_features(tmp_path / "in", tmp_path / "out") == [
        {"label": [1], "grid": [1, 2], "grid/row_lengths_0": [1, 1], "image/bytes": [b"\xff"]}
    ]


def test_pandas_index_becomes_column_or_causes_warning(tmp_path):
    pandas.DataFrame({"x": [1, 2, 3]}).iloc[[2, 0, 1]].to_parquet(tmp_path / "stored")
    assert convert_to_features(tmp_path / "stored", tmp_path / "a")[0] == {
        "x": [3],
        "__index_level_0__": [2],
    }
    pandas.DataFrame({"x": [1]}, pandas.RangeIndex(5, 6, name="id")).to_parquet(tmp_path / "range")
    (warning,) = convert(tmp_path / "range", tmp_path / "b")["warnings"]
    assert "index=True" in warning


def parse_with_tensorflow(records, feature):
    """Returns each record's values as a list in the shape of `feature`."""
    tf = pytest.importorskip("tensorflow")
    kinds = {"int64_list": tf.int64, "float_list": tf.float32}
    lengths = map(tf.io.RaggedFeature.RowLengths, feature.row_lengths)
    spec = tf.io.RaggedFeature(kinds.get(feature.encoding, tf.string), feature.key, list(lengths))
    if feature.encoding != "raw":
        return tf.io.parse_example(records, {"x": spec})["x"].to_list()
    parts = tf.io.parse_example(records, {"x": tf.io.RaggedFeature(tf.string, feature.key)})["x"]
    return [tf.io.decode_raw(b"".join(raw), tf.float64).numpy().tolist() for raw in parts.to_list()]


def flatten_values(value):
    return (
        [item for part in value for item in flatten_values(part)]
        if isinstance(value, list)
        else [value]
    )


def to_stored_values(value):
    if isinstance(value, list):
        return list(map(to_stored_values, value))
    if isinstance(value, int):
        return (value + 2**63) % 2**64 - 2**63
    return value.encode() if isinstance(value, str) else value


@needs_corpus
@pytest.mark.parametrize("dataset", CORPUS_DATASETS, ids=lambda path: path.name)
def test_tensorflow_parses_corpus_converted_from_parquet(dataset, tmp_path):
    batches = read(dataset / "data/*", dataset / "schema.yaml", allow_missing_shards=True)
    table = pa.table(next(iter(batches))[:5])
    convert(write_parquet(tmp_path / "in", table), tmp_path / "out", format="tfrecord")
    records = read_records(tmp_path / "out")
    for feature in Schema.load(tmp_path / "out.meta/schema.yaml").features:
        cells = to_stored_values(table[feature.key].to_pylist())
        reshape_cell = flatten_values if feature.encoding == "raw" or not feature.shape else list
        expected = [[] if cell is None else reshape_cell(cell) for cell in cells]
        assert str(parse_with_tensorflow(records, feature)) == str(expected), feature.name


@pytest.fixture(scope="module")
def random_dataset(tmp_path_factory):
    """Files of 2 MB in a few row groups, nearly all of it in the column `noise`."""
    directory, rng = tmp_path_factory.mktemp("noisy"), random.Random(0)
    for index in range(3):
        ids = range(index * 1500, (index + 1) * 1500)
        columns = {"id": ids, "noise": [rng.randbytes(1400) for _ in ids], "x": [0.1] * 1500}
        write_parquet(directory / f"{index}.parquet", columns, row_group_size=500)
    return directory


def test_dask_on_s3_matches_local_run(cli, dask, s3, random_dataset, tmp_path):
    options = {"num_shards": 2, "shuffle_seed": 1}
    convert(random_dataset, tmp_path / "out", format="tfrecord", **options)
    arguments = (
        "--input",
        s3.upload_directory(random_dataset, "in"),
        "--output",
        s3.get_url("out"),
        "--format=tfrecord",
    )
    result = cli("convert", *arguments, *format_flags(options), *s3.flags, *dask.flags)
    assert result.code == 0, result.err
    assert s3.read_objects("out") == read_files(tmp_path / "out")


def test_only_declared_columns_are_downloaded(cli, s3, random_dataset, tmp_path):
    (tmp_path / "schema.yaml").write_text("features:\n  id: int64\n  x: float64\nignore: [noise]")
    arguments = (
        "--input",
        s3.upload_directory(random_dataset, "in"),
        "--schema",
        tmp_path / "schema.yaml",
    )
    result = cli("convert", *arguments, "--output", tmp_path / "out", *s3.flags)
    assert result.code == 0, result.err
    assert 0 < sum(size for _, size in s3.proxy.transfer_sizes) < 500_000
