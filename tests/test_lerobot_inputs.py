"""The LeRobot datasets of `tests.inputs` and their like: each is read rightly, or refused with a true remedy."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import av
import cv2
import numpy as np
import pyarrow as pa
import pytest

from robomind_assets import formats
from robomind_assets.media.clips import ClipReader
from robomind_assets.model.errors import RobomindError
from tests import inputs
from tests.factories import Project
from tests.inputs import CAM, H, W, edit_info, episode, three
from tests.lerobot_inputs import aligned_episodes, build, project_of, rejections, with_matrix

WHOLE = {0: 40, 1: 40, 2: 40}
# The lengths of the episodes that are kept, and the numbers of those that are rejected.
OUTCOMES = {
    "idle_rows_deleted_v3": (WHOLE, []),
    "idle_rows_deleted_v21": (WHOLE, []),
    "video_slower_than_rows": (WHOLE, []),
    "leftover_take": (WHOLE, []),
    "dropped_frames": ({0: 40, 2: 40}, [1]),
    "surplus_cancels_shortfall": ({0: 40, 1: 40, 3: 40}, [2]),
    "video_one_frame_short": ({0: 39, 1: 39, 2: 39}, []),
    "cameras_roll_over_apart": (WHOLE, []),
    "null_video_pointers": (WHOLE, []),
    "crash_left_a_gap": ({0: 40, 1: 40, 4: 40, 5: 40}, [2, 3]),
    "stale_episode_index_v21": (WHOLE, []),
    "chunk_index_template_v21": (WHOLE, []),
    "video_folder_misnamed_one_missing": ({0: 40, 2: 40}, [1]),
    "one_frame_episode": ({0: 40, 1: 1, 2: 40}, []),
    "tasks_jsonl_blank_line_and_bom": (WHOLE, []),
    "openpi_keys": (WHOLE, []),
    "killed_after_resuming": ({0: 40, 1: 40}, [2]),
    "killed_after_data_rollover": ({0: 40, 1: 40}, [2]),
}


def built(root, write, settings="", **options):
    project = project_of(root, write, settings)
    build(project, **options)
    return project


def layouts(project):
    """Of each episode, with nothing stored."""
    source, settings = formats.source("lerobot"), project.settings().dataset("cubes")
    files = formats.raw_files(project.settings(), "cubes")
    source.check(files, None, settings)
    return [source.interpret(source.describe(raw, settings), settings).layout for raw in files]


def stored_signal(project, name):
    release = project.open().source
    (group,) = release.groups(release.rows())
    return group.signals(group.episodes[0], [group.episodes[0].streams.signal(name)])[name]


@pytest.mark.parametrize("name", OUTCOMES)
def test_whole_episodes_are_aligned_and_the_rest_rejected(tmp_path, name):
    project = built(tmp_path, inputs.CASES[name])
    assert (aligned_episodes(project), sorted(rejections(project))) == OUTCOMES[name]
    assert set(project.open().component_names) == {"observation.state", "action"}
    assert not any("is missing" in reason for reason in rejections(project).values())


def test_hardware_timestamps(tmp_path):
    project = built(tmp_path, inputs.hardware_timestamps)
    assert aligned_episodes(project) == WHOLE
    assert project.open().source.episodes["findings"].to_pylist() == [[], [], []]


def test_repeated_component_names(tmp_path):
    data = built(tmp_path, inputs.repeated_component_names).open()
    assert data.source.episodes["findings"].to_pylist() == [[]] * 10


def test_no_tasks_column_wrong_data_pointer(tmp_path):
    project = built(tmp_path, inputs.no_tasks_column_wrong_data_pointer)
    assert (aligned_episodes(project), project.open().episodes()["task"].to_pylist()) == (WHOLE, ["a", "b", "a"])


def test_the_rows_task_outweighs_the_episode_lists(tmp_path):
    data = built(tmp_path, inputs.task_lists_disagree_v21).open()
    assert data.episodes()["instruction"].to_pylist() == data.source.tasks[1].tolist() == ["a", "b", "a"]


def test_the_rows_task_is_the_episodes_task(tmp_path):
    assert built(tmp_path, inputs.task_lists_disagree_v21).open().episodes()["task"].to_pylist() == ["a", "b", "a"]


def test_a_feature_without_a_shape_has_that_of_its_rows(tmp_path):
    project = built(tmp_path, inputs.vector_declared_scalar, 'state = "observation.joints"\nstate_names = "j{0..5}"')
    assert project.open().source.canonical("observation.state").tolist() == [[0.5] * 6] * 120


def test_pictures_and_depth_as_arrays(tmp_path):
    project = built(tmp_path, inputs.pictures_and_depth_as_arrays)
    assert (stored_signal(project, "obs.image") == inputs.picture(1)).all()
    assert np.array_equal(stored_signal(project, "obs.depth"), np.ones((40, H, W)))


def test_rgba_grey_and_depth_pngs(tmp_path):
    project = built(tmp_path, inputs.rgba_grey_and_depth_pngs)
    assert aligned_episodes(project) == WHOLE
    assert (ClipReader().decode(project.open().source.clip(1, "observation.depth"), [3]) == 1234).all()


def test_depth_comes_out_in_millimetres(tmp_path):
    recorded = {
        "plain": (None, ".tiff", np.float32(1.25)),
        "metres": ("meters", ".tiff", np.float32(1.25)),
        "millimetres": ("mm", ".tiff", np.float32(1250)),
        "centimetres": ("cm", ".png", np.uint16(125)),
    }
    extra = {
        key: pa.array([{"bytes": cv2.imencode(suffix, np.full((H, W), value))[1].tobytes()}] * 3)
        for key, (_, suffix, value) in recorded.items()
    }
    features = {
        key: {"dtype": "depth", "shape": [H, W], "info": {"depth_unit": unit}} for key, (unit, _, _) in recorded.items()
    }
    project = built(tmp_path, lambda out: inputs.lerobot(out, [episode(0, 3, extra=extra)], features=features))
    for key in recorded:
        assert (ClipReader().decode(project.open().source.clip(0, key), [1]) == 1250).all()
    edit_info(project.data / "cubes", lambda info: info["features"]["plain"].update(info={"depth_unit": "feet"}))
    with pytest.raises(RobomindError, match="plain the unknown depth_unit 'feet'"):
        layouts(project)


def test_a_cameras_dtype_is_understood_or_refused(tmp_path):
    project = project_of(tmp_path, lambda out: inputs.lerobot(out, [episode(0, 4)]))
    for dtype in ("Video", "videos"):
        edit_info(project.data / "cubes", lambda info, dtype=dtype: info["features"][CAM].update(dtype=dtype))
        assert [camera.key for camera in layouts(project)[0].cameras] == [CAM]
    for dtype in ("vidoe", "rgb"):
        edit_info(project.data / "cubes", lambda info, dtype=dtype: info["features"][CAM].update(dtype=dtype))
        with pytest.raises(RobomindError, match=f"{CAM} the unknown dtype '{dtype}'.*ignore"):
            build(project)
    project.configure(f'ignore = "{CAM}"')
    assert layouts(project)[0].cameras == ()


def with_features(*names):
    def write(out):
        extra = {name: pa.array([[0.5, 1]] * 4, pa.list_(pa.float32())) for name in names}
        features = {name: {"dtype": "float32", "shape": [2]} for name in names}
        root = inputs.lerobot(out, [episode(0, 4, extra=extra)], features=features)
        edit_info(root, lambda info: [info["features"].pop(key) for key in {"observation.state", "action"} - {*names}])

    return write


@pytest.mark.parametrize(
    ("names", "settings", "state", "action"),
    [
        (["observation.state", "actions"], "", ["observation.state"], ["actions"]),
        (["state", "observation.state", "actions", "action"], "", ["observation.state"], ["action"]),
        (["gripper_position", "joint_position", "actions"], "", ["joint_position", "gripper_position"], ["actions"]),
        (["observation.state", "reward"], "action = []", ["observation.state"], []),
        (["observation.state"], "", ["observation.state"], []),
        (["qpos", "action"], "state = []", [], ["action"]),
    ],
)
def test_the_usual_names_of_state_and_action(tmp_path, names, settings, state, action):
    recipe = layouts(project_of(tmp_path, with_features(*names), settings))[0].recipe
    assert (list(recipe.state), list(recipe.action)) == (state, action)


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        (["observation.state.joints", "action.joints", "action.pose"], "", "set `state` and `action` to.*action.pose"),
        (["observation.state", "command"], "", "set `action` to.*command.*next_state"),
        (["qpos", "action"], "", "set `state` to.*qpos"),
        (["reward"], "action = []", "needs a state or an action"),
        (["action"], 'action = "actoin"', "`action` in robomind.toml names actoin"),
    ],
)
def test_other_names_stop_the_build_before_it_writes(tmp_path, names, settings, message):
    project = project_of(tmp_path, with_features(*names), settings)
    with pytest.raises(RobomindError, match=message):
        build(project)
    assert not project.files("*.parquet")


def test_an_action_of_an_unknown_dtype_does_not_vanish(tmp_path):
    project = project_of(tmp_path, with_features("observation.state", "action"))
    edit_info(project.data / "cubes", lambda info: info["features"]["action"].update(dtype="float"))
    with pytest.raises(RobomindError, match="gives action the dtype 'float'"):
        build(project)


def move(root, old, new):
    (root / old).rename(root / new)


MISPLACED = {
    "unknown fields": lambda root: edit_info(root, lambda info: info.update(video_path="videos/{cam}/{episode}.mp4")),
    "no pattern": lambda root: edit_info(root, lambda info: info.pop("video_path")),
    "video folder": lambda root: move(root, "videos", "video"),
    "short name": lambda root: (path := next(root.rglob(CAM))).rename(path.with_name("top")),
    "underscores": lambda root: (path := next(root.rglob(CAM))).rename(path.with_name("observation_image_Top")),
}


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_videos_are_found_where_the_pattern_does_not_say(tmp_path, version):
    episodes = [episode(n, 4, file=n // 2) for n in range(3)]
    original = inputs.lerobot(tmp_path / "original", episodes, version, cameras=(CAM, "observation.images.top2"))
    project = Project(tmp_path, dataset="cubes")
    for name, change in MISPLACED.items():
        change(shutil.copytree(original, project.data / name))
    found = {}
    for name in MISPLACED:
        raw_files = formats.raw_files(project.settings(), name.replace(" ", "_"))
        files = [json.loads(raw.detail)["videos"][CAM]["file"] for raw in raw_files]
        assert not any("top2" in file for file in files)
        found[name] = "".join(file[-5] for file in files)
    assert found == dict.fromkeys(MISPLACED, "012" if version == "v2.1" else "001")


@pytest.mark.parametrize("copies", [["cam_high"], ["top", "Top"]])
def test_a_folder_that_is_not_clearly_the_cameras_is_named_and_not_taken(tmp_path, copies):
    project = project_of(tmp_path, lambda out: inputs.lerobot(out, [episode(0, 4)]))
    for name in copies:
        shutil.copytree(project.data / "cubes/videos" / CAM, project.data / "cubes/videos" / name)
    shutil.rmtree(project.data / "cubes/videos" / CAM)
    with pytest.raises(RobomindError, match=f"MP4s lie in .*videos/{copies[0]}/chunk-000"):
        build(project)


def test_a_killed_recording_keeps_the_episodes_that_its_videos_account_for(tmp_path):
    """Without an episode list, and with the lost episode's frames at the end of the only MP4, or in a torn one."""
    for last_file in (0, 1):
        episodes = [episode(0), episode(1), episode(2, data_file=1, file=last_file)]
        project = project_of(tmp_path / str(last_file), lambda out, episodes=episodes: inputs.lerobot(out, episodes))
        for path in (project.data / "cubes" / inputs.LISTED, *project.data.rglob("file-001.*")):
            path.write_bytes(path.read_bytes()[:-300])
        build(project)
        assert aligned_episodes(project) == {0: 40, 1: 40}
        assert "recording was killed" in rejections(project)[2]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("folder", ["data", "videos"])
def test_a_dangling_link_is_a_source_that_is_gone(tmp_path, version, folder):
    episodes = [episode(n, 6, file=n, data_file=n) for n in range(3)]
    project = project_of(tmp_path, lambda out: inputs.lerobot(out, episodes, version))
    (source,) = (project.data / "cubes" / folder).rglob("*001.*")
    source.symlink_to(source.rename(tmp_path / "blob"))
    build(project)
    (tmp_path / "blob").unlink()
    assert [raw.present for raw in formats.raw_files(project.settings(), "cubes")] == [True, False, True]
    assert not build(project)["release"].new


def test_sound_files_are_not_to_be_downloaded_again(tmp_path):
    project = project_of(tmp_path, lambda out: inputs.lerobot(out, [episode(n, 4) for n in range(4)], "v2.1"))
    _, fragmented, other_codec, slanted = sorted(project.data.rglob("*.mp4"))
    whole = fragmented.rename(tmp_path / "whole.mp4")
    with av.open(whole) as source, av.open(fragmented, "w", options={"movflags": "frag_keyframe+empty_moov"}) as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            out.mux(packet)
    other_codec.write_bytes(other_codec.read_bytes().replace(b"avc1", b"apcn"))
    slanted.write_bytes(with_matrix(slanted.read_bytes(), 0.7, 0.7, -0.7, 0.7))
    build(project)
    assert list(rejections(project)) == [1, 2, 3]
    assert all("`ffmpeg -i" in reason and "fetch" not in reason for reason in rejections(project).values())


def test_the_hubs_cache_goes_by_repository_and_main_branch(tmp_path):
    project = Project(tmp_path, dataset="cubes")
    inputs.hub_cache_snapshot(project.data)
    assert formats.dataset_names(project.settings()) == ["cubes"]
    repo = project.data / "datasets--someone--cubes"
    inputs.lerobot(repo / "snapshots" / ("f" * 40), three()[:2])
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("f" * 40)
    keys = [raw.episode_key for raw in formats.raw_files(project.settings(), "cubes")]
    assert keys == ["cubes/episode_000000", "cubes/episode_000001"]


def test_a_repository_without_info_json_is_not_downloaded(tmp_path, monkeypatch):
    hub, constants = map(pytest.importorskip, ("huggingface_hub", "huggingface_hub.constants"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert hub.hf_hub_url("someone/cubes", "file", endpoint=endpoint).startswith(endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        project = Project(tmp_path, "hf://someone/cubes", "cubes")
        project.configure(f'storage_options.endpoint = "{endpoint}"')
        try:
            with pytest.raises(RobomindError, match=r"has no meta/info\.json.*nothing was downloaded"):
                build(project)
        finally:
            server.shutdown()
    assert asked == ["/datasets/someone/cubes/resolve/main/meta/info.json"]
