"""How a compact episode's stored pictures differ from its source's."""

from functools import cached_property, lru_cache

from robomind_assets.model.layout import Camera, ColourOrder, Frozen, Layout

LOSSLESS_FILES = ("png", "tiff")


class CompactSettings(Frozen):
    """`size` is the largest height and width that colour is stored at. Without `depth`, depth is left out."""

    crf: int
    keyframe_interval: int
    size: tuple[int, int] | None
    depth: bool

    def size_of(self, camera: Camera) -> tuple[int, int]:
        """A picture keeps its shape, and is never enlarged. One that is shrunk gets even sides, as exports need."""
        scale = min(self.size[0] / camera.height, self.size[1] / camera.width) if self.size else 1
        if scale >= 1:
            return camera.size
        height, width = (max(2, round(side * scale) // 2 * 2) for side in camera.size)
        return height, width

    def __str__(self) -> str:
        size = f", within {self.size[0]}x{self.size[1]}" if self.size else ""
        depth = "" if self.depth else ", depth left out"
        return f"H.264 at CRF {self.crf}, a keyframe every {self.keyframe_interval} frames{size}{depth}"


class Compaction(Frozen):
    """`encoded` has the key of each camera that is stored as video, and the colour order that it was read in."""

    settings: CompactSettings
    encoded: tuple[tuple[str, ColourOrder], ...]

    @classmethod
    def plan(cls, settings: CompactSettings | None, source: Layout) -> Compaction | None:
        """None if nothing would change. Video is never encoded a second time."""
        if settings is None:
            return None
        stills = [camera for camera in source.colour_cameras if camera.usable and not camera.is_video]
        plan = cls(settings=settings, encoded=tuple((camera.key, camera.colour_order) for camera in stills))
        return None if plan.stored_layout(source).cameras == source.cameras else plan

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(text: str) -> Compaction | None:
        return Compaction.model_validate_json(text) if text else None

    @cached_property
    def text(self) -> str:
        return self.model_dump_json()

    def without(self, camera_key: str) -> Compaction:
        return self.but(encoded=tuple(pair for pair in self.encoded if pair[0] != camera_key))

    def stored_layout(self, source: Layout) -> Layout:
        return _stored_layout(self.text, source.text)

    def is_as_wanted(self, settings: CompactSettings, source: Layout) -> bool:
        """False if the settings have changed since, or the colour order has been corrected."""
        cameras = (camera for camera in self.stored_layout(source).cameras if camera.original)
        return settings == self.settings and all(camera.colour_order == "standard" for camera in cameras)

    def stored_camera(self, source: Camera) -> Camera:
        if source.kind == "depth" and source.encoding in LOSSLESS_FILES:
            return source.but(encoding="packed")
        if (order := dict(self.encoded).get(source.key)) is None:
            return source
        # The video holds what was then taken for true colour. A later correction is applied as it is decoded.
        corrected = source.but(colour_order=order).opposite_order != source.opposite_order
        height, width = self.settings.size_of(source)
        return Camera(
            key=source.key,
            source=source.source,
            kind="colour",
            height=height,
            width=width,
            encoding="video",
            colour_order="rgb" if corrected else "standard",
            original=source,
        )


@lru_cache(maxsize=1024)
def _stored_layout(compaction: str, layout: str) -> Layout:
    plan, source = Compaction.model_validate_json(compaction), Layout.parse(layout)
    kept = (camera for camera in source.cameras if camera.kind == "colour" or plan.settings.depth)
    return source.but(cameras=tuple(map(plan.stored_camera, kept)))
