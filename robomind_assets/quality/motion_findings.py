"""Judging joints and grippers against how they move in the dataset's other episodes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median, median_low

import numpy as np

from robomind_assets.layout import ACTION, STATE
from robomind_assets.quality.anatomy import Anatomy, anatomy
from robomind_assets.quality.measurements import MOST_SPANS, Measured, Span, touch
from robomind_assets.quality.signals import DELIBERATE
from robomind_assets.records import Finding
from robomind_assets.settings.quality import Quality

# An arm that moves less than this part of its usual travel is parked, and its signals may rest.
PARKED = 0.05
# A gripper is expected to move in a task if it does in this share of the task's other episodes.
EXPECTED = 0.8
LEAST_EPISODES = 3
# A signal that training does not see matters less.
UNUSED_WEIGHT = 0.4


class MotionJudge:
    """Holds what is usual in a dataset. Its episodes all have the same state and action components."""

    def __init__(self, episodes: Sequence[Measured], limits: Quality) -> None:
        self._limits = limits
        episodes = [each for each in episodes if each.measurement.travel]
        if not episodes:
            return
        # An action that is just the next state is not measured, so some episodes may have fewer components.
        robot = max(map(self._anatomy, episodes), key=lambda each: len(each.components))
        alike = [each for each in episodes if len(each.measurement.travel) == len(robot.components)]
        self._scale: list[float] = robot.scale(np.median([each.measurement.travel for each in alike], axis=0)).tolist()

        travels, reaches = defaultdict(list), defaultdict(list)
        for each in episodes:
            for watched, travel in zip(self._anatomy(each).watched, each.measurement.signal_travel, strict=True):
                travels[watched.signal.name].append(travel)
            for component in each.measurement.strokes:
                reaches[component].append(each.measurement.reach[component])
        self._signal_travel = {name: median(values) for name, values in travels.items()}
        self._gripper_reach = {component: median_low(values) for component, values in reaches.items()}
        self._stroke = self._expected_strokes(robot, alike)

        # What most episodes do is the component's nature: a switch, an angle that wraps, an action in other units.
        counts = Counter(key for each in episodes for key in {(s["kind"], s["component"]) for s in self._large(each)})
        astray = Counter(component for each in episodes for component in each.measurement.astray)
        self._habits = {key for key, count in counts.items() if count >= LEAST_EPISODES and 2 * count > len(episodes)}
        self._habits |= {("far", component) for component, count in astray.items() if 2 * count > len(episodes)}

    def findings(self, episode: Measured) -> list[Finding]:
        """A fault is reported once: a stuck state is also far from its action, and jumps when it comes free."""
        if not episode.measurement.travel:
            return []
        robot, found = self._anatomy(episode), list[Finding]()
        if episode.seconds() >= self._limits.stuck_seconds:
            found += self._stuck(robot, episode)
            found += self._grippers(robot, episode, {each["stream"] for each in found if each["start_frame"] == 0})
        stuck, gaps = [each for each in found if each["kind"] == "stuck_signal"], episode.spans("timestamp_gap")

        def explained(at: Span) -> bool:
            sources = {STATE, robot.components[at["component"]].signal}
            sources |= {robot.components[action].signal for state, action in robot.pairs if state == at["component"]}
            return (at["kind"], at["component"]) in self._habits or any(
                each["stream"] in sources and touch(each, at) for each in stuck
            )

        spans = [each for each in self._large(episode) if not explained(each)]
        gap_starts = {each["start_frame"] for each in gaps}
        jumps = [each for each in spans if each["kind"] == "jump" and each["start_frame"] not in gap_starts]
        for each in self._merged(jumps):
            component = robot.components[each["component"]]
            message = f"{component} jumps by {each['value']:.3g} in one frame, {self._share(each)}."
            found.append(episode.finding("jump", component.feature, each["value"], message, each))
        edges = {each["end_frame"] for each in jumps}
        far = (
            each for each in spans if each["kind"] == "far" and not edges & {each["start_frame"], each["end_frame"] + 1}
        )
        for each in self._merged(list(far)):
            message = (
                f"The action is up to {each['value']:.3g} from {robot.components[each['component']]}, "
                f"{self._share(each)}, for {episode.seconds(each):.1f} s."
            )
            found.append(episode.finding("action_far_from_state", ACTION, each["value"], message, each))
        return found

    def _anatomy(self, episode: Measured) -> Anatomy:
        return anatomy(episode.row.layout, self._limits.grippers)

    def _size(self, span: Span) -> float:
        """In parts of the usual travel. A component that never moves elsewhere has only this span to go by."""
        return span["value"] / (self._scale[span["component"]] or span["value"])

    def _share(self, span: Span) -> str:
        return f"{self._size(span):.0%} of its usual travel"

    def _large(self, episode: Measured) -> list[Span]:
        limits = self._limits
        lasting = (each for each in episode.spans("far") if episode.seconds(each) >= limits.far_seconds)
        return [
            *(each for each in episode.spans("jump") if self._size(each) > limits.jump_travel),
            *(each for each in lasting if self._size(each) > limits.far_travel),
        ]

    def _merged(self, spans: list[Span]) -> list[Span]:
        """Spans that touch become one, which speaks of its worst component."""
        merged: list[Span] = []
        for each in sorted(spans, key=lambda each: each["start_frame"]):
            if merged and touch(merged[-1], each):
                start, end = merged[-1]["start_frame"], max(merged[-1]["end_frame"], each["end_frame"])
                merged[-1] = max(merged[-1], each, key=self._size) | {"start_frame": start, "end_frame": end}
            else:
                merged.append(each)
        return sorted(merged, key=self._size)[-MOST_SPANS:]

    def _stuck(self, robot: Anatomy, episode: Measured) -> Iterator[Finding]:
        measured, limits = episode.measurement, self._limits
        moved = [
            travel / scale if scale else float(travel > 0)
            for travel, scale in zip(measured.travel, self._scale, strict=False)
        ]
        if (most := max(moved)) <= limits.idle_travel:
            message = f"The robot never moves: no component covers more than {most:.1%} of its usual travel."
            yield episode.finding("stuck_signal", robot.components[0].feature, most, message)
            return
        held = [each for each in episode.spans("held") if episode.seconds(each) >= limits.stuck_seconds]
        for watched, travel, reach in zip(robot.watched, measured.signal_travel, measured.signal_reach, strict=True):
            name, weight = watched.signal.name, 1 if watched.trained_on else UNUSED_WEIGHT
            # A position's own size stands in for its travel where it is stuck in most episodes.
            usual = max(self._signal_travel[name], reach if watched.position else 0)
            if usual > 0 and 0 <= travel <= limits.stuck_travel * usual:
                if watched.trained_on and reach == 0:
                    yield episode.finding("stuck_signal", name, 0, f"{name} is 0 in every frame.")
                elif any(moved[joint] > PARKED for joint in watched.arm):
                    message = f"{name} changes by {travel:.2g} in the whole episode, while its arm moves."
                    yield episode.finding("stuck_signal", name, travel, message, weight=weight)
            elif usual > 0:
                for each in (each for each in held if each["stream"] == name):
                    message = f"{name} repeats one reading for {episode.seconds(each):.1f} s, while its arm moves."
                    yield episode.finding("stuck_signal", name, episode.seconds(each), message, each, weight)

    def _expected_strokes(self, robot: Anatomy, episodes: list[Measured]) -> dict[tuple[str, int], float]:
        """The usual travel of each gripper component, in the tasks that use it."""
        tasks, strokes = defaultdict(list), {}
        for each in episodes:
            tasks[each.row.task].append(each.measurement)
        for task, peers in tasks.items():
            for component in robot.grippers.tolist() if len(peers) >= LEAST_EPISODES else ():
                usual = median(each.travel[component] for each in peers)
                moves = sum(each.travel[component] > self._limits.inert_travel * usual for each in peers)
                used = usual > DELIBERATE * median(each.reach[component] for each in peers)
                if used and moves >= EXPECTED * (len(peers) - 1):
                    strokes[task, component] = usual
        return strokes

    def _grippers(self, robot: Anatomy, episode: Measured, stuck: set[str | None]) -> Iterator[Finding]:
        """One finding for a hand at most, and only if all of its fingers agree."""
        measured, limits = episode.measurement, self._limits
        hands, reported = defaultdict(list), set()
        for index in robot.grippers.tolist():
            hands[robot.components[index].side, robot.components[index].feature].append(index)
        for (side, feature), fingers in hands.items():
            if side in reported or stuck & {STATE, robot.components[fingers[0]].signal}:
                continue
            ratios = {i: measured.reach[i] / self._gripper_reach[i] for i in fingers if i in measured.strokes}
            strokes = {i: self._stroke[episode.row.task, i] for i in fingers if (episode.row.task, i) in self._stroke}
            if ratios and all(max(ratio, 1 / ratio) > limits.gripper_ratio for ratio in ratios.values()):
                kind, index = "gripper_scale", next(iter(ratios))
                value = ratios[index]
                message = (
                    f"reaches {measured.reach[index]:.3g}, {value:.3g} times the usual {self._gripper_reach[index]:.3g}"
                )
            elif strokes and all(measured.travel[i] <= limits.inert_travel * usual for i, usual in strokes.items()):
                kind, index = "inert_gripper", next(iter(strokes))
                value = measured.travel[index]
                message = f"moves by {value:.2g}, where it usually moves by {strokes[index]:.3g} in this task"
            else:
                continue
            reported.add(side)
            yield episode.finding(kind, feature, value, f"{robot.components[index]} {message}.")
