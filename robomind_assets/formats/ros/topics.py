"""What is kept of each topic while a bag is scanned: its numbers, where its pictures lie, or only its rate."""

import mmap
import struct
from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from robomind_assets import formats
from robomind_assets.formats.ros import messages
from robomind_assets.formats.ros.containers import MAX_RECORD_BYTES, Container, Topic
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Array

MAX_COMPONENTS, BLOCK_BYTES = 1024, 2**16
# Velocities and efforts that the settings do not name are given up past this size, to bound a long bag's memory.
MAX_OPTIONAL_BYTES = 2**24


class Counted:
    """A topic that is not read."""

    wanted_bytes = 0

    def __init__(self, topic: Topic) -> None:
        self.topic = topic
        self._count = self._first = self._last = 0

    def add(self, received: int, data: bytes, chunk: int, offset: int, length: int) -> None:
        self._count, self._first, self._last = self._count + 1, self._first or received, received

    @property
    def count(self) -> int:
        return self._count

    @property
    def rate(self) -> float:
        return (self.count - 1) * 1e9 / self._duration() if self._duration() > 0 else 0.0

    def _duration(self) -> int:
        return self._last - self._first


class Text(Counted):
    wanted_bytes = MAX_RECORD_BYTES
    text = ""

    def add(self, received: int, data: bytes, chunk: int, offset: int, length: int) -> None:
        super().add(received, data, chunk, offset, length)
        self.text = self.text or messages.decode(self.topic, data).data.strip()


class Timed(Counted):
    """Keeps each message's time of receipt and, if the topic has headers, the bytes that hold its stamp."""

    def __init__(self, topic: Topic) -> None:
        super().__init__(topic)
        self.received, self._starts = array("q"), bytearray()

    @property
    def count(self) -> int:
        return len(self.received)

    def stamps(self) -> Array:
        """Zero for a message that has none."""
        if not self._starts:
            return np.zeros(self.count, np.int64)
        if len(self._starts) != messages.STAMP_BYTES * self.count:
            raise ValueError(f"a message of {self.topic.name} ends inside its header")
        return messages.stamps(self.topic, self._starts)

    def forget_stamps(self) -> None:
        """The bag's files keep their sinks for as long as pictures are read."""
        self._starts = bytearray()

    def _duration(self) -> int:
        return self.received[-1] - self.received[0] if self.received else 0


class Pictures(Timed):
    """`files` are those opened so far. The last is the one that is being scanned."""

    wanted_bytes = messages.STAMP_BYTES

    def __init__(self, topic: Topic, files: Sequence[Container]) -> None:
        super().__init__(topic)
        self._files, self._places = files, array("q")
        self._preamble: bytes | None = None

    def add(self, received: int, data: bytes, chunk: int, offset: int, length: int) -> None:
        self.received.append(received)
        self._starts += data[: messages.STAMP_BYTES]
        self._places.extend((len(self._files) - 1, chunk, offset, length))

    def message(self, index: int) -> Any:
        return messages.decode(self.topic, self._read(index))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Array | memoryview:
        """A compressed picture is cut out undecoded if all between its stamp and its size is as in the last one."""
        data = self._read(index)
        if self._preamble is not None and data.startswith(self._preamble, messages.STAMP_BYTES):
            start = messages.STAMP_BYTES + len(self._preamble) + 4
            stop = start + int.from_bytes(data[start - 4 : start], "little")
            if 0 <= len(data) - stop < 4:  # CDR may be padded.
                return messages.without_depth_header(memoryview(data)[start:stop])
        picture = messages.picture(self.topic, message := messages.decode(self.topic, data))
        if self.topic.type == messages.COMPRESSED_IMAGE and (start := _offset(message.data, data)):
            self._preamble = data[messages.STAMP_BYTES : start - 4]
        return picture

    def _read(self, index: int) -> bytes:
        file, chunk, offset, length = self._places[4 * index : 4 * index + 4]
        return self._files[file].message(chunk, offset, length)


def _offset(values: Array, data: bytes) -> int:
    """Where decoded values lie in their message, or 0 if they are no view of it."""
    start: int = values.ctypes.data - np.frombuffer(data, np.uint8).ctypes.data
    return start if messages.STAMP_BYTES < start <= len(data) - values.nbytes else 0


@dataclass
class _Rows:
    """The messages that have one list of components: their numbers in the topic, and their values end to end."""

    messages: array[int] = field(default_factory=lambda: array("i"))
    values: bytearray = field(default_factory=bytearray)
    earlier: list[mmap.mmap] = field(default_factory=list)

    def set_aside(self) -> None:
        """A buffer that keeps growing leaves holes in the heap as large as itself. Mapped blocks are given back."""
        if len(self.values) >= BLOCK_BYTES:
            self.earlier.append(mmap.mmap(-1, len(self.values)))
            self.earlier[-1].write(self.values)
            self.values.clear()

    def table(self, width: int) -> Array:
        if self.earlier:
            whole = mmap.mmap(-1, 8 * width * len(self.messages))
            while self.earlier:
                whole.write(self.earlier.pop(0))
            whole.write(self.values)
            self.earlier, self.values = [whole], bytearray()
        return np.frombuffer(self.earlier[0] if self.earlier else self.values).reshape(-1, width)


@dataclass(frozen=True)
class _Template:
    """A joint state as bytes. `split` gives the runs that must equal `fixed`, and between them the `rows`' values."""

    split: Callable[[bytes], tuple[bytes, ...]]
    fixed: tuple[bytes, ...]
    rows: list[tuple[int, _Rows]]

    @classmethod
    def of(cls, data: bytes, signals: Sequence[tuple[_Rows | None, Array]]) -> _Template | None:
        """None unless the decoded values are views of the message."""
        position = messages.STAMP_BYTES
        layout = f"{position}x"
        for _, values in signals:
            if (start := _offset(values, data)) < position or values.dtype != np.float64:
                return None
            layout += f"{start - position}s{values.nbytes}s"
            position = start + values.nbytes
        split = struct.Struct(f"{layout}{len(data) - position}s").unpack
        kept = [(2 * number + 1, rows) for number, (rows, _) in enumerate(signals) if rows is not None]
        return cls(split, split(data)[::2], kept)


class Numbers(Timed):
    """Decoding a joint state's names costs far more than the rest, so that is done only when they change."""

    wanted_bytes = MAX_RECORD_BYTES

    def __init__(self, topic: Topic, optional: Collection[str]) -> None:
        super().__init__(topic)
        self._optional = optional
        self.given_up: set[str] = set()
        self._rows: dict[tuple[str, tuple[str, ...]], _Rows] = {}
        self._templates: dict[int, _Template | None] = {}
        self._has_header: bool | None = None

    def add(self, received: int, data: bytes, chunk: int, offset: int, length: int) -> None:
        number, template = len(self.received), self._templates.get(length)
        if template and (runs := template.split(data))[::2] == template.fixed:
            for run, rows in template.rows:
                rows.messages.append(number)
                rows.values += runs[run]
        else:
            self._decode(data)
        self.received.append(received)
        if self._has_header:
            self._starts += data[: messages.STAMP_BYTES]
        if number % 2**10 == 2**10 - 1:
            self._save_memory()

    def _save_memory(self) -> None:
        for rows in self._rows.values():
            rows.set_aside()
        for suffix in self._optional:
            parts = {key: 8 * len(key[1]) * len(rows.messages) for key, rows in self._rows.items() if key[0] == suffix}
            if sum(parts.values()) > MAX_OPTIONAL_BYTES:
                self.given_up.add(suffix)
                self._rows, self._templates = {key: rows for key, rows in self._rows.items() if key not in parts}, {}

    def _decode(self, data: bytes) -> None:
        message = messages.decode(self.topic, data)
        signals: list[tuple[_Rows | None, Array]] = []
        if self._has_header is None:
            self._has_header = messages.has_header(message)
        for suffix, names, values in messages.numbers(self.topic, message):
            if suffix in self.given_up:
                signals.append((None, values))
                continue
            if (rows := self._rows.get((suffix, names))) is None:
                if len(names) > MAX_COMPONENTS or len(set(names)) < len(names):
                    raise BadEpisode(
                        f"{self.topic.name} names a joint twice, or holds more than {MAX_COMPONENTS:,} numbers in a "
                        "message. Leave it out in robomind.toml."
                    )
                rows = self._rows[suffix, names] = _Rows()
            rows.messages.append(self.count)
            rows.values += values.astype("=f8", copy=False).data.cast("B")
            signals.append((rows, values))
        if self.topic.type == messages.JOINT_STATE:
            self._templates[len(data)] = _Template.of(data, signals)

    def forget_values(self) -> None:
        self._rows, self._templates = {}, {}

    @property
    def has_joints(self) -> bool:
        return self.topic.type in (messages.JOINT_STATE, messages.TRAJECTORY)

    def components(self, suffix: str = "") -> list[str]:
        """Joints are sorted by name, since their order in the messages can change."""
        names = list(dict.fromkeys(name for own, names in self._rows if own == suffix for name in names))
        return sorted(names, key=formats.natural_order) if self.has_joints else names

    def values(self, suffix: str, components: Sequence[str]) -> Array:
        """A row for each message, with NaN for what it does not hold."""
        parts = [(names, rows) for (own, names), rows in self._rows.items() if own == suffix]
        if len(parts) == 1 and sorted(parts[0][0]) == sorted(components) and len(parts[0][1].messages) == self.count:
            # The columns are put in order where they are, since an hour of them is large.
            names, rows = parts[0]
            whole, order = rows.table(len(names)), list(map(names.index, components))
            for block in np.array_split(whole, -(-self.count // 2**14)):
                block[:] = block[:, order]
            self._rows[suffix, tuple(components)] = self._rows.pop((suffix, names))
            return whole
        table = np.full((self.count, len(components)), np.nan)
        for names, rows in parts:
            values, at = rows.table(len(names)), np.asarray(rows.messages)
            for column, name in enumerate(components):
                if name in names:
                    table[at, column] = values[:, names.index(name)]
        return table
