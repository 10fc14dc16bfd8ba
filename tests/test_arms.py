"""What the built-in robots say of their arms and cameras, and what users may write for theirs."""

import pytest

from robomind_assets.dataset.spaces.rotations import COMPONENTS
from robomind_assets.formats import hdf5
from robomind_assets.formats.arms import with_arms_and_slots
from robomind_assets.formats.hdf5 import robots
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Layout, Signal, Slice
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings


@pytest.mark.parametrize("kind", ["embodiments", "others"])
def test_every_built_in_robot_has_arms_and_a_base_camera(corpus, kind):
    root, seen = corpus(kind), set()
    for path in {path.relative_to(root).parts[:3]: path for path in sorted(root.rglob("*.hdf5"))}.values():
        try:
            found = hdf5.describe(RawFile(path.name, "hdf5", str(path), 0, ""), DatasetSettings())
        except BadEpisode:
            continue
        layout = hdf5.interpret(found, DatasetSettings()).layout
        seen.add(layout.robot)
        assert layout.arms, path
        assert {camera.name for camera in layout.colour_cameras} & set(dict(layout.camera_slots)["base"]), path
        for arm in layout.arms:
            assert len([name for name in layout.recipe.state_names if name in arm.joints]) in (6, 7), path
            assert set(arm.gripper) & set(layout.recipe.action_names), path
            if arm.pose and (signal := layout.signal(Slice.parse(arm.pose).signal)):
                assert len(Slice.parse(arm.pose).positions(signal.width)) == 3 + len(COMPONENTS[arm.rotation]), path
    assert len(seen) >= (11 if kind == "embodiments" else 2)


def aloha(width, **settings):
    signals = {name: Signal(name=name, dtype="float32", shape=(width,)) for name in ("observations/qpos", "action")}
    robot = robots.built_in()["aloha"]
    layout = Layout(robot="aloha", signals=tuple(signals.values()), cameras=(), recipe=robots.recipe(robot, signals))
    return with_arms_and_slots(layout, robot, DatasetSettings(**settings))


@pytest.mark.parametrize(("width", "arms"), [(14, 2), (7, 0), (16, 0)])
def test_arms_are_not_guessed_for_another_width(width, arms):
    assert len(aloha(width).arms) == arms


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ({"joints": "elbow"}, "names elbow, and the components are qpos_0"),
        ({"gripper": "qpos_0"}, "qpos_0 in two places"),
        ({"pose": "action[0:6]"}, "set `rotation`"),
        ({"pose": "action[0:6]", "rotation": "quaternion"}, "takes 6 numbers"),
    ],
)
def test_a_mistaken_arm_is_named(arm, message):
    with pytest.raises(BadEpisode, match=message):
        aloha(14, arms={"left": arm})
