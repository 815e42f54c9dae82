"""publishing.json is a stored format: its keys must not follow renames of `Journal`'s fields."""

import json

import pytest

from tfrecast.output.journal import DatasetFile, Journal

RUN_ID = "a" * 32


def test_journal_round_trips_with_stored_keys():
    new_file = DatasetFile("part-1", False, 7, "crc32c:01", "inode", "shard-1")
    old_file = DatasetFile("schema.yaml", True, 3, "", "")
    journal = Journal(RUN_ID, ["part-1"], [new_file], [old_file], True, ["schema.yaml"], {"a": 1})
    stored = {
        "run_id": RUN_ID,
        "tfrecast_files": ["part-1"],
        "new": [["part-1", False, 7, "crc32c:01", "inode", "shard-1"]],
        "old": [["schema.yaml", True, 3, "", "", None]],
        "was_marked": True,
        "documents": ["schema.yaml"],
        "report": {"a": 1},
    }
    assert json.loads(journal.to_json()) == stored
    assert Journal.from_json(json.dumps(stored, sort_keys=True).encode()) == journal


@pytest.mark.parametrize(
    "stored",
    [[], {"run_id": RUN_ID}, {"run_id": RUN_ID, "tfrecast_files": [], "unknown": 1}],
    ids=["not an object", "missing key", "unknown key"],
)
def test_invalid_journal_is_rejected(stored):
    with pytest.raises((ValueError, TypeError)):
        Journal.from_json(json.dumps(stored).encode())
