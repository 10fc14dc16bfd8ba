"""Turning one episode's picture streams into compact ones, as they pass from their source to a blob file."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import cv2
import numpy as np

from robomind_assets.execution.engines import extend_deadline
from robomind_assets.lake.write import staging
from robomind_assets.media import payloads
from robomind_assets.media.compact_video import LONGEST_SIDE, CompactEncoder
from robomind_assets.media.payloads import Bytes
from robomind_assets.model.compaction import LOSSLESS_FILES, Compaction
from robomind_assets.model.layout import Array, Camera, Episode, Layout, Payload, PictureStream
from robomind_assets.model.records import LedgerRow
from robomind_assets.quality.originals import Originals, psnr

FRAMES_PER_DEADLINE = 1024


class NotEncodable(Exception):
    """A picture is missing, does not decode or is too large for H.264, so the camera is stored as it is."""

    def __init__(self, camera_key: str) -> None:
        super().__init__(camera_key)
        self.camera_key = camera_key


class Compactor:
    """Write `layout` and `streams()`; what was seen of the originals is known once they have been consumed."""

    def __init__(
        self, plan: Compaction, source: Layout, streams: Mapping[str, PictureStream], frame_count: int
    ) -> None:
        self._plan, self._source, self._streams, self._frame_count = plan, source, streams, frame_count
        self.layout = plan.stored_layout(source)
        self._spans: dict[str, list[tuple[int, int, int]]] = {}
        self._brightness: dict[str, Array] = {}
        self._squared_errors: list[float] = []

    def streams(self) -> dict[str, PictureStream]:
        return {camera.key: self._stream(camera) for camera in self.layout.cameras}

    def source_digest(self, episode: Episode) -> str:
        """The one that a copy would have, so that the source is recognised. Depth that is left out is read for it."""
        for camera in self._source.cameras:
            if camera.key not in self._spans:
                self._spans[camera.key] = list(map(staging.span_of, self._streams[camera.key].payloads))
        return staging.content_digest(self._source, episode, list(map(self._spans_of, self._source.cameras)), False)

    def originals(self, black_level: float) -> Originals:
        spans = {camera.key: self._spans_of(camera) for camera in self._source.colour_cameras}
        return Originals.measure(spans, self._brightness, black_level, psnr(self._squared_errors))

    def recorded(self, entry: LedgerRow, black_level: float) -> LedgerRow:
        return replace(entry, compaction=self._plan.text, originals=self.originals(black_level).text)

    def _spans_of(self, camera: Camera) -> Array:
        return np.array(self._spans[camera.key], np.int64).reshape(-1, 3)

    def _stream(self, camera: Camera) -> PictureStream:
        stream = self._streams[camera.key]
        if camera.original and max(camera.size) > LONGEST_SIDE:
            return PictureStream(stream.file, _refused(camera))
        if camera.original:
            encoder = CompactEncoder(camera, self._frame_count, self._plan.settings)
            return PictureStream(stream.file, self._packets(camera, encoder), encoder.track.to_bytes())
        if camera.kind == "depth" and not camera.is_video:
            packed = (payload and Payload(packed_depth(payload.data, camera)) for payload in self._read(camera))
            return replace(stream, payloads=packed)
        return replace(stream, payloads=self._read(camera))

    def _read(self, camera: Camera) -> Iterator[Payload | None]:
        spans = self._spans[camera.key] = []
        for payload in self._streams[camera.key].payloads:
            if len(spans) % FRAMES_PER_DEADLINE == 0:
                extend_deadline()
            spans.append(staging.span_of(payload))
            yield payload

    def _packets(self, camera: Camera, encoder: CompactEncoder) -> Iterator[Payload]:
        for payload in self._read(camera):
            if payload is None:
                raise NotEncodable(camera.key)
            try:
                packet = encoder.encode(payload.data)
            except ValueError as error:
                raise NotEncodable(camera.key) from error
            yield Payload(packet)
        self._brightness[camera.key] = np.array(encoder.brightness)
        self._squared_errors += encoder.squared_errors


def _refused(camera: Camera) -> Iterator[Payload]:
    """Fails only when it is read, which is where writers expect `NotEncodable`."""
    yield from ()
    raise NotEncodable(camera.key)


def packed_depth(data: Bytes, camera: Camera) -> Bytes:
    """PNG or TIFF of one integer channel becomes Zstandard. Any other depth, or a damaged picture, keeps its bytes."""
    if payloads.encoding_of(data, camera) in LOSSLESS_FILES and camera.pixel_dtype is None:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
        if pixels is not None and pixels.ndim == 2 and pixels.dtype in (np.uint8, np.uint16):
            return payloads.pack_depth(pixels)
    return data
