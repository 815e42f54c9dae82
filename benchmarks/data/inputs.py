"""Writes a workload's input: one generated shard, hard-linked up to the requested size."""

import gzip
import itertools
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from benchmarks import tfrecords
from benchmarks.data.datasets import DATASETS
from benchmarks.data.examples import generate_examples
from benchmarks.workloads import Workload

SHARD_BYTES = 125_000_000
SMALL_FILES = 5000
_SAMPLE_ROWS = 500  # Enough to estimate the size of a record.


@dataclass(frozen=True)
class Input:
    directory: Path
    schema: Path
    rows: int
    shard_rows: int  # The records repeat after this many.


def get_shard_count(gigabytes: float) -> int:
    """Returns an even shard count, so that two workers get equal input sizes."""
    return 2 * max(1, round(gigabytes * 1e9 / SHARD_BYTES / 2))


def prepare_input(workload: Workload, shards: int, cache: Path, directory: Path) -> Input:
    """Writes the input and its schema to `directory`. The generated shard is kept in `cache`."""
    path = cache / f"{workload.dataset}.tfrecord"
    shard = _cache_file(path, lambda: _generate_shard(workload.dataset))
    records = list(tfrecords.read_records(shard))
    rows = shards * len(records)
    data = directory / "input"
    data.mkdir(parents=True)
    match workload.layout:
        case "shards":
            _link_files([shard], shards, data)
        case "gzip":
            path = shard.with_suffix(".tfrecord.gz")
            _cache_file(path, lambda: gzip.compress(shard.read_bytes(), 6))
            _link_files([path], shards, data)
        case "one_file":
            _write_file(data / "all.tfrecord", itertools.repeat(shard.read_bytes(), shards))
        case "small_files":
            rows = _link_small_files(records, rows // SMALL_FILES, data)
        case "one_megabyte":
            rows = len(records) * 1_000_000 // SHARD_BYTES
            _write_file(data / "all.tfrecord", [tfrecords.frame_records(records[:rows])])
    schema = directory / "schema.yaml"
    schema.write_text(yaml.safe_dump(workload.schema, sort_keys=False))
    return Input(data, schema, rows, min(rows, len(records)))


def prepare_warm_up(workload: Workload, cache: Path, directory: Path) -> Input:
    """Writes one megabyte of input, for a run that fills the kernel and bytecode caches."""
    return prepare_input(replace(workload, layout="one_megabyte"), 1, cache, directory)


def _generate_shard(dataset: str) -> bytes:
    sample = tfrecords.frame_records(generate_examples(DATASETS[dataset], _SAMPLE_ROWS))
    rows = SHARD_BYTES * _SAMPLE_ROWS // len(sample)
    return tfrecords.frame_records(generate_examples(DATASETS[dataset], rows))


def _cache_file(path: Path, generate_content: Callable[[], bytes]) -> Path:
    if not path.exists():
        _write_file(path.with_suffix(".partial"), [generate_content()]).rename(path)
    return path


def _link_small_files(records: list[bytes], file_rows: int, directory: Path) -> int:
    """Neighbouring files differ, or a row group would compress unrealistically well."""
    originals = directory.with_name("originals")
    paths = [
        _write_file(
            originals / f"{stop}.tfrecord",
            [tfrecords.frame_records(records[stop - file_rows : stop])],
        )
        for stop in range(file_rows, len(records) + 1, file_rows)
    ]
    _link_files(paths, SMALL_FILES, directory)
    shutil.rmtree(originals)
    return SMALL_FILES * file_rows


def _link_files(sources: list[Path], count: int, directory: Path) -> None:
    for index, source in zip(range(count), itertools.cycle(sources)):
        name = f"data-{index:05}-of-{count:05}{''.join(source.suffixes)}"
        (directory / name).hardlink_to(source)


def _write_file(path: Path, chunks: Iterable[bytes]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.writelines(chunks)
    return path
