import shutil
from functools import partial

import pytest

from support.api import convert
from support.conversions import PARSED_NUMBERED_SCHEMA
from support.datasets import make_records, write_dataset
from support.records import write_tfrecords


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "in", [6, 4])


@pytest.fixture
def output(tmp_path):
    return tmp_path / "site/out"


@pytest.fixture
def meta(tmp_path):
    return tmp_path / "site/out.meta"


@pytest.fixture
def rebuild(cli, data, output, schema_file):
    """Converts `data` to `output` through the CLI. Later flags override earlier ones."""
    return partial(cli, "convert", "--input", data, "--output", output, "--schema", schema_file)


@pytest.fixture
def restore_earlier_output(tmp_path, output):
    """Writes an output with other rows and rejects, and returns a function that restores it."""
    earlier = write_tfrecords(tmp_path / "earlier", [*make_records(range(100, 106)), b"\xff"])
    convert(earlier, output, PARSED_NUMBERED_SCHEMA, num_shards=3, max_rejects=1)
    shutil.copytree(output.parent, tmp_path / "backup")

    def restore_backup():
        shutil.rmtree(output.parent)
        shutil.copytree(tmp_path / "backup", output.parent)

    return restore_backup
