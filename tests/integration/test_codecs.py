"""Compression interoperability with TensorFlow, Hadoop and Beam."""

import random

import apache_beam as beam
import pytest
from apache_beam.io.filesystem import CompressionTypes
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

from support.conversions import PARSED_PADDED_SCHEMA
from support.records import frame_records, make_example, read_tfrecords, write_tfrecords
from support.spark import spark as spark
from tfrecast.pipelines import convert

tf = pytest.importorskip("tensorflow")

# Some are larger than the writers' buffers of 256 KiB.
RECORD_SIZES = [0, 10, 700_000, *[3000] * 200, 300_000]
RECORDS = [
    make_example({"id": index, "data": random.Random(index).randbytes(size // 2) * 2})
    for index, size in enumerate(RECORD_SIZES)
]


def assert_input_converts(directory, compression):
    """`directory / "in"` must contain a file with all RECORDS, then an empty file."""
    report = convert(directory / "in", directory / "out", PARSED_PADDED_SCHEMA, format="tfrecord")
    assert report["inputs"][0]["compression"] == compression
    assert [file["records"] for file in report["inputs"]] == [len(RECORDS), 0]
    (shard,) = (directory / "out").glob("part-*")
    assert list(map(tf.train.Example.FromString, read_tfrecords(shard))) == list(
        map(tf.train.Example.FromString, RECORDS)
    )


def test_reads_tensorflow_snappy(tmp_path):
    (tmp_path / "in").mkdir()
    for name, records in {"a.snappy": RECORDS, "b.snappy": []}.items():
        dataset = tf.data.Dataset.from_tensor_slices(tf.constant(records, tf.string))
        tf.data.experimental.TFRecordWriter(str(tmp_path / "in" / name), "SNAPPY").write(dataset)
    assert_input_converts(tmp_path, "tensorflow_snappy")


@pytest.mark.parametrize(
    ("codec", "compression"), [("SnappyCodec", "hadoop_snappy"), ("BZip2Codec", "bzip2")]
)
def test_reads_hadoop_codecs(codec, compression, spark, tmp_path):
    (tmp_path / "in").mkdir()
    java = spark.sparkContext._jvm
    codec = getattr(java.org.apache.hadoop.io.compress, codec)()
    codec.setConf(java.org.apache.hadoop.conf.Configuration())
    for name, records in {"a": RECORDS, "b": []}.items():
        path = tmp_path / "in" / (name + codec.getDefaultExtension())
        stream = codec.createOutputStream(java.java.io.FileOutputStream(str(path)))
        for record in records:
            stream.write(frame_records([record]))
        stream.close()
    assert_input_converts(tmp_path, compression)


@pytest.mark.parametrize(
    ("compression", "beam_compression"),
    [("zlib", CompressionTypes.DEFLATE), ("gzip", CompressionTypes.AUTO)],
)
def test_beam_and_tensorflow_read_compressed_output(compression, beam_compression, tmp_path):
    write_tfrecords(tmp_path / "in", RECORDS[:9])
    options = {"format": "tfrecord", "compression": compression, "num_shards": 10}
    convert(tmp_path / "in", tmp_path / "out", PARSED_PADDED_SCHEMA, **options)
    shards = sorted((tmp_path / "out").glob("part-*"))
    expected = [record for shard in shards for record in read_tfrecords(shard)]
    assert len(expected) == 9
    dataset = tf.data.TFRecordDataset(shards, compression_type=compression.upper())
    assert list(dataset.as_numpy_iterator()) == expected
    with beam.Pipeline(FnApiRunner()) as pipeline:
        read = beam.io.ReadFromTFRecord(f"{tmp_path}/out/part-*", compression_type=beam_compression)
        assert_that(pipeline | read, equal_to(expected))
