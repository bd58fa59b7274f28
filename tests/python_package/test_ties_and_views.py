# SPDX-License-Identifier: GPL-2.0
"""Tensors that share memory: every reader gets their values, and gmm their sharing too."""

import io
import subprocess
import time

import pytest
import safetensors.torch
import torch
from conftest import BUILD
from libgmm.torch import load_file, load_into, save_file, save_file_async, save_model
from samples import assert_same
from torch import nn

import libgmm


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def tied_model():
    model = nn.ModuleDict({"wte": nn.Embedding(4, 2), "head": nn.Linear(2, 4, bias=False)})
    model["head"].weight = model["wte"].weight
    return model


def by_reference(directory):
    files = map(safetensors.torch.load_file, directory.glob("*.safetensors"))
    return dict(sorted(pair for file in files for pair in file.items()))


@pytest.mark.parametrize("shard_size", [None, 1])
@pytest.mark.parametrize("save", [save_file, lambda *a, **k: save_file_async(*a, **k).result()])
def test_every_name_of_a_tie_is_stored_and_gmm_ties_them_again(tmp_path, device, save, shard_size):
    state = tied_model().to(device).state_dict()
    save(state, tmp_path, shard_size=shard_size)
    assert_same(by_reference(tmp_path), {name: state[name].cpu() for name in sorted(state)})
    for options in {}, {"shared": "require"}, {"dtype": torch.float64}:
        loaded = load_file(tmp_path, device, **options)
        assert loaded["wte.weight"].data_ptr() == loaded["head.weight"].data_ptr()
        assert torch.equal(loaded["wte.weight"].float(), state["wte.weight"])


def test_a_tie_that_is_stored_once_has_the_first_name(path):
    model = tied_model()
    for save in (
        lambda: save_model(model, path),
        lambda: save_file(model.state_dict(), path, keep_views=True),
    ):
        save()
        assert list(safetensors.torch.load_file(path)) == ["wte.weight"]
        safetensors.torch.load_model(other := tied_model(), path)
        assert torch.equal(other["head"].weight, model["head"].weight)


@pytest.mark.parametrize("once", [False, True])
def test_a_conversion_stores_ties_as_its_source_does(path, once):
    model, out = tied_model(), path.with_name("out.safetensors")
    save_model(model, path) if once else save_file(model.state_dict(), path)
    subprocess.run([BUILD / "bin/gmm", "convert", path, out], check=True)
    assert out.read_bytes() == path.read_bytes()


def test_accelerate_loads_a_file_without_metadata_of_the_callers(path):
    accelerate = pytest.importorskip("accelerate")
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    save_model(model, path)
    accelerate.load_checkpoint_in_model(other, str(path))
    assert torch.equal(other.weight, model.weight)


@pytest.mark.parametrize("shard_size", [None, 200])
def test_transformers_loads_a_tied_model(tmp_path, shard_size):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=16, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2]])
    config.save_pretrained(tmp_path)
    for save, what in (save_file, model.state_dict()), (save_model, model):
        save(what, tmp_path, shard_size=shard_size)
        loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
        assert loaded.lm_head.weight is loaded.transformer.wte.weight
        assert torch.equal(loaded(ids).logits, model(ids).logits)


VIEWS = {
    "inside": lambda x: [x, x[2:6].view(2, 2), x[2:6].view(2, 2).t()],
    "overlapping": lambda x: [x[1:5], x[3:8]],
    "transposed": lambda x: [x.view(2, 4).t(), x.view(4, 2).t(), x.view(4, 2).t()],
    "columns": lambda x: [x.view(4, 2)[:, 0], x.view(4, 2)[1]],
    "dtypes": lambda x: [x.view(torch.uint8)[1:], x[1:], x.view(torch.int16)],
    "expanded": lambda x: [x[:2], x[1].expand(2, 3), x[1], x.unfold(0, 3, 1)],
    "parameters": lambda x: [x, nn.Parameter(x[:4]), nn.Parameter(x[4:])],
}


@pytest.mark.parametrize("keep_views", [False, True])
@pytest.mark.parametrize("views", VIEWS.values(), ids=list(VIEWS))
def test_a_state_keeps_the_views_that_torch_save_keeps(path, device, views, keep_views):
    state = dict(enumerate(views(torch.arange(8.0, device=device))))
    libgmm.save(state, path, keep_views=keep_views)
    ours = libgmm.load(path)
    assert_same(ours, state)
    assert [t.stride() for t in ours.values()] == [t.stride() for t in state.values()]
    # torch.save() refuses views of several dtypes, so there the originals are the reference.
    if len({t.dtype for t in state.values()}) == 1:
        torch.save(state, buffer := io.BytesIO())
        state = torch.load(io.BytesIO(buffer.getvalue()))
    for tensors in ours, state:
        tensors[0].detach().fill_(3)
    assert_same(ours, state)


def test_other_readers_get_each_view_and_their_edits_hold(path):
    flat = torch.arange(4.0)
    libgmm.save({"flat": flat, "w": flat[2:]}, path)
    with safetensors.safe_open(path, "pt") as file:
        tensors, metadata = safetensors.torch.load(path.read_bytes()), file.metadata()
    assert tensors["w"].tolist() == [2, 3]
    safetensors.torch.save_file(tensors | {"w": torch.zeros(2)}, path, metadata)
    assert_same(libgmm.load(path), {"flat": flat, "w": torch.zeros(2)})


@pytest.mark.parametrize("dtype", ["bf16", "f64"])
@pytest.mark.parametrize("fused", [torch.arange(12.0), torch.zeros(12)])
def test_a_converted_state_keeps_its_values_and_only_true_views(tmp_path, dtype, fused):
    def converted(state):
        paths = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
        libgmm.save(state, paths[0])
        subprocess.run([BUILD / "bin/gmm", "convert", *paths, "--dtype", dtype], check=True)
        return libgmm.load(paths[1])

    model = converted({"model": {"qkv": fused, "k": fused[4:8], "v": fused[8:]}})["model"]
    assert model["k"].element_size() != 4 and model["qkv"].tolist() == fused.tolist()
    assert model["k"].data_ptr() == model["qkv"][4:].data_ptr()
    assert model["v"].data_ptr() == model["qkv"][8:].data_ptr()

    state = converted({"flat": fused, "model": {"k": fused[4:8]}})
    assert state["model"]["k"].tolist() == fused[4:8].tolist()
    state["model"]["k"].fill_(-1)
    assert state["flat"].tolist() == fused.tolist()


@pytest.mark.parametrize("kind", ["views", "ties"])
def test_the_time_is_linear_in_the_tensors_that_overlap(path, kind):
    def seconds(count):
        flat = torch.ones(count if kind == "views" else 1, 4)
        tensors = {"flat": flat} | {f"w{i}": flat[i % len(flat)] for i in range(count)}
        start = time.process_time()
        save_file(tensors, path, durable=False)
        load_into(tensors, path)
        libgmm.save(tensors, path, durable=False)
        libgmm.load(path)
        return time.process_time() - start

    # Quadratic time would make it 100.
    assert seconds(3000) < 35 * seconds(300)
