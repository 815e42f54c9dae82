"""Opens a Parquet file on any storage, and distinguishes corruption from storage errors."""

import io
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tfrecast.errors import DataError
from tfrecast.kernels.memory import Array, as_bytes
from tfrecast.readers import damage
from tfrecast.readers.parquet_columns import ParquetColumn, list_columns
from tfrecast.storage.base import Bytes, Storage, translate_os_errors

_MAGIC, _ENCRYPTED_MAGIC = b"PAR1", b"PARE"
_SIGNATURE_BYTES = 28
_RECOPY_HINT = "copy or write the file again, or keep what can be read with --allow_damaged"


class DamagedFileError(Exception):
    """A file is unreadable from some row on. --allow_damaged tolerates only this error."""

    def __init__(self, error: DataError) -> None:
        self.error = error


def has_parquet_magic(start: bytes) -> bool:
    # The length of a huge TFRecord can equal the magic number, but then four zeros follow.
    return start[:4] in (_MAGIC, _ENCRYPTED_MAGIC) and start[4:8] != bytes(4)


@contextmanager
def translate_corruption() -> Iterator[None]:
    """pyarrow reports corrupt data as `OSError` too, so `RangedFile` never raises that type."""
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise make_corruption_error(" ".join(str(error).split())) from None


def make_corruption_error(cause: str) -> DamagedFileError:
    return DamagedFileError(DataError(f"corrupt Parquet: {cause}", _RECOPY_HINT, "corrupt_parquet"))


class RangedFile(io.RawIOBase):
    """Reads only the requested byte ranges."""

    def __init__(self, storage: Storage, path: str) -> None:
        self._storage, self._path, self._position = storage, path, 0
        self._fetched: list[tuple[int, memoryview]] = []
        with translate_os_errors(path):
            entry = storage.stat_path(path)
        if entry is None:
            raise damage.make_missing_file_error(path)
        self.size, self._inflated_copy = entry.size, None
        if entry.is_gzip_encoded:
            from tfrecast.storage.content_encoding import get_inflated_copy

            with translate_os_errors(path):
                self._inflated_copy = get_inflated_copy(storage, path, entry.version)
            self.size = self._inflated_copy.size

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        start, remaining = self._position, max(self.size - self._position, 0)
        data = self.read_range(start, remaining if size < 0 else min(size, remaining))
        self._position += len(data)
        return data

    def read_range(self, start: int, size: int) -> Bytes:
        if index := bisect_right(self._fetched, start, key=lambda fetched: fetched[0]):
            first, data = self._fetched[index - 1]
            if start + size <= first + len(data):
                return data[start - first : start - first + size]
        with translate_os_errors(self._path):
            if self._inflated_copy:
                return self._inflated_copy.read_bytes(start, size)
            try:
                return self._storage.read_bytes(self._path, start, size)
            except FileNotFoundError:
                raise damage.make_missing_file_error(self._path) from None

    def prefetch_ranges(self, ranges: list[range]) -> None:
        """Replaces the cached ranges, to avoid many small sequential requests to a store."""
        self._fetched = []
        if self._storage.is_local:
            return
        merged: list[range] = []
        for extent in sorted(ranges, key=lambda extent: extent.start):
            is_adjacent = merged and merged[-1].stop == extent.start
            merged.append(range(merged.pop().start, extent.stop) if is_adjacent else extent)
        self._fetched = self._storage.map_requests(
            lambda r: (r.start, memoryview(self.read_range(r.start, len(r)))), merged
        )


class ParquetFile:
    """A file with its parsed footer. Raises `DamagedFileError` if the footer is unreadable."""

    def __init__(self, storage: Storage, path: str) -> None:
        self.path, self.stream = path, RangedFile(storage, path)
        try:
            with translate_corruption():
                file = pq.ParquetFile(self.stream, buffer_size=1, pre_buffer=False)
                self._reader = file.reader
                self.footer, self.columns = file.metadata, list_columns(file)
                self.row_groups = [self.footer.row_group(n) for n in range(file.num_row_groups)]
        except DamagedFileError as error:
            raise self._diagnose_footer() or error from None
        # The first row of each row group, and then the number of rows.
        self.row_offsets = [0, *accumulate(group.num_rows for group in self.row_groups)]
        if self.row_offsets != sorted(self.row_offsets):
            raise make_corruption_error("a row group has a negative row count")
        # Some writers leave the total at 0. Any other mismatch may mean a lost row group.
        if self.footer.num_rows not in (0, self.row_offsets[-1]):
            declared, actual = self.footer.num_rows, self.row_offsets[-1]
            cause = f"its footer states {declared:,} rows, but its row groups have {actual:,}"
            raise make_corruption_error(cause)

    def get_chunks(
        self, group_index: int, columns: list[ParquetColumn]
    ) -> dict[int, pq.ColumnChunkMetaData]:
        """Returns the metadata of `columns` in a row group, by `ParquetColumn.chunk_index`."""
        indexes = [column.chunk_index for column in columns]
        if not indexes:
            return {}
        # pyarrow aborts the process on direct access to corrupt metadata, but raises during a read.
        # So read zero rows first.
        with translate_corruption():
            next(self._reader.iter_batches(0, [group_index], indexes, use_threads=False), None)
        chunks = {index: self.row_groups[group_index].column(index) for index in indexes}
        for index, chunk in chunks.items():
            if chunk.physical_type != self.footer.schema.column(index).physical_type:
                cause = f"row group {group_index} gives a column another type than the file does"
                raise make_corruption_error(cause)
        return chunks

    def get_null_counts(self) -> Array:
        """Returns the footer's null counts by row group and chunk index; negative if absent."""
        from tfrecast.kernels.parquet_footer import read_null_counts

        footer = as_bytes(self.read_footer())
        return read_null_counts(footer, len(self.row_groups), self.footer.num_columns)

    def read_footer(self) -> Bytes:
        # The file ends with the footer, an optional signature, their length and the magic number.
        size = min(self.footer.serialized_size + _SIGNATURE_BYTES + 8, self.stream.size)
        tail = memoryview(self.stream.read_range(self.stream.size - size, size))
        return tail[-8 - int.from_bytes(tail[-8:-4], "little") : -8]

    def _diagnose_footer(self) -> DamagedFileError | None:
        start = bytes(self.stream.read_range(0, 64))
        if start.startswith(_ENCRYPTED_MAGIC):
            error = DataError("the Parquet file is encrypted", "decrypt it", "encrypted_parquet")
        elif not _MAGIC.startswith(start[:4]):
            error = damage.make_not_parquet_error(start)
        elif bytes(self.stream.read_range(max(self.stream.size - 4, 4), 4)) != _MAGIC:
            message = "truncated Parquet: it ends before its footer, so no row can be found"
            error = DataError(message, _RECOPY_HINT, "truncated_parquet")
        else:
            return None
        return DamagedFileError(error)


def get_byte_range(chunk: pq.ColumnChunkMetaData) -> range:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return range(start, start + chunk.total_compressed_size)
