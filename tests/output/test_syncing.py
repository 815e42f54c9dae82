"""Shards are synced while they are written."""

import errno
import os

import pytest

from tfrecast.errors import StorageError
from tfrecast.storage.local import LocalStorage


@pytest.mark.parametrize("write_count", [1, 4])
def test_early_fsync_error_is_raised(tmp_path, monkeypatch, write_count):
    failures = [OSError(errno.EIO, "Input/output error")]

    def fail_once(_):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(os, "fsync", fail_once)
    with (
        pytest.raises(StorageError, match="shard: Input/output error"),
        LocalStorage().create_file(str(tmp_path / "shard"), durable=True) as file,
    ):
        for _ in range(write_count):
            file.write(bytes(9 << 20))
