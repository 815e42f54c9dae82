"""Evaluates expressions in a DuckDB connection that can access only the input batch."""

import re
import threading
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from tfrecast.codec.validation_result import BlockSplitError, ValidationResult

_CONFIG: dict[str, Any] = {
    # Without background threads, DuckDB preserves row order and is fork-safe.
    "threads": 1,
    "async_threads": 0,
    "enable_external_access": False,
    "autoload_known_extensions": False,
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    # An internal error on one row must not fail every later row.
    "disable_database_invalidation": True,
}
# The first two default to the machine's time zone and locale.
_SETTINGS = "SET TimeZone = 'UTC'; SET Calendar = 'gregorian'; SET enable_progress_bar = false"

_NUMBER_TYPES = (
    *("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "UTINYINT", "USMALLINT", "UINTEGER", "UBIGINT"),
    *("BOOLEAN", "FLOAT", "DOUBLE"),
)
# The second key keeps DuckDB from packing a short key into an integer.
_SORT_KEY_BYTES = "octet_length(create_sort_key(x, 'ASC NULLS LAST', '', 'ASC NULLS LAST'))"
# By type, the bytes of a value `x`. Fixed-size values do not count.
_BYTE_COUNTS = {
    "VARCHAR": "strlen(x)",
    "BLOB": "octet_length(x)",
    **dict.fromkeys(_NUMBER_TYPES, "0"),
    **{f"{name}[]": "8 * len(x)" for name in _NUMBER_TYPES},
    # These would be cast implicitly to a number. The empty name matches any other type.
    **dict.fromkeys(("VARIANT", "VARIANT[]", "BIGNUM", "BIGNUM[]", ""), _SORT_KEY_BYTES),
}
_OVERLOADS = (f"(x {name}) AS coalesce({sql}, 0)::DOUBLE" for name, sql in _BYTE_COUNTS.items())
# The macros with which the guards in `guards.py` measure values.
_SIZE_MACROS = f"""
CREATE MACRO _bytes{", ".join(_OVERLOADS)};
CREATE MACRO _length(x VARCHAR) AS strlen(x), (x BLOB) AS octet_length(x), (x) AS len(x);
CREATE MACRO _count(x) AS
    CASE WHEN typeof(x) LIKE '%]' THEN coalesce(len(TRY_CAST(x AS VARCHAR[])), 0) ELSE 1 END;
CREATE MACRO _number(x) AS coalesce(
    TRY_CAST(x AS DOUBLE), epoch(TRY_CAST(x AS INTERVAL)), epoch(TRY_CAST(x AS TIMESTAMP)));
"""

# Text after DuckDB's error message: the query, overloads, and settings that users cannot change.
_MESSAGE_SUFFIX = re.compile(r"\n\nLINE \d+:|\n\s*Candidate |\nUse SET |, or SET ")
_thread_local = threading.local()


class SqlEngine:
    """Not thread-safe; `get_instance` returns one for each thread."""

    def __init__(self) -> None:
        self.connection = duckdb.connect(config=_CONFIG)
        self.connection.execute(_SETTINGS)
        self._budget = ValidationResult(0)
        self._is_over_budget = False
        self._has_size_checks = False

    @staticmethod
    def get_instance() -> SqlEngine:
        if not hasattr(_thread_local, "engine"):
            _thread_local.engine = SqlEngine()
        return _thread_local.engine

    def register_size_checks(self) -> None:
        """Call before evaluating an expression that has size guards."""
        if self._has_size_checks:
            return
        signature: Any = ["DOUBLE"], "BOOLEAN"
        for check in (self._fits, self._fits_temporarily):
            self.connection.create_function(check.__name__, check, *signature, type="arrow")  # type: ignore[call-overload]
        self.connection.execute(_SIZE_MACROS)
        self._has_size_checks = True

    def get_result_type(self, sql: str, batch: pa.RecordBatch) -> Any:
        return self._project_batch(sql, batch).types[0]

    def evaluate_sql(self, sql: str, batch: pa.RecordBatch) -> pa.Array:
        """Returns a value per row. Raises `duckdb.Error`, or `BlockSplitError` if over budget."""
        self._budget, self._is_over_budget = ValidationResult(len(batch)), False
        try:
            values = self._project_batch(sql, batch).to_arrow_table().column(0)
        except duckdb.OutOfMemoryException:
            raise BlockSplitError from None
        except duckdb.Error:
            # A failed guard yields NULL, on which the rest of the expression may fail.
            if self._is_over_budget:
                raise BlockSplitError from None
            raise
        if self._is_over_budget:
            raise BlockSplitError
        return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()

    def _project_batch(self, sql: str, batch: pa.RecordBatch) -> duckdb.DuckDBPyRelation:
        return self.connection.from_arrow(pa.Table.from_batches([batch])).project(sql)

    def _fits(self, sizes: pa.ChunkedArray) -> pa.Array:
        # DuckDB evaluates a constant once, but every row gets a copy.
        copy_count = self._budget.row_count if len(sizes) == 1 else 1
        return self._reserve_sizes(self._budget, sizes, copy_count)

    def _fits_temporarily(self, sizes: pa.ChunkedArray) -> pa.Array:
        """For values that are freed after each vector of a lambda."""
        return self._reserve_sizes(ValidationResult(self._budget.row_count), sizes, 1)

    def _reserve_sizes(
        self, budget: ValidationResult, sizes: pa.ChunkedArray, copy_count: int
    ) -> pa.Array:
        try:
            budget.reserve_bytes(np.fmax(sizes.to_numpy(), 0).sum() * copy_count)
        except BlockSplitError:
            # Not raised from here, where a TRY in the expression would suppress it.
            self._is_over_budget = True
        return pa.repeat(not self._is_over_budget, len(sizes))


def format_sql_error(error: duckdb.Error) -> str:
    """Returns the message of `error` on one line."""
    return _MESSAGE_SUFFIX.split(str(error))[0].strip().replace("\n", " ")
