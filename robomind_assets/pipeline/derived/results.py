"""What the ledger keeps of the derived columns that settings name, and how they reach a release."""

import json
from collections.abc import Iterator
from functools import lru_cache

import pyarrow as pa

from robomind_assets.lake import columns
from robomind_assets.lake.columns import Column
from robomind_assets.model.declarations import Declaration
from robomind_assets.model.layout import Array, Frozen, Layout, Signal
from robomind_assets.model.records import DerivedState, Finding, LedgerRow
from robomind_assets.settings import DatasetSettings


class Result(Frozen):
    """Of one function for one episode. `signal` is None if the episode lacks an input; `value` is a scalar's JSON."""

    declaration: Declaration | None = None
    signal: Signal | None = None
    value: str | None = None
    findings: str = "[]"

    @property
    def text(self) -> str:
        return self.model_dump_json(exclude_defaults=True)

    @staticmethod
    @lru_cache(maxsize=4096)
    def parse(text: str) -> Result:
        return Result.model_validate_json(text or "{}")

    @staticmethod
    def of(entry: LedgerRow, name: str) -> Result:
        return Result.parse(state["result"] if (state := entry.state_of(name)) else "")


def stored_values(signal: Signal, rows: Array, frame_count: int) -> dict[Column, pa.Array]:
    """An episode's own scalar is repeated in every row, for SQL. Its vector is held by the first row alone."""
    column = columns.signal(signal, vectors=False)
    values = columns.to_arrow(rows, column.type)
    if signal.is_episode_vector:
        values = pa.concat_arrays([values, pa.nulls(frame_count - 1, column.type)])
    elif signal.per_episode:
        values = pa.repeat(values[0], frame_count)
    return {column: values}


def states(entry: LedgerRow, settings: DatasetSettings) -> Iterator[DerivedState]:
    """A column that was taken out of the settings stays stored, and is left out of releases."""
    return filter(None, map(entry.state_of, settings.derived_names))


def rejection(entry: LedgerRow, settings: DatasetSettings) -> str | None:
    return next(
        (state["failure"] for state in states(entry, settings) if state["failure"] and not state["retry"]), None
    )


def findings(entry: LedgerRow, settings: DatasetSettings) -> list[Finding]:
    return [found for state in states(entry, settings) for found in json.loads(Result.parse(state["result"]).findings)]


def in_release(layout: str, entry: LedgerRow, settings: DatasetSettings) -> tuple[str, str]:
    """The episode's layout with its derived signals, and its own scalars as JSON."""
    results = [Result.parse(state["result"]) for state in states(entry, settings)]
    signals = tuple(result.signal for result in results if result.signal)
    values = {result.signal.name: json.loads(result.value) for result in results if result.signal and result.value}
    return _with_signals(layout, signals) if signals else layout, json.dumps(values) if values else ""


@lru_cache(maxsize=1024)
def _with_signals(text: str, signals: tuple[Signal, ...]) -> str:
    layout = Layout.parse(text)
    return layout.but(signals=layout.signals + signals).text
