"""Block, bundle and buffer sizes. Tests pass small sizes to cover the code paths of large jobs."""

from contextvars import ContextVar
from dataclasses import dataclass

from tfrecast.limits import MIB


@dataclass(frozen=True)
class Sizes:
    """Sizes in bytes. They determine shard boundaries, so they are not user options."""

    # Small enough to stay in the CPU cache between passes.
    block: int = 4 * MIB
    # Small files are grouped up to this size, and only a larger file is split.
    bundle: int = 64 * MIB
    # The read size when searching for record headers.
    header_window: int = MIB
    # A bundle produces one shard, unless it is a large compressed file that cannot be split.
    max_shard: int = 512 * MIB
    # In Arrow memory. BigQuery is fastest at loading row groups of 16 MiB or more.
    row_group: int = 48 * MIB
    # Maximum memory that a bundle's open shards retain until closed, such as their footers.
    open_shards: int = 64 * MIB
    # Rows that are partitioned into buckets together, so that each bucket's read is large enough.
    spill_buffer: int = 32 * MIB
    # Input per shuffle bucket, until the maximum bucket count is reached.
    bucket: int = 4 * MIB
    # Maximum spill data in memory.
    max_bucket: int = 48 * MIB
    # Maximum data that a shuffle task reads, and stores on its worker's local disk.
    max_task: int = 8192 * MIB

    @property
    def batch_read_size(self) -> int:
        """The read size for a spill of whole batches, each of which retains its read buffer."""
        return self.max_bucket // 3

    def get_task_size(self, total: int, task_count: int = 32) -> int:
        """Returns `total / task_count`, clamped to within a factor of four of `bundle`."""
        return min(max(total // task_count, self.bundle // 4), 4 * self.bundle)

    def get_shuffle_task_size(self, total: int) -> int:
        """Returns a larger size than `get_task_size`: shuffle reads are quadratic in task count."""
        return min(max(total // 128, self.bundle), self.max_task)


DEFAULT_SIZES = Sizes()
# Internal: `with ACTIVE_SIZES.set(sizes):` applies to the jobs created in that block.
ACTIVE_SIZES = ContextVar("sizes", default=DEFAULT_SIZES)
