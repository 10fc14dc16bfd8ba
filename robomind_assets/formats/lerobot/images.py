"""Image features: one encoded picture per row, in the Parquet file or in a file that the row names."""

from collections.abc import Iterator
from functools import lru_cache

import cv2
import numpy as np
import pyarrow as pa

from robomind_assets.dataset.lerobot.info import INFO
from robomind_assets.formats.lerobot.files import Folder
from robomind_assets.formats.lerobot.rows import PICTURE_BATCH, read_rows
from robomind_assets.media import payloads
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Camera, Payload

ENCODINGS = ("png", "jpeg", "tiff")
PNG_GREY_16 = b"\x10\x00"
MILLIMETRES_PER = {"mm": 1, "millimeter": 1, "millimetre": 1, "cm": 10, "centimeter": 10, "centimetre": 10}
MILLIMETRES_PER |= {"m": 1000, "meter": 1000, "metre": 1000}


@lru_cache(maxsize=64)
def describe_images(folder: Folder, name: str, stamp: str, key: str, is_depth: bool, unit: str | None) -> Camera:
    """By the first picture in a file, which stands for all its episodes."""
    with folder.reading(name):
        batches = folder.parquet(name).iter_batches(1, columns=[key], use_threads=False)
        first = next((picture for batch in batches for picture in _pictures(folder, batch[0]) if picture), b"")
    is_depth |= first[:8] == payloads.PNG_START and first[24:26] == PNG_GREY_16
    encoding, height, width = payloads.header(first, "colour")
    if bytes(first[:4]) in payloads.TIFF_STARTS:
        pixels = cv2.imdecode(np.frombuffer(first, np.uint8), cv2.IMREAD_UNCHANGED)
        if pixels is not None:
            encoding, (height, width) = "tiff", pixels.shape[:2]
            is_depth |= pixels.ndim == 2 and pixels.dtype != np.uint8
            unit = unit or ("m" if pixels.dtype.kind == "f" else "mm")
    if encoding not in ENCODINGS:
        raise _no_picture(key, f"the start of {folder / name}")
    camera = Camera(key=key, source=key, kind="colour", height=height, width=width, encoding=encoding)
    if not is_depth:
        return camera
    if (scale := MILLIMETRES_PER.get((unit or "mm").lower().removesuffix("s"))) is None:
        raise BadEpisode(f"{folder / INFO} gives {key} the unknown depth_unit {unit!r}. Write 'm', 'cm' or 'mm'.")
    return camera.but(kind="depth", millimetres_per_unit=scale)


def read_images(folder: Folder, name: str, stamp: str, camera: Camera, rows: range) -> Iterator[Payload | None]:
    batches = read_rows(folder, name, stamp, [camera.source], rows, PICTURE_BATCH)
    for row, data in enumerate((picture for batch in batches for picture in _pictures(folder, batch[0])), rows.start):
        if data is not None and payloads.encoding_of(data, camera) not in ENCODINGS:
            raise _no_picture(camera.key, f"row {row} of {folder / name}")
        yield None if data is None else Payload(data)


def _pictures(folder: Folder, column: pa.Array) -> Iterator[payloads.Bytes | None]:
    parts = [column]
    if pa.types.is_struct(column.type):
        by_name = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
        parts = [by_name[part] for part in ("bytes", "path") if part in by_name]
    for row in range(len(column)):
        value = next((cell for part in parts if (cell := part[row]).is_valid), None)
        if isinstance(value, pa.StringScalar):
            with folder.reading(value.as_py()):
                data = folder.read(value.as_py())
            yield data
        elif isinstance(value, pa.BinaryScalar):
            yield memoryview(value.as_buffer()).cast("B")
        else:
            yield None if value is None else b""


def _no_picture(key: str, where: str) -> BadEpisode:
    return BadEpisode(
        f"{key} holds no PNG, JPEG or TIFF picture at {where}. Convert its pictures to one of those, correct its "
        f"dtype in {INFO} (to 'video' for MP4s, to a number's for arrays), or `ignore` the feature."
    )
