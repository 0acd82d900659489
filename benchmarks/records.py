"""TFRecord files and `tf.train.Example`, without TensorFlow and without the reader that is being measured."""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "FloatList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Int64List" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature"
  field { name: "float_list" number: 2 type: TYPE_MESSAGE type_name: ".FloatList" }
  field { name: "int64_list" number: 3 type: TYPE_MESSAGE type_name: ".Int64List" }
}
message_type {
  name: "Features"
  field {
    name: "feature" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".Features.FeatureEntry"
  }
  nested_type {
    name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Feature" }
  }
}
message_type {
  name: "Example"
  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".Features" }
}
"""
Example = message_factory.GetMessages(
    [text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())], descriptor_pool.DescriptorPool()
)["Example"]


def write_records(path: Path, records: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        for record in records:
            length = struct.pack("<Q", len(record))
            file.write(length + _checksum(length) + record + _checksum(record))


def read_records(path: str) -> Iterator[bytes]:
    data, start = Path(path).read_bytes(), 0
    while start < len(data):
        stop = start + 12 + struct.unpack_from("<Q", data, start)[0]
        record = data[start + 12 : stop]
        assert _checksum(record) == data[stop : stop + 4]
        yield record
        start = stop + 4


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
