"""Building the LeRobot datasets of `tests.inputs`, and reading the bar codes of their pictures back without torch."""

import struct

import numpy as np

from robomind_assets.media.clips import ClipReader
from tests import inputs
from tests.factories import Project


def project_of(root, write, settings=""):
    """A project whose dataset `cubes` is written by `write(folder)`."""
    root.mkdir(exist_ok=True)
    project = Project(root, dataset="cubes")
    write(project.data / "cubes")
    project.configure(settings)
    return project


def build(project, *assets, **options):
    return project.build(*assets, **{"workers": 1} | options)


def codes_shown(data, position, key=inputs.CAM, rendition=None):
    """Decoded in one go, and then one by one in a shuffled order, which must agree."""
    clip, reader = data.source.clip(position, key, rendition), ClipReader(data.storage_options)
    pictures = reader.decode(clip, range(len(clip)))
    for row in np.random.default_rng(0).permutation(len(clip))[:12].tolist():
        assert (reader.decode(clip, [row])[0] == pictures[row]).all()
    return [inputs.read_code(picture.transpose(2, 0, 1)) for picture in pictures]


def aligned_episodes(project, release=None):
    """The length of each episode, by number. Every colour picture must belong to its row."""
    data, lengths = project.open(release), {}
    wanted = np.split(data.source.canonical("observation.state")[:, -1], data.source.starts[1:-1])
    for position, episode in enumerate(data.source.rows()):
        assert episode.streams.colour_cameras
        for camera in episode.streams.colour_cameras:
            assert codes_shown(data, position, camera.key) == wanted[position].tolist(), episode.episode_key
        lengths[int(episode.episode_key[-6:])] = len(wanted[position])
    return lengths


def rejections(project):
    return {int(row["episode_key"][-6:]): row["reason"] for row in project.open().rejected().to_pylist()}


def with_box(data, parents, name, content):
    """An MP4, whose index must come last, with this box put last in its parent, instead of any of that name."""
    if not parents:
        return b"".join(box for found, box in _boxes(data) if found != name) + _box(name, content)
    # These two hold fields of their own before their children.
    fields = 8 + {b"stsd": 8, b"avc1": 78, b"av01": 78, b"mp4v": 78}.get(parents[0], 0)
    return b"".join(
        _box(found, box[8:fields] + with_box(box[fields:], parents[1:], name, content)) if found == parents[0] else box
        for found, box in _boxes(data)
    )


def with_matrix(data, a, b, c, d):
    start = data.rindex(b"tkhd") + 44
    return data[:start] + struct.pack(">5i", *(round(each * 65536) for each in (a, b, 0, c, d))) + data[start + 20 :]


def with_edits(data, *edits, speed=1):
    """`edits` are (first frame, count) at 30 Hz, in a video with no reordering."""
    start = data.rindex(b"mdhd") + 16
    ticks = int.from_bytes(data[start : start + 4]) // 30
    entries = (struct.pack(">Iii", count * 1000 // 30, first * ticks, speed << 16) for first, count in edits)
    return with_box(data, [b"moov", b"trak", b"edts"], b"elst", struct.pack(">II", 0, len(edits)) + b"".join(entries))


def with_colour(data, entry, matrix, full_range):
    content = b"nclx" + struct.pack(">HHHB", 2, 2, matrix, 0x80 * full_range)
    return with_box(data, [b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", entry], b"colr", content)


def _box(name, content):
    return struct.pack(">I4s", 8 + len(content), name) + content


def _boxes(data):
    while data:
        size, name = struct.unpack_from(">I4s", data)
        yield name, data[:size]
        data = data[size:]
