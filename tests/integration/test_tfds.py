"""Converts datasets that tensorflow-datasets builds, and compares with what it reads."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from support.datasets import CORPUS
from support.records import read_tfrecords
from tfrecast import Schema
from tfrecast.pipelines import convert, infer

pytestmark = pytest.mark.usefixtures("loop_executor")

tf = pytest.importorskip("tensorflow")
tfds = pytest.importorskip("tensorflow_datasets")

MENAGERIE = CORPUS.parent / "cases" / "tfds" / "menagerie"
SPLITS = {"train": range(5), "test": range(5, 7)}
NUMERIC_DTYPES = [
    "bool",
    "int8",
    "uint16",
    "int32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
]


@pytest.fixture(scope="module", autouse=True)
def disabled_gcs_lookup():
    """Otherwise TFDS looks for every dataset on GCS."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        yield


def build_dataset(directory, cases, **options):
    """Builds a dataset. `cases` maps each name to a feature and a function of the row index."""

    class AllFeatures(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"id": np.int64} | {name: feature for name, (feature, _) in cases.items()}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, downloads):
            return {name: self._generate_examples(ids) for name, ids in SPLITS.items()}

        def _generate_examples(self, ids):
            for n in ids:
                yield n, {"id": n} | {name: value(n) for name, (_, value) in cases.items()}

    builder = AllFeatures(data_dir=directory, **options)
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
    builder.download_and_prepare(download_config=config)
    return builder


def generate_array(seed, dtype, *shape):
    rng = np.random.default_rng([seed, *shape])
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if "float" in dtype:
        return rng.normal(size=shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def make_tensor_cases(f):
    def make_case(dtype, shape, encoding):
        def make_value(n):
            return generate_array(
                n, dtype, *(n % 3 + 1 + axis if s is None else s for axis, s in enumerate(shape))
            )

        return f.Tensor(shape=shape, dtype=np.dtype(dtype), encoding=encoding), make_value

    cases = {
        f"{d}_{e}": make_case(d, (2,), e) for d in NUMERIC_DTYPES for e in ("none", "bytes", "zlib")
    }
    for encoding in ("none", "bytes", "zlib"):
        cases[f"scalar_{encoding}"] = make_case("int16", (), encoding)
        cases[f"rows_{encoding}"] = make_case("int16", (None, 2), encoding)
        cases[f"middle_{encoding}"] = make_case("float32", (2, None, 3), encoding)
    for encoding in ("bytes", "zlib"):
        cases[f"free_{encoding}"] = make_case("uint8", (None, None, 2), encoding)
    return cases


def make_other_cases(f):
    def generate_image(n, *shape, dtype="uint8"):
        return generate_array(n, dtype, *shape)

    def make_step(n, s):
        return {
            "is_last": s == n % 3,
            "instruction": f"step {s}",
            "action": generate_array(n + s, "float64", 3),
            "packed": generate_array(n + s, "int32", 2, 2),
            "scan": generate_array(n, "int16", s + 1),
            "observation": {
                "camera": generate_image(n + s, 2, 2, 3),
                "mask": generate_array(n, "bool", s + 1, 2 + s),
                "tags": ["a", "bb", "ccc"][: s + n % 2],
            },
        }

    steps = {
        "is_last": np.bool_,
        "instruction": f.Text(),
        "action": f.Tensor(shape=(3,), dtype=np.float64, encoding="bytes"),
        "packed": f.Tensor(shape=(2, 2), dtype=np.int32, encoding="zlib"),
        "scan": f.Tensor(shape=(None,), dtype=np.int16, encoding="bytes"),
        "observation": {
            "camera": f.Image(shape=(2, 2, 3)),
            "mask": f.Tensor(shape=(None, None), dtype=np.bool_, encoding="zlib"),
            "tags": f.Sequence(f.Text()),
        },
    }
    object_features = {
        "box": f.BBoxFeature(),
        "kind/fine": f.ClassLabel(names=["no", "1e3", "null", "é: #"]),
    }
    return {
        "count": (f.Scalar(np.uint8), lambda n: n),
        "title": (f.Text(), lambda n: "né" * n),
        "pair": (f.Tensor(shape=(2,), dtype=np.str_), lambda n: ["", str(n)]),
        "blob": (f.Tensor(shape=(), dtype=np.object_), lambda n: b"\xff%d" % n),
        "label": (f.ClassLabel(names=["007", "true", "cat"]), lambda n: n % 4 - 1),
        "unnamed": (f.ClassLabel(num_classes=7), lambda n: n),
        "photo": (f.Image(), lambda n: generate_image(n, n + 1, 2, 3)),
        "regions": (
            f.LabeledImage(labels=["sky", "sea"]),
            lambda n: generate_image(n, 2, 2, 1) % 2,
        ),
        "clip": (
            f.Video(shape=(None, 2, 2, 3)),
            lambda n: list(generate_image(n, n % 2 + 1, 2, 2, 3)),
        ),
        "speech": (f.Audio(sample_rate=8000), lambda n: generate_array(n, "int64", n)),
        "stereo": (
            f.Audio(shape=(None, 2), dtype=np.int16),
            lambda n: generate_array(n, "int16", n, 2),
        ),
        "fixed": (f.Translation(["en", "fr"]), lambda n: {"en": f"{n} cats", "fr": f"{n} chats"}),
        "any": (
            f.TranslationVariableLanguages(["de", "en"]),
            lambda n: {"en": ["a", "b"][: n % 2 + 1], "de": "c"},
        ),
        "things": (
            f.Sequence(object_features),
            lambda n: [{"box": f.BBox(0.1, 0.2, 0.5, 1.0), "kind/fine": k} for k in range(n % 4)],
        ),
        "three": (f.Sequence(np.int32, length=3), lambda n: [n, 1, 2]),
        "points": (
            f.Sequence(f.Tensor(shape=(2,), dtype=np.float64, encoding="zlib")),
            lambda n: list(generate_array(n, "float64", n % 3, 2)),
        ),
        "words": (f.Sequence(f.Sequence(f.Text())), lambda n: [["w"] * k for k in range(n)]),
        "deep": (
            f.Sequence(f.Sequence(f.Sequence(f.Tensor(shape=(2,), dtype=np.int8)))),
            lambda n: [[[[n, j]] * j for j in range(k)] for k in range(n)],
        ),
        "tracks": (
            f.Sequence(f.Sequence(f.Tensor(shape=(2,), dtype=np.int16, encoding="bytes"))),
            lambda n: [list(generate_array(n, "int16", k, 2)) for k in range(n)],
        ),
        "steps": (f.Dataset(steps), lambda n: [make_step(n, s) for s in range(n % 3 + 1)]),
    }


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    cases = make_tensor_cases(tfds.features) | make_other_cases(tfds.features)
    return build_dataset(tmp_path_factory.mktemp("tfds"), cases)


def flatten_columns(value, name=""):
    """Returns a Python list or value for each leaf of the TFDS example `value`."""
    if isinstance(value, dict):
        parts = (
            flatten_columns(item, f"{name}/{key}" if name else key) for key, item in value.items()
        )
        return {leaf: item for part in parts for leaf, item in part.items()}
    if isinstance(value, tf.data.Dataset):
        steps = [flatten_columns(step, name) for step in value]
        return {leaf: [step[leaf] for step in steps] for leaf in steps[0]}
    is_ragged = isinstance(value, tf.RaggedTensor)
    return {name: value.to_list() if is_ragged else np.asarray(value.numpy(), object).tolist()}


def to_tfds_value(value, is_image):
    if isinstance(value, list):
        return [to_tfds_value(item, is_image) for item in value]
    if is_image:
        return tf.image.decode_png(value).numpy().tolist()
    return value.encode() if isinstance(value, str) else value


def read_converted_rows(output, split):
    schema = Schema.load(f"{output}.meta/schema.yaml")
    return [
        {f.name: to_tfds_value(row[f.name], f.media == "image") for f in schema.features}
        for row in pq.read_table(output / split).to_pylist()
    ]


def sort_by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


@pytest.fixture(scope="module")
def expected_rows(builder):
    return sort_by_id(map(flatten_columns, builder.as_dataset(split="train+test")))


def test_values_match_tfds(builder, expected_rows, tmp_path):
    assert convert(builder.data_dir, tmp_path / "out")["warnings"] == []
    for split, ids in SPLITS.items():
        assert sort_by_id(read_converted_rows(tmp_path / "out", split)) == [
            expected_rows[n] for n in ids
        ]


def test_tfds_reads_the_tfrecord_output(builder, expected_rows, tmp_path):
    convert(builder.data_dir, tmp_path / "out", format="tfrecord", shuffle_seed=1)
    records = tf.data.TFRecordDataset(list(map(str, tmp_path.glob("out/*/*.tfrecord"))))
    assert (
        sort_by_id(map(flatten_columns, records.map(builder.info.features.deserialize_example)))
        == expected_rows
    )


def test_dtypes_shapes_and_labels_match_tfds(builder):
    declared = {feature.name: feature for feature in infer(builder.data_dir).schema.features}
    tensors = tfds.core.utils.flatten_nest_dict(builder.info.features.get_tensor_info())
    assert declared.keys() == tensors.keys()
    for name, feature in declared.items():
        if feature.dtype != "bytes":
            sizes = tuple(-1 if size is None else size for size in tensors[name].shape)
            assert feature.shape == (-1,) * tensors[name].dataset_lvl + sizes
            assert feature.dtype == tensors[name].tf_dtype.name
    assert list(declared["label"].labels) == builder.info.features["label"].names
    kinds = builder.info.features["things"]["kind/fine"].names
    assert list(declared["things/kind/fine"].labels) == kinds


def test_wrapped_features_json_gives_same_schema(builder, tmp_path):
    directory = shutil.copytree(builder.data_dir, tmp_path / "1.0.0")
    (directory / "features.json").write_text(json.dumps(builder.info.features.to_json()))
    assert infer(directory).schema == infer(builder.data_dir).schema


def test_features_that_tfds_cannot_round_trip_convert(tmp_path):
    f = tfds.features
    variable_tensor = f.Tensor(shape=(None, None), dtype=np.int16, encoding="bytes")
    cases = {
        "maybe": (f.Scalar(np.int32, optional=True), lambda n: n if n % 2 else None),
        "maybe_two": (
            f.Tensor(shape=(2,), dtype=np.float32, optional=True),
            lambda n: None if n % 2 else [n, 0.5],
        ),
        "maybe_text": (f.Text(optional=True), lambda n: str(n) if n % 3 else None),
        "grids": (
            f.Sequence(f.Sequence(variable_tensor)),
            lambda n: [
                [generate_array(n, "int16", k, j + 1).tolist() for j in range(k)] for k in range(n)
            ],
        ),
        "square": (f.Sequence(f.Sequence(np.int64, length=2), length=1), lambda n: [[n, 1]]),
        "episodes": (
            f.Dataset({"steps": f.Dataset(np.int64)}),
            lambda n: [{"steps": range(k)} for k in range(n)],
        ),
    }
    builder = build_dataset(tmp_path / "data", cases)
    convert(builder.data_dir, tmp_path / "out")
    for row in pq.read_table(tmp_path / "out/train").to_pylist():
        n = row.pop("id")
        assert row.pop("episodes/steps") == [list(range(k)) for k in range(n)]
        assert row == {name: value(n) for name, (_, value) in cases.items() if name != "episodes"}

    def read_examples(files):
        return sort_by_id(
            {"id": message.features.feature["id"].int64_list.value[0], "all": message}
            for file in files
            for message in map(tf.train.Example.FromString, read_tfrecords(file))
        )

    convert(builder.data_dir, tmp_path / "again", format="tfrecord")
    original = read_examples(Path(builder.data_dir).glob("*.tfrecord-*"))
    assert read_examples(tmp_path.glob("again/*/*.tfrecord")) == original


def test_encoded_audio_float_images_and_custom_classes(tmp_path):
    class Reversed(tfds.features.Text):
        def encode_example(self, text):
            return text[::-1]

    f = tfds.features
    cases = {
        "song": (f.Audio(file_format="wav", lazy_decode=True), lambda n: io.BytesIO(b"RIFF%d" % n)),
        "depth": (
            f.Image(shape=(1, 2, 1), dtype=np.float32),
            lambda n: generate_array(n, "float32", 1, 2, 1),
        ),
        "own": (Reversed(), lambda n: f"ab{n}"),
    }
    report = convert(build_dataset(tmp_path / "data", cases).data_dir, tmp_path / "out")
    assert [warning for warning in report["warnings"] if "Reversed" in warning]
    media = {f.name: f.media for f in Schema.load(tmp_path / "out.meta/schema.yaml").features}
    assert media == {"id": None, "song": "audio", "depth": None, "own": None}
    for row in pq.read_table(tmp_path / "out/test").to_pylist():
        n = row["id"]
        assert (row["song"], row["own"]) == (b"RIFF%d" % n, f"{n}ba")
        assert np.array_equal(cases["depth"][0].decode_example(row["depth"]), cases["depth"][1](n))


@pytest.mark.skipif(not MENAGERIE.exists(), reason="the shared cases are not here")
def test_shared_tfds_case_matches_tfds(tmp_path):
    convert(MENAGERIE, tmp_path / "out")
    builder = tfds.builder_from_directory(MENAGERIE / "1.0.0")
    for split in ("train", "test"):
        read = map(flatten_columns, builder.as_dataset(split=split))
        assert sort_by_id(read_converted_rows(tmp_path / "out", split)) == sort_by_id(read)
