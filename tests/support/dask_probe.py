"""Preloaded into Dask workers: records which worker runs each stage, and kills one on request."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from tfrecast.conversion.commit import CommitOutput
from tfrecast.conversion.reading import ConvertBundles
from tfrecast.conversion.shard_writing import WriteShards


def _instrument_task(run_task, stage_name):
    def run_instrumented_task(stage, task):
        result = run_task(stage, task)
        Path("task-markers", f"{stage_name} {os.getpid()}").touch()
        with suppress(FileNotFoundError):
            # Only one worker can delete the request file.
            Path(f"exit-after-{stage_name}").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    return run_instrumented_task


def dask_setup(worker):
    for stage_class in (ConvertBundles, WriteShards, CommitOutput):
        stage_class.run_task = _instrument_task(stage_class.run_task, stage_class.__name__)
