"""A Dask scheduler and two worker processes, on loopback."""

import json
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

from support.processes import has_exited, start_process, wait_until

_LOOPBACK_FLAGS = ("--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0")
_PROBE_PATH = Path(__file__).with_name("dask_probe.py")


class DaskCluster(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self._directory, self.log = directory, directory / "dask.log"
        self.workers = []

    def _start_process(self, *arguments):
        command = sys.executable, "-m", "dask", *arguments, *_LOOPBACK_FLAGS
        return self.enter_context(start_process(*command, log=self.log, cwd=self._directory))

    def reset_cluster(self):
        """Clears the task markers and starts any process that is not running."""
        from distributed import Client

        shutil.rmtree(self._directory / "task-markers", ignore_errors=True)
        (self._directory / "task-markers").mkdir()
        scheduler_file = self._directory / "scheduler.json"
        if not scheduler_file.exists():
            self.scheduler = self._start_process(
                "scheduler", "--port=0", f"--scheduler-file={scheduler_file}"
            )
            wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        self.address = json.loads(scheduler_file.read_text())["address"]
        self.workers = [worker for worker in self.workers if not has_exited(worker)]
        while len(self.workers) < 2:
            options = (
                "--nthreads=1",
                "--no-nanny",
                f"--preload={_PROBE_PATH}",
                "--local-directory=.",
            )
            self.workers.append(self._start_process("worker", self.address, *options))
        with Client(self.address, set_as_default=False) as client:
            wait_until(lambda: len(client.nthreads()) == 2)

    @property
    def flags(self):
        return "--runner", "DaskRunner", "--dask_client_address", self.address

    def kill_worker_after(self, stage_name):
        (self._directory / f"exit-after-{stage_name}").touch()

    def get_worker_pids(self, stage_name):
        return {
            int(path.name.split()[1])
            for path in self._directory.glob(f"task-markers/{stage_name} *")
        }
