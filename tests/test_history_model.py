"""Seeded histories through `rm.build`, against a model of which recordings exist, with which split and rules.

HISTORY_STEPS=2000 runs that many steps, in histories of a hundred, and HISTORY_SEED=N others.
"""

import hashlib
import os
import random
import shutil
from collections import defaultdict
from contextlib import chdir, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from unittest import mock

import pytest

import robomind_assets as rm
from robomind_assets import settings as configuration
from robomind_assets.lake import database
from robomind_assets.lake import paths as places
from robomind_assets.lake.paimon import Table
from robomind_assets.maintenance.gc.command import collect_garbage
from robomind_assets.media.clips import ClipReader
from robomind_assets.model.records import RawFile
from tests.recordings import FRANKA, episode, first_numbers

STEPS, SEED = int(os.environ.get("HISTORY_STEPS", "60")), int(os.environ.get("HISTORY_SEED", "0"))
TASKS, NAMES = ("pour", "wipe", "stir"), ("e0", "e1", "e2")
DAMAGED = "damaged"


@dataclass
class Episode:
    """The key and the index are the product's to choose, once."""

    recording: float
    path: Path
    linked: bool
    key: str | None = None
    index: int | None = None
    missed: bool = False


class History:
    def __init__(self, folder, seed):
        self.random, self.folder, self.root = random.Random(seed), folder, folder / "data0"
        self.warehouse = str(folder / "wh")
        self.episodes, self.pruned, self.numbers = [], {}, {}
        self.link, self.fraction, self.excluded, self.written = False, 0.0, [], 0
        self.write(self.root / FRANKA / "base/success_episodes/all/e9/data/trajectory.hdf5")
        self.configure()
        self.build(self.root, folder)

    # The disk

    def slots(self):
        return [self.root / FRANKA / f"{t}/success_episodes/all/{n}/data/trajectory.hdf5" for t in TASKS for n in NAMES]

    def held(self, path):
        return self.numbers.get(hashlib.sha256(path.read_bytes()).digest(), DAMAGED) if path.exists() else None

    def pick(self, test=lambda held: held is not None):
        return self.random.choice([path for path in self.slots() if test(self.held(path))] or [None])

    def empty(self):
        if path := self.pick(lambda held: held is None):
            path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, path):
        self.written += 1
        path.unlink(missing_ok=True)  # It may be linked under a second name.
        number = float(episode(path, self.written, 3 + self.written % 2)[0, 0])
        self.numbers[hashlib.sha256(path.read_bytes()).digest()] = number

    def add(self):
        if path := self.empty():
            self.write(path)

    def replace(self):
        if path := self.pick():
            self.write(path)

    def damage(self):
        if path := self.pick():
            content = path.read_bytes()[:900]
            path.unlink(), path.write_bytes(content)

    def delete(self):
        if path := self.pick():
            path.unlink()

    def move(self):
        if (old := self.pick()) and (new := self.empty()):
            old.rename(new)

    def swap(self):
        if (one := self.pick()) != (other := self.pick()):
            one.rename(spare := self.folder / "spare"), other.rename(one), spare.rename(other)

    def duplicate(self):
        known = {each.recording for each in self.episodes}
        if (old := self.pick(known.__contains__)) and (new := self.empty()):
            self.random.choice([shutil.copy, shutil.copy2, os.link])(old, new)

    def link_task(self):
        if not (alias := self.root / FRANKA / "latest").is_symlink():
            alias.symlink_to("base")

    def rename_task(self):
        old, new = (self.root / FRANKA / task for task in self.random.sample(TASKS, 2))
        if old.exists():
            shutil.rmtree(new, ignore_errors=True), old.rename(new)

    def rename_root(self):
        self.root = self.root.rename(self.folder / f"data{int(self.root.name[4:]) + 1}")

    def configure(self):
        self.fraction = self.random.choice([0.0, 0.3, 0.6])
        self.excluded = self.random.sample(["*/pour/*", "*/e1/*", "*/wipe/*/e0/*"], self.random.randint(0, 2))
        table = f"validation_fraction = {self.fraction}\ncuration.exclude = {self.excluded}"
        (self.folder / "robomind.toml").write_text(f"[datasets.{FRANKA}]\n{table}\n")

    # The warehouse

    def build_somehow(self):
        tasks = [task for task in TASKS if any(self.listed(self.root / FRANKA / task).values())]
        data = self.root / FRANKA / self.random.choice(tasks) if tasks and self.random.random() < 0.3 else self.root
        cwd = self.random.choice([self.folder, self.root])
        link, prune = self.random.choice([None] * 4 + [True, False]), self.random.random() < 0.25
        self.build(data, cwd, link, prune, interrupt=self.random.random() < 0.2)

    def listed(self, data):
        paths = [*self.slots(), *self.root.glob(f"{FRANKA}/base/*/*/*/*/*")]
        found = {path: self.held(path) for path in paths if path.is_relative_to(data) and path.exists()}
        return {path: held != DAMAGED and held for path, held in found.items()}

    def build(self, data, cwd, link=None, prune=False, interrupt=False):
        print(f"build {data} from {cwd}: {link=}, {prune=}, {interrupt=}")

        def run():
            with chdir(cwd):
                return rm.build(data, self.warehouse, workers=1, link=link, prune=prune)

        if interrupt and link is not False:
            with suppress(KeyboardInterrupt), self.dying_at_commit(self.random.randint(1, 7)):
                run()
        try:
            run()
        except rm.RobomindError as error:
            if link is not False or "cannot be copied" not in str(error):
                raise
            assert any(each.linked and self.held(each.path) != each.recording for each in self.episodes)
        else:
            self.update(data, link, prune)
            self.check(copied=link is False)

    def dying_at_commit(self, number):
        commit, left = Table.commit, iter(range(number, -100, -1))

        def counted(*arguments, **options):
            if next(left) <= 1:
                raise KeyboardInterrupt
            return commit(*arguments, **options)

        return mock.patch.object(Table, "commit", counted)

    def update(self, data, link, prune):
        self.link = self.link if link is None else link
        listed = self.listed(data)
        unseen = [each for each in self.episodes if each.recording not in listed.values()]
        known = {each.recording: each for each in self.episodes}
        before = [(each.path, each) for each in self.episodes]
        for recording in listed.values():
            if recording in known:
                known[recording].path = self.source_of(known[recording], listed)
        self.follow_root(before, listed, unseen)
        for each in unseen:
            if each.missed and not each.linked and each.path in listed:
                each.path = each.path.with_name("overwritten")
        for path, recording in listed.items():
            if not recording or recording in known:
                continue
            here = [each for each in unseen if each.path == path and recording not in self.pruned]
            new = self.pruned.pop(recording, None) or (here[0] if here else Episode(recording, path, self.link))
            if here:
                unseen.remove(new)
            else:
                self.episodes.append(new)
            new.recording, new.path, new.linked, known[recording] = recording, path, self.link, new
        for each in self.episodes:
            each.linked &= not (link is False and self.held(each.path) == each.recording)
            each.missed = each in unseen and each.path not in listed and (each.missed or not each.path.exists())
        for each in unseen:
            if listed.get(each.path):
                each.path, each.missed = each.path.with_name("overwritten"), True
            if prune and each.path.is_relative_to(data) and each.path not in listed:
                self.episodes.remove(each)
                self.pruned[each.recording] = each

    def follow_root(self, before, listed, unseen):
        """A changed file is in its old place if most of its neighbours came along from the same root."""
        moves = defaultdict(list)
        for path, each in before:
            if (now := self.root.joinpath(*path.parts[-7:])) != path and now in listed:
                moves[path.parents[6]].append((now, each))
        for pairs in moves.values():
            if 2 * sum(each.path == now for now, each in pairs) > len(pairs):
                taken = {path for path, _ in before}
                known = {each.recording for each in self.episodes} | set(self.pruned)
                for now, each in pairs:
                    if each in unseen and now not in taken and listed[now] not in known:
                        each.path = now

    def source_of(self, episode, listed):
        """Of several copies, the product may follow any."""
        rows = database.Database(self.warehouse, FRANKA).rows(RawFile)
        (path,) = (Path(raw.path) for raw in rows if raw.episode_key == episode.key)
        assert listed[path] == episode.recording
        return path

    def check(self, copied=False):
        found, release = first_numbers(FRANKA, self.warehouse), rm.open(self.warehouse).source
        assert found.keys() <= {each.recording for each in self.episodes}
        for each in self.episodes:
            readable = not each.linked or self.held(each.path) == each.recording
            if not readable and each.recording not in found:
                continue
            row = found[each.recording]
            if each.key is None:
                each.key, each.index = row.episode_key, row.episode_index
                self.pruned = {number: old for number, old in self.pruned.items() if old.key != each.key}
            position = int.from_bytes(hashlib.sha256(each.key.encode()).digest()[:8]) / 2**64
            assert (row.episode_key, row.episode_index) == (each.key, each.index)
            assert row.split == ("val" if position < self.fraction else "train")
            assert (row.excluded is not None) == any(fnmatchcase(each.key, pattern) for pattern in self.excluded)
            assert row.task == each.path.parts[-6]
            assert (row.linked_path is not None) == each.linked
            assert not (copied and each.linked)
            if readable:
                clip = release.clip(list(found).index(each.recording), row.streams.cameras[0].key)
                assert len(ClipReader(None, release.relinked).decode(clip, range(len(clip)))) == row.frame_count

    def collect(self):
        old = places.release_names(self.warehouse, FRANKA)[:-1]
        before = first_numbers(FRANKA, self.warehouse)
        collect_garbage(configuration.load(warehouse=self.warehouse), FRANKA, self.random.sample(old, len(old) // 2))
        assert first_numbers(FRANKA, self.warehouse) == before

    def step(self):
        edits = [self.add] * 3 + [self.replace, self.damage, self.delete, self.move, self.swap, self.duplicate]
        others = [self.link_task, self.rename_task, self.rename_root, self.configure, self.collect]
        action = self.random.choice([*edits, *edits, *others, *[self.build_somehow] * 10])
        action()
        print(
            action.__name__,
            {f"{path.parts[-6]}/{path.parts[-3]}": self.held(path) for path in self.slots() if path.exists()},
        )


@pytest.mark.parametrize("seed", range(SEED, SEED + -(-STEPS // 100)))
def test_the_releases_agree_with_the_model(tmp_path, seed):
    history = History(tmp_path, seed)
    for _ in range(min(STEPS, 100)):
        history.step()
    history.build(history.root, tmp_path)
    assert len(history.episodes) > 1
