"""The first pass of the two-pass strategy: one spill file for each source bundle."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tfrecast.conversion.buckets import (
    Bucket,
    make_sampler,
    plan_ordered_buckets,
    plan_scattered_buckets,
)
from tfrecast.conversion.sharding import Sharding, check_shard_count, get_default_boundaries
from tfrecast.conversion.size_estimator import SizeCurve, SizeEstimator
from tfrecast.kernels.memory import Array
from tfrecast.limits import MAX_PARTITIONS
from tfrecast.operations.nested_partitioner import check_directories
from tfrecast.output.shards import Shards, ShardSink, merge_shards
from tfrecast.output.sink import ROOT_DIRECTORY, OutputBatch
from tfrecast.output.spills import Spill, open_spill
from tfrecast.readers.bundles import SourceBundle


class SpilledBundle(NamedTuple):
    spill: Spill
    # For `--shard_size`: the row count and estimated output bytes of each segment of the bundle.
    segments: list[list[float]]
    # In the first bundle, the ratio of actual to estimated output bytes.
    correction: float = 1


class PendingRows(NamedTuple):
    """The spilled rows of one directory."""

    buckets: list[Bucket]
    shard_boundaries: Array
    # Only with `--shard_size`.
    size_curve: SizeCurve | None


class StagedRows(NamedTuple):
    """The state of every write strategy. The commit requires `pending` to have been written."""

    # Both are keyed by directory.
    pending: dict[str, PendingRows]
    shards: Shards
    # Only where shards can be cached.
    shards_by_bundle: tuple[Shards, ...] = ()

    @staticmethod
    def from_bundles(shards_by_bundle: list[Shards]) -> StagedRows:
        return StagedRows({}, merge_shards(shards_by_bundle), tuple(shards_by_bundle))

    @property
    def buckets(self) -> list[Bucket]:
        return [bucket for rows in self.pending.values() for bucket in rows.buckets]


@dataclass(frozen=True)
class SpillSink:
    shards: ShardSink
    sharding: Sharding
    seed: int | None
    # With a seed, the number of buckets that each directory's rows are scattered to.
    bucket_count: int

    def write_bundle(self, bundle: SourceBundle, batches: Iterator[OutputBatch]) -> SpilledBundle:
        staging, sizes, index = self.shards.staging, self.shards.sizes, bundle.bundle_index
        estimator = scatter = None
        if shard_size := self.sharding.shard_size:
            estimator = SizeEstimator(self.shards.format, sizes, shard_size, index == 0)
        if self.seed is not None:
            scatter = make_sampler(self.seed, ROOT_DIRECTORY, (), index, self.bucket_count)
        next_check = MAX_PARTITIONS
        with open_spill(staging, sizes, scatter) as writer:
            for batch in batches:
                directories = batch.assignment.directories if batch.assignment else []
                if directories and len(writer.directories) + len(directories) > next_check:
                    # Fails early for a partition column with a distinct value in every row.
                    check_directories({*writer.directories, *directories})
                    next_check = 2 * (len(writer.directories) + len(directories))
                writer.write_batch(batch)
                if estimator:
                    estimator.add_batch(batch.data)
                # Frees the batch before the next one is decoded.
                del batch
            spill = writer.finish_spill()
        if not estimator:
            return SpilledBundle(spill, [])
        estimator.calibrate_estimate()
        return SpilledBundle(spill, estimator.segments, estimator.correction)

    def collect_results(self, bundles: list[SpilledBundle]) -> StagedRows:
        """Assigns the spilled rows of each directory to shards."""
        spills, sizes = [bundle.spill for bundle in bundles], self.shards.sizes
        is_ordered = self.seed is None
        planned = (
            plan_ordered_buckets(spills, sizes) if is_ordered else plan_scattered_buckets(spills)
        )
        check_directories(planned)
        spilled_bytes = sum(int(spill.sizes.sum()) for spill in spills)
        segments = [
            [rows, size * bundles[0].correction] for b in bundles for rows, size in b.segments
        ]
        size_ratio = sum(size for _, size in segments) / max(spilled_bytes, 1)
        pending, shard_count = {}, 0
        for directory, buckets in sorted(planned.items()):
            curve = None
            boundaries = self.sharding.get_shard_boundaries(sum(b.rows for b in buckets))
            if self.sharding.shard_size:
                # `segments` are in input order, so they only describe rows that keep that order.
                by_bucket = [[bucket.rows, bucket.size * size_ratio] for bucket in buckets]
                keeps_order = directory == ROOT_DIRECTORY and is_ordered
                curve = SizeCurve.from_segments(segments if keeps_order else by_bucket)
                boundaries = curve.get_shard_boundaries(self.sharding.shard_size)
            elif boundaries is None:
                boundaries = get_default_boundaries(buckets, sizes.get_task_size(spilled_bytes))
            pending[directory] = PendingRows(buckets, boundaries, curve)
            shard_count += len(boundaries) - 1
            check_shard_count(shard_count)
        return StagedRows(pending, {})
