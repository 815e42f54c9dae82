import json
import pickle
import re
import subprocess
import sys
from importlib.resources import files

import pytest

from tfrecast import DataError, SchemaError, StorageError, TfrecastError, UsageError, WorkerError
from tfrecast.codec.messages import SequenceExample
from tfrecast.errors import SchemaIssue
from tfrecast.formatting import find_closest, format_size

ERRORS = [
    DataError("expected 1", "declare it", "wrong_shape", "image", "a.gz", 1041, 883210),
    SchemaError("1 mistake", None, (SchemaIssue("s.yaml", 3, "no dtype"),)),
    *(error_type("cause", "hint") for error_type in (UsageError, StorageError, WorkerError)),
]
SCALAR_TYPES = {2: "float", 3: "int64", 9: "string", 12: "bytes"}


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_errors_round_trip_through_pickle_and_json(error):
    json_copy = TfrecastError.from_json(json.loads(json.dumps(error.to_json())))
    for copy in (pickle.loads(pickle.dumps(error)), json_copy):
        assert (type(copy), vars(copy), str(copy)) == (type(error), vars(error), str(error))


def test_data_error_formats_location_message_and_hint():
    assert str(ERRORS[0]) == (
        'a.gz, record 1041 (byte 883210): feature "image"\n  expected 1\n  hint: declare it'
    )


def test_control_characters_in_names_are_escaped():
    assert str(DataError("bad", feature="\x9b2J", file="a\n\x1b")).startswith(
        r'a\n\x1b: feature "\x9b2J"'
    )


def test_format_size_uses_three_significant_digits():
    sizes = {0: "0 B", 999: "999 B", 48_200: "48.2 kB", 999_600: "1 MB", 2e15: "2,000.0 TB"}
    assert {size: format_size(size) for size in sizes} == sizes


@pytest.mark.parametrize("misspelled", ["xmage/label", "image/labex", "Image/Lable"])
def test_find_closest_among_thousands_of_keys(misspelled):
    candidates = [f"{stem}/{index}" for stem in ("image", "text") for index in range(2000)]
    assert find_closest(misspelled, [*candidates, "image/label"]) == "image/label"


def test_core_imports_neither_beam_nor_tensorflow():
    script = "import sys; from tfrecast import *; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "tfrecast.codec.python_values" in loaded
    assert not {"apache_beam", "tensorflow"} & set(loaded)


def _format_field_type(field):
    message = field.message_type
    if message and message.GetOptions().map_entry:
        return "map<{}, {}>".format(*map(_format_field_type, message.fields))
    return "repeated " * field.is_repeated + (message.name if message else SCALAR_TYPES[field.type])


def test_compiled_descriptor_matches_proto_source():
    source = re.sub("//.*", "", files("tfrecast.codec").joinpath("example.proto").read_text())
    declared = {
        block.split()[0]: re.findall(r"\w[\w<>, ]* = \d+", block)
        for block in source.split("message ")[1:]
    }
    assert declared == {
        name: [
            f"{_format_field_type(field)} {field.name} = {field.number}" for field in message.fields
        ]
        for name, message in SequenceExample.DESCRIPTOR.file.message_types_by_name.items()
    }
