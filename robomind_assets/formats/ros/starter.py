"""A bag's topics and rates for `robomind inspect`, and settings to start from."""

import json
from contextlib import ExitStack

from robomind_assets.formats.arrays.errors import blaming_source
from robomind_assets.formats.base import Survey
from robomind_assets.formats.ros import messages
from robomind_assets.formats.ros.bag import Bag
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings, heading
from robomind_assets.settings.robot import NEXT_STATE

POSES = ("geometry_msgs/msg/Pose", "geometry_msgs/msg/PoseStamped", "nav_msgs/msg/Odometry")


def survey(raw: RawFile, dataset: str, settings: DatasetSettings) -> Survey:
    with blaming_source(), ExitStack() as stack:
        bag = Bag(stack, raw, settings)
        cameras = bag.cameras()
        colour = [name for name, sink in cameras.items() if not messages.is_depth(sink.topic, sink.message(0))]
    tree = [
        f"Topic        /{name}: {sink.topic.type}, {sink.count:,} messages, {sink.rate:.1f} Hz"
        for name, sink in bag.topics.items()
    ]
    poses = [name for name, sink in bag.topics.items() if sink.topic.type in POSES]
    state = settings.state or bag.candidates(commands=False) or poses[:1]
    action = settings.action or bag.candidates(commands=True) or [NEXT_STATE]
    keys = {
        "state": ([f"/{name}" for name in state], "topics to join, in order"),
        "action": (NEXT_STATE if NEXT_STATE in action else [f"/{name}" for name in action], f'or "{NEXT_STATE}"'),
        "cameras": ([f"/{name}" for name in colour], "colour"),
    }
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}  # {note}" for key, (value, note) in keys.items()]
    lines.append(f"# align_to = 30  # a rate, or a stream; the frames are now those of /{(*colour, *state, '')[0]}")
    return Survey(tree, "\n".join([heading(dataset), *lines]))
