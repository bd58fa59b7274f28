# SPDX-License-Identifier: GPL-2.0
"""A small run with random numbers of every kind, and what two ranks do with it."""

import random
import threading
from functools import partial
from pathlib import Path
from unittest import mock

import lightning
import numpy
import torch
from libgmm.lightning import CheckpointIO
from training_faults import assert_same, saves_held


class Steps:
    def __init__(self, home=Path("data"), extra=None):
        super().__init__()
        self.save_hyperparameters()
        nn = torch.nn
        self.net = nn.Sequential(
            nn.Linear(8, 64), nn.Dropout(), nn.Linear(64, 64), nn.Linear(64, 1)
        )

    def training_step(self, batch, index):
        self.log("step_number", float(self.global_step))
        return (self.net(batch[0]) - random.random() - numpy.random.rand()).square().mean()

    def validation_step(self, batch, index):
        self.log("loss", self.net(batch[0]).square().mean())

    def configure_optimizers(self):
        optimiser = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimiser], [torch.optim.lr_scheduler.StepLR(optimiser, 1, 0.9)]

    def train_dataloader(self):
        data = torch.utils.data.TensorDataset(torch.arange(128.0).view(16, 8).sin())
        return torch.utils.data.DataLoader(data, 4, shuffle=True)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(4, 8)), 4)


class Model(Steps, lightning.LightningModule):
    pass


def trainer_for(directory, epochs, *callbacks, package=lightning.pytorch, saves=(), **arguments):
    saver = package.callbacks.ModelCheckpoint(directory, **dict(saves))
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    arguments = quiet | dict(accelerator="cpu", devices=1, plugins=CheckpointIO()) | arguments
    return package.Trainer(max_epochs=epochs, callbacks=[saver, *callbacks], **arguments)


class SeedEachRank(lightning.Callback):
    def setup(self, trainer, module, stage):
        lightning.seed_everything(trainer.global_rank, verbose=False)


def rendezvous_at(path):
    """The default, a TCP store, would listen on every address."""
    start = partial(torch.distributed.init_process_group, init_method=f"file://{path}")
    return mock.patch("torch.distributed.init_process_group", start)


def resume_on_two_ranks(directory):
    def fit(name, epochs, *callbacks, **arguments):
        torch.manual_seed(0)
        ranks = dict(devices=2, strategy="ddp_fork", saves={"save_last": "link", "save_top_k": -1})
        trainer = trainer_for(directory / name, epochs, *callbacks, **ranks)
        with rendezvous_at(directory / f"{name}.store"):
            trainer.fit(model := Model(), **arguments)
        return model.state_dict()

    whole = fit("whole", 3, SeedEachRank())
    assert_same(
        fit("resumed", 3, SeedEachRank(), ckpt_path=directory / "whole/epoch=0-step=2.ckpt"), whole
    )


def load_on_another_rank(fabric, directory):
    path = directory / "state.ckpt"
    fabric.save(path, {"step": 1})
    assert fabric.load(path) == {"step": 1}
    if fabric.is_global_zero:
        with saves_held() as release:
            fabric.save(path, {"step": 2})
            threading.Timer(0.5, release).start()
            assert fabric.load(path) == {"step": 2}
    else:
        fabric.save(path, {"step": 2})
        assert fabric.load(path) == {"step": 2}
