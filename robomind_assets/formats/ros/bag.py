"""One bag: scanning its files, choosing among its topics, and giving those as a recording."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import combinations

import numpy as np

from robomind_assets.formats.arrays import listing
from robomind_assets.formats.arrays.pictures import refuse_unread_camera
from robomind_assets.formats.hdf5.robots import matches
from robomind_assets.formats.ros import clocks, messages
from robomind_assets.formats.ros.containers import Container, Topic
from robomind_assets.formats.ros.files import open_container
from robomind_assets.formats.ros.listing import METADATA
from robomind_assets.formats.ros.topics import Counted, Numbers, Pictures, Text, Timed
from robomind_assets.model.errors import BadEpisode, UnknownLayout
from robomind_assets.model.layout import Array, Slice
from robomind_assets.model.recording import Recording
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings
from robomind_assets.settings.robot import NEXT_STATE

COMMAND = re.compile(r"command|cmd|target|desired|master|leader|action|teleop|joint_trajectory$", re.IGNORECASE)
COMMAND_TYPES = re.compile(r"sensor_msgs/msg/JointState|trajectory_msgs/msg/JointTrajectory|std_msgs/msg/Float\d+\w*")
INSTRUCTION = re.compile(r"(^|/)(language_|task_)?(instruction|task|task_description|prompt)$", re.IGNORECASE)
CAMERA_SUFFIX = re.compile(r"(/(colou?r|rgb|depth|image\w*|compressed\w*))+$")
SIDES = re.compile(r"left|right", re.IGNORECASE)
JOINT_SIGNALS = ("/velocity", "/effort")
INSPECT = "`robomind inspect` lists the bag's topics."


class Bag:
    """Topics go by their names without the first slash, as the settings have them."""

    def __init__(self, stack: ExitStack, raw: RawFile, settings: DatasetSettings) -> None:
        self._settings = settings
        self._files: list[Container] = []
        self._named = _signal_names(*settings.state, *settings.action, *settings.streams)
        self._sinks: dict[str, Counted] = {}
        # The files and their sinks refer to each other, and would stay in memory until the next collection.
        stack.callback(self._files.clear)
        names = listing.detail(raw).files
        for name in (name for name in names if name != f"/{METADATA}"):
            file = open_container(stack, raw.path + name, settings.storage_options, f"/{METADATA}" in names)
            self._files.append(file)
            file.scan(self._sink_for)
        self.topics = {name: sink for name, sink in sorted(self._sinks.items()) if sink.count}
        if not self.topics:
            raise BadEpisode("The bag holds no messages, as when a recording is aborted or cut short. Remove it.")

    def _sink_for(self, topic: Topic) -> Counted:
        name = topic.name.strip("/")
        if name not in self._sinks:
            self._sinks[name] = self._new_sink(name, topic)
        sink = self._sinks[name]
        if sink.wanted_bytes and sink.topic.type != topic.type:
            raise BadEpisode(f"{topic.name} is both {sink.topic.type} and {topic.type}. `ignore` it in robomind.toml.")
        return sink

    def _new_sink(self, name: str, topic: Topic) -> Counted:
        settings = self._settings
        if matches(name, settings.ignore):
            return Counted(topic)
        if topic.type in (messages.IMAGE, messages.COMPRESSED_IMAGE):
            return Pictures(topic, self._files)
        if topic.type == messages.TEXT:
            wanted = name == settings.instruction.strip("/") if settings.instruction else INSTRUCTION.search(name)
            return Text(topic) if wanted else Counted(topic)
        is_named = matches(name, self._named) or any(signal.startswith(f"{name}/") for signal in self._named)
        is_command = COMMAND.search(name) and COMMAND_TYPES.fullmatch(topic.type)
        may_serve = not settings.action if is_command else not settings.state and topic.type == messages.JOINT_STATE
        optional = [suffix for suffix in JOINT_SIGNALS if not matches(name + suffix, self._named)]
        return Numbers(topic, optional) if is_named or may_serve else Counted(topic)

    def of_kind[T: Counted](self, kind: type[T]) -> dict[str, T]:
        return {name: sink for name, sink in self.topics.items() if isinstance(sink, kind)}

    def candidates(self, commands: bool) -> list[str]:
        """The topics that could be the state, or the action."""
        return [
            name
            for name, sink in self.of_kind(Numbers).items()
            if sink.components()
            and bool(COMMAND.search(name)) == commands
            and (COMMAND_TYPES.fullmatch(sink.topic.type) if commands else sink.topic.type == messages.JOINT_STATE)
        ]

    def cameras(self) -> dict[str, Pictures]:
        """The picture topics in use. Of a camera that was recorded both ways, the compressed one is taken."""
        pictures, given = self.of_kind(Pictures), self._settings.robot_overrides
        chosen = {}
        for name, sink in pictures.items():
            patterns = given.get("depth" if messages.is_depth(sink.topic, sink.message(0)) else "cameras")
            if patterns is None:
                is_used = not {f"{name}/compressed", f"{name}/compressedDepth"} & pictures.keys()
            else:
                is_used = matches(name, patterns) or matches(_camera_name(name), patterns)
            if is_used:
                chosen[name] = sink
        return chosen

    def recording(self) -> Recording:
        settings, numbers, cameras = self._settings, self.of_kind(Numbers), self.cameras()
        self._refuse_unread_cameras(cameras)
        state, action = settings.state or self._only_choice("state"), settings.action or self._only_choice("action")
        further = [name for name in numbers if matches(name, settings.streams)]
        further += [name for name in settings.streams if "*" not in name]
        signals: dict[str, Array] = {}
        names: dict[str, Sequence[str]] = {}
        sinks: dict[str, Timed] = {}
        for wanted in _signal_names(*state, *action, *further):
            for name, sink, components, values in self._signals(wanted):
                sinks[name], names[name], signals[name] = sink, components, values
        for topic_numbers in numbers.values():
            topic_numbers.forget_values()
        if missing := set(settings.joints) - {name for components in names.values() for name in components}:
            raise BadEpisode(f"No topic in use has the joint {min(missing)}, which `joints` names. {INSPECT}")
        first = {topic: sink.message(0) for topic, sink in cameras.items()}
        depth = {topic for topic, sink in cameras.items() if messages.is_depth(sink.topic, first[topic])}
        short = {topic: _camera_name(topic) + "_depth" * (topic in depth) for topic in cameras}
        uses = Counter(short.values())
        called = {topic: name if uses[name] == 1 and name not in signals else topic for topic, name in short.items()}
        sinks |= {called[topic]: sink for topic, sink in cameras.items()}
        used = list(dict.fromkeys(sinks.values()))
        times = dict(zip(used, clocks.sample_times(used, settings.timestamps), strict=True))
        for timed in self.of_kind(Timed).values():
            timed.forget_stamps()
        texts = list(self.of_kind(Text).values())
        return Recording(
            signals=signals,
            cameras={called[topic]: sink for topic, sink in cameras.items() if topic not in depth},
            depth={called[topic]: cameras[topic] for topic in depth},
            state=state,
            action=action,
            names=names,
            times={name: times[sink] for name, sink in sinks.items()},
            instruction=next((sink.text for sink in texts if sink.text), None),
            robot="ros",
            swapped={called[topic] for topic, sink in cameras.items() if messages.is_swapped(sink.topic, first[topic])},
            sources={name: topic for topic, name in called.items()},
            skipped=[name for name, sink in self.topics.items() if sink not in (*used, *texts)]
            + [name + suffix for name, sink in numbers.items() for suffix in sink.given_up],
        )

    def _refuse_unread_cameras(self, read: Collection[str]) -> None:
        """A topic such as /front/image_raw/theora is no loss beside another of its camera."""
        known = set(map(_camera_name, read))
        for name, sink in self.topics.items():
            is_twin = known & {_camera_name(name), _camera_name(name.rpartition("/")[0])}
            if messages.OTHER_PICTURES.fullmatch(sink.topic.type) and not is_twin:
                refuse_unread_camera(name, sink.topic.type, self._settings)

    def _only_choice(self, key: str) -> tuple[str, ...]:
        """Several topics are joined only if each has joints, or a side, of its own."""
        numbers, found = self.of_kind(Numbers), self.candidates(commands=key == "action")
        if not found:
            also = f', or to "{NEXT_STATE}"' if key == "action" else ""
            raise UnknownLayout(f"No topic looks like the {key}. Set `{key}` in robomind.toml to one{also}. {INSPECT}")
        for one, other in combinations(found, 2):
            overlap = set(numbers[one].components()) & set(numbers[other].components())
            if overlap and SIDES.findall(one) == SIDES.findall(other):
                raise UnknownLayout(
                    f"Both /{one} and /{other} could be the {key}. Set `{key}` in robomind.toml to either, or to both."
                )
        return tuple(found)

    def _signals(self, wanted: str) -> Iterator[tuple[str, Numbers, list[str], Array]]:
        """A topic's numbers, or those of one field. Joints bring their velocities and efforts, if all have them."""
        numbers = self.of_kind(Numbers)
        topic = max((name for name in numbers if f"{wanted}/".startswith(f"{name}/")), key=len, default=wanted)
        sink, suffix = numbers.get(topic), wanted.removeprefix(topic)
        components: list[str] = []
        if sink and sink.has_joints:
            suffix = suffix.removeprefix("/position")
            own = sink.components(suffix)
            components = [name for name in self._settings.joints if name in own] if self._settings.joints else own
        elif sink:
            prefix, suffix = re.escape(suffix[1:].replace("/", ".")), ""
            components = [name for name in sink.components() if not prefix or re.match(rf"{prefix}($|\.|_\d)", name)]
        if not (sink and components):
            raise BadEpisode(
                f"The bag has no numbers at /{wanted}. Correct robomind.toml, or remove the bag. {INSPECT}"
            )
        values = sink.values(suffix, components)
        yield wanted, sink, components, values
        for other in JOINT_SIGNALS if sink.has_joints and not suffix else ():
            if set(components) <= set(sink.components(other)):
                more = sink.values(other, components)
                if np.array_equal(np.isnan(more), np.isnan(values)):
                    yield topic + other, sink, components, more


def _signal_names(*parts: str) -> list[str]:
    return list(dict.fromkeys(Slice.parse(part).signal for part in parts if part != NEXT_STATE))


def _camera_name(topic: str) -> str:
    return (CAMERA_SUFFIX.sub("", topic) or topic).replace("/", "_")


@contextmanager
def open_bag(raw: RawFile, settings: DatasetSettings) -> Iterator[Recording]:
    with ExitStack() as stack:
        yield Bag(stack, raw, settings).recording()
