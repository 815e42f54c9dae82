"""Matches the digests of two datasets in DuckDB, which spills to a temporary directory.

`side` is 0 or 1, and row indexes start at 0 on each side.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from tfrecast.errors import StorageError
from tfrecast.kernels.memory import Array
from tfrecast.operations.sql.engine import format_sql_error

_TABLES = """
CREATE TABLE rows (side TINYINT, row_index BIGINT, high UBIGINT, low UBIGINT);
CREATE TABLE keys (side TINYINT, row_index BIGINT, high UBIGINT, low UBIGINT);
CREATE TABLE cells (side TINYINT, row_index BIGINT, high UBIGINT, low UBIGINT, field INTEGER);
"""
# Positive if side 0 has more rows.
_SURPLUS = "sum(1 - 2 * side)::BIGINT"
# Among equal rows, those with the highest indexes are unmatched.
_UNMATCHED = f"""
CREATE TABLE surpluses AS
SELECT high, low, {_SURPLUS} AS surplus FROM rows GROUP BY high, low HAVING surplus != 0;
CREATE TABLE unmatched AS
SELECT side, row_index, high, low FROM rows JOIN surpluses USING (high, low)
WHERE side = (surplus < 0)::TINYINT
QUALIFY row_number() OVER (PARTITION BY high, low ORDER BY row_index DESC) <= abs(surplus);
DROP TABLE rows; DROP TABLE surpluses;
"""
_UNMATCHED_VALUES = f"""
SELECT field, greatest(sum(greatest(surplus, 0)), sum(greatest(-surplus, 0)))
FROM (SELECT field, {_SURPLUS} AS surplus FROM cells GROUP BY field, high, low HAVING surplus != 0)
GROUP BY field ORDER BY field
"""
# Rows that share a key are paired in digest order, which is independent of sharding.
_PAIRS = """
CREATE TABLE ranked AS
SELECT side, row_index, keys.high, keys.low, row_number() OVER (
    PARTITION BY side, keys.high, keys.low ORDER BY unmatched.high, unmatched.low, row_index
) AS rank
FROM keys JOIN unmatched USING (side, row_index);
CREATE TABLE pairs AS
SELECT max(row_index) FILTER (side = 0) AS a, max(row_index) FILTER (side = 1) AS b
FROM ranked GROUP BY high, low, rank;
"""
_CHANGED_VALUES = """
SELECT old.field, count(*) FROM pairs
JOIN cells AS old ON old.side = 0 AND old.row_index = a
JOIN cells AS new ON new.side = 1 AND new.row_index = b AND new.field = old.field
WHERE old.high != new.high OR old.low != new.low
GROUP BY old.field ORDER BY old.field
"""
_AMBIGUOUS_KEYS = """
SELECT count(*) FROM (
    SELECT 1 FROM keys GROUP BY high, low HAVING count(*) > 2 AND min(side) != max(side))
"""
_INDEX_BATCH_SIZE = 100_000


class ExampleIndexes(NamedTuple):
    """The lowest row indexes for each kind of difference."""

    only_in_a: list[int]
    only_in_b: list[int]
    changed: list[tuple[int, int]]


class DigestMatcher:
    """Call `add_rows` for all rows, then `match_rows`, then `add_cells` for unmatched rows."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection
        connection.execute(_TABLES)

    def add_rows(self, side: int, indexes: Array, digests: Array) -> None:
        self._insert_digests("rows", side, indexes, digests)

    def add_keys(self, side: int, indexes: Array, digests: Array) -> None:
        self._insert_digests("keys", side, indexes, digests)

    def add_cells(self, side: int, indexes: Array, by_field: list[Array]) -> None:
        fields = np.repeat(np.arange(len(by_field), dtype=np.int32), len(indexes))
        cell_indexes = np.tile(indexes, len(by_field))
        self._insert_digests("cells", side, cell_indexes, np.vstack(by_field), fields)

    def match_rows(self) -> list[int]:
        """Returns the number of unmatched rows on each side."""
        self._connection.execute(_UNMATCHED)
        counts = dict(self._fetch_all("SELECT side, count(*) FROM unmatched GROUP BY side"))
        return [counts.get(side, 0) for side in range(2)]

    def iter_unmatched_rows(self, side: int) -> Iterator[Array]:
        """Yields the indexes of the unmatched rows of `side` in ascending chunks."""
        # Uses a separate cursor, because cells are inserted during the iteration.
        with self._connection.cursor() as cursor:
            result = cursor.sql(f"SELECT row_index FROM unmatched WHERE side = {side} ORDER BY 1")
            yield from (batch[0].to_numpy() for batch in result.to_arrow_reader(_INDEX_BATCH_SIZE))

    def count_unmatched_values(self) -> dict[int, int]:
        """Returns the larger side's count of unmatched values, for each field that has any."""
        return dict(self._fetch_all(_UNMATCHED_VALUES))

    def pair_by_key(self) -> int:
        """Pairs unmatched rows that have equal keys, and returns the number of pairs."""
        self._connection.execute(_PAIRS)
        return self._fetch_all("SELECT count(a + b) FROM pairs")[0][0]

    def count_changed_values(self) -> dict[int, int]:
        """Returns the number of pairs that differ in each field, omitting zero counts."""
        return dict(self._fetch_all(_CHANGED_VALUES))

    def count_ambiguous_keys(self) -> int:
        """Returns the number of keys whose rows can be paired in more than one way."""
        return self._fetch_all(_AMBIGUOUS_KEYS)[0][0]

    def get_unmatched_examples(self, limit: int) -> ExampleIndexes:
        a = self._fetch_first("row_index", "unmatched WHERE side = 0", limit)
        b = self._fetch_first("row_index", "unmatched WHERE side = 1", limit)
        return ExampleIndexes(a, b, [])

    def get_paired_examples(self, limit: int) -> ExampleIndexes:
        query = f"SELECT a, b FROM pairs WHERE a + b IS NOT NULL ORDER BY a LIMIT {limit}"
        return ExampleIndexes(
            self._fetch_first("a", "pairs WHERE b IS NULL", limit),
            self._fetch_first("b", "pairs WHERE a IS NULL", limit),
            self._fetch_all(query),
        )

    def _fetch_first(self, column: str, source: str, limit: int) -> list[int]:
        rows = self._fetch_all(f"SELECT {column} FROM {source} ORDER BY 1 LIMIT {limit}")
        return [index for (index,) in rows]

    def _fetch_all(self, query: str) -> list[tuple]:
        return self._connection.execute(query).fetchall()

    def _insert_digests(
        self, table: str, side: int, indexes: Array, digests: Array, *extra: Array
    ) -> None:
        columns = [np.full(len(indexes), side, np.int8), indexes, *digests.T.copy(), *extra]
        batch = pa.table(columns, names=[f"c{index}" for index in range(len(columns))])
        self._connection.from_arrow(batch).insert_into(table)


_MEMORY_LIMIT = "256MiB"
# Each thread needs memory that DuckDB cannot spill.
_MAX_THREADS = 2
# The script's stdin closes when the parent process exits, even by SIGKILL.
_CLEANUP_SCRIPT = (
    "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"
)


@contextmanager
def open_scratch_database(thread_count: int) -> Iterator[duckdb.DuckDBPyConnection]:
    with _make_temporary_directory() as directory:
        config: dict[str, Any] = {
            "temp_directory": directory,
            "memory_limit": _MEMORY_LIMIT,
            "threads": min(thread_count, _MAX_THREADS),
            "preserve_insertion_order": False,
            "autoload_known_extensions": False,
            "autoinstall_known_extensions": False,
            "python_enable_replacements": False,
        }
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_external_access = false")
            connection.execute("SET enable_progress_bar = false")
            try:
                yield connection
            except RuntimeError as error:
                # DuckDB raises this instead of the Ctrl-C or SIGTERM that interrupted a query.
                if str(error) == "Query interrupted":
                    raise KeyboardInterrupt from None
                raise
            except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
                raise StorageError(
                    f"cannot write the comparison's temporary files: {format_sql_error(error)}",
                    "set TMPDIR to a directory with more free space",
                ) from error


@contextmanager
def _make_temporary_directory() -> Iterator[str]:
    with ExitStack() as stack:
        directory = tempfile.TemporaryDirectory(prefix="tfrecast-diff-")
        command = [sys.executable, "-I", "-S", "-c", _CLEANUP_SCRIPT, directory.name]
        cleanup_process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        stack.enter_context(cleanup_process)
        # A child process forked by the caller would keep the script's stdin open.
        stack.callback(cleanup_process.kill)
        yield stack.enter_context(directory)
