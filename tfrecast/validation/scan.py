"""The loop over blocks of records that every command uses.

Blocks and results pass through `map` and `filter` instead of generators, because a generator's
loop variable would keep each one in memory until the next is produced.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import repeat

from tfrecast.readers.base import Block, FileRange, Source
from tfrecast.schema.schema import Schema
from tfrecast.validation.dataset_checks import ErrorPolicy
from tfrecast.validation.metrics import ReadMetrics
from tfrecast.validation.rejects import BadRecords, BlockProcessor, RecordFilter


@dataclass
class Scan:
    """One pass over `ranges`. `metrics` is complete after all results are consumed."""

    ranges: Iterable[FileRange]
    policy: ErrorPolicy
    write_rejects: Callable[[BadRecords], None] | None = None
    # Polled before each block. The scan ends when it returns False.
    is_needed: Callable[[], bool] = lambda: True
    # Also polled while a block is bisected, which can take a query for each record.
    is_cancelled: Callable[[], bool] = lambda: False
    # With more than one, the calling thread reads while a pool processes earlier blocks.
    thread_count: int = 1
    metrics: ReadMetrics = field(default_factory=ReadMetrics)

    @property
    def has_fatal_error(self) -> bool:
        """Whether the input read so far fails the run."""
        is_damaged = bool(self.metrics.log.damage_errors) and not self.policy.skips_damage
        return is_damaged or self.policy.exceeds_reject_limit(self.metrics.records_rejected)

    def process_blocks[Result](
        self, source: Source, processor: BlockProcessor[Result], schema: Schema | None = None
    ) -> Iterator[Result]:
        """Yields `processor` results for valid records, in order, up to the reject limit."""
        policy = self.policy
        record_filter = RecordFilter(self.metrics, policy, self.write_rejects, self.is_cancelled)
        blocks = source.read_blocks(self.ranges, self.metrics.log, policy.skips_damage, schema)
        block_results: Iterator[Iterable[Result]]
        if self.thread_count > 1:
            block_results = self._process_in_threads(blocks, processor)
        else:
            block_results = map(record_filter.filter_block, blocks, repeat(processor))
        while not record_filter.exceeds_reject_limit() and self.is_needed():
            if (results := next(block_results, None)) is None:
                return
            yield from filter(lambda result: not record_filter.exceeds_reject_limit(), results)
        self.metrics.cancelled_bundles = 1

    def _process_in_threads[Result](
        self, blocks: Iterator[Block], processor: BlockProcessor[Result]
    ) -> Iterator[Iterable[Result]]:
        def process_block(block: Block) -> tuple[list[Result], ReadMetrics]:
            record_filter = RecordFilter(ReadMetrics(), self.policy)
            return list(record_filter.filter_block(block, processor)), record_filter.metrics

        def pop_result() -> list[Result]:
            results, metrics = pending.popleft().result()
            self.metrics.merge_metrics(metrics)
            return results

        pending: deque[Future[tuple[list[Result], ReadMetrics]]] = deque()
        with ThreadPoolExecutor(self.thread_count) as pool:
            for block in blocks:
                pending.append(pool.submit(process_block, block))
                if len(pending) > self.thread_count:
                    yield pop_result()
            while pending:
                yield pop_result()
