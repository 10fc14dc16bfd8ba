"""A RoboMIND download as tarfile, h5py and OpenCV read it, by the publisher's rules. It uses nothing of the product."""

import io
import re
import tarfile
import zipfile
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

import cv2
import h5py
import numpy as np

ARCHIVE = re.compile(r"(.*\.(?:tar\.gz|tgz|tar|zip))(\.part-[a-z]+|\.\d+)?")
RAW_SIZES = ((480, 640), (720, 1280))
JOINTS = ["puppet/joint_position"]
# By the start of a folder's name: the state, whether `master` has the action, and whether OpenCV's array is BGR.
ROBOTS = {
    "h5_agilex": (["puppet/joint_position_left", "puppet/joint_position_right"], True, False),
    "h5_tienkung_xsens": (["puppet/end_effector", *JOINTS], False, False),
    "h5_tienkung": (JOINTS, True, False),
    "h5_franka": (JOINTS, False, True),
    "h5_ur": (JOINTS, False, True),
    "h5_sim_tienkung": (
        [f"tiangong/{side}_{part}_joint_pos_seq" for side in ("left", "right") for part in ("arm", "hand")],
        False,
        False,
    ),
    "h5_sim": (["franka/joint_position"], False, False),
    "failure_data": (["puppet/arm_joint_position", "puppet/hand_joint_position"], False, False),
}


def sources(download):
    """The path and the content of every HDF5 file. An archive's members have the paths that unpacking would give."""
    files = sorted(download.rglob("*") if download.is_dir() else download.parent.iterdir())
    files = [path for path in files if path.is_file() and not path.name.startswith(".")]
    if download.is_file():
        files = [path for path in files if path == download or _archive(path) == (_archive(download) or download)]
    yield from ((path, path) for path in files if path.suffix == ".hdf5")
    for archive, parts in groupby(filter(_archive, files), _archive):
        yield from ((archive.parent / name, io.BytesIO(content)) for name, content in _members(archive, list(parts)))


def _archive(path):
    match = ARCHIVE.fullmatch(path.name)
    return match and path.with_name(match[1])


def _members(archive, parts):
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as packed:
            yield from ((name, packed.read(name)) for name in packed.namelist() if name.endswith(".hdf5"))
        return
    try:
        with tarfile.open(fileobj=_Joined(parts), mode="r|*") as packed:
            for member in packed:
                if member.isfile() and member.name.endswith(".hdf5") and not Path(member.name).name.startswith("."):
                    yield member.name, packed.extractfile(member).read()
    except tarfile.ReadError:
        return  # The first part alone is a usual download, and holds whole episodes.


class _Joined:
    """Parts as one stream. A read may be short, which tarfile allows for."""

    def __init__(self, parts):
        self._blocks = (block for part in parts for block in self._read(part))
        self._block = io.BytesIO()

    @staticmethod
    def _read(part):
        with part.open("rb") as file:
            yield from iter(partial(file.read, 2**20), b"")

    def read(self, size):
        if not (data := self._block.read(size)):
            self._block = io.BytesIO(next(self._blocks, b""))
            data = self._block.read(size)
        return data


@dataclass
class Expected:
    """`signals` are all numeric datasets, and `pictures` map a camera's key to some of its frames, by number."""

    state: np.ndarray
    action: np.ndarray
    signals: dict
    pictures: dict
    instruction: str | None


def read(path, content, pictures_per_camera):
    """Raises OSError, KeyError or ValueError for a file that cannot be trained on."""
    with h5py.File(content) as file:
        names = []
        file.visit(names.append)
        datasets = {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}
        cameras = {name: stream for name, stream in datasets.items() if re.search(r"(rgb|color|depth)_images/", name)}
        colour = {name: stream for name, stream in cameras.items() if "depth_images" not in name}
        signals = {
            name: values[()]
            for name, values in datasets.items()
            if values.dtype.kind in "biuf" and values.ndim and values.size and name not in cameras
            if not re.match(r"metadata/|camera_\w+_resolution/", name)
        }
        state_names, has_master, is_bgr = _robot(path, signals)
        simulated = any(name.startswith(("franka/", "tiangong/")) for name in state_names)
        frames = min(map(len, colour.values()), default=0) if simulated else len(signals[state_names[0]])
        if not frames or (not simulated and any(len(stream) != frames for stream in colour.values())):
            raise ValueError("it has no frames, or streams of unequal length")

        def by_frame(length):
            return np.arange(frames) * length // frames

        def joined(names):
            return np.column_stack([signals[name][by_frame(len(signals[name]))] for name in names]).astype(np.float32)

        state = joined(state_names)
        commands = [name.replace("puppet/", "master/") for name in state_names]
        action = joined(commands) if has_master else np.concatenate([state[1:], state[-1:]])
        if not (np.isfinite(state).all() and np.isfinite(action).all()):
            raise ValueError("its state or action is not finite")
        chosen, pictures = np.unique(np.linspace(0, frames - 1, pictures_per_camera).round().astype(int)), {}
        for name, stream in cameras.items():
            camera = name.rpartition("/")[2]
            stated = datasets.get(f"camera_color_channel/{camera}")
            decode = partial(_colour, is_bgr=_text(stated) == "bgr" if stated else is_bgr) if name in colour else _depth
            decoded = {frame: decode(stream[by_frame(len(stream))[frame]]) for frame in chosen.tolist() if len(stream)}
            if decoded and all(picture is not None for picture in decoded.values()):
                pictures[f"observation.{'images' if name in colour else 'depth'}.{camera}"] = decoded
        instruction = datasets.get("language_raw")
        return Expected(state, action, signals, pictures, _text(instruction) if instruction else None)


def _robot(path, signals):
    if arms := [name for name in signals if re.fullmatch(r"puppet/arm_(left|right)_position_align/data", name)]:
        # RoboMIND 2.0. Franka's arms end with the gripper, which its end-effector streams repeat.
        ends = [name.replace("/arm_", "/end_effector_") for name in arms]
        is_franka = all(signals[name].shape[1] == 8 for name in arms)
        names = arms if is_franka else [name for pair in zip(arms, ends, strict=True) for name in pair]
        return [name for name in names if name in signals], True, False
    if not signals or any(name.startswith("camera_observations/") for name in signals):
        raise ValueError("it has no arm")
    for folder in reversed(path.parts):
        if robot := next((robot for start, robot in ROBOTS.items() if folder.startswith(start)), None):
            return robot
    raise LookupError(f"{path} is in no folder that names its robot. Put it in one such as h5_franka_3rgb.")


def _text(dataset):
    return np.ravel(dataset[()])[0].decode()


def _colour(payload, is_bgr):
    if (picture := cv2.imdecode(payload, cv2.IMREAD_COLOR) if payload.size else None) is None:
        sizes = [size for size in RAW_SIZES if payload.size == 3 * size[0] * size[1]]
        if not sizes:
            raise ValueError("a colour picture does not decode")
        picture = payload.reshape(*sizes[0], 3)
    return picture[..., ::-1] if is_bgr else picture


def _depth(payload):
    """In the file's own unit, or None if it is no picture."""
    picture = cv2.imdecode(payload, cv2.IMREAD_UNCHANGED) if payload.size and payload.dtype == np.uint8 else None
    if picture is None:
        picture = next((payload.reshape(size) for size in RAW_SIZES if payload.size == size[0] * size[1]), None)
    return picture[..., None] if picture is not None and picture.ndim == 2 else None
