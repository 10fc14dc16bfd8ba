"""One of two ranks: `python -m tests.ranks WAREHOUSE VIDEO FOLDER`. It notes the frames that each trainer gave it."""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path

import lightning
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint

import robomind_assets as rm
from tests.inputs import CAM

EPOCHS, BATCH = 3, 4


def frames(batch):
    return (batch["episode_index"] * 10 + batch["frame_index"]).tolist()


class Recorder(lightning.LightningModule):
    def __init__(self, make_loader=None):
        super().__init__()
        self.layer, self.make_loader, self.seen = torch.nn.Linear(6, 1), make_loader, defaultdict(list)

    def training_step(self, batch):
        self.seen[self.current_epoch] += frames(batch)
        return self.layer(batch["action"][:, :6]).mean()

    def train_dataloader(self):
        return self.make_loader()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def under_lightning(model, loader=None, checkpoints=None, resume=None):
    every_step = ModelCheckpoint(checkpoints, "{step}", every_n_train_steps=1, save_top_k=-1)
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=EPOCHS,
        logger=False,
        callbacks=[every_step] if checkpoints else [],
        enable_checkpointing=bool(checkpoints),
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, loader, ckpt_path=resume)
    return list(model.seen.values())


def passes(loader, count=EPOCHS):
    return [[frame for batch in loader for frame in frames(batch)] for _ in range(count)]


def main(warehouse, video_warehouse, folder):
    data, rank, seen = rm.open(warehouse), int(os.environ["RANK"]), {}
    windows = data.windows(cameras=[])
    mixture = rm.mix([data.windows(cameras=[], where=f"episode_index {each} 3") for each in "<="])

    def loader(samples=windows, **options):
        return samples.loader(BATCH, shuffle=True, **options)

    def in_runs(**options):
        return rm.open(video_warehouse).windows(columns=["action", CAM]).loader(BATCH, shuffle="runs", **options)

    # As for `trainer.fit(model, loader)`, this one is made before there is a process group.
    early = loader(num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    seen["ddp"], seen["ddp mixture"] = passes(loader()), passes(loader(mixture))
    seen["ddp runs"] = passes(in_runs())

    seen["lightning"] = under_lightning(Recorder(), early, checkpoints=folder)
    seen["lightning mixture"] = under_lightning(Recorder(lambda: loader(mixture)))
    for step in (5, 7):
        seen[f"lightning after {step}"] = under_lightning(Recorder(loader), resume=f"{folder}/step={step}.ckpt")
    seen["lightning runs"] = under_lightning(Recorder(in_runs), checkpoints=f"{folder}/runs")
    seen["lightning runs after 7"] = under_lightning(Recorder(in_runs), resume=f"{folder}/runs/step=7.ckpt")

    accelerator = Accelerator(cpu=True)
    seen["accelerate"] = passes(accelerator.prepare(loader(num_workers=1, multiprocessing_context="fork")))
    seen["accelerate mixture"] = passes(accelerator.prepare(loader(mixture)))
    seen["accelerate runs"] = passes(accelerator.prepare(in_runs(num_workers=2, multiprocessing_context="fork")))
    resumed = accelerator.prepare(loader())
    rest = accelerator.skip_first_batches(resumed, 2)
    rest.set_epoch(1)
    resumed_within = passes(rest, 1)
    resumed.set_epoch(2)
    seen["accelerate after 7"] = resumed_within + passes(resumed, 1)
    Path(folder, f"{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
