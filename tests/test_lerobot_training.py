"""`robomind train`, with LeRobot's real trainer."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from robomind_assets import RobomindError
from robomind_assets.cli import app
from robomind_assets.dataset.lerobot.view import View
from robomind_assets.training.lerobot import trainer
from robomind_assets.training.lerobot.trainer import default_arguments, run_lerobot
from tests import lerobot_data, oracle
from tests.factories import robomind
from tests.lerobot_checks import curated, imported
from tests.lerobot_data import DEPTH, TOP

TINY_ACT = {
    "policy.device": "cpu",
    "policy.pretrained_backbone_weights": "null",
    "policy.chunk_size": 4,
    "policy.n_action_steps": 4,
    "policy.dim_model": 16,
    "policy.dim_feedforward": 16,
    "policy.n_heads": 2,
    "policy.n_encoder_layers": 1,
    "policy.n_vae_encoder_layers": 1,
    "batch_size": 2,
    "steps": 2,
    "num_workers": 1,
}


@pytest.mark.slow
def test_act_trains_with_workers_and_resumes_on_the_same_release(tmp_path):
    pytest.importorskip("accelerate")
    pytest.importorskip("datasets")
    load_file = pytest.importorskip("safetensors.numpy").load_file
    project, episodes = curated(tmp_path)
    arguments = [f"--{name}={value}" for name, value in TINY_ACT.items()]
    done = robomind("train", "--warehouse", project.warehouse, "--", *arguments, "--output_dir", tmp_path / "run")
    assert "dataset.num_frames=17 " in done.stderr
    assert done.stderr.count("\n") < 50
    assert "3 episodes at an assumed 30 Hz" in done.stderr
    model = tmp_path / "run/checkpoints/last/pretrained_model"
    assert load_file(model / "model.safetensors")["model.action_head.bias"].shape == (14,)
    normaliser = load_file(next(model.glob("policy_preprocessor*normalizer*.safetensors")))
    train = np.concatenate([oracle.action(path)[kept] for path, kept, _ in episodes[:3]])
    np.testing.assert_allclose(normaliser["action.std"], train.std(axis=0), rtol=1e-5)
    config = json.loads((model / "train_config.json").read_text())
    assert (config["policy"]["push_to_hub"], config["trackio"]["enable"]) == (False, False)
    origin = json.loads((model / "robomind_release.json").read_text())
    assert (origin["dataset"], origin["release"]) == (project.dataset, "v1")

    project.add("later")
    project.build()
    resume = ["--resume=true", f"--config_path={model / 'train_config.json'}", "--steps=3", "--num_workers=0"]
    assert "resumes on h5_agilex_3rgb v1" in robomind("train", "--release", "v2", "--", *resume, check=False).stderr
    done = robomind("train", "--", *resume, env={"ROBOMIND_CACHE": str(tmp_path / "another cache")})
    assert "dataset.num_frames=17 " in done.stderr
    assert model.resolve().parent.name == "000003"
    assert json.loads((model / "robomind_release.json").read_text()) == origin


def test_an_imported_datasets_depth_is_trained_on_only_if_asked_for(tmp_path, monkeypatch):
    source = lerobot_data.image_dataset(tmp_path / "source", (3,), cameras=[TOP], depth="uint16")
    project, views = imported(source, tmp_path), []
    monkeypatch.setattr(trainer, "train", lambda view, *others: views.append(view))
    for options in ([], ["--depth"]):
        done = CliRunner().invoke(app, ["train", "--warehouse", str(project.warehouse), *options])
        assert done.exit_code == 0, done.output
    assert [view.meta.camera_keys for view in views] == [[TOP], [TOP, DEPTH]]
    assert views[0].meta.features.keys() == project.open().lerobot().features.keys() - {DEPTH}
    assert View.reopen(json.loads(json.dumps(views[0].origin))).meta.camera_keys == [TOP]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("--step=2", "unrecognized arguments: --step=2. Did you mean --steps?"),
        ("--policy.chunk_size=8", "n_action_steps"),
        ("--output_dir=.", "already exists"),
    ],
)
def test_a_mistake_in_lerobots_arguments_is_one_message(mistake, message):
    pytest.importorskip("accelerate")
    pytest.importorskip("datasets")
    with pytest.raises(RobomindError, match=message):
        run_lerobot(["--dataset.repo_id=some/data", *default_arguments([]), mistake])


def test_nothing_is_uploaded_unless_asked():
    def defaults(*arguments):
        return dict(option[2:].split("=") for option in default_arguments(arguments))

    private = {"policy.push_to_hub": "false", "trackio.enable": "false", "trackio.push_to_hub": "false"}
    assert defaults() == private | {"policy.type": "act"}
    assert defaults("--policy.path", "some/model", "--policy.repo_id=me/model") == private
    assert "policy.push_to_hub" not in defaults("--policy.push_to_hub", "true")
    assert defaults("--policy.type=act", "--trackio.enable=true").keys() == private.keys() - {"trackio.enable"}
    assert defaults("--reward_model.type=sarm", "--trackio.space_id=me/runs") == {"reward_model.push_to_hub": "false"}
    with pytest.raises(RobomindError, match=r"Leave out --dataset\.root"):
        defaults("--dataset.root", "elsewhere")


def test_lerobots_episode_numbers_are_refused_with_the_filter_to_write():
    with pytest.raises(RobomindError, match=r'--where "episode_index NOT IN \(3,7\)"'):
        default_arguments(["--dataset.exclude_episodes=[3,7]"])
