"""Archives build to what their unpacked tree does, in one pass, and nothing damaged is kept."""

import io
import itertools
import os
import random
import shutil
import signal
import subprocess
import tarfile
import threading
import time
import zipfile
import zlib
from pathlib import Path

import pytest

import robomind_assets as rm
from robomind_assets.storage import archives
from tests import faults
from tests.equality import assert_same_dataset
from tests.factories import AGILEX, Project, robomind
from tests.s3_server import upload

NAMES = "abcd"


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """Two tasks, unpacked and built."""
    project = Project(tmp_path_factory.mktemp("tree"))
    paths = [faults.add(project, name, task="pick", split="val" if name == "d" else "train") for name in NAMES]
    paths.append(faults.add(project, "e", task="wipe"))
    (project.data / AGILEX / "pick" / "zh_description.txt").write_text("拿起杯子")
    (project.data / "RoboMIND_v1_2_instr.csv").write_text("task,instruction\npick,Pick it up\n")
    project.build()
    return project, paths


def pack(tree, project, task, suffix=".tar.gz", part_bytes=None):
    """As RoboMIND's are: the members start at the task, and the archive lies in the robot's folder."""
    source, archive = tree[0].data / AGILEX, project.data / AGILEX / f"{task}{suffix}"
    archive.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(tree[0].data / "RoboMIND_v1_2_instr.csv", project.data)
    if suffix == ".zip":
        shutil.make_archive(archive.with_suffix(""), "zip", source, task)
    else:
        subprocess.run(["tar", "--sort=name", "-caf", archive, "-C", source, task], check=True)
    if part_bytes is None:
        return [archive]
    subprocess.run(["split", "-b", str(part_bytes), archive, f"{archive}.part-"], check=True)
    archive.unlink()
    return sorted(archive.parent.glob(f"{archive.name}.part-*"))


def build(project, **options):
    return rm.build(project.data, project.warehouse, workers=1, **options)[0]


def names(project):
    return "".join(sorted(key.split("/")[-3] for key in project.open().episodes()["episode_key"].to_pylist()))


@pytest.mark.parametrize(("suffix", "part_bytes"), [(".tar.gz", 9000), (".tar", None), (".zip", None)])
def test_archives_give_what_the_unpacked_tree_does(tree, project, suffix, part_bytes):
    parts = [*pack(tree, project, "pick", suffix, part_bytes), *pack(tree, project, "wipe", suffix)]
    assert build(project, link=suffix == ".tar").stored == 5
    assert_same_dataset(tree[0].warehouse, project.warehouse, AGILEX)
    assert set(project.open().episodes()["description"].to_pylist()) == {"拿起杯子", None}
    assert not project.files("*.npz")
    faults.assert_no_orphans(project)

    # An archive that is read now is rejected.
    files, status = project.files(), parts[1].stat()
    parts[1].write_bytes(bytes(status.st_size)), os.utime(parts[1], ns=(status.st_atime_ns, status.st_mtime_ns))
    if part_bytes:
        assert (build(project).new, project.files()) == (False, files)
    shutil.rmtree(project.data), shutil.copytree(tree[0].data, project.data)
    unpacked = build(project, prune=True)
    assert (unpacked.new, unpacked.stored, unpacked.missing) == (False, 0, 0)


def test_an_archive_of_stored_episodes_writes_no_picture(tree, tmp_path):
    project = faults.clone(tree[0], tmp_path)
    project.data, blobs = tmp_path / "downloads", set(project.files("*.blob"))
    pack(tree, project, "pick")
    assert (build(project).moved, set(project.files("*.blob")), names(project)) == (4, blobs, "abcde")


def test_a_partial_download_gives_its_whole_episodes_and_then_the_rest(tree, project):
    parts = pack(tree, project, "pick", part_bytes=4000)
    held = {part: part.read_bytes() for part in parts}
    gap = parts[len(parts) * 2 // 3]
    gap.unlink()
    first = build(project)
    assert 0 < first.episodes < 4
    assert f"the part before {parts[parts.index(gap) + 1]} is missing" in first.rejected[f"{AGILEX}/pick.tar.gz"]
    gap.write_bytes(held[gap])
    rest = build(project)
    assert (rest.stored, rest.rejected, names(project)) == (4 - first.episodes, {}, NAMES)
    gap.unlink()
    assert (build(project, prune=True).removed, names(project)) == (0, NAMES)


def with_a_flipped_picture_bit(tree, archive):
    """Uncompressed blocks, so that the damage decodes and only the checksum tells."""
    with tarfile.open(archive, "w:gz", compresslevel=0) as tar:
        tar.add(tree[0].data / AGILEX / "pick", "pick")
    good = archive.read_bytes()
    faults.flip(archive, faults.jpegs(tree[1][0])[2][-60:-20])
    return good


def test_nothing_of_an_archive_that_fails_its_checksum_is_kept(tree, project):
    (archive,), _ = pack(tree, project, "pick"), pack(tree, project, "wipe")
    good = with_a_flipped_picture_bit(tree, archive)
    assert "pick.tar.gz is damaged" in build(project).rejected[f"{AGILEX}/pick.tar.gz"]
    assert names(project) == "e"
    faults.assert_no_orphans(project)
    archive.write_bytes(good)
    assert (build(project).rejected, names(project)) == ({}, "abcde")


def test_what_an_unchecked_start_gave_is_replaced_if_the_whole_archive_differs(tree, project):
    (archive,) = pack(tree, project, "pick")
    good = with_a_flipped_picture_bit(tree, archive)
    archive.write_bytes(archive.read_bytes()[: len(good) // 2])
    partial = build(project).episodes
    archive.write_bytes(good)
    assert build(project).stored == 4 - partial + 1
    stored = faults.read(project, "frames", "v2")[faults.PICTURE].to_pylist()
    assert stored == [picture for path in tree[1][:4] for picture in faults.jpegs(path)]


def test_an_interrupted_build_goes_on_from_what_it_had_written(tree, project):
    pack(tree, project, "pick")
    project.build("raw_files")
    blobs = set(project.files("*.blob"))
    assert (len(blobs), build(project).stored, set(project.files("*.blob"))) == (4, 4, blobs)
    pack(tree, project, "wipe"), project.build("raw_files"), faults.gc(project)
    assert (build(project).stored, faults.verify(project).problems) == (1, [])


def test_members_never_become_paths_and_have_a_limit(tree, project, monkeypatch):
    archive = project.data / "cups.zip"
    archive.parent.mkdir()
    with zipfile.ZipFile(archive, "w") as opened:
        for name in ("../../escaped/episode_0.hdf5", "__MACOSX/._episode_1.hdf5"):
            opened.writestr(name, b"x")
        opened.write(tree[1][0], "/episode_2.hdf5")
    assert build(project).dataset == "cups"
    assert rm.open(project.warehouse).episodes()["episode_key"].to_pylist() == ["cups/episode_2.hdf5"]
    assert not list(project.root.parent.rglob("escaped"))
    monkeypatch.setattr(archives, "MAX_MEMBER_BYTES", 100)
    with pytest.raises(archives.Damaged, match="expands past the limit"):
        list(archives.members(*archives.find([str(archive)])))


def test_other_archives_are_left_alone_and_inspect_reads_the_start(tree, project):
    parts = pack(tree, project, "pick", part_bytes=4000)
    for part in parts[len(parts) // 2 :]:
        part.unlink()
    shutil.make_archive(project.data / "code", "gztar", Path(__file__).parent, Path(__file__).name)
    (project.data / "broken.zip").write_text("not a zip")
    said = robomind("inspect", project.data).stdout
    assert "Pick it up" in said
    assert ("code" in said.split(), "broken" in said) == (False, False)


@pytest.mark.parametrize("suffix", [".tar.gz", ".tar"])
def test_any_cut_gives_whole_members_and_says_that_it_is_one(tmp_path, suffix):
    seeded, whole, stops = random.Random(0), io.BytesIO(), []
    contents = {f"task/{number}": seeded.randbytes(seeded.choice([0, 512, 700, 3000])) for number in range(8)}
    with tarfile.open(fileobj=whole, mode="w:gz" if suffix == ".tar.gz" else "w") as tar:
        for name, content in contents.items():
            (entry := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(entry, io.BytesIO(content))
            stops.append(tar.offset)
        end = tar.offset + 1024
    path, data = tmp_path / f"task{suffix}", whole.getvalue()
    for cut in [*seeded.sample(range(min(end, len(data))), 60), 0, 512, 1024, len(data)]:
        path.write_bytes(data[:cut])
        (archive,), found, incomplete = archives.find([str(path)]), {}, False
        try:
            for member in archives.members(archive):
                archives.copy(archive, member, (content := bytearray()).extend)
                found[member.name] = content
        except archives.Incomplete:
            incomplete = True
        assert found == dict(list(contents.items())[: len(found)])
        readable = zlib.decompressobj(31).decompress(data[:cut]) if suffix == ".tar.gz" else data[:cut]
        assert len(found) >= sum(stop < len(readable) for stop in stops), cut
        assert (incomplete, len(found) == 8 or incomplete) == (cut < len(data), True), cut


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_any_damage_to_a_zip_is_named_or_leaves_its_members_right(tmp_path, method):
    path, refused = tmp_path / "task.zip", 0
    with zipfile.ZipFile(path, "w", method) as opened:
        opened.writestr("task/é", b"abc" * 9)
    whole = path.read_bytes()
    for position, value in itertools.product(range(len(whole)), (b"\0", b"\xff")):
        path.write_bytes(whole[:position] + value + whole[position + 1 :])
        (archive,) = archives.find([str(path)])
        try:
            for member in archives.members(archive):
                archives.copy(archive, member, (content := bytearray()).extend)
                assert content == b"abc" * 9
        except archives.Incomplete, archives.Damaged, archives.DamagedMember:
            refused += 1
    assert refused > 50


def test_parts_past_the_650th_and_names_that_are_not_utf_8(tree, project):
    (project.data / AGILEX).mkdir(parents=True)
    archive = project.data / AGILEX / "pick.tar"
    with tarfile.open(archive, "w", format=tarfile.GNU_FORMAT, encoding="gbk") as tar:
        tar.add(tree[1][0], "pick/success_episodes/train/杯/data/trajectory.hdf5")
    subprocess.run(["split", "-b", str(archive.stat().st_size // 700), archive, f"{archive}.part-"], check=True)
    archive.unlink()
    assert archive.with_name("pick.tar.part-zaab").exists()
    assert (build(project).rejected, names(project)) == ({}, r"\xb1\xad")


@pytest.mark.slow
def test_archives_on_s3_into_a_warehouse_on_s3(tree, project, s3):
    pack(tree, project, "pick", part_bytes=9000), pack(tree, project, "wipe", ".zip")
    rm.build(upload(project.data, f"{s3}/downloads"), f"{s3}/warehouse", workers=1)
    assert_same_dataset(tree[0].warehouse, f"{s3}/warehouse", AGILEX)


def build_until_killed(project, doom):
    """`doom` is how many files there are in the warehouse when the build is to die, and a delay after that."""
    faults.fork_worker()

    def kill():
        while sum(len(names) for _, _, names in os.walk(project.warehouse)) < doom[0]:
            time.sleep(0.002)
        time.sleep(doom[1])
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=kill, daemon=True).start()
    project.build(workers=1, commit_seconds=0)
    os.killpg(0, signal.SIGKILL)


@pytest.mark.parametrize("round", range(int(os.environ.get("KILLS", "2"))))
def test_kills_lose_and_double_nothing(tree, project, round):
    """Each round kills a build and then its successor. Even rounds kill while the archives are read."""
    pack(tree, project, "pick", part_bytes=9000), pack(tree, project, "wipe", ".zip")
    chance, files = random.Random(round), 0
    for most in (9, 4) if round % 2 == 0 else (90, 40):
        doom = files + chance.randint(most // 3, most), chance.uniform(0, 0.01)
        assert faults.in_victim(build_until_killed, project, doom) == -signal.SIGKILL
        files = len(project.files())
    build(project)
    assert_same_dataset(tree[0].warehouse, project.warehouse, AGILEX)
    assert faults.releases(project) == ["v1"]
    faults.gc(project), faults.assert_no_orphans(project)
    assert (len(project.files("*.blob")), project.files("*.npz"), faults.verify(project).problems) == (5, {}, [])


def test_of_two_members_with_one_name_the_later_counts_and_a_sparse_one_is_filled_in(tree, project):
    (folder := project.root / "cups").mkdir()
    archive = project.data / "cups.tar"
    archive.parent.mkdir()
    for source, padding in zip(tree[1], (0, 2**20), strict=False):
        os.truncate(episode := shutil.copy(source, folder / "episode_0.hdf5"), source.stat().st_size + padding)
        subprocess.run(["tar", "--sparse", "-rf", archive, "-C", project.root, "cups"], check=True)
    with tarfile.open(archive) as tar:
        assert tar.getmembers()[-1].issparse()
    project.dataset = "cups"
    assert build(project).episodes == 1
    assert faults.read(project, "frames")[faults.PICTURE].to_pylist() == faults.jpegs(episode)


def test_an_archive_of_the_download_whose_start_is_damaged_is_reported(tree, project):
    (archive,), _ = pack(tree, project, "pick"), pack(tree, project, "wipe")
    archive.write_text("<html>Please log in.</html>")
    assert "pick.tar.gz is damaged" in build(project).rejected[f"{AGILEX}/pick.tar.gz"]
