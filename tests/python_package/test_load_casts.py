# SPDX-License-Identifier: GPL-2.0
"""Casts on load refuse overflow, and skip quantised tensors and training state."""

import errno
import subprocess

import libgmm.numpy
import numpy
import pytest
import safetensors.torch
import torch
from conftest import BUILD
from libgmm._checkpoint import Checkpoint
from libgmm._dtypes import DType
from libgmm.torch import load_file, load_into, load_model, save_file
from libgmm.torch._convert import TO_TORCH
from libgmm.torch._load_into import _may_overflow
from samples import assert_same

import libgmm
from libgmm import _abi as c
from libgmm import _loading

ways = pytest.mark.parametrize("way", [{}, {"resizable": True}, {"shared": "require"}], ids=str)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("GMM_SHARED_DIR", str(tmp_path / "cache"))
    return tmp_path / "a.safetensors"


def convert(*args):
    subprocess.run([BUILD / "bin/gmm", "convert", *args], check=True)


@ways
def test_overflow_is_refused_or_saturates(path, device, way):
    save_file({"w": torch.tensor([1, -1e5, torch.inf])}, path)
    with pytest.raises(libgmm.Error, match='"w" holds -100000, which overflows F16') as raised:
        load_file(path, device, dtype=torch.float16, **way)
    assert raised.value.errno == errno.ERANGE
    loaded = load_file(path, device, dtype=torch.float16, saturate=True, **way)
    assert loaded["w"].tolist() == [1, -65504, torch.inf]


def test_other_readers_refuse_overflow_in_what_they_read(path):
    save_file({"w": torch.tensor([[1.0], [1e5]])}, path)
    with pytest.raises(libgmm.Error, match="overflows"):
        libgmm.numpy.load_file(path, dtype="float16")
    with libgmm.safe_open(path, "pt", dtype=torch.float16) as file:
        assert file.get_slice("w")[:1].tolist() == [[1]]
        with pytest.raises(libgmm.Error, match="overflows"):
            file.get_tensor("w")


@ways
def test_quantised_tensors_and_optimiser_state_stay(path, device, way):
    exempt = {
        "l.weight": torch.full((2, 2), 416).to(torch.float8_e4m3fn),
        "l.weight_scale_inv": torch.tensor([1.2345e-9]),
        "optimizer.state.0.step": torch.tensor(70001.0),
    }
    bias = torch.randn(2)
    save_file(exempt | {"l.bias": bias}, path)
    loaded = load_file(path, device, dtype=torch.float16, **way)
    assert_same(loaded, exempt | {"l.bias": bias.half()})


@pytest.mark.parametrize("stored", [torch.float32, torch.float64, torch.int32])
@pytest.mark.parametrize("checksums", [True, False])
def test_overflow_leaves_the_tensors_as_they_were(path, device, stored, checksums):
    tensors = {"a": torch.ones(2), "z": torch.tensor([1, 100_000], dtype=stored)}
    save_file(tensors, path, checksums=checksums)
    live = {name: torch.zeros(2, dtype=torch.float16, device=device) for name in tensors}
    with pytest.raises(libgmm.Error, match="overflows F16"):
        load_into(live, path)
    assert [tensor.tolist() for tensor in live.values()] == [[0, 0], [0, 0]]


INTEGERS = DType.U8, DType.I8, DType.I16, DType.U16, DType.I64


@pytest.mark.parametrize("stored", [*_loading.CASTABLE, *INTEGERS], ids=lambda dtype: dtype.name)
def test_the_package_and_the_library_agree_on_which_casts_can_overflow(path, stored):
    info = (torch.iinfo if stored in INTEGERS else torch.finfo)(TO_TORCH[stored])
    save_file({"w": torch.tensor([info.max], dtype=TO_TORCH[stored])}, path)
    for to in _loading.CASTABLE:
        opts, overflows = _loading.Options(to).to_c(), False
        opts.flags |= c.LoadFlags.CONVERT
        try:
            c.gmm_checkpoint_verify(libgmm.default_context().handle, Checkpoint(path).handle, opts)
        except libgmm.Error as failure:
            assert failure.errno == errno.ERANGE
            overflows = True
        assert _may_overflow(to, stored) == overflows, to


def test_a_model_with_hooks_refuses_overflow(path):
    model = torch.nn.Linear(1, 1, bias=False).half()
    model.register_load_state_dict_post_hook(lambda *_: None)
    save_file({"weight": torch.tensor([[1e5]])}, path)
    with pytest.raises(libgmm.Error, match="overflows F16"):
        load_model(model, path)
    assert model.weight.isfinite().all()


def test_of_a_training_state_only_the_model_is_converted(path):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.full((3,), 1e-4)).sum().backward()
    optimizer.step()
    rest = {"best": numpy.float64(0.912345678), "losses": torch.tensor([1e9, 1e-9])}
    libgmm.save({"model": model.state_dict(), "adam": optimizer.state_dict()} | rest, path)
    convert(path, path, "--dtype=f16")

    state = libgmm.load(path)
    assert_same(state["adam"]["state"][0], optimizer.state_dict()["state"][0])
    assert state["best"] == rest["best"] and torch.equal(state["losses"], rest["losses"])
    assert_same(state["model"], {name: t.half() for name, t in model.state_dict().items()})


@pytest.mark.parametrize("keep_views", [False, True])
def test_a_conversion_shows_other_readers_the_same_tied_names(path, keep_views):
    tied = torch.randn(4)
    save_file({"embed.weight": tied, "head.weight": tied}, path, keep_views=keep_views)
    want = {name: t.half() for name, t in safetensors.torch.load_file(path).items()}
    convert(path, path, "--dtype=f16")
    assert_same(safetensors.torch.load_file(path), want)
    first, second = load_file(path).values()
    assert first.data_ptr() == second.data_ptr()


@pytest.mark.parametrize("exempt", ["b.weight_scale", "optimizer.master"])
@pytest.mark.parametrize("keep_views", [False, True])
def test_any_name_of_a_tie_exempts_it(path, exempt, keep_views):
    third = torch.tensor([1 / 3])
    save_file({"a.gain": third, exempt: third}, path, keep_views=keep_views)
    assert_same(load_file(path, dtype=torch.bfloat16), {"a.gain": third, exempt: third})


def test_all_weights_of_a_saved_module_are_cast(path):
    module = torch.nn.Sequential(torch.nn.MultiheadAttention(4, 2), torch.nn.LSTM(4, 4))
    libgmm.save(module.state_dict(), path)
    loaded = load_file(path, dtype=torch.bfloat16)
    assert {loaded[name].dtype for name in module.state_dict()} == {torch.bfloat16}
