"""TensorFlow and tfrecast read each other's bytes to the same values."""

import random
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from support.codec import is_identical, make_schema
from support.datasets import CORPUS_DATASETS, needs_corpus
from support.records import make_example
from support.schemas import PLAIN_DTYPES, generate_row, generate_schema
from support.wire import encode_field, encode_tensor, encode_varint, generate_integer, generate_text
from tfrecast import DataError, Schema, decode, encode, to_dict, to_example
from tfrecast.kernels.tensor import DTYPE_NAMES, get_dtype_name
from tfrecast.pipelines import convert
from tfrecast.schema.feature import TEXT_DTYPES

tf = pytest.importorskip("tensorflow")

NUMERIC_DTYPES = [dtype for dtype in PLAIN_DTYPES if dtype not in TEXT_DTYPES]
LIST_TYPES = {"int64_list": tf.int64, "float_list": tf.float32}
COMPRESSIONS = {"none": "", "gzip": "GZIP", "zlib": "ZLIB"}


def generate_array(dtype, shape):
    rng = np.random.default_rng(0)
    if dtype == "bool":
        return rng.random(shape) < 0.5
    size = np.empty(shape, dtype).nbytes
    return np.frombuffer(rng.bytes(size), dtype).reshape(shape)


def read_tensor(serialized, dtype, rank):
    schema = make_schema(f"{{dtype: {dtype}, encoding: tensor, shape: {[-1] * rank}}}")
    return to_dict(make_example({"x": serialized}), schema)["x"]


def to_lists(ragged):
    """Equivalent to `to_list`, which is slow with two ragged levels."""
    items = ragged.flat_values.numpy().tolist()
    for splits in reversed(ragged.nested_row_splits):
        items = [items[start:end] for start, end in pairwise(splits.numpy().tolist())]
    return items


def parse_stored_values(records, schema):
    """Returns each column's lists of values, as TensorFlow parses them."""

    def make_specs(is_sequence):
        return {
            feature.key: tf.io.RaggedFeature(LIST_TYPES.get(feature.encoding, tf.string))
            for feature in schema.features
            if feature.is_sequence == is_sequence
        }

    context, lists, _ = tf.io.parse_sequence_example(records, make_specs(False), make_specs(True))
    return {
        feature.name: to_lists((lists if feature.is_sequence else context)[feature.key])
        for feature in schema.features
    }


def unpack_elements(stored, feature):
    """Returns the flat values of one Feature, as TensorFlow unpacks them."""
    if not stored:
        return stored
    dtype = tf.string if feature.is_text else tf.as_dtype(feature.dtype)
    if feature.encoding == "tensor":
        return tf.reshape(tf.io.parse_tensor(stored[0], dtype), [-1]).numpy().tolist()
    if feature.encoding == "raw":
        return np.frombuffer(stored[0], feature.dtype).tolist()
    return stored if feature.is_text else np.array(stored).astype(feature.dtype).tolist()


def flatten_values(value):
    if isinstance(value, list):
        return [element for item in value for element in flatten_values(item)]
    return [] if value is None else [value.encode() if isinstance(value, str) else value]


def test_decode_matches_parse_example():
    rng = random.Random(0)
    generators = {
        "n": lambda: generate_integer(rng),
        "pair": lambda: [generate_text(rng), generate_text(rng)],
        "grid": lambda: [rng.gauss(0, 1) for _ in range(6)],
        "ids": lambda: [generate_integer(rng) for _ in range(rng.randint(1, 20))],
    }
    records = [
        make_example(
            {key: generate() for key, generate in generators.items() if rng.random() < 0.8}
        )
        for _ in range(500)
    ]
    schema = Schema.parse("""
    features:
      n: {dtype: int64, default: -1}
      pair: {dtype: bytes, shape: [2], default: ["", x]}
      grid: {dtype: float32, shape: [2, 3], default: 0.1}
      ids: {dtype: int64, shape: [-1], default: []}
    """)
    make_specs = {
        "n": tf.io.FixedLenFeature([], tf.int64, -1),
        "pair": tf.io.FixedLenFeature([2], tf.string, ["", "x"]),
        "grid": tf.io.FixedLenFeature([2, 3], tf.float32, [[0.1] * 3] * 2),
        "ids": tf.io.RaggedFeature(tf.int64),
    }
    batch = decode(records, schema)
    for serialized in (records, encode(batch, schema)):
        parsed = tf.io.parse_example(serialized, make_specs)
        columns = {key: parsed[key].numpy().tolist() for key in ("n", "pair", "grid")}
        assert columns | {"ids": parsed["ids"].to_list()} == batch.to_pydict()


def test_decode_matches_parse_sequence_example():
    rng = random.Random(0)
    schema = Schema.parse("""
    features: {id: {dtype: int64, shape: [1]}}
    sequence_features: {words: {dtype: bytes, shape: [-1]}, at: {dtype: float32, shape: [2]}}
    """)
    records = []
    for index in range(200):
        steps = range(rng.randrange(4))
        words = [[generate_text(rng) for _ in range(rng.randint(1, 3))] for _ in steps]
        lists = {"words": words, "at": [[rng.random(), rng.random()] for _ in steps]}
        records.append(make_example({"id": index}, lists if index % 5 else {}))
    assert decode(records, schema).to_pydict() == parse_stored_values(records, schema)


@pytest.mark.parametrize("seed", range(15))
def test_tensorflow_parses_records_of_random_schemas(seed):
    rng = random.Random(seed)
    schema = generate_schema(rng)
    batch = pa.RecordBatch.from_pylist(
        [generate_row(rng, schema) for _ in range(8)], schema.arrow_schema
    )
    stored = parse_stored_values(encode(batch, schema), schema)
    for feature in schema.features:
        tf_values, tfrecast_values = stored[feature.name], batch[feature.name].to_pylist()
        if feature.is_sequence:
            tf_values, tfrecast_values = (
                [step for steps in rows for step in steps] for rows in (tf_values, tfrecast_values)
            )
        assert is_identical(
            [unpack_elements(cell, feature) for cell in tf_values],
            list(map(flatten_values, tfrecast_values)),
        )


@pytest.mark.parametrize("shape", [(), (1,), (3, 200), (2, 0)], ids=str)
@pytest.mark.parametrize("dtype", NUMERIC_DTYPES)
def test_tensor_bytes_match_tensorflow(dtype, shape):
    array = np.array(generate_array(dtype, shape))
    # Python's floats do not keep the bits of a NaN.
    array[array != array] = 0
    serialized = tf.io.serialize_tensor(array).numpy()
    for data in (serialized, tf.make_tensor_proto(array).SerializeToString()):
        assert is_identical(read_tensor(data, dtype, len(shape)), array.tolist())
    schema = make_schema(f"{{dtype: {dtype}, encoding: tensor, shape: {[-1] * len(shape)}}}")
    assert to_example({"x": array}, schema) == make_example({"x": serialized})


@pytest.mark.parametrize("list_length", [0, 1, 2])
@pytest.mark.parametrize("dtype", [*NUMERIC_DTYPES, "string"])
def test_short_typed_list_expands_like_parse_tensor(dtype, list_length):
    values = [b"a", b"\xff\0"] if dtype == "string" else generate_array(dtype, (2,)).tolist()
    proto = tf.make_tensor_proto(values[:list_length] or values, dtype, shape=[2, 3])
    for descriptor, _ in proto.ListFields():
        if not list_length and descriptor.name.endswith("_val"):
            proto.ClearField(descriptor.name)
    data = proto.SerializeToString()
    expected = tf.io.parse_tensor(data, dtype).numpy().tolist()
    assert is_identical(read_tensor(data, dtype.replace("string", "bytes"), 2), expected)


@pytest.mark.parametrize("seed", range(3))
def test_string_tensor_content_matches_parse_tensor(seed):
    rng = random.Random(seed)
    for _ in range(30):
        strings = [rng.randbytes(rng.choice([0, 1, 200])) for _ in range(rng.randint(1, 3))]
        sizes = [encode_varint(len(string), rng.choice([0, 0, 0, 3, 5])) for string in strings]
        content = b"".join(sizes + strings)
        content = rng.choice([content, content, content[:-1], content + b"x"])
        data = encode_tensor(tf.string.as_datatype_enum, [len(strings)], encode_field(4, content))
        try:
            expected = tf.io.parse_tensor(data, tf.string).numpy().tolist()
        except tf.errors.InvalidArgumentError:
            with pytest.raises(DataError, match="not the size of its own shape"):
                read_tensor(data, "bytes", 1)
        else:
            assert read_tensor(data, "bytes", 1) == expected


@pytest.mark.parametrize("declared_size", [0, 2])
@pytest.mark.parametrize("dtype", [*NUMERIC_DTYPES, "string"])
def test_list_that_parse_tensor_truncates_is_rejected(dtype, declared_size):
    values = [b"a", b"b", b"c"] if dtype == "string" else generate_array(dtype, (3,)).tolist()
    proto = tf.make_tensor_proto(values, dtype, shape=[4])
    proto.tensor_shape.dim[0].size = declared_size
    assert len(tf.io.parse_tensor(proto.SerializeToString(), dtype)) == declared_size
    with pytest.raises(DataError, match="more values than its own shape"):
        read_tensor(proto.SerializeToString(), dtype, 1)


def assert_not_raw(value, pattern):
    for shape in ([-1], [len(value)]):
        with pytest.raises(DataError, match=pattern):
            to_dict(
                make_example({"x": value}),
                make_schema(f"{{dtype: uint8, encoding: raw, shape: {shape}}}"),
            )


@pytest.mark.parametrize("shape", [(), (0,), (3, 50)], ids=str)
@pytest.mark.parametrize(
    "dtype", [*NUMERIC_DTYPES, "string", "bfloat16", "complex64", "complex128"]
)
def test_serialized_tensor_is_rejected_as_raw(dtype, shape):
    zeros = tf.zeros(shape, dtype)
    pattern = f"dtype: {dtype.replace('string', 'bytes')}, encoding: tensor|{dtype} tensor"
    assert_not_raw(tf.io.serialize_tensor(zeros).numpy(), pattern)
    assert_not_raw(tf.make_tensor_proto(zeros.numpy(), dtype).SerializeToString(), pattern)


def test_dtype_names_match_tensorflow():
    for name, enum_value in (
        tf.make_tensor_proto(0).DESCRIPTOR.fields[0].enum_type.values_by_name.items()
    ):
        if 0 < enum_value.number < 100 and enum_value.number not in DTYPE_NAMES:
            assert f"DT_{get_dtype_name(enum_value.number).upper()}" == name


def test_encoded_image_or_audio_is_rejected_as_raw():
    pixels = generate_array("uint8", (8, 8, 3))
    assert_not_raw(tf.io.encode_png(pixels).numpy(), "found PNG")
    for progressive in (False, True):
        assert_not_raw(tf.io.encode_jpeg(pixels, progressive=progressive).numpy(), "found JPEG")
    assert_not_raw(tf.audio.encode_wav(tf.zeros([9, 1]), 8000).numpy(), "found WAV")


@pytest.mark.parametrize(
    ("options", "dtype"), [("date", "int32"), ("timestamp, unit: ns", "int64")]
)
def test_times_encode_as_integer_tensors(options, dtype):
    schema = make_schema(f"{{dtype: {options}, encoding: tensor, shape: [2]}}")
    serialized = tf.io.serialize_tensor(tf.constant([-1, 2], dtype)).numpy()
    assert to_example({"x": [-1, 2]}, schema) == make_example({"x": serialized})


def test_string_tensor_bytes_match_tensorflow():
    value = [["a", ""], ["é", "b" * 200]]
    schema = make_schema("{dtype: string, encoding: tensor, shape: [2, 2]}")
    assert to_example({"x": value}, schema) == make_example(
        {"x": tf.io.serialize_tensor(value).numpy()}
    )


@pytest.mark.parametrize("dtype", sorted(set(NUMERIC_DTYPES) - {"uint32", "uint64"}))
def test_raw_encoding_matches_decode_raw(dtype):
    content = generate_array(dtype, (100,)).tobytes()
    schema = make_schema(f"{{dtype: {dtype}, encoding: raw, shape: [-1]}}")
    expected = tf.io.decode_raw(content, dtype).numpy().tolist()
    assert is_identical(to_dict(make_example({"x": content}), schema)["x"], expected)


def read_with_tensorflow(paths, compression):
    dataset = tf.data.TFRecordDataset(list(map(str, paths)), compression)
    return [record for batch in dataset.batch(10_000) for record in batch.numpy()]


def read_in_any_compression(path):
    for compression in ("GZIP", "ZLIB", ""):
        try:
            return read_with_tensorflow([path], compression)
        except tf.errors.DataLossError:
            continue
    raise AssertionError(f"TensorFlow cannot read {path}")


@needs_corpus
@pytest.mark.parametrize("dataset", CORPUS_DATASETS, ids=lambda dataset: dataset.name)
def test_tensorflow_reads_same_values_from_input_and_output(dataset, tmp_path):
    schema = Schema.load(dataset / "schema.yaml")
    inputs = sorted((dataset / "data").glob("[!_.]*"))
    expected = parse_stored_values(
        [r for path in inputs for r in read_in_any_compression(path)], schema
    )
    for feature in schema.features:
        if feature.default and not feature.is_sequence:
            default = list(feature.default) * (feature.fixed_count // len(feature.default))
            expected[feature.name] = [values or default for values in expected[feature.name]]
    for compression, tf_compression in COMPRESSIONS.items():
        output = tmp_path / compression
        options = {"format": "tfrecord", "compression": compression, "allow_missing_shards": True}
        # A glob merges splits.
        convert(dataset / "data/[!_.]*", output, schema, num_shards=2, **options)
        records = read_with_tensorflow(sorted(output.glob("part-*")), tf_compression)
        assert parse_stored_values(records, schema) == expected
