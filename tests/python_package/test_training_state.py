# SPDX-License-Identifier: GPL-2.0
"""Whole training states."""

import argparse
import errno
import fcntl
import json
import os
import random
import threading
from collections import Counter, OrderedDict

import libgmm.torch
import numpy as np
import pytest
import safetensors.torch
import torch
from libgmm.torch import load_file, save_file, save_file_async
from samples import assert_same, damage, shares
from torch import nn

import libgmm


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


PLAIN = {
    "scalars": [None, True, 1, -(1 << 130), 0.1, -0.0, 1.0, float("inf"), float("nan"), 1 - 2j],
    "text": ["", "é\0\ud800", b"", b"\0\xff", ["float", "1"]],
    "keys": {1: "a", "1": "b", None: (), (1, (2.5, "x")): [[]], "\0\ud800": b"x"},
    "kinds": [OrderedDict(b=1, a=2), Counter({3: 2}), {1}, frozenset([2])],
    "numpy": [np.float64(0.1), np.int8(3), np.bool_(True), np.arange(3, dtype="u4"), np.array(2)],
    "torch": [torch.Size([2]), torch.bfloat16, torch.device("cuda:1"), torch.arange(2)],
    "trained": [nn.Parameter(torch.ones(2)), torch.ones(1, requires_grad=True)],
    "a.b": torch.tensor(1),
    "a": {"b": torch.tensor(2)},
    "__metadata__": torch.tensor(3),
    "libgmm.state": torch.tensor(4),
}


@pytest.mark.parametrize("state", [PLAIN, None, torch.ones(2), []], ids=lambda s: type(s).__name__)
def test_values_and_types_come_back(path, state):
    libgmm.save(state, path)
    assert repr(libgmm.load(path)) == repr(state)


def test_two_surrogates_do_not_become_one_character(path):
    state = {"\ud83d\ude00": 1, "\U0001f600": 2}
    libgmm.save(state, path)
    assert libgmm.load(path) == state and len(state) == 2


def test_ties_layouts_and_versions_come_back(path, device):
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4))
    state = model.to(device, memory_format=torch.channels_last).state_dict()
    libgmm.save({"model": state, "again": state, "rng": torch.get_rng_state()}, path)
    assert "again.1.bias" in safetensors.torch.load_file(path)
    loaded = libgmm.load(path)
    assert_same(loaded["model"], state)
    assert loaded["model"]._metadata == state._metadata and loaded["rng"].is_cpu
    for name, tensor in loaded["model"].items():
        assert (tensor.stride(), tensor.device) == (state[name].stride(), state[name].device)
        assert shares(tensor, loaded["again"][name])
    assert libgmm.load(path, "cpu")["model"]["0.bias"].is_cpu


class Run:
    def __init__(self, seed, device):
        for each in random.seed, np.random.seed, torch.manual_seed:
            each(seed)
        layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 1)
        self.device, self.model = device, nn.Sequential(*layers).to(device)
        self.optimiser = torch.optim.AdamW(self.model.parameters(), 0.01)
        schedulers = torch.optim.lr_scheduler
        self.scheduler = schedulers.ChainedScheduler(
            [
                schedulers.CosineAnnealingLR(self.optimiser, 20),
                schedulers.MultiStepLR(self.optimiser, [3, 8]),
            ]
        )
        self.parts = self.model, self.optimiser, self.scheduler

    def train(self, steps):
        for _ in range(steps):
            x = (torch.randn(4, 8) * random.random() + np.random.randn()).to(self.device)
            self.optimiser.zero_grad()
            self.model(x).square().mean().backward()
            self.optimiser.step()
            self.scheduler.step()

    def state(self):
        rng = random.getstate(), np.random.get_state(), torch.get_rng_state()
        cuda = torch.cuda.get_rng_state_all() if self.device == "cuda" else []
        return {"parts": [part.state_dict() for part in self.parts], "rng": rng, "cuda": cuda}

    def restore(self, state):
        for part, saved in zip(self.parts, state["parts"], strict=True):
            part.load_state_dict(saved)
        setters = random.setstate, np.random.set_state, torch.set_rng_state
        for setter, saved in zip(setters, state["rng"], strict=True):
            setter(saved)
        torch.cuda.set_rng_state_all(state["cuda"])


@pytest.mark.parametrize("options", [{}, {"shard_size": 1000}], ids=["file", "shards"])
def test_resumed_training_matches_bit_for_bit(tmp_path, device, options):
    whole = Run(0, device)
    whole.train(5)
    saving = libgmm.save_async(whole.state(), tmp_path / "5", **options)
    whole.train(7)
    libgmm.save(whole.state(), tmp_path / "whole")
    saving.result()

    resumed = Run(1, device)
    resumed.restore(libgmm.load(tmp_path / "5"))
    resumed.train(7)
    libgmm.save(resumed.state(), tmp_path / "resumed")
    assert_same(resumed.model.state_dict(), whole.model.state_dict())
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "whole").read_bytes()


def test_what_would_need_pickle_is_named(path):
    libgmm.save("old", path)
    with pytest.raises(TypeError, match=r"state\['a'\]\[1\] is argparse.ArgumentParser"):
        libgmm.save({"a": [0, argparse.ArgumentParser()]}, path)
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        libgmm.save(loop, path)
    assert libgmm.load(path) == "old"


def test_a_damaged_scalar_is_found(path):
    libgmm.save({"step": 123456}, path)
    damage(path, path.read_bytes().index(b"123456"))
    with pytest.raises(libgmm.FormatError, match="checksum"):
        libgmm.load(path)


@pytest.mark.parametrize(
    "change",
    [{"state": ["os.system", "x"]}, {"state": ["torch.dtype", "load"]}]
    + [{"state": ["bytes", "absent"]}, {"devices": []}, None]
    + [{"state": ["global", "builtins.list"]}],
    ids=str,
)
def test_a_file_that_is_no_state_is_refused(path, change):
    text = json.dumps({"version": 1, "devices": {}, "state": 0} | (change or {}))
    name = "libgmm.state" if change else "weight"
    libgmm.torch.save_file({name: torch.tensor(list(text.encode()), dtype=torch.uint8)}, path)
    with pytest.raises(libgmm.FormatError, match="state.safetensors.*training state"):
        libgmm.load(path)


def test_a_state_from_a_gpu_that_is_not_there(path):
    structure = {
        "version": 1,
        "devices": {"w": "cuda:99"},
        "state": ["torch.Tensor", "w", False, None],
    }
    text = torch.tensor(list(json.dumps(structure).encode()), dtype=torch.uint8)
    libgmm.torch.save_file({"libgmm.state": text, "w": torch.ones(1)}, path)
    with pytest.raises(libgmm.Error, match="device='cpu'"):
        libgmm.load(path)
    assert libgmm.load(path, "cpu").tolist() == [1]


@pytest.mark.parametrize("save", [libgmm.save, libgmm.save_async])
@pytest.mark.parametrize("kind", ["file", "shards", "damaged", "pickle", "variant"])
def test_a_state_is_not_saved_over_a_models_directory(tmp_path, save, kind):
    if kind == "pickle":
        torch.save({"a": torch.ones(2)}, tmp_path / "pytorch_model.bin")
    elif kind == "variant":
        save_file({"a": torch.ones(2)}, tmp_path / "model.fp16.safetensors")
    elif kind == "damaged":
        (tmp_path / "model.safetensors").write_bytes(b"half a download")
    else:
        tensors = {"a": torch.ones(2), "b": torch.ones(2)}
        save_file(tensors, tmp_path, shard_size=1 if kind == "shards" else None)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(libgmm.Error, match=r"a model's directory.*state\.safetensors") as info:
        save({"step": 1}, tmp_path)
    assert info.value.errno == errno.EISDIR
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_state_is_not_saved_over_weights_that_are_still_being_saved(tmp_path):
    directory = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(directory, fcntl.LOCK_EX)
    saving = save_file_async({"a": torch.ones(2)}, tmp_path)
    threading.Timer(0.3, os.close, [directory]).start()
    with pytest.raises(libgmm.Error, match="a model's directory"):
        libgmm.save({"step": 1}, tmp_path)
    saving.result()
    assert list(load_file(tmp_path)) == ["a"]


def test_a_state_replaces_a_state_in_a_directory(tmp_path):
    for step, shard_size in enumerate([None, 1, 1, None]):
        libgmm.save({"step": step, "w": torch.ones(2)}, tmp_path, shard_size=shard_size)
        assert libgmm.load(tmp_path)["step"] == step
