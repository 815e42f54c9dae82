"""Checks tfrecast's assumptions about Beam's private names against the installed Beam."""

import io
import random

import pytest
from apache_beam.io.filesystems import FileSystems
from apache_beam.io.tfrecordio import _TFRecordUtil
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import fn_runner

from tfrecast.pipelines.launch import flag_scopes
from tfrecast.pipelines.launch.beam_options import list_beam_flags
from tfrecast.transforms import beam_internals
from tfrecast.transforms.beam_internals import Flag, FlagParser, is_length_error, read_record

FOO_RECORD = bytes.fromhex("0300000000000000 b099490e 666f6f 618abefe")


def test_read_record_returns_payloads_then_none():
    stream = io.BytesIO(FOO_RECORD * 2)
    assert [read_record(stream) for _ in range(3)] == [b"foo", b"foo", None]


@pytest.mark.parametrize(("offset", "is_length"), [(8, True), (12, False), (15, False)])
def test_length_crc_error_is_distinguished_from_payload_crc_error(offset, is_length):
    with pytest.raises(ValueError) as caught:
        read_record(io.BytesIO(FOO_RECORD[:offset] + b"\0" + FOO_RECORD[offset + 1 :]))
    assert is_length_error(caught.value) == is_length


def test_flag_parser_records_groups():
    flags = FlagParser().flags
    assert flags["--label"] == flags["--labels"] == Flag("labels", "GoogleCloudOptions", False)
    assert flags["--streaming"] == Flag("streaming", "StandardOptions", True)


def test_scopes_name_only_existing_groups_and_options():
    flags = FlagParser().flags.values()
    assert flag_scopes._SCOPE_BY_GROUP.keys() - {flag.group for flag in flags} <= {"DaskOptions"}
    for prefixes in flag_scopes._SCOPE_OVERRIDES.values():
        for prefix in prefixes:
            assert any(flag.option.startswith(prefix) for flag in flags), prefix


def test_bundle_manager_uses_overridden_thread_pool_names():
    used = set(fn_runner.ParallelBundleManager.process_bundle.__code__.co_names)
    assert {"thread_pool_executor", "shared_unbounded_instance"} <= used


def test_locks_reset_after_fork_exist():
    assert beam_internals.cloudpickle_pickler._pickle_lock
    assert beam_internals.cloudpickle._DYNAMIC_CLASS_TRACKER_LOCK
    assert beam_internals.fn_runner.BundleManager._lock
    assert beam_internals.worker_handlers.WorkerHandler._lock


def test_file_system_options_round_trip():
    previous, options = beam_internals.get_file_system_options(), PipelineOptions([])
    FileSystems.set_options(options)
    assert beam_internals.get_file_system_options() is options
    FileSystems.set_options(previous)


@pytest.mark.parametrize("size", [0, 1, 7, 8, 9, 1000])
def test_crc_hook_matches_beam_crc(size):
    payload, stream = random.Random(size).randbytes(size), io.BytesIO()
    _TFRecordUtil.write_record(stream, payload)
    stream.seek(0)
    assert read_record(stream) == payload


def test_list_beam_flags_includes_all_declared_flags():
    flags = FlagParser().flags.items()
    beam_flags = {name for name, flag in flags if flag.group not in (None, "DaskOptions")}
    assert beam_flags <= list_beam_flags()
