"""The protobuf record class, in a private descriptor pool to avoid conflicts with TensorFlow."""

from importlib.resources import files

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_pool = descriptor_pool.DescriptorPool()
_compiled = files("tfrecast.codec").joinpath("example.desc").read_bytes()
_pool.Add(descriptor_pb2.FileDescriptorSet.FromString(_compiled).file[0])

SequenceExample = message_factory.GetMessageClass(
    _pool.FindMessageTypeByName("tfrecast.SequenceExample")
)
