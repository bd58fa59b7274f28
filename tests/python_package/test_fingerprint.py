# SPDX-License-Identifier: GPL-2.0
"""Ranks can tell saves apart that differ in one value, wherever it is."""

import shutil

import pytest
import torch
from libgmm._checkpoint import Checkpoint
from libgmm._fingerprint import fingerprint
from libgmm.torch import save_file

SAVES = {
    "file": lambda tensors, path: save_file(tensors, path / "model.safetensors"),
    "shards": lambda tensors, path: save_file(tensors, path, shard_size=5000),
    "shards without checksums": lambda tensors, path: save_file(
        tensors, path, shard_size=5000, checksums=False
    ),
    "torch.save": lambda tensors, path: torch.save(tensors, path / "pytorch_model.bin"),
}


@pytest.mark.parametrize("changed", "abc")
@pytest.mark.parametrize("how", SAVES)
def test_one_changed_value_shows_and_a_copy_does_not(tmp_path, how, changed):
    tensors = {name: torch.zeros(1000) for name in "abc"}
    for name in "old", "new":
        (tmp_path / name).mkdir()
        SAVES[how](tensors, tmp_path / name)
        tensors[changed][0] += 1
    shutil.copytree(tmp_path / "old", tmp_path / "copy")
    old, new, copy = (fingerprint(Checkpoint(tmp_path / name)) for name in ("old", "new", "copy"))
    assert old == copy != new
