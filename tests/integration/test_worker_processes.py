"""The command line's worker processes: they open no port, and none outlives the run."""

import signal

import pytest

from support.datasets import read_files
from support.processes import (
    TFRECAST_COMMAND,
    TIMEOUT_SECONDS,
    check_command,
    filter_messages,
    get_listening_hosts,
    has_exited,
    start_process,
    wait_until,
)


@pytest.mark.parametrize(
    "flags",
    [
        ("--direct_num_workers=2",),
        ("--direct_running_mode=multi_processing", "--direct_num_workers=2"),
        (
            "--direct_running_mode=multi_threading",
            "--runner=SwitchingDirectRunner",
            "--direct_num_workers=2",
        ),
    ],
    ids=["default", "multi_processing", "multi_threading"],
)
def test_local_run_opens_no_port_and_leaves_no_child_process(
    wide_dataset, schema_file, local_output, tmp_path, flags
):
    arguments = "--input", wide_dataset, "--schema", schema_file, "--output", tmp_path / "out"
    hosts, children = [], set()

    def sample_processes():
        children.update(launcher.children())
        hosts.extend(
            host for process in (launcher, *children) for host in get_listening_hosts(process)
        )
        return has_exited(launcher)

    with start_process(
        *TFRECAST_COMMAND, *arguments, "--num_shards=4", *flags, log=tmp_path / "log"
    ) as launcher:
        wait_until(sample_processes)
        assert launcher.wait() == 0
    assert hosts == []
    assert children and all(map(has_exited, children))
    assert read_files(tmp_path / "out") == local_output(wide_dataset, num_shards=4)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_killed_worker_exits_3(wide_dataset, schema_file, tmp_path, signal_number):
    arguments = "--input", wide_dataset, "--schema", schema_file, "--output", tmp_path / "out"
    with start_process(
        *TFRECAST_COMMAND, *arguments, "--direct_num_workers=2", log=tmp_path / "log"
    ) as launcher:
        wait_until(launcher.children)[0].send_signal(signal_number)
        assert launcher.wait(TIMEOUT_SECONDS) == 3
    log = (tmp_path / "log").read_text()
    assert "a worker process was killed" in log
    assert "Traceback" not in log
    assert not (tmp_path / "out" / "_SUCCESS").exists()


def test_spawned_interpreters_print_no_extra_messages(wide_dataset, schema_file, tmp_path):
    (tmp_path / "maps.py").write_text("def same(batch):\n    return batch\n")
    arguments = "--input", wide_dataset, "--schema", schema_file, "--output", tmp_path / "out"
    result = check_command(
        *TFRECAST_COMMAND, *arguments, f"--map={tmp_path}/maps.py:same", "--direct_num_workers=2"
    )
    assert [line.split()[0] for line in filter_messages(result.stderr)] == ["read", "wrote"]
