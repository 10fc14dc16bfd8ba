"""Findings on joints and grippers, from comparing each episode with the dataset's others."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from statistics import median, median_low

import numpy as np

from robomind_assets.model.layout import ACTION, STATE
from robomind_assets.model.records import Finding, Span
from robomind_assets.quality.measurements import MAX_SPANS, NO_LAG, MeasuredEpisode, overlap
from robomind_assets.quality.signal_roles import SignalRoles, signal_roles
from robomind_assets.quality.signals import DELIBERATE_MOVE
from robomind_assets.settings.quality import Quality

# An arm that moves less than this part of its usual travel is parked, and its signals may rest.
PARKED_TRAVEL = 0.05
# A gripper is expected to move in a task if it does in this share of the task's other episodes.
GRIPPER_USE_SHARE = 0.8
MIN_EPISODES = 3
# A signal that training does not see matters less.
UNUSED_WEIGHT = 0.4
# A follower falls further behind in quick moves, so it may be late by this multiple of its lag plus this margin.
LAG_FACTOR, LAG_MARGIN_SECONDS = 2, 0.25
# A velocity or a delta may reverse from one frame to the next, so only a step of this many usual travels is a jump.
REVERSAL_TRAVEL = 2


class MotionChecker:
    """Holds what is usual in a dataset. Its episodes all have the same state and action components.

    `lag_seconds` is how long the state takes to follow the action, or None if in most episodes it does not.
    """

    def __init__(self, episodes: Sequence[MeasuredEpisode], limits: Quality) -> None:
        self._limits = limits
        episodes = [episode for episode in episodes if episode.measurement.travel]
        self.lag_seconds, self._joint_lags = _usual_lags(episodes)
        if not episodes:
            return
        # An action that is just the next state is not measured, so some episodes may have fewer components.
        roles = max(map(self._roles, episodes), key=lambda roles: len(roles.components))
        complete = [episode for episode in episodes if len(episode.measurement.travel) == len(roles.components)]
        usual_travel = np.median([episode.measurement.travel for episode in complete], axis=0)
        self._scale: list[float] = roles.scale(usual_travel).tolist()

        travels, reaches = defaultdict(list), defaultdict(list)
        for episode in episodes:
            for arm, travel in zip(self._roles(episode).arm_signals, episode.measurement.signal_travel, strict=True):
                travels[arm.signal.name].append(travel)
            for component in episode.measurement.strokes:
                reaches[component].append(episode.measurement.reach[component])
        self._signal_travel = {name: median(values) for name, values in travels.items()}
        self._gripper_reach = {component: median_low(values) for component, values in reaches.items()}
        self._gripper_travel = self._expected_gripper_travel(roles, complete)

        # Where most joints are usually far from their action, that is a velocity or a delta rather than a position.
        astray = _in_most((episode.measurement.astray for episode in episodes), at_least=1)
        self._commands_motion = self.lag_seconds is None and 2 * len(astray) > len(roles.pairs)
        # What a component does in most episodes is no fault: it is a switch, or an action in other units.
        self._usual_spans = _in_most(
            [(span["kind"], span["component"]) for span in self._large(episode) if not _at_reset(span, episode)]
            for episode in episodes
        )
        self._usual_spans |= {("far", joint) for joint in astray}
        # An action that steps at one frame of most episodes is being handed from one controller to another.
        self._handover_frames = _in_most(
            [span["start_frame"] for span in episode.spans("jump") if _of_action(span, roles)] for episode in episodes
        )

    def findings(self, episode: MeasuredEpisode) -> list[Finding]:
        """A fault is reported once: a stuck state is also far from its action, and jumps when it comes free."""
        if not episode.measurement.travel:
            return []
        roles, found = self._roles(episode), list[Finding]()
        if episode.seconds() >= self._limits.stuck_seconds:
            found += self._stuck(roles, episode)
            found += self._grippers(roles, episode, {stuck["stream"] for stuck in found if stuck["start_frame"] == 0})
        stuck_signals = [finding for finding in found if finding["kind"] == "stuck_signal"]

        def caused_by_stuck_signal(span: Span) -> bool:
            sources = {STATE, roles.components[span["component"]].signal}
            sources |= {roles.components[action].signal for state, action in roles.pairs if state == span["component"]}
            return any(stuck["stream"] in sources and overlap(stuck, span) for stuck in stuck_signals)

        spans = [s for s in self._large(episode) if not self._is_usual(s, episode) and not caused_by_stuck_signal(s)]
        gap_starts = {gap["start_frame"] for gap in episode.spans("timestamp_gap")}
        jumps = [span for span in spans if span["kind"] == "jump" and span["start_frame"] not in gap_starts]
        for span in self._merged(jumps):
            component = roles.components[span["component"]]
            message = f"{component} jumps by {span['value']:.3g} in one frame, {self._share(span)}."
            found.append(episode.finding("jump", component.feature, span["value"], message, span))
        jump_ends = {jump["end_frame"] for jump in jumps}
        far = [s for s in spans if s["kind"] == "far" and not jump_ends & {s["start_frame"], s["end_frame"] + 1}]
        for span in self._merged(far):
            message = (
                f"The action is up to {span['value']:.3g} from {roles.components[span['component']]}, "
                f"{self._share(span)}, for {episode.seconds(span):.1f} s."
            )
            found.append(episode.finding("action_far_from_state", ACTION, span["value"], message, span))
        return found

    def _roles(self, episode: MeasuredEpisode) -> SignalRoles:
        return signal_roles(episode.row.layout, self._limits.grippers)

    def _size(self, span: Span) -> float:
        """In parts of the usual travel. A component that never moves elsewhere has only this span to go by."""
        return span["value"] / (self._scale[span["component"]] or span["value"])

    def _share(self, span: Span) -> str:
        return f"{self._size(span):.0%} of its usual travel"

    def _is_usual(self, span: Span, episode: MeasuredEpisode) -> bool:
        """A reset is a fault even if every episode has one."""
        if _at_reset(span, episode):
            return False
        is_action_jump = span["kind"] == "jump" and _of_action(span, self._roles(episode))
        if self._commands_motion and (span["kind"] == "far" or (is_action_jump and self._size(span) < REVERSAL_TRAVEL)):
            return True
        is_handover = is_action_jump and span["start_frame"] in self._handover_frames
        return is_handover or (span["kind"], span["component"]) in self._usual_spans

    def _large(self, episode: MeasuredEpisode) -> list[Span]:
        """The jumps and distances from the action that pass the thresholds, and that lag does not explain."""
        limits = self._limits
        large = [span for span in episode.spans("jump") if self._size(span) > limits.jump_travel]
        for span in episode.measurement.far_spans:
            lag = max(self.lag_seconds or 0, self._joint_lags.get(span["component"], 0))
            is_lag = span["delay"] <= (LAG_FACTOR * lag + LAG_MARGIN_SECONDS) * episode.row.fps
            if not is_lag and episode.seconds(span) >= limits.far_seconds and self._size(span) > limits.far_travel:
                large.append(span)
        return large

    def _merged(self, spans: list[Span]) -> list[Span]:
        """Spans that overlap become one, which names its worst component."""
        merged: list[Span] = []
        for span in sorted(spans, key=lambda span: span["start_frame"]):
            if merged and overlap(merged[-1], span):
                start, end = merged[-1]["start_frame"], max(merged[-1]["end_frame"], span["end_frame"])
                merged[-1] = max(merged[-1], span, key=self._size) | {"start_frame": start, "end_frame": end}
            else:
                merged.append(span)
        return sorted(merged, key=self._size)[-MAX_SPANS:]

    def _stuck(self, roles: SignalRoles, episode: MeasuredEpisode) -> Iterator[Finding]:
        measured, limits = episode.measurement, self._limits
        moved = [
            travel / scale if scale else float(travel > 0)
            for travel, scale in zip(measured.travel, self._scale, strict=False)
        ]
        if (most := max(moved)) <= limits.idle_travel:
            message = f"The robot never moves: no component covers more than {most:.1%} of its usual travel."
            yield episode.finding("stuck_signal", roles.components[0].feature, most, message)
            return
        held = [span for span in episode.spans("held") if episode.seconds(span) >= limits.stuck_seconds]
        for arm, travel, reach in zip(roles.arm_signals, measured.signal_travel, measured.signal_reach, strict=True):
            name, weight = arm.signal.name, 1 if arm.trained_on else UNUSED_WEIGHT
            # A position's own size stands in for its travel where it is stuck in most episodes.
            usual = max(self._signal_travel[name], reach if arm.is_position else 0)
            if usual > 0 and 0 <= travel <= limits.stuck_travel * usual:
                if arm.trained_on and reach == 0:
                    yield episode.finding("stuck_signal", name, 0, f"{name} is 0 in every frame.")
                elif any(moved[joint] > PARKED_TRAVEL for joint in arm.arm_joints):
                    message = f"{name} changes by {travel:.2g} in the whole episode, while its arm moves."
                    yield episode.finding("stuck_signal", name, travel, message, weight=weight)
            elif usual > 0:
                for span in (span for span in held if span["stream"] == name):
                    message = f"{name} repeats one reading for {episode.seconds(span):.1f} s, while its arm moves."
                    yield episode.finding("stuck_signal", name, episode.seconds(span), message, span, weight)

    def _expected_gripper_travel(
        self, roles: SignalRoles, episodes: list[MeasuredEpisode]
    ) -> dict[tuple[str, int], float]:
        """The usual travel of each gripper component, in the tasks that use it."""
        tasks, expected = defaultdict(list), {}
        for episode in episodes:
            tasks[episode.row.task].append(episode.measurement)
        for task, peers in tasks.items():
            for component in roles.grippers.tolist() if len(peers) >= MIN_EPISODES else ():
                usual = median(peer.travel[component] for peer in peers)
                moves = sum(peer.travel[component] > self._limits.inert_travel * usual for peer in peers)
                used = usual > DELIBERATE_MOVE * median(peer.reach[component] for peer in peers)
                if used and moves >= GRIPPER_USE_SHARE * (len(peers) - 1):
                    expected[task, component] = usual
        return expected

    def _grippers(self, roles: SignalRoles, episode: MeasuredEpisode, stuck: set[str | None]) -> Iterator[Finding]:
        """One finding for a hand at most, and only if all of its fingers agree."""
        measured, limits, task = episode.measurement, self._limits, episode.row.task
        hands, reported = defaultdict(list), set()
        for index in roles.grippers.tolist():
            hands[roles.components[index].side, roles.components[index].feature].append(index)
        for (side, feature), fingers in hands.items():
            if side in reported or stuck & {STATE, roles.components[fingers[0]].signal}:
                continue
            ratios = {i: measured.reach[i] / self._gripper_reach[i] for i in fingers if i in measured.strokes}
            expected = {i: self._gripper_travel[task, i] for i in fingers if (task, i) in self._gripper_travel}
            if ratios and all(max(ratio, 1 / ratio) > limits.gripper_ratio for ratio in ratios.values()):
                kind, index = "gripper_scale", next(iter(ratios))
                value = ratios[index]
                message = (
                    f"reaches {measured.reach[index]:.3g}, {value:.3g} times the usual {self._gripper_reach[index]:.3g}"
                )
            elif expected and all(measured.travel[i] <= limits.inert_travel * usual for i, usual in expected.items()):
                kind, index = "inert_gripper", next(iter(expected))
                value = measured.travel[index]
                message = f"moves by {value:.2g}, where it usually moves by {expected[index]:.3g} in this task"
            else:
                continue
            reported.add(side)
            yield episode.finding(kind, feature, value, f"{roles.components[index]} {message}.")


def _usual_lags(episodes: Sequence[MeasuredEpisode]) -> tuple[float | None, dict[int, float]]:
    """The median lag in seconds of the dataset, and of each joint that has one in several episodes."""
    of_episodes, of_joints = [], defaultdict(list)
    for episode in episodes:
        fps = episode.row.fps
        lags = {joint: lag / fps for joint, lag in enumerate(episode.measurement.lags) if lag != NO_LAG and fps}
        if lags:
            of_episodes.append(median(lags.values()))
        for joint, lag in lags.items():
            of_joints[joint].append(lag)
    if not of_episodes or 2 * len(of_episodes) < len(episodes):
        return None, {}
    several = min(MIN_EPISODES, len(episodes))
    return median_low(of_episodes), {i: median_low(lags) for i, lags in of_joints.items() if len(lags) >= several}


def _in_most[Key: Hashable](keys_by_episode: Iterable[list[Key]], at_least: int = MIN_EPISODES) -> set[Key]:
    """The keys that more than half of the episodes have."""
    episodes = [set(keys) for keys in keys_by_episode]
    counts = Counter(key for keys in episodes for key in keys)
    return {key for key, count in counts.items() if count >= at_least and 2 * count > len(episodes)}


def _of_action(span: Span, roles: SignalRoles) -> bool:
    return roles.components[span["component"]].feature == ACTION


def _at_reset(span: Span, episode: MeasuredEpisode) -> bool:
    return span["kind"] == "jump" and any(overlap(span, reset) for reset in episode.spans("reset"))
