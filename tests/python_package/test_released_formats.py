# SPDX-License-Identifier: GPL-2.0
"""The files that releases wrote from Python. tests/formats/README.md has the rules."""

import errno
import io
import json
import math
import shutil
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from libgmm.torch import load, load_file, save_file
from libgmm.torch.distributed import StorageReader
from torch.torch_version import TorchVersion

import libgmm

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
RELEASED = Path(__file__).resolve().parents[1] / "formats/1.0"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(RELEASED / "distributed", tmp_path / "distributed")


def state_with(path, **keys):
    tensors = load_file(RELEASED / "state.safetensors")
    structure = json.loads(bytes(tensors["libgmm.state"].tolist())) | keys
    tensors["libgmm.state"] = torch.tensor(list(json.dumps(structure).encode()), dtype=torch.uint8)
    save_file(tensors, path / "state")
    return path / "state"


def change_manifest(directory, **keys):
    path = directory / "manifest.safetensors"
    libgmm.save(libgmm.load(path) | keys, path)


def check_state(state):
    assert list(state) == ["plain", "containers", "numpy", "torch", "model", "parameter", "image"]
    expected = {
        "plain": [None, True, 2**70, 0.1, "caf\u00e9", -math.inf, 1 + 2j, b"\0\xff"],
        "containers": [(1,), {2}, frozenset({3}), Counter(a=4), {(5, 6): 7}],
        "numpy": [np.array([[1, 2]], np.int16), np.float32(0.5)],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1")],
    }
    for key, values in expected.items():
        assert [(type(v), repr(v)) for v in state[key]] == [(type(v), repr(v)) for v in values]

    model, parameter, image = state["model"], state["parameter"], state["image"]
    assert type(model) is OrderedDict and model._metadata == {"": {"version": 1}}
    assert model["embed"].tolist() == model["head"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert model["embed"].data_ptr() == model["head"].data_ptr()
    assert type(parameter) is torch.nn.Parameter and parameter.requires_grad
    assert parameter.tolist() == [1.5]
    assert image.flatten().tolist() == list(range(8)) and image.stride() == (8, 1, 4, 2)


def check_distributed(directory):
    model = {"weight": torch.zeros(4, 3), "bias": torch.zeros(2, dtype=torch.bfloat16)}
    state = {"model": model, "step": 0, "scale": torch.tensor(0.0), "notes": io.BytesIO()}
    dcp.load(state, storage_reader=StorageReader(directory))
    assert state["model"]["weight"].flatten().tolist() == list(range(12))
    assert state["model"]["bias"].tolist() == [1, -2]
    assert (state["step"], state["scale"].item(), state["notes"].getvalue()) == (7, 0.5, b"raw")


def test_a_training_state():
    check_state(libgmm.load(RELEASED / "state.safetensors"))


def test_a_checkpoint_of_two_ranks():
    check_distributed(RELEASED / "distributed")


@pytest.mark.parametrize("name", ["copies", "views", "rewritten", "shards/model", "state"])
def test_the_files_of_1_1(name):
    path = RELEASED.with_name("1.1") / f"{name}.safetensors"
    path = path.parent if name == "shards/model" else path
    tensors = libgmm.load(path) if name == "state" else load_file(path)
    embed = [[0, 1, 2], [3, 4, 5]]
    expected = {"embed": embed, "head": embed, "row": embed[1], "norm": [1, 1]}
    assert {key: tensor.tolist() for key, tensor in tensors.items()} == expected
    tensors["head"] += 1
    assert tensors["embed"][0, 0] == 1
    assert tensors["row"][0] == (3 if name in ("copies", "shards/model") else 4)


def structure_of(path):
    return json.loads(bytes(load(path.read_bytes())["libgmm.state"].tolist()))


@pytest.mark.parametrize("name", ["state", "distributed/manifest"])
def test_what_1_0_could_save_is_encoded_as_it_was(tmp_path, name):
    released = RELEASED / f"{name}.safetensors"
    libgmm.save(libgmm.load(released), tmp_path / "again")
    assert structure_of(tmp_path / "again") == structure_of(released)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_training_state_of_version_2():
    path = RELEASED.with_name("1.1") / "state-2.safetensors"
    assert structure_of(path)["version"] == 2
    libgmm.register_type(Fraction, str, Fraction)
    state = libgmm.load(path)
    expected = [
        Namespace(out=Path("/runs/a")),
        defaultdict(list, a=[1]),
        deque([1, 2], 3),
        bytearray(b"ab"),
        Fraction(1, 3),
        np.array(["a", "bc"]),
        torch.sparse_coo,
        torch.per_tensor_affine,
        TorchVersion("2.13.0"),
    ]
    assert [(type(v), repr(v)) for v in state["values"]] == [(type(v), repr(v)) for v in expected]
    assert state["tagged"].tolist() == [1] and state["tagged"].group == "decay"
    assert state["sparse"].is_sparse and state["sparse"].to_dense().tolist() == [[1, 0], [0, 1]]
    assert state["quantised"].dequantize().tolist() == [0.5, 1]
    assert state["complex"].dtype == torch.complex128 and state["complex"].tolist() == [1 + 2j]
    assert state["meta"].is_meta and state["meta"].shape == (2, 3)
    assert state["storage"].tolist() == [7, 8]


def test_unknown_keys_are_ignored(tmp_path, directory):
    check_state(libgmm.load(state_with(tmp_path, later=[1])))
    change_manifest(directory, later=[1])
    check_distributed(directory)


def test_a_newer_version_is_refused(tmp_path, directory):
    change_manifest(directory, version=9)
    newer = state_with(tmp_path, version=9)
    for read in lambda: libgmm.load(newer), StorageReader(directory).read_metadata:
        with pytest.raises(libgmm.Error, match="version is 9, which needs a newer libgmm") as info:
            read()
        assert info.value.errno == errno.EOPNOTSUPP
