"""Optional features that no record has: a misspelled key fails, any other logs a warning."""

import pytest

from support.conversions import convert_in_bundles
from support.records import make_example, write_tfrecords
from tfrecast import DataError, Schema
from tfrecast.pipelines import convert, read, validate

pytestmark = pytest.mark.usefixtures("loop_executor")


def make_schema(key, option="default: 0", ignore='"*"'):
    return Schema.parse(
        f"features: {{id: int64, {key}: {{dtype: int64, {option}}}}}\nignore: [{ignore}]"
    )


def write_input(tmp_path, key):
    return write_tfrecords(tmp_path / "in", [make_example({"id": n, key: 5}) for n in range(3)])


@pytest.mark.parametrize("option", ["default: 0", "nullable: true"])
@pytest.mark.parametrize(
    ("declared", "stored"),
    [
        ("lable", "label"),
        ("labels", "label"),
        ("adress", "address"),
        ("pryce", "price"),
        ("userId", "user_id"),
        ("image_width", "image/width"),
        ("Y", "y"),
        ("aeg", "age"),
    ],
)
def test_similar_key_ignored_by_wildcard_fails(declared, stored, option, tmp_path):
    data, schema = write_input(tmp_path, stored), make_schema(declared, option)
    with pytest.raises(DataError, match=f'drops the similar "{stored}"') as raised:
        convert(data, tmp_path / "out", schema)
    assert (raised.value.reason, raised.value.feature) == ("misspelt_key", declared)
    assert not (tmp_path / "out").exists()
    assert validate(data, schema)["error"]["reason"] == "misspelt_key"
    with pytest.raises(DataError, match="no record has the key"):
        read(data, schema).read_all()


def test_feature_list_declared_as_feature_fails(tmp_path):
    data = write_tfrecords(tmp_path / "in", [make_example({"id": 1}, {"steps": [1]})])
    with pytest.raises(DataError, match="under `sequence_features:`"):
        convert(data, tmp_path / "out", make_schema("steps"))


@pytest.mark.parametrize(
    ("declared", "stored", "ignore"),
    [
        ("price", "stars", '"*"'),
        ("f12", "f13", '"*"'),
        ("day_10", "day_1", '"*"'),
        ("x", "y", '"*"'),
        ("lable", "label", 'label, "*"'),
    ],
)
def test_absent_key_without_similar_key_logs_warning(
    declared, stored, ignore, tmp_path, cli, caplog
):
    data, schema = write_input(tmp_path, stored), make_schema(declared, ignore=ignore)
    assert convert(data, tmp_path / "out", schema)["never_present"] == [declared]
    assert f'no record has "{declared}"' in caplog.text
    args = "--input", data, "--schema", tmp_path / "out.meta/schema.yaml"
    for result in (cli("validate", *args), cli("convert", *args, "--output", tmp_path / "again")):
        assert (result.code, f'warning: no record has "{declared}"' in result.err) == (0, True)


def test_key_present_in_any_bundle_is_not_reported(tmp_path):
    records = [make_example({"id": n, "label": 1}) for n in range(900)] + [
        make_example({"id": 0, "lable": 1})
    ]
    data = write_tfrecords(tmp_path / "in", records)
    report = convert_in_bundles(data, tmp_path / "out", make_schema("lable"))
    assert (len(report["shards"]) > 1, report["warnings"]) == (True, [])
