import os
import signal
import sys
from typing import NamedTuple

import pytest

from support.api import main
from support.datasets import NUMBERED_SCHEMA
from support.interception import use_loop_executor

_LOOPBACK = ("127.0.0.1", "::1", "localhost")


def _refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        address = arguments[1] if event == "socket.connect" else arguments
        if isinstance(address, tuple) and address[0] not in (*_LOOPBACK, None):
            raise OSError(f"tests may only reach loopback, not {address[0]}")


sys.addaudithook(_refuse_other_hosts)
# Google's client reads this once, when Beam imports it, and otherwise queries a metadata server.
os.environ["NO_GCE_CHECK"] = "true"
# A shell starts a background job with SIGINT ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


class CliResult(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capfd):
    """Returns a function that runs the command line in this process."""

    def run_cli(*arguments, **keywords):
        capfd.readouterr()
        code = main(list(map(str, arguments)), **keywords)
        return CliResult(code, *capfd.readouterr())

    return run_cli


@pytest.fixture
def loop_executor(monkeypatch):
    """Runs plans without Beam, whose graph construction dominates the time of small runs."""
    use_loop_executor(monkeypatch)


@pytest.fixture
def schema_file(tmp_path):
    path = tmp_path / "schema.yaml"
    path.write_text(NUMBERED_SCHEMA)
    return path
