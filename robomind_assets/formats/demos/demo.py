"""One group `data/demo_<N>`, with what its file's attributes say of the simulator that wrote it."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import h5py

from robomind_assets.formats.arrays import listing
from robomind_assets.formats.arrays.pictures import refuse_unread_camera
from robomind_assets.formats.hdf5 import streams
from robomind_assets.formats.hdf5.file import File, open_file
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.recording import Recording
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings

ACTIONS = "actions"
# The first of these that a demo has is its state: robosuite's for two arms and for one, LIBERO's, and Isaac Lab's.
STATES = (
    tuple(f"obs/robot{arm}_{part}" for arm in (0, 1) for part in ("eef_pos", "eef_quat", "gripper_qpos")),
    ("obs/robot0_eef_pos", "obs/robot0_eef_quat", "obs/robot0_gripper_qpos"),
    ("obs/ee_states", "obs/gripper_states"),
    ("obs/eef_pos", "obs/eef_quat", "obs/gripper_pos"),
    ("obs/joint_pos",),
    ("obs/robot_joint_pos",),
    ("states/articulation/robot/joint_position",),
)
POSE_ACTION = ("x", "y", "z", "rx", "ry", "rz", "gripper")
ISAAC_LAB_TYPE = 2


@contextmanager
def open_demo(raw: RawFile, settings: DatasetSettings) -> Iterator[Recording]:
    with open_file(raw.path, settings.storage_options) as file:
        name = listing.detail(raw).part
        data = file.h5["data"]
        datasets = streams.datasets_under(file, f"data/{name}", (ACTIONS, "obs/*", *settings.cameras), settings)
        if not (settings.action or (ACTIONS in datasets and len(datasets[ACTIONS]))):
            raise BadEpisode(f"data/{name} has no actions, as when a recording is aborted. Delete the group.")
        if not (settings.state or any(path.startswith(("obs", "states/")) for path in datasets)):
            raise BadEpisode(
                f"data/{name} has no observations. Make them with robomimic's dataset_states_to_obs.py, or set "
                '`state = "states"` in robomind.toml.'
            )
        environment = json_attribute(data, "env_args")
        is_libero = "problem_info" in data.attrs or {"obs/agentview_rgb", "obs/ee_states"} <= datasets.keys()
        # `next_obs` repeats `obs`, and LIBERO's depth is OpenGL's buffer, which has no unit of length.
        unused = {path for path in datasets if path.startswith("next_obs/") or (is_libero and path.endswith("_depth"))}
        processed = {path for path, dataset in datasets.items() if _is_processed_picture(path, dataset)} - unused
        unused |= processed
        timing = datasets.get(ACTIONS, datasets.get(next(iter(settings.state), "")))
        found = streams.recording(
            file,
            {path: dataset for path, dataset in datasets.items() if path not in unused},
            settings,
            None if timing is None else len(timing),
            lambda path: re.sub(r"_(image|rgb)$", "", path.rpartition("/")[2]),
            # robomimic turns robosuite's pictures itself, and LIBERO does not.
            upside_down=is_libero and file.text("data/macros_image_convention") != "opencv",
        )
        for path in sorted(processed) if not found.cameras else ():
            if 3 in datasets[path].shape[1::2]:
                refuse_unread_camera(path, f"{datasets[path].dtype} pixels", settings)
        is_pose = "OSC_POSE" in json.dumps(environment) and ACTIONS in datasets
        is_pose = is_pose and datasets[ACTIONS].shape[1:] == (len(POSE_ACTION),)
        yield replace(
            found,
            state=_state(found.signals),
            action=ACTIONS,
            names={ACTIONS: POSE_ACTION} if is_pose else {},
            fps=_rate(environment),
            instruction=_instruction(file, name, settings),
            robot="libero" if is_libero else "isaac_lab" if environment.get("type") == ISAAC_LAB_TYPE else "robomimic",
            skipped={*found.skipped, *unused},
        )


def json_attribute(group: h5py.Group, name: str) -> Mapping[str, Any]:
    try:
        value = json.loads(group.attrs.get(name, "{}"))
    except TypeError, ValueError:
        value = None
    if not isinstance(value, dict):
        raise BadEpisode(f"The attribute {name} of {group.name} is not a JSON object. Rewrite or delete it.")
    return value


def _is_processed_picture(path: str, dataset: h5py.Dataset) -> bool:
    """Such as Isaac Lab's normals and normalised pictures. As signals they would dwarf the rest."""
    return bool(dataset.ndim == 4 and dataset.dtype != "uint8" and "depth" not in path.lower())


def _state(signals: Collection[str]) -> tuple[str, ...]:
    return next((paths for paths in STATES if all(path in signals for path in paths)), ())


def _rate(environment: Mapping[str, Any]) -> float | None:
    simulation = environment.get("sim_args") or {}
    if simulation.get("dt") and simulation.get("decimation"):
        return round(float(1 / (simulation["dt"] * simulation["decimation"])), 3)
    stated = (environment.get("env_kwargs") or {}).get("control_freq")
    return float(stated) if stated else None


def _instruction(file: File, demo: str, settings: DatasetSettings) -> str | None:
    if settings.instruction:
        return file.text(f"data/{demo}/{settings.instruction}")
    said = json_attribute(file.h5["data"], "problem_info").get("language_instruction")
    # Some of LIBERO's are lists of words, and some are in quotes.
    return (" ".join(said) if isinstance(said, list) else said or "").strip('" ') or None
