"""A conversion in a subprocess whose worker blocks until `unblock_run` is called."""

from contextlib import contextmanager

from support.datasets import NUMBERED_SCHEMA, write_dataset
from support.processes import TFRECAST_COMMAND, has_exited, start_process, wait_until

_MAP_MODULE_TEMPLATE = """\
import pathlib, time

def block_worker(batch):
    pathlib.Path({started!r}).touch()
    while not pathlib.Path({unblock!r}).exists():
        time.sleep(0.05)
    return batch
"""


class BlockedRun:
    def __init__(self, directory):
        self._started_marker, self._unblock_marker, self.log = (
            directory / name for name in ("started", "unblock", "log")
        )
        (directory / "blocking_map.py").write_text(
            _MAP_MODULE_TEMPLATE.format(
                started=str(self._started_marker), unblock=str(self._unblock_marker)
            )
        )
        (directory / "blocked_schema.yaml").write_text(NUMBERED_SCHEMA)
        self.flags = (
            f"--input={write_dataset(directory / 'blocked_input', [3])}",
            f"--schema={directory / 'blocked_schema.yaml'}",
            f"--map={directory / 'blocking_map.py'}:block_worker",
        )

    @contextmanager
    def start_run(self, *flags):
        with start_process(*TFRECAST_COMMAND, *self.flags, *flags, log=self.log) as process:
            try:
                wait_until(lambda: self._started_marker.exists() or has_exited(process))
                assert not has_exited(process), self.log.read_text()
                yield process
            finally:
                self.unblock_run()

    def unblock_run(self):
        self._unblock_marker.touch()
