"""Columns and checks that are derived by users' own functions."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from types import GeneratorType
from typing import Any

from robomind_assets import storage, user_code
from robomind_assets.dataset.columns import ALWAYS, ON_REQUEST
from robomind_assets.dataset.lerobot.meta import CONTROL_FEATURES
from robomind_assets.dataset.own_columns import RESERVED_NAMES
from robomind_assets.execution.context import BuildContext, StoredEpisode, behind
from robomind_assets.lake import columns
from robomind_assets.lake.columns import Column
from robomind_assets.lake.frames import Frames, Group
from robomind_assets.media.clips import UndecodablePicture
from robomind_assets.model.declarations import Declaration, DeclaredFunction
from robomind_assets.model.errors import BadEpisode, RobomindError, unknown
from robomind_assets.model.layout import ACTION, STATE, Array, Layout, Signal, digest
from robomind_assets.model.records import EMBEDDING
from robomind_assets.pipeline.curation import labels
from robomind_assets.pipeline.derived import user_values
from robomind_assets.pipeline.derived.derivation import Derivation, Output, Workspace
from robomind_assets.pipeline.derived.results import Result, stored_values
from robomind_assets.pipeline.derived.stage import Derived, derive, layouts_of, workspace_for
from robomind_assets.pipeline.derived.user_episode import Episode, Inputs

RESERVED = {STATE, ACTION, EMBEDDING, *RESERVED_NAMES, *ALWAYS, *ON_REQUEST, *CONTROL_FEATURES}


@dataclass(frozen=True)
class UserFunction(Derivation):
    """`folder` is None in a build that may not import the code. Then the declaration is the stored one.

    `upstream` are the users' columns among its inputs, and `signal` is its own column, once the type is known.
    """

    reference: str
    declaration: Declaration
    upstream: tuple[UserFunction, ...]
    folder: str | None = None
    source_version: str = ""
    signal: Signal | None = field(default=None, compare=False)

    @property
    def column_name(self) -> str:
        return self.declaration.name or self.name

    @cached_property
    def method(self) -> str:
        return digest(self.declaration.model_dump(exclude_defaults=True), [other.method for other in self.upstream])

    @cached_property
    def recorded_inputs(self) -> list[str]:
        derived = {other.column_name for other in self.upstream}
        return [name for name in self.declaration.inputs if name not in derived]

    def version(self, episode: StoredEpisode) -> str:
        inputs = _inputs(episode.row.layout)
        versions = [*map(inputs.settings_version, self.recorded_inputs), *(up.version(episode) for up in self.upstream)]
        return _version(self.method, episode.row.task, episode.row.fps, *versions)

    def outputs(self, layout: Layout, vectors: bool) -> dict[Column, list[Column]]:
        read = [column for name in self.recorded_inputs for column in Inputs(layout).columns(name, vectors)]
        read += [columns.signal(other.signal, vectors) for other in self.upstream if other.signal]
        return {columns.signal(self.signal, vectors): read} if self.signal else {}

    def definition(self, layout: Layout) -> dict[str, Any]:
        return {"function": self.reference} | self.declaration.model_dump(mode="json", exclude_none=True)

    def set_up(self) -> tuple[DeclaredFunction, list[object]]:
        function = user_code.load(self.reference, str(self.folder))
        if function.declaration != self.declaration:
            raise RobomindError(f"{self.reference} has changed since this process imported it. Start the build anew.")
        with user_code.blamed(f"The setup of {self.reference} failed."):
            return function, [function.setup()] if function.setup else []

    def compute(self, episode: StoredEpisode, workspace: Workspace) -> Output:
        result, values = Result(declaration=self.declaration), {}
        if self.has_inputs(episode):
            returned = self._call(episode, workspace)
            with self._checking_result(episode):
                if self.signal is None:
                    findings = user_values.as_findings(returned, self.name, episode.frame_count)
                    result = result.but(findings=json.dumps(findings))
                else:
                    rows = user_values.conformed(self._rows(returned, episode), self.signal)
                    values = stored_values(self.signal, rows, episode.frame_count)
                    is_scalar = self.signal.per_episode and not self.signal.shape
                    result = result.but(signal=self.signal, value=json.dumps(rows.item()) if is_scalar else None)
        return Output(values, result.text)

    def has_inputs(self, episode: StoredEpisode) -> bool:
        derived = (Result.of(episode.ledger, other.name).signal for other in self.upstream)
        return set(self.recorded_inputs) <= set(_inputs(episode.layout).names) and all(derived)

    def try_out(self, options: storage.Options, group: Group[StoredEpisode]) -> Signal | None:
        """The column that the first sound episode's values call for."""
        with workspace_for(self, options, group) as workspace:
            for episode in group.episodes:
                try:
                    returned = self._call(episode, workspace)
                except BadEpisode:
                    continue
                with self._checking_result(episode):
                    rows = self._rows(returned, episode)
                dtype, per_episode = user_values.dtype_for(rows, self.declaration), self.declaration.per == "episode"
                shape = rows.shape[1:]
                return Signal(
                    name=self.column_name, dtype=dtype, shape=shape, derived=self.method, per_episode=per_episode
                )
        return None

    def _rows(self, returned: Any, episode: StoredEpisode) -> Array:
        return user_values.as_rows(returned, self.declaration, episode.frame_count)

    def _call(self, episode: StoredEpisode, workspace: Workspace) -> Any:
        function, arguments = workspace.prepared
        read = _inputs(episode.layout).reader(episode, workspace)
        inputs = {name: read(name) for name in self.recorded_inputs}
        for signal in filter(None, (other.signal for other in self.upstream)):
            values = workspace.group.signals(episode, [signal])[signal.name]
            inputs[signal.name] = values[0].copy() if signal.per_episode else values.copy()
        try:
            with user_code.blamed(f"{self.reference} failed on episode {episode.episode_key}."):
                returned = function(Episode(episode, inputs), *arguments)
                return list(returned) if isinstance(returned, GeneratorType) else returned
        except UndecodablePicture as error:
            raise BadEpisode(f"{self.reference} cannot read it. {error}") from error

    @contextmanager
    def _checking_result(self, episode: StoredEpisode) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError) as error:
            raise RobomindError(
                f"What {self.reference} returned for episode {episode.episode_key} cannot be stored: "
                f"{str(error).rstrip('.')}."
            ) from None


def derive_user_function(build: BuildContext, name: str) -> Derived:
    """Bring one column or check up to date, after the columns that it reads. Nothing if the dataset has none such."""
    function = next((function for function in user_functions(build) if function.name == name), None)
    if function is None:
        return derive(build, [])
    for other in function.upstream:
        derive_user_function(build, other.name)
    episodes = build.stored_episodes()
    function = next(function for function in user_functions(build) if function.name == name)
    if stale := list(filter(function.is_stale, episodes)):
        if function.folder is None:
            raise _needs_code(build, function.reference, f"{len(stale):,} of the episodes wait for it")
        _refuse_depth_left_out(build, function, stale)
        if function.declaration.per and not function.signal:
            function = replace(function, signal=_find_type(build, function, stale))
    return derive(build, [function])


def require_up_to_date(build: BuildContext) -> None:
    for function in user_functions(build):
        if stale := list(filter(function.is_stale, build.stored_episodes())):
            if function.folder is None:
                raise _needs_code(build, function.reference, f"{len(stale):,} of the episodes wait for it")
            raise behind(function.name)


def user_functions(build: BuildContext) -> list[UserFunction]:
    """The dataset's columns and then its checks, as listed."""
    references = build.dataset_settings.functions
    episodes = build.stored_episodes() if references else []
    folder, layouts = build.settings.code_folder(build.db.dataset), layouts_of(episodes)
    # Of the sources, since a column outlives the depth that compacting leaves out.
    sources = dict.fromkeys(episode.row.layout for episode in episodes)
    recorded = list(dict.fromkeys(name for layout in sources for name in _inputs(layout).names))
    cameras = {camera.key for layout in layouts for camera in layout.cameras}
    in_sheet = labels.sheet_in_force(build).own_columns if episodes else []
    functions: list[UserFunction] = []
    for name, reference in references.items() if episodes else ():
        earlier = {function.column_name: function for function in functions if function.declaration.per}
        results = list(map(Result.parse, {state["result"] for e in episodes if (state := e.ledger.state_of(name))}))
        code = None if folder is None else user_code.load(reference, folder)
        declaration = code.declaration if code else _stored_declaration(build, reference, results)
        function = UserFunction(
            name,
            reference,
            declaration,
            tuple(earlier[key] for key in declaration.inputs if key in earlier),
            folder,
            user_code.source_version() if code else "",
            light=not (code and (code.setup or code.gpu)) and cameras.isdisjoint(declaration.inputs),
            gpu=bool(code and code.gpu),
        )
        _check_names(function, reference in build.dataset_settings.checks, [*recorded, *earlier], in_sheet)
        signals = (result.signal for result in results if result.signal and result.signal.derived == function.method)
        functions.append(replace(function, signal=_current_signal(function, episodes) if any(signals) else None))
    return functions


def _current_signal(function: UserFunction, episodes: Sequence[StoredEpisode]) -> Signal | None:
    current = (Result.of(episode.ledger, function.name).signal for episode in episodes if function.is_made(episode))
    return next(filter(None, current), None)


def _check_names(function: UserFunction, listed_as_check: bool, offered: list[str], in_sheet: Sequence[str]) -> None:
    is_check = function.declaration.per is None
    if is_check != listed_as_check:
        kind = "check" if is_check else "column"
        raise RobomindError(f"{function.reference} is a {kind}. List it under `{kind}s` in robomind.toml.")
    if not is_check and function.column_name in (*RESERVED, *offered, *in_sheet):
        raise RobomindError(
            f"{function.reference} cannot make the column {function.column_name!r}, since that name is taken. "
            "Choose another with @rm.column(name=...)."
        )
    for name in function.declaration.inputs:
        if name not in offered:
            raise unknown(f"input of {function.reference}", name, offered)


def _stored_declaration(build: BuildContext, reference: str, results: Sequence[Result]) -> Declaration:
    declarations = {result.declaration for result in results if result.declaration}
    if len(declarations) != 1:
        raise _needs_code(build, reference, "it is half made" if declarations else "no episode has it")
    return declarations.pop()


def _needs_code(build: BuildContext, reference: str, cause: str) -> RobomindError:
    return RobomindError(
        f"{build.db.dataset} needs {reference} to be run: {cause}. Code is imported only if it is named in a "
        "robomind.toml that you chose, so nothing was published. If you trust it, build with --config "
        f"{build.in_force.row.file or 'FILE'}. To do without it, give --config a copy that does not list it."
    )


def _refuse_depth_left_out(build: BuildContext, function: UserFunction, stale: Sequence[StoredEpisode]) -> None:
    """Otherwise new episodes would lack the column, or pass the check, though their sources have its inputs."""
    if build.compact_settings is None or build.compact_settings.depth:
        return
    for episode in stale:
        in_source, stored = (set(_inputs(layout).names) for layout in (episode.row.layout, episode.layout))
        if left_out := sorted((in_source - stored).intersection(function.recorded_inputs)):
            raise RobomindError(
                f"{function.reference} reads {left_out[0]}, which `compact_depth = false` leaves out of "
                f"{episode.episode_key}. Under [datasets.{build.db.dataset}] in robomind.toml, remove that line to "
                "store depth again from the sources, or take the function out."
            )


def _find_type(build: BuildContext, function: UserFunction, stale: Sequence[StoredEpisode]) -> Signal | None:
    """Workers can write only a column that the table has, so the function is first tried on one episode."""
    attempt = partial(function.try_out, build.dataset_settings.storage_options)
    for group in Frames.open(build.db).groups(filter(function.has_inputs, stale)):
        ((_, signal),) = build.map_groups(f"Trying {function.name}", attempt, [group], function.light, function.gpu)
        if signal:
            return signal
    raise RobomindError(f"No episode has all the inputs of {function.reference} in a form that can be read.")


@lru_cache(maxsize=1024)
def _inputs(layout: str) -> Inputs:
    return Inputs(Layout.parse(layout))


@lru_cache(maxsize=4096)
def _version(*parts: object) -> str:
    return digest(parts)
