"""Embeddings, `similar` and `near_duplicate`, with a tiny random model. benchmarks/similar.py uses a real one."""

import zlib

import cv2
import numpy as np
import pytest

import robomind_assets as rm
from robomind_assets import demo
from robomind_assets.quality import footage
from tests import faults, oracle
from tests.factories import Project


def take(seed, frames=60):
    """A disc that wanders over the one scene that all takes share."""
    scene = cv2.resize(np.random.default_rng(0).integers(40, 120, (4, 4, 3), np.uint8), (128, 96))
    path = np.random.default_rng(seed).normal(0, 0.25, (frames, 2)).cumsum(axis=0)
    centres = (np.sin(path) * (50, 35) + (64, 48)).astype(int)
    return [cv2.circle(scene.copy(), centre.tolist(), 12, (255, 230, 200), -1) for centre in centres]


def add_footage(project, name, pictures, quality=95, split="train"):
    """An episode with these RGB pictures and joints of its own. Returns its key."""
    random = np.random.default_rng(zlib.crc32(name.encode()))
    names = [f"{arm}/joint_position_{side}" for arm in ("master", "puppet") for side in ("left", "right")]
    jpegs = [cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes() for picture in pictures]
    path = project.data / project.dataset / "pick/success_episodes" / split / name / "data/trajectory.hdf5"
    signals = {signal: demo.motion(random, len(pictures), 7) for signal in names}
    return project.key(demo.write_episode(path, signals, {"observations/rgb_images/camera_front": jpegs}))


def near_duplicates(data):
    rows = data.episodes().to_pylist()
    return {row["episode_key"]: found for row in rows for found in row["findings"] if found["kind"] == "near_duplicate"}


def changes(pictures):
    return footage.changes(thumbnails(pictures))


def thumbnails(pictures):
    small = (cv2.resize(picture, footage.DECODED_SIZE[::-1], interpolation=cv2.INTER_AREA) for picture in pictures)
    return np.array(list(map(footage.thumbnail, small)))


@pytest.mark.parametrize("seed", range(5))
def test_footage_matches_at_the_true_shift_and_only_there(seed):
    start, stop = np.random.default_rng(seed).integers(1, 15, 2)
    whole = take(seed)
    head, tail = changes(whole[:-stop]), changes(whole[start:])
    assert footage.best_overlap(head, tail) == (start, 0, 60 - start - stop, pytest.approx(1, abs=1e-4))
    assert footage.best_overlap(tail, head)[:2] == (0, start)
    assert footage.best_overlap(head, changes(take(seed + 100))).correlation < 0.5


def test_peaks_single_out_the_original_among_many_takes():
    takes = [thumbnails(take(seed)) for seed in range(40)]
    noise = np.random.default_rng(0).integers(-20, 20, takes[0][8:-5].shape)
    originals, copies = (
        np.stack(list(map(footage.peaks, group))) for group in (takes, [t[8:-5] + noise for t in takes])
    )
    assert footage.likeness_of_peaks(copies, originals).argmax(axis=1).tolist() == list(range(40))
    assert not footage.peaks(takes[0][:1]).any()


def test_still_footage_and_one_shared_flash_match_nothing():
    still = take(0)[:1] * 40
    flash = [*still[:20], take(1)[30], *still[20:]]
    assert footage.best_overlap(changes(still), changes(still)) is None
    assert footage.best_overlap(changes(flash), changes(flash)) is None
    assert footage.best_overlap(changes(still[:1]), changes(take(0))) is None


def test_similar_says_how_to_get_embeddings(project):
    project.add("a")
    project.build()
    with pytest.raises(rm.RobomindError, match=r"similarity\.model = "):
        project.open().similar(0)
    project.configure('similarity = { model = "any", camera = "camera_frnt" }')
    with pytest.raises(rm.RobomindError, match="Did you mean 'camera_front'"):
        project.build("embeddings")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_copy_is_found_and_other_takes_are_not(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    model = transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).eval()
    processor = transformers.BitImageProcessor(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28})
    for part in (model, processor):
        part.save_pretrained(tmp_path / "tiny")

    project = Project(tmp_path)
    project.configure('similarity = { model = "tiny", frames = 2 }\ncuration.exclude_findings = "near_duplicate"')
    smaller = [cv2.resize(picture, (96, 72), interpolation=cv2.INTER_AREA) for picture in take(1)[7:50]]
    copy = add_footage(project, "copy", smaller, quality=50, split="val")
    keys = [copy, *(add_footage(project, f"take_{seed}", take(seed)) for seed in (2, 3))]
    project.build(workers=1)
    assert near_duplicates(project.open()) == {}

    # The original comes later, and still it is the shorter one that is marked.
    original = add_footage(project, "original", take(1))
    assert project.build(workers=1)["embeddings"].updated == 1
    data = project.open()
    ((key, found),) = near_duplicates(data).items()
    assert (key, found["start_frame"], found["end_frame"]) == (copy, 0, 42)
    assert f"frames 7 to 49 of {original}, which is in train" in found["message"]
    assert [row["episode_key"] for row in data.episodes().to_pylist() if row["excluded"]] == [copy]

    def embedding(key):
        count = data.episode(key).info["frame_count"]
        shown = [oracle.colour(project.data / key, "camera_front", frame) for frame in (count // 4, 3 * count // 4)]
        with torch.inference_mode():
            vectors = model(**processor(images=shown, return_tensors="pt")).last_hidden_state.mean(1)
        return torch.nn.functional.normalize(torch.nn.functional.normalize(vectors).mean(0), dim=0).numpy()

    assert np.allclose(data.episode(original)["embedding"][0], embedding(original), atol=1e-5)
    expected = {key: embedding(key) @ embedding(original) for key in keys}
    similar = data.similar(original)
    assert similar["episode_key"].to_pylist() == sorted(expected, key=expected.get, reverse=True)
    assert np.allclose(similar["similarity"], sorted(expected.values(), reverse=True), atol=1e-5)
    assert len(data.similar(0, count=1)) == 1
    assert "embedding" not in data.lerobot()[0]
    assert not project.build(workers=1)["release"].new
    assert faults.verify(project).problems == []
