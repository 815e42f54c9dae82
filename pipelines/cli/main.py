"""Runs one command and maps its result to messages and an exit code."""

import contextlib
import gc
import logging
import os
import signal
import sys
import traceback
import warnings
from typing import NoReturn

from tfrecast.errors import TfrecastError, WorkerError
from tfrecast.pipelines.cli.arguments import parse_arguments
from tfrecast.pipelines.cli.output import print_message
from tfrecast.pipelines.launch import worker_config
from tfrecast.pipelines.launch.airflow import is_from_airflow, redirect_stdout

_INTERRUPT_EXIT_CODE = 128 + signal.SIGINT


def main(arguments: list[str], default_command: str | None = None) -> int:
    is_verbose = False
    try:
        invocation = parse_arguments(arguments, default_command)
        is_verbose = invocation.options.verbose
        if is_verbose:
            logging.basicConfig(level=logging.INFO, force=True)
        from tfrecast.pipelines.cli.handlers import dispatch_command

        return dispatch_command(invocation)
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    except KeyboardInterrupt as interrupt:
        print_message("\n".join(["interrupted", *getattr(interrupt, "__notes__", ())]))
        return _INTERRUPT_EXIT_CODE
    except Exception as failure:
        if is_verbose:
            traceback.print_exc()
        hint = "run again with --verbose for a traceback"
        unexpected_error = WorkerError(f"{type(failure).__name__}: {failure}", hint)
        error = failure if isinstance(failure, TfrecastError) else unexpected_error
        print_message("\n".join([f"error: {error}", *getattr(failure, "__notes__", ())]))
        return error.exit_code


def run(default_command: str | None = None) -> NoReturn:
    """The process entry point. Unlike library code, it changes process-wide settings."""
    # Schedulers stop a task with SIGTERM, which should clean up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.root.addHandler(logging.NullHandler())
    warnings.simplefilter("ignore")
    # For spawned interpreters: the resource tracker would warn about the pool's semaphores.
    os.environ.setdefault("PYTHONWARNINGS", "ignore")
    # tfrecast does not use BLAS, whose threads would busy-wait during imports.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Imports create a million long-lived objects, which each garbage collection would traverse.
    gc.set_threshold(200_000, 20, 20)
    worker_config.owns_process = True
    if is_from_airflow(sys.argv[1:]):
        redirect_stdout()
    code = main(sys.argv[1:], default_command)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    # All output is written. A normal exit would join Beam's threads, which can hang.
    os._exit(code)
