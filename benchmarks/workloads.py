"""The benchmark workloads, and the tools that run each."""

from dataclasses import dataclass
from typing import Any, Literal

from benchmarks.data.columns import Column
from benchmarks.data.datasets import DATASETS

InputLayout = Literal["shards", "gzip", "one_file", "small_files", "one_megabyte"]
Task = Literal["parquet", "tfrecord", "tfrecord_gzip", "read", "decode"]

VARIANTS = ("default", "scan")  # tfrecast, with each of its readers.
BASELINES = {variant: f"earlier {variant}" for variant in VARIANTS}  # The same, at --against.
PEERS = ("tfx-bsl", "tf.data", "beam")
TOOLS = (*VARIANTS, *BASELINES.values(), *PEERS)


@dataclass(frozen=True)
class Workload:
    name: str
    dataset: str
    # A workload with a single peer lists the fastest one.
    contenders: tuple[str, ...] = (*VARIANTS, "tfx-bsl")
    layout: InputLayout = "shards"
    task: Task = "parquet"
    selection: tuple[str, ...] = ()  # The columns to keep, if not all.
    size_ratio: float = 1  # Multiplies --gigabytes, for workloads that would take minutes.
    batch_bytes: int = 2 << 20  # The decode batch size of the process pool peers.

    @property
    def columns(self) -> list[Column]:
        columns = DATASETS[self.dataset]
        return [column for column in columns if not self.selection or column.name in self.selection]

    @property
    def schema(self) -> dict[str, Any]:
        """tfrecast's schema for the job."""
        schema: dict[str, Any] = {"ignore": ["*"]} if self.selection else {}
        for column in self.columns:
            section = "sequence_features" if column.is_sequence else "features"
            schema.setdefault(section, {})[column.name] = column.declaration
        return schema

    def supports_tool(self, tool: str) -> bool:
        """Returns whether `tool` can run this workload."""
        if tool == "beam":
            is_sequence = any(column.is_sequence for column in self.columns)
            return (self.layout, self.task, is_sequence) == ("shards", "parquet", False)
        if tool == "tf.data":  # TensorFlow has no operation that encodes Examples.
            return not self.task.startswith("tfrecord")
        return (tool, self.task) != ("default", "decode")  # decode() has no reader.


SUITES = {
    "main": [
        Workload(name, name, VARIANTS + PEERS)
        for name in ("tabular", "tokens", "embeddings", "images", "tiny")
    ],
    "wide": [
        Workload("gzip_input", "tabular", layout="gzip"),
        Workload("tfrecord_output", "tabular", task="tfrecord"),
        Workload("tfrecord_gzip_output", "tabular", task="tfrecord_gzip"),
        Workload("one_file", "tabular", layout="one_file"),
        Workload("small_files", "tabular", layout="small_files"),
        Workload("raw_tensors", "raw_tensors", size_ratio=1 / 2),
        Workload("serialized_tensors", "serialized_tensors"),
        Workload("sequences", "sequences"),
        Workload("few_columns", "tabular", (*VARIANTS, "tf.data"), selection=("c2", "i3", "f0")),
        Workload("read", "tabular", task="read"),
        Workload("decode", "tabular", task="decode"),
        Workload("boxes", "boxes"),
        Workload("sparse", "sparse", size_ratio=1 / 8, batch_bytes=8 << 20),
        Workload("one_megabyte", "tabular", VARIANTS, layout="one_megabyte"),
    ],
}
WORKLOADS = {workload.name: workload for suite in SUITES.values() for workload in suite}
