"""The source for TFRecord files."""

import shutil
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from typing import BinaryIO

from tfrecast.readers import damage, tfrecord_ranges
from tfrecast.readers.base import Block, FileRange, ReadLog, RecordMap
from tfrecast.readers.compression import detect_compression
from tfrecast.readers.discovery import InputFile
from tfrecast.readers.tfrecord_blocks import BlockReader, Framer
from tfrecast.schema.schema import Schema
from tfrecast.sizes import Sizes
from tfrecast.storage.base import Extent, get_scheme
from tfrecast.storage.registry import StorageRegistry


def _make_extent(file_range: FileRange) -> Extent:
    path, start, end = file_range.local_copy or file_range.path, file_range.start, file_range.end
    return Extent(path, start, end, end is not None or file_range.max_records is None)


@dataclass(frozen=True)
class TFRecordSource:
    stores: StorageRegistry
    # Beam's record reader, or the compiled one.
    framer: Framer
    sizes: Sizes

    def read_blocks(
        self,
        ranges: Iterable[FileRange],
        log: ReadLog,
        skip_damage: bool,
        schema: Schema | None = None,
    ) -> Iterator[Block]:
        ranges = list(map(self._skip_records, ranges))
        with closing(self._open_ranges(ranges)) as files:
            reader = BlockReader(lambda _: next(files), self.framer, self.sizes.block, log)
            yield from reader.read_blocks(ranges, skip_damage)

    def split_file(self, file: InputFile, offsets: list[int], speculate: bool) -> list[FileRange]:
        with self._open_file(file.path) as stream:
            split = tfrecord_ranges.split_file
            if speculate and not self.stores.get_storage(file.path).is_local:
                split = tfrecord_ranges.split_file_speculatively
            return split(stream, file, offsets, self.sizes.header_window)

    def map_records(
        self, file: InputFile, spacing: int, local_copy: str | None = None
    ) -> RecordMap | None:
        with self._open_file(file.path) as stream:
            if local_copy is None or self.stores.get_storage(file.path).is_local:
                return tfrecord_ranges.map_records(stream, file, spacing, self.sizes.header_window)
            if detect_compression(stream, file.path) != "none":
                return None
            stream.seek(0)
            with self.stores.get_storage(local_copy).create_file(local_copy) as copy:
                shutil.copyfileobj(stream, copy, self.sizes.block)
        record_map = self.map_records(file._replace(path=local_copy), spacing)
        return record_map._replace(local_copy=local_copy) if record_map else None

    def _skip_records(self, file_range: FileRange) -> FileRange:
        if not file_range.skip_count:
            return file_range
        with self._open_file(file_range.local_copy or file_range.path) as stream:
            return tfrecord_ranges.skip_records(stream, file_range, self.sizes.header_window)

    def _open_ranges(self, ranges: list[FileRange]) -> Generator[BinaryIO]:
        for _, group in groupby(ranges, lambda r: get_scheme(r.local_copy or r.path)):
            extents = list(map(_make_extent, group))
            try:
                yield from self.stores.get_storage(extents[0].path).open_extents(extents)
            except FileNotFoundError as error:
                raise damage.make_missing_file_error(error.filename) from None

    def _open_file(self, path: str) -> BinaryIO:
        try:
            return self.stores.get_storage(path).open_file(path)
        except FileNotFoundError:
            raise damage.make_missing_file_error(path) from None
