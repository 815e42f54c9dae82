"""`python -m tfrecast.pipelines`: schedulers pass flags and no command, which means `convert`."""

from tfrecast.pipelines.cli import run

if __name__ == "__main__":
    run(default_command="convert")
