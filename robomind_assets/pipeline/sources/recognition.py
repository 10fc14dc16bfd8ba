"""Which episode each source file holds. An episode is a recording: it keeps its key wherever its file goes.

A digest of the signals, taken when a file is first opened, finds the few episodes that a file could be. Pictures are
read only to tell these apart, and not at all for a file that was merely renamed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

from robomind_assets.execution.context import BuildContext, StoredEpisode
from robomind_assets.execution.engines import WorkerDied
from robomind_assets.formats.locations import place
from robomind_assets.model.layout import Layout
from robomind_assets.model.records import EpisodeRow, RawFile
from robomind_assets.pipeline.sources.stored_copy import StoredCopy, Survey, stored_copies
from robomind_assets.settings import DatasetSettings


@dataclass(frozen=True)
class KnownEpisode:
    """An episode before this build. One that was pruned has neither a source nor stored frames."""

    key: str
    signals_digest: str
    source: RawFile | None
    stored: StoredEpisode | None

    @property
    def is_only_copy(self) -> bool:
        """Its frames were copied, and an earlier build found its source gone."""
        return bool(self.stored and not self.stored.ledger.linked_path and self.source and not self.source.present)


@dataclass(frozen=True)
class _Comparison:
    """A file's content digest, and the stored episodes that it equals or whose videos it shows."""

    digest: str = ""
    equal: tuple[str, ...] = ()
    alike: tuple[str, ...] = ()


def recognise(build: BuildContext, files: Sequence[RawFile], known: Sequence[KnownEpisode]) -> list[RawFile]:
    """The described files, each under its episode's key, or else marked as a second copy of another file."""
    matcher = _Matcher(build, files, known)
    matcher.keep_unchanged()
    matcher.follow_renamed()
    matcher.compare_contents()
    matcher.follow_moved()
    matcher.follow_folders()
    matcher.assign_rest()
    return [matcher.assigned[place(raw)] for raw in files]


def known_episodes(
    sources: Mapping[str, RawFile], rows: Mapping[str, EpisodeRow], stored: Mapping[str, StoredEpisode]
) -> list[KnownEpisode]:
    def signals_digest(key: str) -> str:
        row = stored[key].row if key in stored else rows.get(key)
        return (row and row.signals_digest) or (sources[key].signals_digest if key in sources else "")

    return [KnownEpisode(key, signals_digest(key), sources.get(key), stored.get(key)) for key in {**rows, **sources}]


class _Matcher:
    """Each step gives keys to some of the files that are still `pending`, the surest matches first."""

    def __init__(self, build: BuildContext, files: Sequence[RawFile], known: Sequence[KnownEpisode]) -> None:
        self._build = build
        self._known = {episode.key: episode for episode in known}
        self._at = {
            place(episode.source): episode for episode in known if episode.source and episode.source.fingerprint
        }
        self._by_signals: dict[str, list[KnownEpisode]] = defaultdict(list)
        for episode in known:
            self._by_signals[episode.signals_digest].append(episode)
        self._pending = {place(raw): raw for raw in files}
        self._sharers = Counter(raw.signals_digest for raw in files)
        self._holders: dict[str, RawFile] = {}
        self._compared: dict[str, _Comparison] = {}
        self.assigned: dict[str, RawFile] = {}

    def keep_unchanged(self) -> None:
        for where, raw in list(self._pending.items()):
            episode = self._at.get(where)
            if episode is None or episode.source is None or raw.rejection:
                continue
            if episode.stored:
                unchanged = raw.fingerprint == episode.stored.ledger.fingerprint
            else:
                unchanged = (raw.fingerprint, None) == (episode.source.fingerprint, episode.source.rejection)
            if unchanged:
                self._assign(raw, episode.key)

    def follow_renamed(self) -> None:
        """The same signals in a file of the same size and time, or in the same place, need no picture read."""
        for raw in self._preferred_first():
            free = [
                candidate
                for candidate in self._candidates(raw)
                if candidate.key not in self._holders and candidate.source
            ]
            same = [episode for episode in free if episode.source and episode.source.fingerprint == raw.fingerprint]
            if len(free) == self._sharers[raw.signals_digest] == 1 and free[0] is self._at.get(place(raw)):
                same = free
            if len(same) == 1:
                self._assign(raw, same[0].key)

    def compare_contents(self) -> None:
        """Read the files whose signals are those of a stored episode or of another file."""
        sharing: dict[str, list[RawFile]] = defaultdict(list)
        for raw in self._pending.values():
            sharing[raw.signals_digest].append(raw)
        stored = {
            candidate.key: candidate.stored
            for raw in self._pending.values()
            for candidate in self._candidates(raw)
            if candidate.stored
        }
        for key, raw in self._holders.items():
            if raw.signals_digest in sharing and key not in stored:
                sharing[raw.signals_digest].append(raw)
        sharing.pop("", None)
        unread = []
        for raw in (raw for files in sharing.values() for raw in files):
            copies = [candidate.key for candidate in self._candidates(raw) if candidate.key in stored]
            equal = tuple(key for key in copies if stored[key].ledger.digest == raw.content_digest)
            if equal or (raw.content_digest and (raw.archive or not copies)):
                self._compared[place(raw)] = _Comparison(raw.content_digest, equal)
            elif copies or len(sharing[raw.signals_digest]) > 1:
                unread.append((raw, copies))
        if not unread:
            return
        held = stored_copies(self._build.db, (stored[key] for key in {key for _, keys in unread for key in keys}))
        tasks = [(raw, [held[key] for key in keys]) for raw, keys in unread]
        with self._build.progress.task("Comparing episodes", len(tasks)) as advance:
            for (raw, _), found in self._build.engine.map(partial(_compare, self._build.dataset_settings), tasks):
                self._compared[place(raw)] = _Comparison() if isinstance(found, WorkerDied) else found
                advance(1)

    def follow_moved(self) -> None:
        for test in (self._equals, self._looks_like, self._succeeds):
            for raw in self._preferred_first():
                free = [
                    candidate
                    for candidate in self._candidates(raw)
                    if candidate.key not in self._holders and test(raw, candidate)
                ]
                if free:
                    self._assign(raw, min(free, key=lambda episode: episode is not self._at.get(place(raw))).key)

    def follow_folders(self) -> None:
        """Where most of a folder's files turn up in another under their old names, the folder itself has moved."""
        named = {episode.source.name: episode for episode in self._at.values() if episode.source}
        moves: dict[tuple[str, str], list[tuple[RawFile, KnownEpisode]]] = defaultdict(list)
        for raw in (*self.assigned.values(), *self._pending.values()):
            if (episode := named.get(raw.name)) and episode.source and episode.source.path != raw.path:
                moves[episode.source.path.removesuffix(raw.name), raw.path.removesuffix(raw.name)].append(
                    (raw, episode)
                )
        for pairs in moves.values():
            if 2 * sum(raw is self._holders.get(episode.key) for raw, episode in pairs) > len(pairs):
                self._at |= {place(raw): episode for raw, episode in pairs if place(raw) not in self._at}

    def assign_rest(self) -> None:
        """A second copy is set aside, a changed file replaces its episode, and any other file is a new episode."""
        originals = {content: key for key, raw in self._holders.items() if (content := self._content(raw, key))}
        names = {raw.name for raw in self._pending.values()}
        for raw in self._preferred_first():
            content = self._content(raw)
            if content in originals:
                self._assign(replace(raw, duplicate_of=originals[content]), self._new_key(raw, names))
                continue
            episode = self._at.get(place(raw))
            if (
                episode is None
                and raw.name in self._known
                and not (self._known[raw.name].stored and self._known[raw.name].source)
            ):
                episode = self._known[raw.name]
            # A recorder that starts again in an emptied folder reuses the names of the episodes that were there.
            replaced = episode if episode and episode.key not in self._holders and not episode.is_only_copy else None
            key = replaced.key if replaced else self._new_key(raw, names)
            self._assign(raw, key)
            if content:
                originals[content] = key

    def _candidates(self, raw: RawFile) -> list[KnownEpisode]:
        return self._by_signals.get(raw.signals_digest, []) if raw.signals_digest else []

    def _equals(self, raw: RawFile, episode: KnownEpisode) -> bool:
        return episode.key in self._compared.get(place(raw), _Comparison()).equal

    def _looks_like(self, raw: RawFile, episode: KnownEpisode) -> bool:
        return episode.key in self._compared.get(place(raw), _Comparison()).alike

    def _succeeds(self, raw: RawFile, episode: KnownEpisode) -> bool:
        """The same signals are enough if the episode has no frames to lose, or if its own path was rewritten."""
        return episode.stored is None or (episode.source is not None and episode.source.path == raw.path)

    def _content(self, raw: RawFile, key: str = "") -> tuple[str, str | None] | None:
        """Equal for two copies of a recording. A copy with another instruction is there on purpose, and is kept."""
        if not raw.signals_digest:
            return None
        found = self._compared.get(place(raw))
        stored = self._known[key].stored if key in self._known else None
        digest = (
            found.digest
            if found
            else stored and stored.row.signals_digest == raw.signals_digest and stored.ledger.digest
        )
        return (digest, raw.source_instruction) if digest else None

    def _preferred_first(self) -> list[RawFile]:
        """Of two copies, the episode's source is the one where it was, and the one that is no symbolic link."""

        def rank(raw: RawFile) -> tuple[bool, bool]:
            return place(raw) not in self._at, self._sharers[raw.signals_digest] > 1 and Path(raw.path).is_symlink()

        return sorted(self._pending.values(), key=rank)

    def _new_key(self, raw: RawFile, names: set[str]) -> str:
        def keys() -> Iterator[str]:
            yield raw.name
            yield from (key for number in count(2) if (key := f"{raw.name}~{number}") not in names)

        return next(key for key in keys() if key not in self._known and key not in self._holders)

    def _assign(self, raw: RawFile, key: str) -> None:
        found = self._compared.get(place(raw))
        raw = replace(raw, episode_key=key, content_digest=found.digest if found else raw.content_digest)
        self._holders[key] = self.assigned[place(raw)] = raw
        del self._pending[place(raw)]


def _compare(settings: DatasetSettings, task: tuple[RawFile, list[StoredCopy]]) -> _Comparison:
    raw, copies = task
    layout = Layout.parse(raw.source_layout)
    survey = Survey.of(raw, layout, settings)
    if survey is None:
        return _Comparison()
    if equal := [copy.episode for copy in copies if copy.equals(survey)]:
        return _Comparison(equal[0].ledger.digest, tuple(episode.episode_key for episode in equal))
    alike = (copy.episode.episode_key for copy in copies if copy.looks_like(survey, settings))
    return _Comparison(survey.digest(), alike=tuple(alike))
