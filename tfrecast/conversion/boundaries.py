"""Verifies the speculative boundaries of file ranges after they have been read.

A range that starts at a record boundary, and is read without errors to exactly its end, verifies
the start of the next. Any other speculative bundle is read again, with exact ranges.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from tfrecast.errors import TfrecastError
from tfrecast.output.staging import StagedFile
from tfrecast.readers.base import FileRange, Source
from tfrecast.readers.bundles import SourceBundle
from tfrecast.readers.discovery import InputFile
from tfrecast.validation.metrics import ReadMetrics


class BundleResult[Value](NamedTuple):
    metrics: ReadMetrics
    rejects: list[StagedFile]
    value: Value


# An error is only raised once it is known not to come from a wrong boundary.
type UnverifiedResult[Value] = BundleResult[Value] | TfrecastError


def verify_boundaries[Value](
    source: Source,
    inputs: list[InputFile],
    bundles: list[SourceBundle],
    results: list[UnverifiedResult[Value]],
    read_bundle: Callable[[SourceBundle], BundleResult[Value]],
) -> Iterator[BundleResult[Value]]:
    files = {file.path: file for file in inputs}
    find_exact_ranges = _create_range_finder(source, bundles, files)
    verified_offsets: dict[str, int | None] = {}
    has_fatal_error = False
    for bundle, result in zip(bundles, results, strict=True):
        if bundle.is_speculative and not _is_verified(bundle, result, verified_offsets, files):
            if has_fatal_error:
                # Its errors may be spurious, or have the wrong record index.
                if isinstance(result, BundleResult):
                    yield result._replace(metrics=ReadMetrics(cancelled_bundles=1), rejects=[])
                continue
            ranges = [exact for each in bundle.ranges for exact in find_exact_ranges(each)]
            bundle = bundle._replace(ranges=ranges)
            result = read_bundle(bundle)
        if isinstance(result, TfrecastError):
            raise result
        has_fatal_error = has_fatal_error or _has_errors(result.metrics)
        verified_offsets.update((each.path, each.end) for each in bundle.ranges if each.end)
        yield result


def _create_range_finder(
    source: Source, bundles: list[SourceBundle], files: dict[str, InputFile]
) -> Callable[[FileRange], list[FileRange]]:
    """The function maps a range to its exact range, or to none if no record starts within it."""
    speculative_offsets = defaultdict(list)
    for each in (each for bundle in bundles for each in bundle.ranges):
        if each.is_speculative and each.start:
            speculative_offsets[each.path].append(each.start)

    @cache
    def split_file(path: str) -> list[FileRange]:
        return source.split_file(files[path], speculative_offsets[path], False)

    def find_exact_ranges(file_range: FileRange) -> list[FileRange]:
        if not file_range.is_speculative:
            return [file_range]
        offsets = range(file_range.start, file_range.end or files[file_range.path].size)
        return [exact for exact in split_file(file_range.path) if exact.start in offsets]

    return find_exact_ranges


def _has_errors(metrics: ReadMetrics) -> bool:
    return bool(metrics.records_rejected or metrics.log.damage_errors or metrics.cancelled_bundles)


def _is_verified[Value](
    bundle: SourceBundle,
    result: UnverifiedResult[Value],
    verified_offsets: dict[str, int | None],
    files: dict[str, InputFile],
) -> bool:
    if isinstance(result, TfrecastError) or _has_errors(result.metrics):
        return False
    # A cached result may be that of the exact ranges, after a wrong boundary in an earlier run.
    size = sum((each.end or files[each.path].size) - each.start for each in bundle.ranges)
    has_verified_starts = all(e.start == verified_offsets.get(e.path, 0) for e in bundle.ranges)
    return has_verified_starts and result.metrics.log.bytes_read == size
