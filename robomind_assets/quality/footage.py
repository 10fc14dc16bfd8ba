"""Telling whether two episodes show the same footage, however each was trimmed, scaled or encoded.

Takes of one task look alike to any model. But only copies change in the same places at every frame, so this
correlates the changes between frames of small grey thumbnails, at every shift in time.
"""

from typing import NamedTuple

import numpy as np

from robomind_assets.model.layout import Array

# Pictures are decoded at this size, and summed over blocks and channels, which keeps fractions of a grey level.
DECODED_SIZE, BLOCK = (48, 64), 4
CELLS = DECODED_SIZE[0] * DECODED_SIZE[1] // BLOCK**2
STEP = 2
# The length, in grey levels, of a change that noise and compression could make.
NOISE = 10
PEAKS = 4
MIN_SHARED = 0.5
MIN_MOVING_FRAMES = 8
# On robot footage, copies at JPEG quality 30 or H.264 CRF 35 score over 0.9, and other scenes under 0.15.
MIN_CORRELATION = 0.85


class Overlap(NamedTuple):
    """Frames `start` to `start + length` of one episode are those from `other_start` of the other."""

    start: int
    other_start: int
    length: int
    correlation: float


def thumbnail(rgb: Array) -> Array:
    blocks = rgb.reshape(DECODED_SIZE[0] // BLOCK, BLOCK, -1, BLOCK * 3)
    return np.asarray(blocks.sum(axis=(1, 3), dtype=np.int16).ravel())


def changes(thumbnails: Array) -> Array:
    """Of about unit length where something moves, so that no single frame decides."""
    grey = thumbnails.astype(np.float32) / (3 * BLOCK**2)
    moved = grey[STEP:] - grey[:-STEP]
    moved -= moved.mean(axis=1, keepdims=True)  # Flickering lamps are alike in every take.
    return np.asarray(moved / np.sqrt(np.square(moved).sum(axis=1, keepdims=True) + NOISE**2))


def peaks(thumbnails: Array) -> Array:
    """The largest changes, a few frames apart. A copy has some of them too, wherever it was trimmed."""
    changed, found = changes(thumbnails), np.zeros((PEAKS, CELLS), np.float32)
    sizes = np.square(changed).sum(axis=1)
    for peak in found[: len(changed)]:
        frame = int(sizes.argmax())
        peak[:] = changed[frame]
        sizes[max(0, frame - MIN_MOVING_FRAMES) : frame + MIN_MOVING_FRAMES] = 0
    return found


def likeness_of_peaks(some: Array, others: Array) -> Array:
    """For each pair of episodes, how alike their two most alike `peaks` are."""
    products = some.reshape(-1, CELLS) @ others.reshape(-1, CELLS).T
    return np.asarray(products.reshape(len(some), PEAKS, -1).max(axis=1).reshape(len(some), -1, PEAKS).max(axis=2))


def best_overlap(one: Array, other: Array) -> Overlap | None:
    """The shift at which two episodes' `changes` agree best. None if they share too little movement at any."""
    if min(len(one), len(other)) < MIN_MOVING_FRAMES:
        return None
    size = 1 << (len(one) + len(other)).bit_length()
    spectrum = (np.fft.rfft(one.T, size) * np.fft.rfft(other.T, size).conj()).sum(axis=0)
    shifts = np.arange(1 - len(other), len(one))
    starts, other_starts = np.maximum(shifts, 0), np.maximum(-shifts, 0)
    lengths = np.minimum(len(one) - starts, len(other) - other_starts)
    moving = np.sqrt(_energy(one, starts, lengths) * _energy(other, other_starts, lengths))
    possible = (lengths >= MIN_SHARED * min(len(one), len(other))) & (moving >= MIN_MOVING_FRAMES)
    if not possible.any():
        return None
    correlations = np.fft.irfft(spectrum, size)[shifts] / np.maximum(moving, MIN_MOVING_FRAMES)
    best = np.argmax(np.where(possible, correlations, -np.inf))
    return Overlap(int(starts[best]), int(other_starts[best]), int(lengths[best]) + STEP, float(correlations[best]))


def _energy(changed: Array, starts: Array, lengths: Array) -> Array:
    before = np.concatenate([[0], np.cumsum(np.square(changed).sum(axis=1), dtype=np.float64)])
    return np.asarray(before[starts + lengths] - before[starts])
