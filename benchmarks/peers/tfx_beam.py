"""tfx-bsl on Beam: `TFExampleRecord` to `WriteToParquetBatched`.

Each core runs its own in-process pipeline. Beam's threads would share the GIL, and its
subprocess workers would each import everything again.
"""

import statistics
from pathlib import Path

import apache_beam as beam
import pyarrow as pa
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from tfx_bsl.tfxio.tf_example_record import TFExampleRecord

from benchmarks import tfrecords
from benchmarks.data.columns import make_arrow_schema
from benchmarks.in_memory import CORES
from benchmarks.peers.job import Job, run_in_pool
from benchmarks.peers.tfx_pool import convert_lists, make_tfmd_schema

_BATCH_BYTES = 16 << 20  # The sink makes a row group of each batch.


def convert(job: Job) -> None:
    files = job.files
    run_in_pool(_run_pipeline, job, [files[core::CORES] for core in range(min(CORES, len(files)))])


def _run_pipeline(job: Job, files: list[tfrecords.FileRange], stem: Path) -> None:
    columns = job.workload.columns
    schema = make_arrow_schema(columns)
    source = TFExampleRecord(
        [str(file.path) for file in files],
        schema=make_tfmd_schema(columns),
        telemetry_descriptors=["benchmark"],
    )
    batch_rows = len(next(tfrecords.read_batches(files, _BATCH_BYTES)))
    # The sink takes one codec and no other settings.
    codec = statistics.mode(column.storage.codec for column in columns)
    # A runner named by a string would try to download Prism.
    with beam.Pipeline(FnApiRunner(), PipelineOptions([])) as pipeline:
        _ = (
            pipeline
            | source.BeamSource(batch_rows)
            | beam.Map(lambda lists: pa.table(convert_lists(lists, columns, schema)))
            | beam.io.WriteToParquetBatched(
                str(stem),
                schema,
                codec=codec,
                use_compliant_nested_type=True,
                file_name_suffix=".parquet",
            )
        )
