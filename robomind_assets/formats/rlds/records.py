"""TFRecord files, whose records are `tf.train.Example`s.

The `tfrecord` package is not used: importing it loads torch into every worker, and it verifies no checksum.
"""

import struct
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from robomind_assets import storage
from robomind_assets.formats.arrays.errors import COPY_AGAIN
from robomind_assets.model.errors import BadEpisode

HEADER, CRC_BYTES = struct.Struct("<QI"), 4
# Each message's fields, numbered from 1: the name, the type, and whether it repeats.
EXAMPLE = {
    "BytesList": [("value", "bytes", True)],
    "FloatList": [("value", "float", True)],
    "Int64List": [("value", "int64", True)],
    "Feature": [
        ("bytes_list", "BytesList", False),
        ("float_list", "FloatList", False),
        ("int64_list", "Int64List", False),
    ],
    "Entry": [("key", "string", False), ("value", "Feature", False)],
    "Features": [("feature", "Entry", True)],
    "Example": [("features", "Features", False)],
}


def places(path: str, options: storage.Options) -> Iterator[tuple[int, int]]:
    """The offset and length of each whole record. Raises `BadEpisode` where the file goes wrong."""
    with storage.open_file(path, options) as file:
        offset, size = 0, file.size()
        if not size:
            raise BadEpisode(f"The file is empty. {COPY_AGAIN}")
        while offset < size:
            length = _length(file.read_at(HEADER.size, offset), offset)
            if offset + HEADER.size + length + CRC_BYTES > size:
                raise BadEpisode(f"The file is cut short, and its episodes from this one on are lost. {COPY_AGAIN}")
            yield offset, length
            offset += HEADER.size + length + CRC_BYTES


def read(path: str, offset: int, options: storage.Options) -> Mapping[str, Any]:
    """The `Feature`s of the record at an offset, by their names."""
    with storage.open_file(path, options) as file:
        length = _length(file.read_at(HEADER.size, offset), offset)
        data = file.read_at(length, offset + HEADER.size)
        if _masked_crc(data).to_bytes(CRC_BYTES, "little") != file.read_at(CRC_BYTES, offset + HEADER.size + length):
            raise BadEpisode(f"The record at byte {offset:,} of {path} fails its checksum. {COPY_AGAIN}")
    return {entry.key: entry.value for entry in _example_type().FromString(data).features.feature}


def _length(header: bytes, offset: int) -> int:
    if len(header) < HEADER.size or HEADER.unpack(header)[1] != _masked_crc(header[:8]):
        raise BadEpisode(f"The file is cut short, damaged or not a TFRecord file at byte {offset:,}. {COPY_AGAIN}")
    return int(HEADER.unpack(header)[0])


def _masked_crc(data: bytes) -> int:
    crc = int(google_crc32c.value(data))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


@cache
def _example_type() -> Any:
    file, pool = (
        descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3"),
        descriptor_pool.DescriptorPool(),
    )
    for name, fields in EXAMPLE.items():
        message = file.message_type.add(name=name)
        for number, (field, kind, repeats) in enumerate(fields, 1):
            typed = {"type": "TYPE_MESSAGE", "type_name": kind} if kind in EXAMPLE else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(
                name=field, number=number, label="LABEL_REPEATED" if repeats else "LABEL_OPTIONAL", **typed
            )
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
