"""The command line."""

from tfrecast.pipelines.cli.main import main, run

__all__ = ["main", "run"]
