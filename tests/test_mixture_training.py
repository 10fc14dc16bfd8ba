"""`robomind train` on mixtures, with validation, signals and relative actions."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest

import robomind_assets as rm
from robomind_assets.dataset.lerobot.view import View
from robomind_assets.training.lerobot import trainer
from tests.factories import AGILEX, robomind
from tests.lerobot_checks import lerobot_warnings
from tests.lerobot_data import lerobot
from tests.robots import ALOHA, FRANKA, MIXTURE_OPTIONS, SETTINGS, UR, Robots, read
from tests.test_lerobot_training import TINY_ACT
from tests.test_trainer_exports import export

torch = pytest.importorskip("torch")
pytest.importorskip("accelerate")
pytest.importorskip("datasets")
pytestmark = lerobot_warnings

MEMBERS = [AGILEX, FRANKA, UR, ALOHA]


@pytest.fixture(scope="module")
def project(tmp_path_factory, pytestconfig):
    members, frames = (MEMBERS, 40) if pytestconfig.getoption("--slow") else ([UR, ALOHA], 8)
    project = Robots(tmp_path_factory.mktemp("training"), frames=frames)
    mixture = f"[mixtures.pretrain]\ndatasets = {json.dumps(members)}\npower = 0.5\n{MIXTURE_OPTIONS}"
    project.config.write_text(f"{SETTINGS}\n{mixture}")
    rm.build(project.data, project.warehouse, ["pretrain"], config=project.config, workers=2)
    return project


def train(project, *own, **arguments):
    passed_on = [f"--{name}={value}" for name, value in arguments.items()]
    return robomind("train", *own, "--", *passed_on, cwd=project.root, env={"OMP_NUM_THREADS": "1"}).stderr


def validation_losses(log):
    return [float(loss) for loss in re.findall(r"eval_loss=([\d.]+)", log)]


@pytest.mark.slow
def test_act_trains_and_validates_on_a_filtered_mixture(project, tmp_path):
    options = {"num_workers": 0, "eval_steps": 1, "max_eval_samples": 4, "output_dir": tmp_path / "run"}
    log = train(project, "pretrain", "--where", "task != 'wide'", **TINY_ACT | options)
    mixed = project["pretrain"].windows(tail="pad", where="task != 'wide'")
    assert f"dataset.num_frames={len(mixed)} " in log
    assert len(validation_losses(log)) == 2
    assert "in its own way" not in log
    model = tmp_path / "run/checkpoints/last/pretrained_model"
    assert [rm.ActionSpace.load(model, name) for name in MEMBERS] == mixed.action_spaces
    with lerobot():
        from lerobot.configs import PreTrainedConfig
        from lerobot.policies import make_pre_post_processors

        rm.patch_lerobot()
        before, _ = make_pre_post_processors(PreTrainedConfig.from_pretrained(model), model)
    batch = {key: mixed.batch([0, -1])[key] for key in ("action", "observation.state")}
    assert all(torch.allclose(before(batch)[key], values) for key, values in batch.items())


def test_absent_slots_add_nothing_to_the_loss():
    from robomind_assets.training.lerobot.masked_loss import MaskedLoss

    mask, predicted = torch.tensor([[1, 0, 1, 0], [1, 1, 1, 0]]).bool(), torch.rand(2, 3, 4, requires_grad=True)
    masked = MaskedLoss()
    masked.expect(mask)
    with masked.installed():
        loss = torch.nn.functional.l1_loss(predicted, torch.zeros(2, 3, 4), reduction="none").mean()
    loss.backward()
    assert torch.isclose(loss, (predicted[0][:, mask[0]].mean() + predicted[1][:, mask[1]].mean()) / 2)
    assert torch.equal(predicted.grad != 0, mask[:, None].expand(2, 3, 4))


def test_relative_statistics_equal_lerobots_own_and_the_checkpoints_file_undoes_its_processors(project, tmp_path):
    with lerobot() as LeRobotDataset:
        from lerobot.configs.default import DatasetConfig
        from lerobot.datasets.compute_stats import compute_relative_action_stats
        from lerobot.policies.pi05.configuration_pi05 import PI05Config
        from lerobot.processor.relative_action_processor import to_relative_actions

        from robomind_assets.training.lerobot.sources import ReleaseSource

        view = View(project[ALOHA].source, signals=["observations/effort"], signals_in_state=True)
        source, policy = (
            ReleaseSource(view, True),
            PI05Config(use_relative_actions=True, chunk_size=5, n_action_steps=5),
        )
        dataset = DatasetConfig("test/data", root=str(source.root()))
        config = SimpleNamespace(
            dataset=dataset, trainable_config=policy, rename_map={}, tolerance_s=1e-4, eval_steps=1
        )
        ours, held_out = source.datasets(config)
        project.dataset = ALOHA
        export(project, tmp_path / "out", cameras=[])
        stock = LeRobotDataset("test/out", root=tmp_path / "out")
        theirs = compute_relative_action_stats(stock.hf_dataset, stock.features, 5, policy.relative_exclude_joints)
    assert policy.relative_exclude_joints == ["action_6", "action_13"]
    stats = ours.meta.stats["action"]
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(stats[name], theirs[name], atol=1e-5)
    # LeRobot reads quantiles off a histogram, and so lands anywhere between two neighbouring values.
    np.testing.assert_allclose(stats["q50"], theirs["q50"], atol=0.05)
    assert len(held_out) == sum(len(read(path, "action")) for path in project.files_of(ALOHA, "val"))

    item, (space,), first = ours[2], source.action_spaces, project.files_of(ALOHA)[0]
    assert np.array_equal(item["observation.state"], read(first, "observations/qpos", "observations/effort")[2])
    relative = to_relative_actions(item["action"][None], item["observation.state"][None], list(np.arange(14) % 7 != 6))
    output = 2 * (relative[0].numpy() - stats["q01"]) / (stats["q99"] - stats["q01"]) - 1
    restored = space.restore(output, space.encode_state(item["observation.state"]))
    np.testing.assert_allclose(restored, read(first, "action")[2:7], atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_lerobots_own_split_is_refused(project, tmp_path):
    with pytest.raises(rm.RobomindError, match="--eval_steps alone"):
        trainer.train(View(project[UR].source), ["--dataset.eval_split=0.1", f"--output_dir={tmp_path}/run"])


@pytest.mark.slow
def test_acts_validation_loss_falls_and_the_run_resumes(project, tmp_path):
    options = {"steps": 40, "eval_steps": 10, "batch_size": 8, "policy.optimizer_lr": 2e-3, "policy.use_vae": "false"}
    options |= {"policy.dim_model": 64, "policy.dim_feedforward": 64, "max_eval_samples": 48, "num_workers": 0}
    losses = validation_losses(train(project, "pretrain", **TINY_ACT | options, output_dir=tmp_path / "run"))
    model = tmp_path / "run/checkpoints/last/pretrained_model"
    log = train(project, resume="true", config_path=model / "train_config.json", steps=50)
    assert "Training on the mixture pretrain v1" in log
    assert model.resolve().parent.name == "000050"
    print(losses, validation_losses(log))
    assert validation_losses(log)[0] < losses[0]


@pytest.mark.slow
def test_diffusion_runs_on_a_mixture(project, tmp_path):
    pytest.importorskip("diffusers")
    policy = {"type": "diffusion", "device": "cpu", "down_dims": "[16,32]", "horizon": 8, "n_action_steps": 4}
    policy |= {"pretrained_backbone_weights": "null", "drop_n_last_frames": 3}
    policy |= {"use_group_norm": "true", "use_separate_rgb_encoder_per_camera": "false"}
    options = {"steps": 3, "batch_size": 2, "num_workers": 1}
    options |= {f"policy.{name}": value for name, value in policy.items()}
    log = train(project, "pretrain", **options, output_dir=tmp_path / "run")
    assert (tmp_path / "run/checkpoints/000003/pretrained_model/robomind_actions.json").exists()
    assert "in its own way" not in log


@pytest.mark.slow
def test_a_signal_reaches_act(project, tmp_path):
    options = {"num_workers": 0, "eval_steps": 2, "max_eval_samples": 2, "output_dir": tmp_path / "run"}
    assert validation_losses(train(project, UR, "--signal", "puppet/end_effector", **TINY_ACT | options))
    weights = pytest.importorskip("safetensors.numpy").load_file(
        tmp_path / "run/checkpoints/last/pretrained_model/model.safetensors"
    )
    assert weights["model.encoder_robot_state_input_proj.weight"].shape[1] == 7 + 6
