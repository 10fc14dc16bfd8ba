"""Decoding messages with `rosbags`, and taking their numbers or their pixels."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from rosbags.typesys import Stores, get_types_from_idl, get_types_from_msg, get_typestore

from robomind_assets.formats.ros.containers import Topic
from robomind_assets.media import payloads
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Array

JOINT_STATE, TRAJECTORY = "sensor_msgs/msg/JointState", "trajectory_msgs/msg/JointTrajectory"
IMAGE, COMPRESSED_IMAGE, TEXT = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage", "std_msgs/msg/String"
# Cameras that are not read: Foxglove's, and the video of image_transport's plugins.
OTHER_PICTURES = re.compile(r"foxglove.*[./](Compressed|Raw)(Image|Video)|.*/FFMPEGPacket|theora_image_transport/.*")
ENCODINGS = ("ros1", "cdr")
# In both encodings, a header's stamp follows the first four bytes.
STAMP_BYTES = 12
# By an Image's encoding: the type of a sample, the number of channels, and which of them are red, green and blue.
PIXELS: dict[str, tuple[str, int, slice]] = {
    "rgb8": ("u1", 3, slice(3)),
    "rgba8": ("u1", 4, slice(3)),
    "bgr8": ("u1", 3, slice(2, None, -1)),
    "bgra8": ("u1", 4, slice(2, None, -1)),
    "mono8": ("u1", 1, slice(1)),
    "8UC1": ("u1", 1, slice(1)),
    "mono16": ("u2", 1, slice(1)),
    "16UC1": ("u2", 1, slice(1)),
    "32FC1": ("f4", 1, slice(1)),
}
DEPTH_ENCODINGS = ("16UC1", "32FC1", "mono16")
# compressed_depth_image_transport puts this many bytes before its PNG.
DEPTH_HEADER = 12


@lru_cache(maxsize=256)
def decoder(type: str, encoding: str, definition: str) -> Callable[[bytes], Any]:
    """By the definition in the bag, or else by that of ROS 2 Humble, the last whose bags had none."""
    if definition:
        store = get_typestore(Stores.EMPTY)
        types: dict[str, Any] = {}
        if idl := re.split(r"^={80}\nIDL: .*\n", definition, flags=re.MULTILINE)[1:]:
            for part in idl:
                types |= get_types_from_idl(part)
        else:
            types = get_types_from_msg(definition, type)
        store.register(types)
    else:
        store = get_typestore(Stores.ROS2_HUMBLE)
    if encoding not in ENCODINGS or type not in store.types:
        why = "its definition is not in the bag" if encoding in ENCODINGS else f"it is encoded as {encoding!r}"
        raise BadEpisode(f"{type} cannot be read, since {why}. Leave its topic out in robomind.toml.")
    deserialize = store.deserialize_ros1 if encoding == "ros1" else store.deserialize_cdr
    return lambda data: deserialize(data, type)


def decode(topic: Topic, data: bytes) -> Any:
    if topic.encoding == "cdr" and data[:1] == b"\x28":
        raise BadEpisode("Each message is compressed by itself. Undo that with `ros2 bag convert`.")
    return decoder(topic.type, topic.encoding, topic.definition)(data)


def stamps(topic: Topic, starts: bytearray) -> Array:
    """In nanoseconds, from the first `STAMP_BYTES` of each of some messages that begin with a header."""
    words = np.frombuffer(starts, "<i4").reshape(-1, 3)
    is_big_endian = (words[:, :1] & 0x100 == 0) & (topic.encoding == "cdr")
    seconds, nanoseconds = np.where(is_big_endian, words[:, 1:].byteswap(), words[:, 1:]).T
    return np.asarray(seconds.astype(np.int64) * 10**9 + nanoseconds.astype(np.uint32))


def has_header(message: Any) -> bool:
    first = getattr(message, dataclasses.fields(message)[0].name)
    return bool(getattr(first, "__msgtype__", "") == "std_msgs/msg/Header")


def numbers(topic: Topic, message: Any) -> Iterator[tuple[str, tuple[str, ...], Array]]:
    """Each of the message's signals: what follows the topic in its name, its components' names and their values."""
    if topic.type == JOINT_STATE:
        names = tuple(message.name)
        for suffix, values in (("", message.position), ("/velocity", message.velocity), ("/effort", message.effort)):
            if len(values) and len(values) == len(names or values):
                yield suffix, names or _numbered("joint", len(values)), values
    elif topic.type == TRAJECTORY:
        if len(message.points) > 1:
            raise BadEpisode(
                f"{topic.name} holds planned trajectories, not one command at a time. Set `action` in robomind.toml "
                'to the topic of the controller\'s reference, or to "next_state".'
            )
        if message.points and len(message.points[0].positions) == len(message.joint_names) > 0:
            yield "", tuple(message.joint_names), message.points[0].positions
    elif leaves := dict(_leaves("", message)):
        yield "", tuple(leaves), np.array(list(leaves.values()), np.float64)


def _numbered(name: str, count: int) -> tuple[str, ...]:
    return tuple(f"{name}_{i}" for i in range(count))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, int | float):
        yield name, value
    elif isinstance(value, np.ndarray):
        yield from zip(_numbered(name, len(value)), value.tolist(), strict=True)
    elif isinstance(value, list):
        for number, item in enumerate(value):
            yield from _leaves(f"{name}_{number}", item)
    elif dataclasses.is_dataclass(value):
        for field in vars(value):
            if field not in ("header", "layout") and not field.endswith("covariance"):
                yield from _leaves(f"{name}.{field}" if name else field, getattr(value, field))


def is_depth(topic: Topic, message: Any) -> bool:
    return str(message.encoding if topic.type == IMAGE else message.format).startswith(DEPTH_ENCODINGS)


def is_swapped(topic: Topic, message: Any) -> bool:
    """Whether the publisher handed RGB to OpenCV's encoder."""
    return topic.type == COMPRESSED_IMAGE and "compressed rgb" in message.format


def picture(topic: Topic, message: Any) -> Array | memoryview:
    if topic.type == COMPRESSED_IMAGE:
        if message.format.startswith("32FC1"):
            raise _unreadable_pictures(topic, message.format)
        return without_depth_header(message.data.data)
    if message.encoding not in PIXELS:
        raise _unreadable_pictures(topic, message.encoding)
    kind, channels, order = PIXELS[message.encoding]
    dtype = np.dtype(kind).newbyteorder(">" if message.is_bigendian else "<")
    rows = message.data.reshape(message.height, message.step)[:, : message.width * channels * dtype.itemsize]
    pixels: Array = rows.view(dtype).reshape(message.height, message.width, channels)[..., order]
    return pixels.astype(kind, copy=False)


def without_depth_header(data: memoryview) -> memoryview:
    return data[DEPTH_HEADER:] if data[DEPTH_HEADER : DEPTH_HEADER + 8] == payloads.PNG_START else data


def _unreadable_pictures(topic: Topic, encoding: str) -> BadEpisode:
    return BadEpisode(
        f"{topic.name} holds pictures as {encoding!r}, which is not read. Record it as rgb8, bgr8, 16UC1, JPEG or "
        "PNG, or `ignore` it in robomind.toml."
    )
