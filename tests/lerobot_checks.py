"""What the tests of LeRobot reading, training and export share."""

import numpy as np
import pytest

from tests.factories import AGILEX, Project

# LeRobot and its dependencies warn of their own deprecations, and leave files to the collector.
lerobot_warnings = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")


def curated(root):
    """A built project, and the episodes that LeRobot should see in it: (file, kept frames, task), train first."""
    project = Project(root)
    paths = {
        "held_out": project.add("a", frames=6),
        "whole": project.add("b", frames=7),
        "trimmed": project.add("c", frames=9),
        "excluded": project.add("d"),
        "failed": project.add("e", outcome="failed_episodes"),
        "one_camera": project.add("f", cameras=("camera_front",)),
        "larger": project.add("g", task="place", frames=5, size=(64, 96)),
    }
    keys = {name: project.key(path) for name, path in paths.items()}
    project.configure(
        f"""[datasets.{AGILEX}.curation]
        exclude = ["{keys["excluded"]}"]
        trim = {{ "{keys["trimmed"]}" = [2, 7] }}
        instruction = {{ "{keys["trimmed"]}" = "pick it up, \\"gently\\" \\u8f7b" }}
        split = {{ "{keys["held_out"]}" = "val" }}"""
    )
    project.build()
    return project, [
        (paths["whole"], slice(0, 7), "pick"),
        (paths["trimmed"], slice(2, 7), 'pick it up, "gently" \u8f7b'),
        (paths["larger"], slice(0, 5), "place"),
        (paths["held_out"], slice(0, 6), "pick"),
    ]


def imported(source, root):
    """The release of a LeRobot folder."""
    project = Project(root, source, source.name)
    project.build()
    return project


def assert_same_item(ours, theirs, picture_levels=0):
    """Key for key, in type, shape and value. Colour pictures may differ by so many levels of 255."""
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        if isinstance(expected, str):
            assert ours[key] == expected, key
            continue
        assert (ours[key].dtype, ours[key].shape) == (expected.dtype, expected.shape), key
        if picture_levels and ".images." in key and not key.endswith("_is_pad"):
            level = 1 / 255 if expected.is_floating_point() else 1
            assert (ours[key].float() - expected.float()).abs().max() <= (picture_levels + 0.01) * level, key
        else:
            np.testing.assert_array_equal(ours[key], expected, key)
