"""The episode that a user's function is given."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from robomind_assets.execution.context import StoredEpisode
from robomind_assets.lake import columns
from robomind_assets.lake.columns import Column
from robomind_assets.media.picture_sequence import PictureSequence
from robomind_assets.model.errors import unknown
from robomind_assets.model.layout import ACTION, STATE, Camera, Layout, Signal
from robomind_assets.pipeline.derived.derivation import Workspace


class Episode:
    """`episode[name]` is one of the function's inputs, for every stored frame, whatever curation trims.

    Signals are NumPy arrays with a row for each frame. Cameras are sequences of pictures that decode when indexed.
    """

    def __init__(self, stored: StoredEpisode, inputs: Mapping[str, Any]) -> None:
        self.key, self.task, self.fps = stored.episode_key, stored.row.task, stored.row.fps
        self.frame_count = stored.frame_count
        self._inputs = inputs

    def __getitem__(self, name: str) -> Any:
        if name not in self._inputs:
            raise unknown("input", name, self._inputs, "Add it to the function's `inputs`.")
        return self._inputs[name]


class Inputs:
    """What episodes of one layout offer to functions, under the names that training has for them."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._canonical = {key: names for key in (STATE, ACTION) if (names := layout.recipe.signals_of(key))}

    @cached_property
    def _streams(self) -> dict[str, Signal | Camera]:
        signals = (*self._layout.arrays, *self._layout.signals)
        return {"source/" * (signal.name in self._canonical) + signal.name: signal for signal in signals} | {
            camera.key: camera for camera in self._layout.cameras if camera.usable
        }

    @property
    def names(self) -> list[str]:
        return [*self._canonical, *self._streams]

    def settings_version(self, name: str) -> str | None:
        """Of the settings that change this input without its frames being stored again."""
        if name in self._canonical:
            return self._layout.recipe.version
        return stream.colour_order if isinstance(stream := self._streams.get(name), Camera) else None

    def columns(self, name: str, vectors: bool) -> list[Column]:
        """The columns of `frames` that it may be read from."""
        if name in self._canonical:
            used = self._canonical[name]
            return [columns.signal(signal, vectors) for signal in self._layout.signals if signal.name in used]
        if isinstance(stream := self._streams.get(name), Camera):
            return [columns.picture(stream), columns.link(stream)]
        return [columns.signal(stream, vectors), columns.episode_array(stream)] if stream else []

    def reader(self, episode: StoredEpisode, workspace: Workspace) -> Callable[[str], Any]:
        group, recipe = workspace.group, self._layout.recipe

        def read(name: str) -> Any:
            if name in self._canonical:
                # From the signals, so that a column need not wait for `canonical_actions`.
                own = recipe.but(**{"action": (), "next_state": False} if name == STATE else {"state": ()})
                used = [signal for signal in self._layout.signals if signal.name in own.signals]
                return own.apply(group.signals(episode, used))[name]
            if isinstance(stream := self._streams[name], Camera):
                return PictureSequence(workspace.pictures, group.clip(episode, stream))
            if stream in self._layout.arrays:
                return group.array(episode, stream).copy()
            return group.signals(episode, [stream])[stream.name].copy()

        return read
