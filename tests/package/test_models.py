# SPDX-License-Identifier: GPL-2.0
"""Loads into live models."""

import copy

import pytest
import safetensors.torch
import torch
from libgmm.torch import load_into, load_model, save_file, save_model
from samples import assert_same, damage
from torch import nn


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8), nn.Linear(8, 50)
        self.head.weight = self.embed.weight
        self.conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(8)
        self.register_buffer("empty", torch.ones(0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("save", [save_model, safetensors.torch.save_model])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_tied_model_is_loaded_in_place(path, device, save, dtype):
    source, model = Tied().to(memory_format=torch.contiguous_format), Tied().to(device, dtype)
    source.conv.weight.data = source.conv.weight.data.contiguous()
    save(source, path)
    state = model.state_dict()
    before = {name: (t.data_ptr(), t.stride(), t._version) for name, t in state.items()}
    assert load_model(model, path) == ([], [])
    assert_same(model.state_dict(), source.to(dtype).state_dict())
    for name, t in model.state_dict().items():
        assert (t.data_ptr(), t.stride()) == before[name][:2] and t._version > before[name][2]


def test_safetensors_loads_a_tied_model_that_gmm_saved(path):
    source, model = Tied(), Tied()
    save_model(source, path)
    safetensors.torch.load_model(model, path)
    assert_same(model.state_dict(), source.state_dict())


def test_autograd_notices_a_load(path):
    model = nn.Linear(3, 3)
    save_model(model, path)
    loss = model(torch.ones(1, 3, requires_grad=True)).sum()
    load_model(model, path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_are_loaded_into(path):
    source = Tied()
    save_model(source, path)
    with torch.inference_mode():
        model = Tied()
    load_model(model, path)
    assert_same(model.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    "change, message",
    [
        ({"extra": torch.ones(1)}, "Unexpected key.*'extra'"),
        ({"head.bias": None}, "Missing key.*'head.bias'"),
        ({"norm.bias": torch.ones(9)}, r"'norm.bias': it is \[8\].*\[9\]"),
        ({"head.weight": torch.ones(50, 8)}, "are tied, but differ"),
        ({}, "checksum"),
    ],
)
def test_a_refused_load_leaves_the_model(path, change, message):
    state = Tied().state_dict() | change
    save_file({name: tensor for name, tensor in state.items() if tensor is not None}, path)
    if not change:
        damage(path)
    model = Tied()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((RuntimeError, ValueError), match=message):
        load_model(model, path)
    assert_same(model.state_dict(), before)


def test_a_lenient_load_names_what_it_left(path):
    state = {name: tensor.clone() for name, tensor in Tied().state_dict().items()}
    del state["head.bias"], state["norm.num_batches_tracked"]
    save_file(state | {"extra": torch.ones(1)}, path)
    model = Tied()
    assert load_model(model, path, strict=False) == (["head.bias"], ["extra"])
    assert torch.equal(model.head.weight, state["head.weight"])


def test_a_models_own_loading_code_runs(path):
    class Renaming(Tied):
        def _load_from_state_dict(self, state, *args):
            state["head.bias"] = -state.pop("old_bias")
            super()._load_from_state_dict(state, *args)

    state = Tied().state_dict()
    state["old_bias"] = state.pop("head.bias")
    del state["head.weight"]
    save_file(state, path)
    model = Renaming()
    assert load_model(model, path) == ([], [])
    assert torch.equal(model.head.bias, -state["old_bias"])


def test_views_on_either_side(path):
    a = torch.arange(12.0).reshape(3, 4)
    save_file({"a": a, "row": a[1], "tie": a}, path, keep_views=True)
    apart = {"a": torch.zeros(3, 4), "row": torch.zeros(4), "tie": torch.zeros(3, 4)}
    load_into(apart, path)
    assert_same(apart, {"a": a, "row": a[1], "tie": a})
    b = torch.zeros(3, 4)
    assert load_into({"a": b, "row": b[1], "column": b[:, 1]}, path, False) == ([], ["tie"])
    assert torch.equal(a, b)


def test_a_model_without_memory_is_refused(path):
    save_model(nn.Linear(2, 2), path)
    with pytest.raises(RuntimeError, match="meta device"):
        load_model(nn.Linear(2, 2, device="meta"), path)
