"""Properties of the clock and picture measurements."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robomind_assets.media import payloads, pictures
from robomind_assets.media.clips import Clip, ClipReader
from robomind_assets.model.layout import Camera, Clock, Layout
from robomind_assets.model.records import EpisodeRow, Measurement
from robomind_assets.quality.clock import clock_spans
from robomind_assets.quality.episode_findings import span_findings
from robomind_assets.quality.measurements import MeasuredEpisode
from robomind_assets.quality.pictures import measure_pictures
from robomind_assets.settings.quality import Quality
from tests.factories import FRONT, scene

seeds = st.integers(0, 2**32)
rates = st.sampled_from([7, 15, 30, 101])
SIZE = (96, 128)


def where(spans):
    return [(each["kind"], each["start_frame"], each["end_frame"]) for each in spans]


def clock_faults(ticks, seconds_per_tick=1.0):
    spans = clock_spans(Clock(signal="clock", seconds_per_tick=seconds_per_tick), ticks, Quality().gap_frames)
    return where(span for span in spans if span["kind"] != "timestamp_stuck")


def stuck_clocks(ticks, fps):
    spans = list(clock_spans(Clock(signal="clock", seconds_per_tick=1), ticks, Quality().gap_frames))
    row = EpisodeRow("a", frame_count=len(ticks), fps=fps, layout=Layout(robot="arm", signals=(), cameras=()).text)
    findings = span_findings(MeasuredEpisode(row, Measurement("a", signal_spans=spans)), Quality())
    return [(start, end) for kind, start, end in where(findings) if kind == "timestamp_stuck"]


@given(rates, st.floats(0, 1), st.floats(0.1, 5))
def test_a_coarse_clock_is_not_stuck_but_one_that_stops_is(fps, phase, seconds):
    frames = 1 + int(seconds * fps)
    times = 1_744_452_000 + phase + np.arange(frames) / fps
    for ticks in (times, np.floor(times), np.floor(times * 10) / 10):
        assert stuck_clocks(ticks, fps) == []
        for last in (ticks[-1], np.nan):
            ((start, end),) = stuck_clocks(np.r_[ticks, [last] * 3 * fps], fps)
            assert (frames - fps <= start <= frames, end) == (True, frames + 3 * fps - 1)


@given(seeds, rates, st.floats(0, 0.49), st.integers(1, 198), st.integers(6, 500))
def test_jitter_is_no_gap_but_lost_frames_are(seed, fps, jitter, frame, lost):
    ticks = (np.arange(200) + np.random.default_rng(seed).uniform(-jitter, jitter, 200)) / fps
    assert clock_faults(ticks) == []
    ticks[frame:] += lost / fps
    assert clock_faults(ticks) == [("timestamp_gap", frame - 1, frame)]


@given(rates, st.floats(0, 1), st.integers(2, 400), st.integers(2, 60))
def test_whole_seconds_repeat_without_a_gap(fps, phase, frames, lost):
    ticks = 1_744_452_000 + (phase + np.arange(frames) / fps).astype(np.int64)
    assert clock_faults(ticks) == []
    if frames > 10:
        ticks[frames // 2 :] += lost
        assert clock_faults(ticks) == [("timestamp_gap", frames // 2 - 1, frames // 2)]


def test_three_lost_frames_are_a_gap_and_two_are_not():
    assert clock_faults(np.r_[:50, 52:100] / 30) == []
    assert clock_faults(np.r_[:50, 53:100] / 30) == [("timestamp_gap", 49, 50)]


@pytest.mark.parametrize(
    "ticks",
    [
        np.r_[:50, [54] * 4, 54:100] / 30,
        np.arange(99) // 3 / 10 + np.arange(99) * 1e-4,
        np.arange(100) // 3 / 10,
        (1_744_452_000 + np.arange(9000) / 30).astype(np.float32),
        np.zeros(100),
    ],
    ids=["late and then caught up", "bursts", "tenths", "float32 epoch", "stopped"],
)
def test_a_poor_clock_that_loses_no_frames_has_no_gap(ticks):
    assert clock_faults(ticks) == []


@pytest.mark.parametrize(("error", "start"), [(-9, 39), (9, 40)])
def test_one_wrong_timestamp_is_a_reversal_and_no_gap(error, start):
    for ticks in (100 + np.arange(100) / 30, 100 + np.arange(100) // 30):
        ticks[40] += error
        assert clock_faults(ticks) == [("timestamp_reversal", start, start + 1)]


class CountingReader(ClipReader):
    decoded = 0

    def decode(self, clip, frames, size=None):
        self.decoded += len(frames)
        return super().decode(clip, frames, size)


def survey(file, frames, encoding="jpeg", **limits):
    data = [pictures.encode_jpeg(each) if encoding == "jpeg" else each.tobytes() for each in frames]
    file.write_bytes(b"".join(data))
    lengths = np.array([len(each) for each in data])
    spans = np.column_stack([np.cumsum(lengths) - lengths, lengths, [payloads.checksum(each) for each in data]])
    camera = Camera(key=FRONT, source="front", kind="colour", height=SIZE[0], width=SIZE[1], encoding=encoding)
    reader = CountingReader()
    found = measure_pictures(reader, [Clip("a", camera, str(file), spans)], Quality(**limits))["picture_spans"]
    return where(found), reader.decoded


@given(seeds, st.lists(st.integers(0, 100), min_size=2, max_size=6, unique=True))
def test_sampling_finds_the_black_frames_that_decoding_everything_does(tmp_path, seed, edges):
    random, edges = np.random.default_rng(seed), sorted(edges)
    frames = [scene(random, SIZE) for _ in range(100)]
    stretches = list(zip(edges[::2], edges[1::2], strict=False))
    for start, stop in stretches:
        frames[start:stop] = random.integers(0, 6, (stop - start, *SIZE, 3), np.uint8)
    expected = [("black_picture", start, stop - 1) for start, stop in stretches]
    assert survey(tmp_path / "clip", frames)[0] == survey(tmp_path / "clip", frames, decode_all=True)[0] == expected


def test_few_pictures_are_decoded(tmp_path):
    random = np.random.default_rng(0)
    frames = [scene(random, SIZE) for _ in range(500)]
    assert survey(tmp_path / "clip", frames) == ([], 2)
    frames[100:400] = random.integers(0, 6, (300, *SIZE, 3), np.uint8)
    found, decoded = survey(tmp_path / "clip", frames)
    assert found == [("black_picture", 100, 399)]
    assert decoded < 50


def test_uncompressed_pictures_are_sampled_evenly(tmp_path):
    random = np.random.default_rng(0)
    frames = [scene(random, SIZE) for _ in range(80)]
    frames[13:25] = random.integers(0, 6, (12, *SIZE, 3), np.uint8)
    assert survey(tmp_path / "clip", frames, "raw")[0] == [("black_picture", 13, 24)]
