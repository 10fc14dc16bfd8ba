"""Episodes that have been taken from an archive, and wait for their index and their commit.

An archive is read once, before its episodes have keys. So their pictures go straight into blob files of `frames`, and
the rest into a note in `DATASET.db/unpacked/`. Both can be deleted: the archive is then read again.
"""

import io
import json
import zipfile
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from robomind_assets import storage
from robomind_assets.lake.paimon import Table, WrittenBlob
from robomind_assets.lake.write.staging import CopiedPictures
from robomind_assets.model.compaction import Compaction, CompactSettings
from robomind_assets.model.layout import Episode, Layout, PictureStream, digest
from robomind_assets.model.records import RawFile
from robomind_assets.storage import disk

FOLDER = "unpacked"
NOTE = ".npz"
COMPACT_FIELDS = ("compaction", "originals")


@dataclass(frozen=True)
class Unpacked:
    """A member's description and, unless it is rejected or already stored, its episode.

    `compaction` and `originals` are as the ledger will have them.
    """

    raw: RawFile
    archive_fingerprint: str
    checksum: int
    episode: Episode | None = None
    compaction: str = ""
    originals: str = ""

    def stored_layout(self, source: Layout) -> Layout:
        return plan.stored_layout(source) if (plan := Compaction.parse(self.compaction)) else source

    def is_compacted_with(self, settings: CompactSettings | None) -> bool:
        plan = Compaction.parse(self.compaction)
        return (plan and plan.settings) == settings

    @property
    def blobs(self) -> list[WrittenBlob]:
        streams = self.episode.pictures.values() if self.episode else ()
        return [stream.payloads.blob for stream in streams if isinstance(stream.payloads, CopiedPictures)]


class Notes:
    """The notes of one dataset. It pickles."""

    def __init__(self, frames: Table) -> None:
        self._frames, self.folder = frames, f"{frames.path.rpartition('/')[0]}/{FOLDER}"

    def name(self, raw: RawFile) -> str:
        return digest(raw.path, raw.fingerprint) + NOTE

    def write(self, name: str, content: bytes) -> None:
        if not storage.is_remote(self.folder):
            Path(self.folder).mkdir(exist_ok=True)
        storage.write_bytes(f"{self.folder}/{name}", content)

    def save(self, unpacked: Unpacked) -> None:
        """The pictures are synced first, so a note that reads back never names a torn file."""
        episode = unpacked.episode or Episode({}, {}, {})
        arrays: dict[str, Any] = {name: getattr(unpacked, name) for name in COMPACT_FIELDS if unpacked.compaction}
        for kind, values in (("signal", episode.signals), ("array", episode.arrays)):
            arrays |= {f"{kind}{number}": array for number, array in enumerate(values.values())}
        for number, stream in enumerate(episode.pictures.values()):
            assert isinstance(stream.payloads, CopiedPictures)
            arrays[f"pictures{number}"] = np.column_stack([stream.payloads.spans, stream.payloads.checksums])
            if stream.track:
                arrays[f"track{number}"] = np.frombuffer(stream.track, np.uint8)
        for blob in unpacked.blobs if not storage.is_remote(self.folder) else ():
            disk.sync(Path(blob.path(self._frames)))
        facts = [
            vars(unpacked.raw),
            unpacked.archive_fingerprint,
            unpacked.checksum,
            unpacked.episode and unpacked.blobs,
        ]
        np.savez(content := io.BytesIO(), facts=json.dumps(facts), **arrays)
        self.write(self.name(unpacked.raw), content.getvalue())

    def load(self, raw: RawFile) -> Unpacked | None:
        """None if there is no note, or `gc` has removed its pictures."""
        try:
            with np.load(io.BytesIO(storage.read_bytes(f"{self.folder}/{self.name(raw)}"))) as opened:
                arrays = dict(opened)
        except FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile:
            return None
        row, fingerprint, checksum, written = json.loads(arrays["facts"].item())
        if written is None:
            return Unpacked(RawFile(**row), fingerprint, checksum)
        compact = {name: arrays[name].item() for name in COMPACT_FIELDS if name in arrays}
        unpacked = Unpacked(RawFile(**row), fingerprint, checksum, **compact)
        layout = unpacked.stored_layout(Layout.parse(row["source_layout"]))
        blobs = [WrittenBlob(*blob) for blob in written]
        if any(storage.info(blob.path(self._frames)).size != blob.size for blob in blobs):
            return None
        pictures = {}
        for number, (camera, blob) in enumerate(zip(layout.cameras, blobs, strict=True)):
            spans, track = arrays[f"pictures{number}"], bytes(arrays.get(f"track{number}", b""))
            copied = CopiedPictures(blob, spans[:, :3].copy(), spans[:, 3])
            pictures[camera.key] = PictureStream(raw.path, copied, track)
        episode = Episode(
            {signal.name: arrays[f"signal{number}"] for number, signal in enumerate(layout.signals)},
            {array.name: arrays[f"array{number}"] for number, array in enumerate(layout.arrays)},
            pictures,
        )
        return replace(unpacked, episode=episode)

    def discard(self, unpacked: Unpacked) -> None:
        """Remove a note with its pictures, which must not have been committed."""
        for path in (f"{self.folder}/{self.name(unpacked.raw)}", *(blob.path(self._frames) for blob in unpacked.blobs)):
            with suppress(FileNotFoundError):
                storage.delete(path)

    def keep_only(self, waiting: Collection[RawFile]) -> None:
        """Remove the other notes. Their pictures are committed, or else left for `gc`."""
        kept = set(map(self.name, waiting))
        for name in storage.children(self.folder):
            if name.endswith(NOTE) and name not in kept:
                storage.delete(f"{self.folder}/{name}")
