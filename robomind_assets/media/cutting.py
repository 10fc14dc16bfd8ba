"""Taking an episode's frames out of an MP4 without decoding them, so that they decode without the rest of it."""

from dataclasses import replace

import numpy as np

from robomind_assets.media.mp4 import REENCODE, Mp4, ReadAt, UnsupportedMp4
from robomind_assets.media.track import UNSPECIFIED, Selection, Track
from robomind_assets.media.video import BT601, colour_tags
from robomind_assets.model.layout import Array

MAX_BORROWED_BYTES = 64 * 2**20


def is_one_run(video: Mp4, frames: Array) -> bool:
    """Whether these frames follow one another in the track, with none skipped, hidden or repeated."""
    return bool((np.diff(video.ordinals[frames]) == 1).all())


def cut(video: Mp4, frames: Array, read_at: ReadAt) -> tuple[Track, Array]:
    """The track of rows that show these frames, and the offset and length of each row's payload in the file."""
    if not is_one_run(video, frames):
        return _select(video, video.ordinals[frames])
    whole, first, count = video.track, int(video.ordinals[frames[0]]), len(frames)
    start, stop = whole.needed(first).start, whole.positions(video.ordinals[frames]).max() + 1
    ordinals = whole.ordinals[start:stop] - first
    others = np.flatnonzero((ordinals < 0) | (ordinals >= count)) + start
    if video.lengths[others].sum() > MAX_BORROWED_BYTES:
        raise UnsupportedMp4(f"frame {first} is more than {MAX_BORROWED_BYTES >> 20} MiB past a keyframe. {REENCODE}")
    borrowed = {int(other - start): read_at(int(video.lengths[other]), int(video.offsets[other])) for other in others}
    track = replace(whole, ordinals=ordinals, is_key=whole.is_key[start:stop], borrowed=borrowed)
    return track, video.spans(int(frames[0]), count)


def _select(video: Mp4, shown: Array) -> tuple[Track, Array]:
    """A skipped frame's packet is kept only if a shown one depends on it, in the payload of the next shown packet."""
    whole = video.track
    distinct, first_rows = np.unique(shown, return_index=True)
    own, starts = whole.positions(distinct), whole.first_needed(distinct)
    low, size = starts.min(), own.max() + 2 - starts.min()
    needing = np.cumsum(np.bincount(starts - low, minlength=size) - np.bincount(own + 1 - low, minlength=size))
    kept = np.flatnonzero(needing) + low
    by_position = np.argsort(own)
    rows = first_rows[by_position[own[by_position].searchsorted(kept)]]
    offsets, lengths = video.offsets[kept], video.lengths[kept]
    begins = video.offsets[whole.positions(shown)]
    ends = begins.copy()
    np.minimum.at(begins, rows, offsets)
    np.maximum.at(ends, rows, offsets + lengths)
    follows_gap = np.diff(kept, prepend=kept[0]) > 1
    selection = Selection(
        whole.ordinals[kept] - shown[0], offsets - begins[rows], lengths, follows_gap, shown - shown[0]
    )
    track = replace(whole, ordinals=rows, is_key=whole.is_key[kept], selection=selection)
    return track, np.column_stack([begins, ends - begins])


def without_idle_colour_tags(video: Mp4, read_at: ReadAt) -> Mp4:
    """Most `colr` boxes repeat what the codec's stream says. Dropping those keeps a track equal across muxers."""
    display = video.track.display
    untagged = replace(video.track, display=display._replace(colour_matrix=UNSPECIFIED, full_range=False))
    if display == untagged.display:
        return video

    def packet(position: int) -> bytes:
        return read_at(int(video.lengths[position]), int(video.offsets[position]))

    is_default = display.colour_matrix in BT601 and not display.full_range
    if is_default or colour_tags(video.track, packet) == colour_tags(untagged, packet):
        return replace(video, track=untagged)
    return video
