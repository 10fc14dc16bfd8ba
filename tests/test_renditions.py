"""Renditions are backfilled beside the originals, and used where they exist."""

import cv2
import numpy as np
import pytest

import robomind_assets as rm
from robomind_assets.media import pictures
from tests import oracle
from tests.factories import FRONT, is_red
from tests.test_bad_input import COLOUR, put
from tests.test_building import assert_holds, both_modes, read_frames

pytest.importorskip("torch")

SIZE = (24, 32)


def psnr(picture, path, frame):
    ideal = cv2.resize(
        oracle.colour(path, "camera_front", frame).transpose(1, 2, 0), SIZE[::-1], interpolation=cv2.INTER_AREA
    )
    return cv2.PSNR(np.ascontiguousarray(picture.numpy().transpose(1, 2, 0)), ideal)


@both_modes
def test_renditions_are_incremental_and_leave_the_originals(project, link):
    paths = [project.add("a", size=(96, 128))]
    project.build(link=link)
    originals = project.files("*.blob")
    project.configure('renditions = ["24x32"]')
    project.build()
    assert originals.items() < project.files("*.blob").items()
    paths.append(project.add("b", size=(96, 128)))
    assert project.build()["renditions"].updated == 1
    assert_holds(project, paths)
    before = project.files()
    project.build()
    assert project.files() == before

    stored = read_frames(project)["observation_images_camera_front_24x32"].to_pylist()
    windows = project.open().windows(image_size=SIZE, depth=True)
    for index in (0, 23):
        picture = windows[index][FRONT]
        assert np.array_equal(
            picture.permute(1, 2, 0), cv2.imdecode(np.frombuffer(stored[index], np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
        )
        assert is_red(picture)
        assert psnr(picture, paths[index // 12], index % 12) > 24
    assert np.isin(windows[0]["observation.depth.camera_front"], oracle.depth(paths[0], "camera_front", 0)).all()
    assert psnr(project.open("v1").windows(image_size=SIZE)[3][FRONT], paths[0], 3) > 30


def test_a_corrected_colour_order_remakes_renditions_only(project):
    project.add("a")
    project.configure('renditions = ["24x32"]\ncolour_order = "bgr"')
    project.build()
    project.configure('renditions = ["24x32"]')
    results = project.build()
    assert (results["frames"].stored, results["renditions"].updated) == (0, 1)
    for size in (None, SIZE):
        assert is_red(project.open("v2").windows(image_size=size)[0][FRONT])
        assert is_red(project.open("v1").windows(image_size=size)[0][FRONT].flip(0))


def test_bad_pictures_and_absent_sources_do_not_stop_the_others(project):
    spoiled, away = project.add("a"), project.add("b")
    put(COLOUR, 4, lambda data: np.concatenate([data[:200], data[-2:]]))(spoiled)
    project.build(link=True)
    parked = away.rename(project.root / "parked")
    project.configure('renditions = ["24x32"]')
    assert project.build()["renditions"].failed == [project.key(away)]
    with pytest.raises(rm.RobomindError, match=r"frame 4: .* not decode"):
        project.open().windows(image_size=SIZE)[4]
    parked.rename(away)
    project.build()
    assert project.open().episodes()["renditions"].to_pylist() == [["24x32"]] * 2
    assert all(map(is_red, project.open().windows(image_size=SIZE).batch([0, 12])[FRONT]))


def test_a_higher_quality_is_a_larger_and_truer_picture():
    coarse = np.random.default_rng(0).integers(0, 256, (14, 14, 3), np.uint8)
    rgb = cv2.resize(coarse, (224, 224), interpolation=cv2.INTER_CUBIC)

    def fidelity(data):
        return cv2.PSNR(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB), rgb)

    ours = [pictures.encode_rendition(rgb, quality) for quality in (1, 50, 90, 100)]
    assert sorted(ours, key=len) == sorted(ours, key=fidelity) == ours
    assert fidelity(ours[2]) > 35
    assert len(ours[2]) < len(pictures.encode_jpeg(rgb, 90))
