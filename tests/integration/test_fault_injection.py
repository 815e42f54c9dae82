"""An error, SIGTERM or SIGKILL at any storage call of an overwrite leaves a complete dataset.

Slow cases inject at every nth call; with TFRECAST_EVERY_CALL=1 they inject at every call.
"""

import os

import pytest

from support.fault_injection import REPLACEMENTS, LocalDestination, Replacement
from tfrecast.storage.s3 import S3Storage

EXPECTED_STATES = {
    "error": {"old", "new"},
    "SIGTERM": {"old", "new"},
    "lasting error": {"old", "unmarked", "new"},
    "SIGKILL": {"old", "unmarked", "new"},
}


def get_stride(default_stride):
    return 1 if os.environ.get("TFRECAST_EVERY_CALL") else default_stride


class S3Destination:
    storage = S3Storage

    def __init__(self, server):
        self._server, self.root, self.flags = server, server.get_url("root"), server.flags

    def save_files(self):
        return self._server.read_objects("root")

    def restore_files(self, files):
        client, bucket = self._server.client, self._server.bucket
        stale = [{"Key": f"root/{name}"} for name in self._server.list_names("root")]
        client.delete_objects(Bucket=bucket, Delete={"Objects": stale})
        for name, content in files.items():
            client.put_object(Bucket=bucket, Key=f"root/{name}", Body=content)


@pytest.mark.parametrize("kind", REPLACEMENTS)
@pytest.mark.parametrize("fault", EXPECTED_STATES)
def test_fault_leaves_complete_dataset_on_local_disk(fault, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    replacement = Replacement(LocalDestination(tmp_path / "root"), tmp_path, kind)
    states = replacement.check_fault_points(
        fault, get_stride(1 if kind == "same names" and fault != "SIGTERM" else 7)
    )
    assert EXPECTED_STATES[fault] - {"new"} <= set(states) <= EXPECTED_STATES[fault]


@pytest.mark.parametrize("fault", EXPECTED_STATES)
def test_fault_leaves_complete_dataset_on_s3(fault, s3, tmp_path):
    states = Replacement(S3Destination(s3), tmp_path, "same names").check_fault_points(
        fault, get_stride(13)
    )
    assert EXPECTED_STATES[fault] - {"new"} <= set(states) <= EXPECTED_STATES[fault]
