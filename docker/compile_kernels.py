"""Fills numba's cache during an image build, by running a small job of every kind."""

import os
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import tfrecast
from tfrecast.pipelines import convert, infer
from tfrecast.sizes import ACTIVE_SIZES, Sizes

ROW_COUNT = 1000
# Small enough that the sample is split into bundles and merged, as a large file would be.
SMALL_SIZES = Sizes(block=20_000, bundle=100_000, header_window=5000)
NUMERIC_DTYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
NUMERIC_DTYPES += ["float32", "float64"]
ENCODINGS = {"float64": ", encoding: tensor", "uint64": ", encoding: raw"}


def truncate_source_mtimes() -> None:
    """numba compares source mtimes, and image layers store them in integer seconds."""
    for path in Path(tfrecast.__file__).parent.glob("kernels/*.py"):
        os.utime(path, (int(path.stat().st_mtime),) * 2)


def write_sample(directory: Path) -> None:
    scalars = {
        name: pa.array([row % 100 for row in range(ROW_COUNT)], name) for name in NUMERIC_DTYPES
    }
    scalars["string"] = pa.array(f"café {row}" for row in range(ROW_COUNT))
    scalars["bool"] = pa.array(row % 2 == 0 for row in range(ROW_COUNT))
    columns, features = {}, []
    for dtype, values in scalars.items():
        lists = pa.ListArray.from_arrays(range(ROW_COUNT + 1), values)
        columns |= {dtype: values, f"{dtype}s": lists}
        encoding = ENCODINGS.get(dtype, "")
        features.append(f"  {dtype}: {{dtype: {dtype}{encoding}}}")
        features.append(f"  {dtype}s: {{dtype: {dtype}, shape: [-1]{encoding}}}")
    pq.write_table(pa.table(columns), directory / "sample.parquet")
    (directory / "schema.yaml").write_text("\n".join(["features:", *features]))


def run_jobs(directory: Path) -> None:
    schema, records = directory / "schema.yaml", directory / "records"
    convert(directory / "sample.parquet", records, schema, format="tfrecord")
    infer(records)
    jobs = (
        {"stats": True},
        {"reader": "scan", "split": "train=0.9,eval=0.1", "partition_by": "bool"},
        {"format": "tfrecord", "shuffle_seed": 1, "num_shards": 2},
        {"rows_per_shard": ROW_COUNT // 2},
    )
    for index, options in enumerate(jobs):
        with ACTIVE_SIZES.set(SMALL_SIZES):
            convert(records, directory / f"output-{index}", schema, **options)


if __name__ == "__main__":
    truncate_source_mtimes()
    with tempfile.TemporaryDirectory() as temp_directory:
        write_sample(Path(temp_directory))
        run_jobs(Path(temp_directory))
