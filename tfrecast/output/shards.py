"""Stages batches as shards: one for each bundle and directory, or with exact row counts."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pyarrow as pa

from tfrecast.output.formats import ShardFormat
from tfrecast.output.sink import OutputBatch
from tfrecast.output.staging import SignalPoller, StagedFile, StagingDirectory
from tfrecast.readers.bundles import SourceBundle
from tfrecast.sizes import Sizes
from tfrecast.storage.base import Writable
from tfrecast.storage.checksum import ChecksumWriter

# By relative output directory, in final order.
Shards = dict[str, list[StagedFile]]


def merge_shards(parts: Iterable[Shards]) -> Shards:
    shards: Shards = {}
    for part in parts:
        for directory, files in part.items():
            shards.setdefault(directory, []).extend(files)
    return shards


class ShardWriter:
    """A context manager that counts rows and bytes; with no file it only measures."""

    def __init__(self, format: ShardFormat, sizes: Sizes, file: Writable | None = None) -> None:
        self.row_count, self.output = 0, ChecksumWriter(file)
        self.batch_writer = format.make_writer(self.output, sizes)

    def write_batch(self, batch: pa.RecordBatch) -> None:
        self.batch_writer.write_batch(batch)
        self.row_count += len(batch)

    def __enter__(self) -> ShardWriter:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        try:
            if error_type is None:
                self.batch_writer.close()
        finally:
            # After a failure, pyarrow still writes a footer when its writer is collected.
            self.output.file = None


@dataclass(frozen=True)
class ShardSink:
    """Writes one shard for each directory of a bundle, so it suits only a few directories."""

    staging: StagingDirectory
    format: ShardFormat
    sizes: Sizes

    def write_bundle(self, bundle: SourceBundle, batches: Iterator[OutputBatch]) -> Shards:
        writers: dict[str, RollingWriter] = {}

        def write_batch(batch: OutputBatch) -> None:
            for directory, data in batch.split_by_directory():
                if directory not in writers:
                    writers[directory] = stack.enter_context(RollingWriter(self))
                    self._limit_memory(writers.values())
                writers[directory].write_batch(data)
                self._limit_memory(writers.values())

        with ExitStack() as stack:
            for batch in batches:
                write_batch(batch)
                # Free the batch, which may be large, before the next one is decoded.
                del batch
        return {directory: writer.staged for directory, writer in writers.items()}

    def _limit_memory(self, open_writers: Collection[RollingWriter]) -> None:
        """Flushes the largest buffers and closes the writers that retain the most memory."""
        is_shared = len(open_writers) > 1
        while writers := {w.current.batch_writer: w for w in open_writers if w.current}:
            # A lone writer would need its working memory again for the next shard.
            retained = {w: w.footer_bytes + (w.working_bytes if is_shared else 0) for w in writers}
            if sum(retained.values()) > self.sizes.open_shards:
                writers[max(retained, key=retained.__getitem__)].close()
            elif is_shared and sum(w.buffered_bytes for w in writers) > 1.5 * self.sizes.row_group:
                max(writers, key=lambda writer: writer.buffered_bytes).flush_buffer()
            else:
                return

    def write_exact_shards(
        self, batches: Iterator[pa.RecordBatch], shard_rows: list[int], signals: SignalPoller
    ) -> list[StagedFile]:
        """Writes shards with the row counts in `shard_rows`. Later checks detect missing rows."""
        staged: list[StagedFile] = []
        rest: pa.RecordBatch = []
        for remaining_rows in shard_rows:
            signals.check_running()
            with self.open_shard(staged) as writer:
                while remaining_rows and len(rest := rest if len(rest) else next(batches, [])):
                    signals.check_running()
                    row_count = min(remaining_rows, len(rest))
                    writer.write_batch(rest[:row_count])
                    # An empty slice would retain the batch's buffers.
                    rest = rest[row_count:] if row_count < len(rest) else []
                    remaining_rows -= row_count
            if remaining_rows:
                break
        # A reader finalizes its counts only when its iterator is exhausted.
        next(batches, None)
        return staged

    @contextmanager
    def open_shard(self, staged: list[StagedFile]) -> Iterator[ShardWriter]:
        """Yields a writer, and appends the shard to `staged` once it is complete."""
        path = self.staging.generate_path("shard")
        with (
            self.staging.storage.create_file(path, durable=True) as file,
            ShardWriter(self.format, self.sizes, file) as writer,
        ):
            yield writer
        output = writer.output
        staged.append(StagedFile(path, writer.row_count, output.size, output.checksum))


class RollingWriter(ExitStack):
    """Opens a staged file at the first batch, and another whenever one is full."""

    def __init__(self, sink: ShardSink) -> None:
        super().__init__()
        self._sink = sink
        self.staged: list[StagedFile] = []
        self.current: ShardWriter | None = None

    def write_batch(self, batch: pa.RecordBatch) -> None:
        if self.current is None or self.current.output.size >= self._sink.sizes.max_shard:
            self.close()
            self.current = self.enter_context(self._sink.open_shard(self.staged))
        self.current.write_batch(batch)

    def close(self) -> None:
        """Completes the current shard. A later batch opens another."""
        super().close()
        self.current = None
