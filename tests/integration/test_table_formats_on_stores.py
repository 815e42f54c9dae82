"""Tables with a transaction log are refused on object stores, at the cost of few requests."""

import pytest

from support.proxy import Response
from tfrecast.errors import UsageError
from tfrecast.readers.discovery import InputFinder
from tfrecast.transforms.file_systems import make_storage_registry


def find_files(store, pattern):
    stores = make_storage_registry(store.options)
    return InputFinder(stores).find_files((store.get_url(pattern),))


@pytest.mark.parametrize(
    "log", ["_delta_log/0.json", ".hoodie/a", "metadata/v1.metadata.json", "_spark_metadata/0"]
)
def test_table_is_refused(store, log):
    store.write_object(f"lake/t/{log}", b"{}")
    store.write_object("lake/t/dt=1/a.parquet", b"PAR1")
    for pattern in ("", "/**", "/dt=1", "/dt=1/*", "/dt=1/a.parquet"):
        with pytest.raises(UsageError, match=r"lake/t is .* its files may contain"):
            find_files(store, f"lake/t{pattern}")


def test_request_count_is_independent_of_partition_count(s3):
    for day in range(10):
        s3.write_object(f"lake/t/dt={day}/a.parquet", b"PAR1")
    assert len(find_files(s3, "lake/t")) == 10
    prefixes = {call.query.get("prefix") for call in s3.calls} - {None}
    probes = {prefix for prefix in prefixes if not prefix.startswith("lake/t/")}
    assert probes == {"_delta_log/", ".hoodie/", "lake/_delta_log/", "lake/.hoodie/"}
    assert len(prefixes - probes) == 11


def test_denied_ancestor_is_ignored(s3):
    s3.write_object("lake/t/a.parquet", b"PAR1")
    denied = Response(403, {}, b"<Error><Code>AccessDenied</Code></Error>")
    s3.inject_fault = lambda call: (
        None if call.query.get("prefix", "lake/t/").startswith("lake/t/") else denied
    )
    assert len(find_files(s3, "lake/t")) == 1
