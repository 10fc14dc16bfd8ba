"""MP4 indexing and packet decoding, against FFmpeg's own demuxer and a straight decode."""

import io
import os
import pickle
import zlib
from functools import cache
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robomind_assets.media import cutting, mp4, video
from robomind_assets.media.clips import Clip, ClipReader, DamagedPicture, UndecodablePicture
from robomind_assets.media.pool import PicturePool
from robomind_assets.media.video_encoding import Encoding
from robomind_assets.model.layout import Camera
from tests.factories import scene
from tests.lerobot_inputs import with_colour, with_edits, with_matrix

FRAMES, SIZE = 40, (64, 96)
CAMERA = Camera(key="top", source="top", kind="colour", height=SIZE[0], width=SIZE[1], encoding="video")
ENCODERS = {
    "av1": ("libsvtav1", {"g": "2", "preset": "12", "svtav1-params": "lp=1"}),
    "av1 with a long GOP": ("libsvtav1", {"g": "17", "preset": "12", "svtav1-params": "lp=1"}),
    "h264 with B-frames": ("libx264", {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}),
    "h264 with open GOPs": ("libx264", {"x264-params": "keyint=10:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}),
    "hevc with open GOPs": ("libx265", {"x265-params": "keyint=10:b-adapt=0:scenecut=0:log-level=none:pools=1"}),
    "mpeg4": ("mpeg4", {"g": "9", "bf": "2"}),
    "vp9": ("libvpx-vp9", {"g": "9", "deadline": "realtime"}),
}


@cache
def encoded(kind, first_pts=0, colorspace=2, color_range=1, movflags=""):
    codec, options = ENCODERS[kind]
    backdrop, file = scene(np.random.default_rng(0), SIZE), io.BytesIO()
    with av.open(file, "w", "mp4", {"movflags": movflags} if movflags else {}) as container:
        stream = container.add_stream(codec, 30, options, height=SIZE[0], width=SIZE[1])
        stream.codec_context.colorspace, stream.codec_context.color_range = colorspace, color_range
        for number in range(FRAMES):
            frame = av.VideoFrame.from_ndarray(np.roll(backdrop, 2 * number, axis=1), "rgb24")
            frame.pts = first_pts + number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


@cache
def played(data):
    with av.open(io.BytesIO(data)) as container:
        frames = [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]
    return [time for time, _ in frames], np.stack([pixels for _, pixels in frames])


def reading(data):
    return lambda length, offset: data[offset : offset + length]


def clip_of(data, path, first=0, count=FRAMES, frames=None):
    """A clip whose file holds nothing but its own frames' packets."""
    index = mp4.index(reading(data), len(data))
    track, spans = cutting.cut(
        index, np.arange(first, first + count) if frames is None else np.array(frames), reading(data)
    )
    packets = [data[offset : offset + length] for offset, length in spans]
    path.write_bytes(b"".join(packets))
    lengths = np.array(list(map(len, packets)))
    spans = np.column_stack([np.cumsum(lengths) - lengths, lengths, list(map(zlib.crc32, packets))])
    return Clip(
        "episode", CAMERA.but(height=index.height, width=index.width), str(path), spans, False, track.to_bytes()
    )


@pytest.mark.parametrize("first_pts", [0, 7, -5])
@pytest.mark.parametrize("kind", ENCODERS)
def test_the_index_is_the_demuxers(kind, first_pts):
    data = encoded(kind, first_pts)
    index = mp4.index(reading(data), len(data))
    with av.open(io.BytesIO(data)) as container:
        packets = [(each.pos, each.size, each.is_keyframe) for each in container.demux(video=0) if each.size]
    # The demuxer leaves out whole GOPs that an edit list hides.
    assert list(zip(index.offsets, index.lengths, index.track.is_key, strict=True))[-len(packets) :] == packets
    assert (index.height, index.width) == SIZE
    np.testing.assert_allclose(index.seconds, played(data)[0], atol=1e-3)


@pytest.mark.parametrize("kind", ENCODERS)
@given(choices=st.data())
def test_any_frames_of_any_cut_in_any_order(kind, tmp_path, choices):
    data, reader = encoded(kind), ClipReader()
    first = choices.draw(st.integers(0, FRAMES - 1))
    count = choices.draw(st.integers(1, FRAMES - first))
    clip = clip_of(data, tmp_path / "packets", first, count)
    for frames in choices.draw(st.lists(st.lists(st.integers(0, count - 1), min_size=1, max_size=6), max_size=5)):
        assert (reader.decode(clip, frames) == played(data)[1][first:][frames]).all()


@pytest.mark.parametrize("kind", ENCODERS)
def test_reading_frame_by_frame_does_not_restart_the_gop(kind, tmp_path):
    data, read = encoded(kind), []
    index, decoders, out = mp4.index(reading(data), len(data)), video.Decoders(), np.empty((*SIZE, 3), np.uint8)

    def packet(position):
        read.append(position)
        return reading(data)(index.lengths[position], index.offsets[position])

    for frame in range(FRAMES):
        decoders.decode_into(video.Video("one", CAMERA, index.track, packet), frame, out)
        assert (out == played(data)[1][frame]).all()
    assert len(read) <= FRAMES + 1


@pytest.mark.parametrize("tags", [{"colorspace": 1}, {"color_range": 2}, {"colorspace": 1, "color_range": 2}], ids=str)
@pytest.mark.parametrize("kind", ["av1", "h264 with B-frames"])
def test_colour_tags_are_heeded_as_torchcodec_does(kind, tags, tmp_path):
    decoders = pytest.importorskip("torchcodec.decoders", exc_type=Exception)
    data, reader = encoded(kind, **tags), ClipReader()
    expected = decoders.VideoDecoder(data, dimension_order="NHWC")[3].numpy()
    assert np.abs(reader.decode(clip_of(data, tmp_path / "tagged"), [3])[0].astype(int) - expected).max() <= 1
    assert (reader.decode(clip_of(encoded(kind), tmp_path / "plain"), [3]) == played(encoded(kind))[1][3]).all()


def test_an_mp4_inside_another_file():
    data = encoded("h264 with B-frames", -5)
    reader, place = pickle.loads(pickle.dumps(mp4.Mp4Reader())), ("pack", 100, len(data))
    outs = np.empty((4, *SIZE, 3), np.uint8)
    reader.decode_into(place, reading(bytes(100) + data + bytes(9)), CAMERA, [30, 0, 30, 13], outs)
    assert (outs == played(data)[1][[30, 0, 30, 13]]).all()
    with pytest.raises(UndecodablePicture, match=r"byte 100 of pack.*frame 35 is not among its 35"):
        reader.decode_into(place, reading(b""), CAMERA, [35], outs[:1])


def test_damage_names_its_frame_and_spares_the_other_gops(tmp_path):
    data, reader = encoded("av1"), ClipReader()
    clip = clip_of(data, tmp_path / "packets")
    stored = bytearray((tmp_path / "packets").read_bytes())
    offset, length, _ = clip.spans[4]
    stored[offset : offset + length] = b"\xff" * length
    (tmp_path / "packets").write_bytes(stored)
    with pytest.raises(DamagedPicture, match=r"frame 4: .* has changed"):
        reader.decode(clip, [5])
    clip.spans[4, 2] = zlib.crc32(b"\xff" * length)
    with pytest.raises(UndecodablePicture, match="frame 5"):
        reader.decode(clip, [5])
    with PicturePool(10**7).in_use():
        reader.expect([(clip, frame) for frame in range(2, 8)])
        with pytest.raises(UndecodablePicture, match="frame 4"):
            reader.decode(clip, [2])
    assert (reader.decode(clip, [3, 6]) == played(data)[1][[3, 6]]).all()
    with pytest.raises(DamagedPicture, match="decoding order"):
        reader.decode(Clip("episode", CAMERA, clip.file, clip.spans, False, clip.stored_track[:-1] + b"\1"), [0])


def test_a_fragmented_mp4_is_refused():
    data = encoded("mpeg4", movflags="frag_keyframe+empty_moov")
    with pytest.raises(ValueError, match="fragmented"):
        mp4.index(reading(data), len(data))


def test_a_damaged_index_is_a_value_error_or_still_an_index():
    whole, random, refused = encoded("h264 with B-frames"), np.random.default_rng(0), 0
    for _ in range(1500):
        data = bytearray(whole)
        data[random.integers(whole.rfind(b"moov") - 4, len(whole))] = random.choice([0, 1, 127, 255])
        try:
            index = mp4.index(reading(bytes(data)), len(data))
            assert len(index.spans(0, len(index))) == len(index) <= FRAMES
        except ValueError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("kind", ENCODERS)
@given(frames=st.lists(st.integers(0, FRAMES - 1), min_size=1, max_size=30).map(sorted), choices=st.data())
def test_rows_may_skip_and_repeat_frames(kind, tmp_path, frames, choices):
    data, reader = encoded(kind), ClipReader()
    clip, expected = clip_of(data, tmp_path / "packets", frames=frames), played(data)[1][frames]
    assert (reader.decode(clip, range(len(frames))) == expected).all()
    for row in choices.draw(st.lists(st.integers(0, len(frames) - 1), max_size=6)):
        assert (reader.decode(clip, [row]) == expected[row]).all()


@pytest.mark.parametrize("kind", ENCODERS)
@settings(max_examples=20)
@given(frames=st.lists(st.integers(0, FRAMES - 1), min_size=1, max_size=30).map(sorted), choices=st.data())
def test_any_run_of_rows_through_a_pool(kind, tmp_path, frames, choices):
    data, reader, pool = encoded(kind), ClipReader(), PicturePool(10**7)
    if choices.draw(st.booleans()):
        frames = list(range(frames[0], frames[-1] + 1))
    clip, expected = clip_of(data, tmp_path / "packets", frames=frames), played(data)[1][frames]
    rows = choices.draw(st.lists(st.integers(0, len(frames) - 1), min_size=1, max_size=12))
    with pool.in_use():
        reader.expect([(clip, row) for row in rows])
        assert (reader.decode(clip, rows[:1]) == expected[rows[:1]]).all()
        (tmp_path / "packets").write_bytes(b"")  # The first read has decoded them all.
        assert (reader.decode(clip, rows[1:]) == expected[rows[1:]]).all()
    assert pool.held_bytes == 0


def test_frames_that_no_row_needs_are_not_kept(tmp_path):
    data = encoded("av1")
    index, clip = mp4.index(reading(data), len(data)), clip_of(data, tmp_path / "packets", frames=[0, 4, 4, 9])
    assert clip.spans[:, 1].tolist() == [index.lengths[0], index.lengths[4], 0, index.lengths[8:10].sum()]
    assert video.frames_needed(clip.track, [2, 3]) == [1, 3]


def torchcodec_frames(data):
    decoders = pytest.importorskip("torchcodec.decoders", exc_type=Exception)
    return decoders.VideoDecoder(data, dimension_order="NHWC")[:].numpy()


@pytest.mark.parametrize(
    ("matrix", "turn"),
    [
        ((0, 1, -1, 0), lambda frames: np.rot90(frames, -1, (1, 2))),
        ((-1, 0, 0, -1), lambda frames: np.rot90(frames, 2, (1, 2))),
        ((0, -1, 1, 0), lambda frames: np.rot90(frames, 1, (1, 2))),
        ((-1, 0, 0, 1), lambda frames: frames[:, :, ::-1]),
    ],
)
def test_pictures_are_turned_upright(matrix, turn, tmp_path):
    data = with_matrix(encoded("av1"), *matrix)
    ours = ClipReader().decode(clip_of(data, tmp_path / "packets"), range(FRAMES))
    assert np.array_equal(ours, turn(played(encoded("av1"))[1]))
    # TorchCodec takes a mirror for a half turn.
    if matrix != (-1, 0, 0, 1):
        assert np.abs(ours.astype(int) - torchcodec_frames(data)).max() <= 1


@pytest.mark.parametrize("tags", [(1, False), (6, True), (1, True)], ids=str)
@pytest.mark.parametrize(("kind", "entry"), [("av1", b"av01"), ("h264 with B-frames", b"avc1"), ("mpeg4", b"mp4v")])
def test_a_colr_box_is_heeded_as_torchcodec_does(kind, entry, tags, tmp_path):
    data = with_colour(encoded(kind), entry, *tags)
    ours = ClipReader().decode(clip_of(data, tmp_path / "packets"), [3])[0]
    assert np.abs(ours.astype(int) - torchcodec_frames(data)[3]).max() <= 1


def test_av1_goes_by_its_own_colour_tags_under_every_pyav(tmp_path):
    data = with_colour(encoded("av1"), b"av01", 1, True)
    assert np.array_equal(
        ClipReader().decode(clip_of(data, tmp_path / "packets"), range(FRAMES)), played(encoded("av1"))[1]
    )


def test_a_colr_box_is_kept_only_if_it_changes_the_pictures():
    for stream_matrix, kept in ((1, 2), (2, 1)):
        data = with_colour(encoded("h264 with B-frames", colorspace=stream_matrix), b"avc1", 1, False)
        index = cutting.without_idle_colour_tags(mp4.index(reading(data), len(data)), reading(data))
        assert index.track.display.colour_matrix == kept


@pytest.mark.parametrize("edits", [[(0, 30)], [(6, 12)], [(3, 6), (21, 9)]], ids=str)
def test_an_edit_list_hides_frames(edits, tmp_path):
    data = with_edits(encoded("vp9"), *edits)
    index, shown = mp4.index(reading(data), len(data)), [first + n for first, count in edits for n in range(count)]
    np.testing.assert_allclose(index.seconds, played(data)[0], atol=1e-3)
    ours = ClipReader().decode(clip_of(data, tmp_path / "packets", count=len(index)), range(len(index)))
    assert np.array_equal(ours, played(encoded("vp9"))[1][shown])


def test_an_edit_list_that_reorders_or_hurries_is_refused():
    for data in (with_edits(encoded("vp9"), (9, 6), (0, 6)), with_edits(encoded("vp9"), (0, 9), speed=2)):
        with pytest.raises(mp4.UnsupportedMp4, match="edit list"):
            mp4.index(reading(data), len(data))


def test_encoding_leaves_no_thread_at_real_time_priority(tmp_path):
    try:
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    except AttributeError, PermissionError:
        pytest.skip("needs root on Linux, and no -n")
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    policies = set()

    def pictures():
        for _ in range(3):
            yield scene(np.random.default_rng(0), SIZE)
            policies.update(os.sched_getscheduler(int(task.name)) for task in Path("/proc/self/task").iterdir())

    Encoding().write(tmp_path / "video.mp4", [pictures()], SIZE, 30)
    assert policies == {os.SCHED_OTHER}
