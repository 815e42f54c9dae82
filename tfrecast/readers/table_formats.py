"""Rejects the files of tables whose transaction log, not their directory, defines their rows."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tfrecast.errors import UsageError
from tfrecast.readers.split_names import DirectoryLister
from tfrecast.storage.base import (
    PermanentRequestError,
    RequestError,
    Storage,
    get_scheme,
    join_path,
)

_PARTITIONED_FILE = r"([^/=]+=[^/]*/)*[^/]*"
_PARQUET_FILE = r".*\.parquet"
_ANY_NAME = r".+"
_STALE_ROWS = "deleted, superseded or uncommitted rows"


class _TableFormat(NamedTuple):
    description: str
    log_directory: str
    # Matches at least one name in `log_directory`.
    log_name_pattern: str
    # Matches the path of a data file, relative to the table's root.
    data_path_pattern: str
    extra_rows: str
    # Formatted with `root`.
    export_code: str


# A Delta table may also have Iceberg metadata, so Delta is tested first.
_FORMATS = (
    _TableFormat(
        "a Delta table",
        "_delta_log",
        _ANY_NAME,
        f"{_PARTITIONED_FILE}|{_PARQUET_FILE}",
        _STALE_ROWS,
        "`pyarrow.parquet.write_table(deltalake.DeltaTable({root!r}).to_pyarrow_table(),"
        " 'export.parquet')` or"
        " `spark.read.format('delta').load({root!r}).write.parquet('export')`",
    ),
    _TableFormat(
        "a Hudi table",
        ".hoodie",
        _ANY_NAME,
        _PARQUET_FILE,
        _STALE_ROWS,
        "`spark.read.format('hudi').load({root!r}).write.parquet('export')`",
    ),
    _TableFormat(
        "an Iceberg table",
        "metadata",
        r"(v[0-9]+|[0-9]+-[-0-9a-f]{36})(\.gz)?\.metadata\.json(\.gz)?|snap-[0-9]+-.+\.avro",
        r"data/.*|([^/=]+=[^/]*/)*[^/]*\.parquet",
        _STALE_ROWS,
        "`pyarrow.parquet.write_table(catalog.load_table('DB.TABLE').scan().to_arrow(),"
        " 'export.parquet')` in PyIceberg or `spark.table('DB.TABLE').write.parquet('export')`",
    ),
    _TableFormat(
        "the output of a Spark streaming query",
        "_spark_metadata",
        _ANY_NAME,
        _PARTITIONED_FILE,
        "duplicate rows from failed batches",
        "`spark.read.parquet({root!r}).write.parquet('export')`"
        " (for TFRecords, `.format('tfrecord')` with `load` and `save`)",
    ),
)


def reject_tables(
    paths: Iterable[str],
    storage: Storage,
    list_directory: DirectoryLister,
    is_traversed: Callable[[str], bool],
) -> None:
    """Raises `UsageError` if an ancestor of one of the files at `paths` is a table's root.

    An ancestor that `is_traversed` has a cached listing. No other is listed, since it may be huge:
    it costs one request for each format whose data files could have such a path.
    """
    representatives = {(p.rpartition("/")[0], p.endswith(".parquet")): p for p in paths}
    candidates: dict[tuple[str, _TableFormat], None] = {}
    for (directory, _), path in representatives.items():
        resolved = storage.resolve_path(directory or "/").removesuffix("/") + path[len(directory) :]
        for root, relative_path in (*_iter_ancestors(path), *_iter_ancestors(resolved)):
            for table_format in _FORMATS:
                if (
                    table_format.log_directory in list_directory(root)
                    if is_traversed(root)
                    else re.fullmatch(table_format.data_path_pattern, relative_path, re.DOTALL)
                ):
                    candidates[root, table_format] = None

    def has_log(candidate: tuple[str, _TableFormat]) -> bool:
        root, table_format = candidate
        try:
            names = list_directory(join_path(root, table_format.log_directory))
        except OSError as error:
            if isinstance(error, RequestError) and not isinstance(error, PermanentRequestError):
                raise
            # Permissions may end at the input's own prefix.
            return is_traversed(root) and table_format.log_name_pattern == _ANY_NAME
        return any(re.fullmatch(table_format.log_name_pattern, name) for name in names)

    results = storage.map_requests(has_log, candidates)
    for (root, table_format), is_table in zip(candidates, results, strict=True):
        if is_table:
            raise UsageError(
                f"{root} is {table_format.description}: its files may contain"
                f" {table_format.extra_rows}, which only {table_format.log_directory}/ identifies",
                "export the table and convert the export, for example with "
                + table_format.export_code.format(root=root),
            )


def _iter_ancestors(path: str) -> Iterator[tuple[str, str]]:
    """Yields each ancestor of `path`, from its parent to the bucket, with the relative path."""
    parts = path.split("/")
    for count in range(len(parts) - 1, 2 if get_scheme(path) else 0, -1):
        yield "/".join(parts[:count]) or "/", "/".join(parts[count:])
