# SPDX-License-Identifier: GPL-2.0
"""shared="device". tests/lib/shared_device_test.c has the entries' own rules."""

import gc
import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from conftest import BUILD
from libgmm.torch import ids, load_file, load_into, save_file

from libgmm import Error

pytestmark = pytest.mark.cuda
VALUES = {"w": torch.arange(1 << 20, dtype=torch.float32), "b": torch.ones(3, dtype=torch.int8)}
ENGINE = """
import sys
from libgmm.torch import load_file
weights = load_file(sys.argv[1], "cuda", shared="device")
print(weights["w"][-1].item(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def model(tmp_path):
    save_file(VALUES, tmp_path / "model")
    return tmp_path / "model"


@contextmanager
def engine(model):
    command, pipe = (
        [sys.executable, "-Werror::RuntimeWarning", "-c", ENGINE, model],
        subprocess.PIPE,
    )
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as process:
        assert float(process.stdout.readline()) == VALUES["w"][-1]
        yield process.pid
        process.kill()


def holders():
    said = subprocess.check_output([BUILD / "bin/gmm", "cache", "ls", "--json"])
    return sorted(pid for entry in json.loads(said)["entries"] for pid in entry["holders"])


def test_8_the_memory_goes_with_its_last_holder_however_often_it_is_attached(model):
    free = torch.cuda.mem_get_info()[0]
    kept = load_file(model, "cuda", shared="device")["b"]
    held = torch.cuda.mem_get_info()[0]
    for _ in range(5):
        weights = load_file(model, "cuda", shared="device")
        assert all(torch.equal(weights[name].cpu(), VALUES[name]) for name in VALUES)
        del weights
    gc.collect()
    assert holders() == [os.getpid()] and torch.cuda.mem_get_info()[0] == held < free
    assert kept.tolist() == [1] * 3
    del kept
    gc.collect()
    assert holders() == [] and torch.cuda.mem_get_info()[0] >= held + VALUES["w"].nbytes


def test_9_a_killed_engine_holds_nothing_and_its_weights_stay_with_the_others(model):
    with engine(model) as pid:
        weights = load_file(model, "cuda", shared="device")
        assert holders() == sorted([pid, os.getpid()])
    assert holders() == [os.getpid()] and torch.equal(weights["w"].cpu(), VALUES["w"])
    del weights
    gc.collect()
    assert holders() == []


def test_it_is_read_only_and_a_fine_tune_is_a_miss(model):
    old = load_file(model, "cuda", shared="device")
    with pytest.raises(Error, match="read-only"):
        load_into(old, model)
    with pytest.raises(Error, match="'b': .* is read-only"):
        load_into({"b": old["b"][::2]}, model, strict=False, slices={"b": slice(2)})
    save_file(VALUES | {"w": -VALUES["w"]}, model)
    new = load_file(model, "cuda", shared="device", dtype=torch.float32)
    assert (old["w"][5].item(), new["w"][5].item()) == (5, -5)
    assert ids.version_of(old) != ids.version_of(new)


def test_it_needs_a_gpu(model):
    with pytest.raises(ValueError, match="needs a CUDA device"):
        load_file(model, shared="device")
