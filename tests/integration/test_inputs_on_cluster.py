from support.directories import write_files, write_tfds
from tfrecast.pipelines import read
from tfrecast.pipelines.launch.beam_options import format_flags


def test_tfds_directory_on_s3_converts_without_schema_on_dask(cli, dask, s3, tmp_path):
    write_tfds(tmp_path / "toy/1.0.0", {"train": [[0, 1], [2]], "test": [[3]]})
    paths = format_flags(
        {"input": s3.upload_directory(tmp_path / "toy", "toy"), "output": s3.get_url("out")}
    )
    result = cli("convert", *paths, *s3.flags, *dask.flags)
    assert result.code == 0, result.err
    shards = [f"{split}/part-00000-of-00001.parquet" for split in ("test", "train")]
    assert s3.list_names("out") == ["_SUCCESS", *shards]


def test_splits_with_partition_keys_convert_on_dask(cli, dask, tmp_path):
    data = write_files(tmp_path / "in", {"train/k=1/a": [0], "train/k=2/a": [1], "test/k=3/a": [2]})
    (schema := tmp_path / "schema.yaml").write_text("features:\n  k: int8\nignore: [id, name]\n")
    arguments = "--input", data, "--schema", schema, "--output", tmp_path / "out"
    result = cli("convert", *arguments, *dask.flags)
    assert result.code == 0, result.err
    assert read(tmp_path / "out", input_split="train").read_all()["k"].to_pylist() == [1, 2]


def test_discovery_lists_each_directory_once(cli, s3, tmp_path):
    directories = [f"{split}/day={day}" for split in ("train", "test") for day in range(4)]
    files = {f"{directory}/{index}": [index] for directory in directories for index in range(3)}
    url = s3.upload_directory(write_files(tmp_path / "in", files), "in")
    assert cli("head", "--input", url, "-n", 1, *s3.flags).code == 0
    # The other requests are for the root, the splits, TFDS detection and the first file.
    assert len(s3.calls) <= len(directories) + 14
