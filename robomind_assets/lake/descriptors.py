"""Paimon's blob and video-frame descriptors, as a custom reader may return them."""

from typing import NamedTuple

from pypaimon.table.row.blob import BlobDescriptorSerde


class Place(NamedTuple):
    """Some bytes of a file: a picture, or an MP4 of which `frame` is wanted. A negative length reaches the end."""

    uri: str
    offset: int
    length: int
    frame: int | None


def parse(data: bytes) -> Place | None:
    """None if the bytes are no descriptor."""
    found = BlobDescriptorSerde.parse_if_serialized(data)
    return found and Place(found.uri, found.offset, found.length, getattr(found, "frame_index", None))
