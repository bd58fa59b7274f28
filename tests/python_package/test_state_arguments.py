# SPDX-License-Identifier: GPL-2.0
"""libgmm.save() and load() where programs call PyTorch's, and load_model() from a state."""

import argparse
import io
import json
import os
import pickle
import random
import zipfile
from argparse import Namespace
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from conftest import TOP
from libgmm.torch import _pickled_state, load_file, load_model, save_file
from samples import assert_same, bytes_read, damage, shares
from states import SAVERS, describe, torch_load
from torch import nn

import libgmm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
every_saver = pytest.mark.parametrize("save", SAVERS.values(), ids=list(SAVERS))
LARGE = 4 << 20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state"


def sample():
    flat = torch.arange(12.0)
    return {"flat": flat, "views": [flat[2:].view(2, 5).t(), flat], "own": torch.ones(2), "n": 1}


def save_as_if_on_a_gpu(save, state, path, monkeypatch):
    if save is not SAVERS["libgmm"]:
        with monkeypatch.context() as patch:
            patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:99")
            return save(state, path)
    save(state, path)
    tensors = load_file(path)
    structure = json.loads(bytes(tensors["libgmm.state"].tolist()))
    structure["devices"] = dict.fromkeys(structure["devices"], "cuda:99")
    tensors["libgmm.state"] = torch.tensor(list(json.dumps(structure).encode()), dtype=torch.uint8)
    save_file(tensors, path)


@every_saver
def test_every_form_of_map_location(path, save, monkeypatch):
    save_as_if_on_a_gpu(save, sample(), path, monkeypatch)
    calls = []

    def keep(storage, location):
        calls.append((storage.device.type, storage.nbytes(), location))
        return storage

    for where in "cpu", b"cpu", torch.device("cpu"), {"cuda:99": "cpu"}, keep:
        for loaded in libgmm.load(path, map_location=where), libgmm.load(path, where):
            assert describe(loaded) == describe(sample())
            assert shares(loaded["flat"], loaded["views"][0])
    assert sorted(calls) == [("cpu", 8, "cuda:99")] * 2 + [("cpu", 48, "cuda:99")] * 2
    for where in None, {"cuda:0": "cpu"}:
        with pytest.raises(libgmm.Error, match="device='cpu'"):
            libgmm.load(path, map_location=where)
    with pytest.raises(RuntimeError, match="CUDA"):
        libgmm.load(path, map_location=lambda *_: None)
    with pytest.raises(TypeError, match="map_location returned str"):
        libgmm.load(path, map_location=lambda *_: "cpu")
    with pytest.raises(TypeError, match="not both"):
        libgmm.load(path, "cpu", map_location="cpu")


@pytest.mark.cuda
@every_saver
def test_map_location_moves_cpu_tensors_to_a_gpu(path, save):
    save(sample() | {"wide": torch.ones(2, dtype=torch.complex128)}, path)
    for where in "cuda", {"cpu": "cuda:0"}, lambda storage, _: storage.cuda():
        loaded = libgmm.load(path, map_location=where)
        assert loaded["own"].is_cuda and loaded["wide"].is_cuda
        assert loaded["views"][0].cpu().equal(sample()["views"][0])
        assert shares(loaded["flat"], loaded["views"][0])


@every_saver
def test_the_meta_device_reads_no_tensor(path, save):
    save(sample() | {"large": torch.ones(LARGE // 4)}, path)
    libgmm.load(path)
    before = bytes_read()
    loaded = libgmm.load(path, map_location="meta")
    assert bytes_read() - before < LARGE / 4
    assert loaded["large"].is_meta and loaded["views"][0].stride() == (1, 5) and loaded["n"] == 1
    # Only libgmm's own files keep the CPU's tensors there.
    assert libgmm.load(path, "meta")["own"].is_cpu == (save is SAVERS["libgmm"])


def test_pytorchs_names_and_positions(path):
    libgmm.save(obj=1, f=path, pickle_protocol=4, _use_new_zipfile_serialization=False)
    assert libgmm.load(f=path, weights_only=True, mmap=None, encoding="latin1") == 1
    libgmm.save(2, path, pickle, 4)
    assert libgmm.load(path, "cpu", pickle) == libgmm.load(path, pickle_module=pickle) == 2
    with pytest.raises(TypeError, match="unknown"):
        libgmm.load(path, unknown=1)


@every_saver
def test_mmap_and_resizable(path, save):
    save({"w": torch.ones(1 << 16)}, path)

    def mappings():
        with open("/proc/self/maps") as maps:
            return maps.read().count(str(path))

    grown = libgmm.load(path, resizable=True)["w"].resize_(1 << 17)
    assert grown[: 1 << 16].all() and not mappings()
    mapped = libgmm.load(path, mmap=True)["w"]
    assert mappings() or save is SAVERS["legacy"], "only legacy files are not aligned"
    mapped += 1
    assert libgmm.load(path)["w"].sum() == 1 << 16


class Trickle(io.RawIOBase):
    """Takes a few bytes at a time, and cannot seek."""

    def __init__(self, data=b""):
        self.data = bytearray(data)

    def write(self, data):
        self.data += data[:100]
        return len(data[:100])

    def readinto(self, buffer):
        taken = self.data[: min(len(buffer), 100)]
        buffer[: len(taken)] = taken
        del self.data[: len(taken)]
        return len(taken)


def test_a_file_object_gets_the_bytes_that_a_path_does(path):
    libgmm.save(sample(), path, {"a": "b"}, keep_views=True)
    libgmm.save(sample(), buffer := io.BytesIO(), {"a": "b"}, keep_views=True)
    libgmm.save(sample(), raw := Trickle(), {"a": "b"}, keep_views=True)
    with open(path.with_name("opened"), "wb") as file:
        saving = libgmm.save_async(sample(), file, {"a": "b"}, keep_views=True)
        assert path.with_name("opened").read_bytes() == path.read_bytes()
    assert saving.result() is None and buffer.getvalue() == raw.data == path.read_bytes()
    for wrong in io.StringIO(), 3:
        with pytest.raises(TypeError, match="a binary file object"):
            libgmm.save(1, wrong)
    with pytest.raises(ValueError, match="shard_size"):
        libgmm.save(1, buffer, shard_size=1)


@every_saver
def test_a_file_object_is_read_from_its_position(path, save):
    save(sample(), path)
    data = path.read_bytes()
    (after := io.BytesIO(b"prefix" + data)).seek(6)
    with open(path, "rb") as opened:
        for file in io.BytesIO(data), after, opened, Trickle(data):
            assert describe(libgmm.load(file, mmap=True)) == describe(sample())
            assert not file.closed
    with open(path) as text, pytest.raises(TypeError, match="text"):
        libgmm.load(text)


def test_legacy_states_that_follow_each_other_in_a_stream():
    stream = io.BytesIO()
    for step in range(3):
        SAVERS["legacy"]({"w": torch.full([2], step)}, stream)
    stream.seek(0)
    assert [libgmm.load(stream)["w"].tolist() for _ in range(3)] == [[0, 0], [1, 1], [2, 2]]


@every_saver
def test_one_key_reads_only_its_bytes(path, save):
    parts = {0: sample(), (1, 2): [3], "ns": Namespace(a=1), "by": defaultdict(list, a=[sample()])}
    parts["by"]["large"] = torch.ones(LARGE, dtype=torch.uint8)
    save(
        {"parts": parts, "large": torch.ones(LARGE // 4), "raw": torch.UntypedStorage(LARGE)}, path
    )
    libgmm.load(path)
    before = bytes_read()
    for key in ["parts", 0], ("parts", "by", "a", -1):
        loaded = libgmm.load(path, key=key)
        assert describe(loaded) == describe(sample()) and shares(loaded["flat"], loaded["views"][0])
    assert libgmm.load(path, key=["parts", 0, "views", 0]).equal(sample()["views"][0])
    assert libgmm.load(path, key=["parts", (1, 2)]) == [3]
    assert bytes_read() - before < LARGE
    for key, cause in [
        ("model", r"no state\[.*model.*\]: state has the keys .*parts"),
        (["parts", 0, "views", 2], "has 2 items"),
        (["parts", "by", "b"], "has the keys"),
        (["parts", "ns", "a"], "is Namespace"),
    ]:
        with pytest.raises(KeyError, match=cause):
            libgmm.load(path, key=key)


@pytest.mark.parametrize("kind", ["zip", "legacy"])
def test_the_library_reads_the_tensors_of_pytorchs_files(path, kind, monkeypatch):
    state = {"model": network(0).state_dict(), 3: [sample(), nn.Parameter(torch.ones(2, 3))]}
    SAVERS[kind](state, path)
    monkeypatch.delattr(_pickled_state.PickledReader, "_read_here")
    assert describe(libgmm.load(path)) == describe(state)


@every_saver
def test_keys_that_give_the_same_name_keep_their_tensors(path, save):
    state = {
        "a.b": torch.ones(2),
        "a": {"b": torch.zeros(2)},
        1: torch.ones(1),
        "1": torch.zeros(1),
    }
    save(state, path)
    assert describe(libgmm.load(path)) == describe(state)


def test_shared_references_and_cycles_in_pytorchs_files(path):
    loop = Namespace(items=[torch.ones(1)])
    loop.items.append(loop)
    torch.save([loop, loop.items], path)
    loop, items = libgmm.load(path)
    assert loop.items is items and items[1] is loop and items[0].tolist() == [1]


def rezip(path, change=lambda name, data: data, **options):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))


def test_archives_that_are_compressed_big_endian_or_without_crcs(path):
    def swap(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "f4").byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else data

    for options in {"compression": zipfile.ZIP_DEFLATED}, {"change": swap}:
        torch.save(sample(), path)
        rezip(path, **options)
        assert describe(libgmm.load(path)) == describe(sample())
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(sample(), path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert describe(libgmm.load(path)) == describe(sample())


def test_damaged_files_of_pytorchs_are_refused(path):
    torch.save({"note": "intact"}, path)
    damage(path, path.read_bytes().index(b"intact"))
    with pytest.raises(libgmm.FormatError, match="checksum"):
        libgmm.load(path)
    torch.save(sample(), path)
    rezip(path, lambda name, data: data[:-4] if "/data/" in name else data)
    with pytest.raises(libgmm.FormatError, match="stated size"):
        libgmm.load(path)
    for kind in "zip", "legacy":
        SAVERS[kind](sample(), path)
        data = path.read_bytes()
        for length in range(40, len(data), 37):
            path.write_bytes(data[:length])
            with pytest.raises(libgmm.FormatError, match="state"):
                libgmm.load(path)


@pytest.mark.parametrize("how", ["renamed", "rewritten"])
def test_two_saves_are_never_mixed(path, monkeypatch, how):
    torch.save({"step": 1, "w": torch.full([2], 1)}, path)
    read = _pickled_state.PickledReader.read

    def save_meanwhile(*arguments):
        target = path.with_name("new") if how == "renamed" else path
        torch.save({"step": 2, "w": torch.full([2], 2)}, target)
        os.utime(target, (0, 0))
        target.rename(path)
        return read(*arguments)

    monkeypatch.setattr(_pickled_state.PickledReader, "read", save_meanwhile)
    if how == "renamed":
        assert libgmm.load(path)["w"].tolist() == [1, 1]
    else:
        with pytest.raises(libgmm.FormatError, match="changed"):
            libgmm.load(path)


@every_saver
def test_a_url_of_fsspecs(path, save):
    save(sample(), path)
    assert describe(libgmm.load(f"local://{path}")) == describe(sample())


@every_saver
def test_a_url_of_the_librarys(path, save, monkeypatch):
    monkeypatch.syspath_prepend(TOP / "tests/remote")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    from servers import Server

    state = {"model": network(0).state_dict(), "wide": torch.ones(2, dtype=torch.complex128)}
    save(state, path)
    libgmm.save(sample(), path.with_name("shards"), shard_size=1)
    with Server(path.parent) as server:
        assert describe(libgmm.load(f"{server.url}/state")) == describe(state)
        assert load_model(network(1), f"{server.url}/state", key="model") == ([], [])
        assert libgmm.load(f"{server.url}/shards/model.safetensors.index.json")["n"] == 1


def test_other_programs_files(data):
    files = sorted((data / "torch").iterdir())
    for file in files:
        assert describe(libgmm.load(file, "cpu")) == describe(torch_load(file)), file.name
    assert files


def test_a_variant_in_a_directory(tmp_path):
    torch.save(sample(), tmp_path / "pytorch_model.fp16.bin")
    torch.save({"w": torch.ones(1), "n": 2}, tmp_path / "pytorch_model.bin")
    assert describe(libgmm.load(tmp_path, variant="fp16")) == describe(sample())
    assert libgmm.load(tmp_path)["n"] == 2


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model(torch.randn(3, 4))
    return model


@pytest.mark.filterwarnings("error::RuntimeWarning")
@every_saver
def test_load_model_from_a_state(path, save, device):
    weights = network(0).state_dict()
    larger = {"model": weights, "model.ema": {"w": torch.ones(LARGE // 4)}, "rng": np.ones(2)}
    for state, key in (weights, None), (larger, "model"), ([larger], [0, "model"]):
        save(state, path)
        model = network(1).to(device)
        address, before = model[0].weight.data_ptr(), bytes_read()
        assert load_model(model, path, key=key) == ([], [])
        assert bytes_read() - before < LARGE / 2 and model[0].weight.data_ptr() == address
        assert_same(model.state_dict(), weights)


@every_saver
def test_load_model_names_what_does_not_fit(path, save):
    weights = network(0).state_dict()
    del weights["0.bias"], weights["2.weight"], weights["1.num_batches_tracked"]
    save({"model": weights | {"epoch": 3}, "0.bias": torch.ones(4), "step": 1}, path)
    model = network(1)
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*'0.bias'.*Unexpected.*'epoch'"):
        load_model(model, path, key="model")
    with pytest.raises(RuntimeError, match=r"Unexpected.*'model.0.weight'"):
        load_model(model, path)
    with pytest.raises(TypeError, match="not a state dict"):
        load_model(model, path, key="step")
    assert_same(model.state_dict(), network(1).state_dict())
    assert load_model(model, path, False, key="model") == (["0.bias"], ["epoch"])
    assert model[2].weight.equal(weights["0.weight"]) and model[0].bias.equal(network(1)[0].bias)


class WithExtras(nn.Linear):
    _version = 5
    extra = {"scale": 2, "empty": {}}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.restored = state

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.found_version = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@every_saver
def test_load_model_gives_a_model_its_extra_state_and_versions(path, save):
    saved, model = WithExtras(2, 2), WithExtras(2, 2)
    save({"model": saved.state_dict()}, path)
    assert load_model(model, path, key="model") == ([], [])
    assert (model.restored, model.found_version) == (saved.extra, 5)
    assert model.weight.equal(saved.weight)


def test_load_model_from_a_whole_pickled_module(path):
    torch.save({"model": network(0)}, path)
    assert load_model(model := network(1), path, key="model") == ([], [])
    assert_same(model.state_dict(), network(0).state_dict())


def test_load_model_takes_a_key_as_a_prefix_among_plain_tensors(path):
    weights = network(0).state_dict()
    save_file({f"model.{k}": v for k, v in weights.items()} | {"other": torch.ones(1)}, path)
    assert load_model(model := network(1), path, key="model") == ([], [])
    assert_same(model.state_dict(), weights)
    with pytest.raises(KeyError, match="starts with 'ema.'"):
        load_model(model, path, key="ema")


@pytest.mark.parametrize("saver", [libgmm.save, torch.save], ids=["libgmm", "torch"])
def test_accelerate_resumes(tmp_path, monkeypatch, saver):
    accelerate = pytest.importorskip("accelerate", reason="accelerate is not installed")
    monkeypatch.setattr(torch, "save", saver)
    monkeypatch.setattr(torch, "load", libgmm.load)

    def start(seed):
        accelerator, model = accelerate.Accelerator(cpu=True), network(seed)
        optimiser = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimiser, [1, 3])
        model, optimiser, scheduler = accelerator.prepare(model, optimiser, scheduler)
        accelerator.register_for_checkpointing(counter := nn.BatchNorm1d(4))

        def train():
            for _ in range(2):
                x = counter(torch.randn(3, 4) * random.random() + np.random.rand())
                optimiser.zero_grad()
                accelerator.backward(model(x).square().sum())
                optimiser.step()
                scheduler.step()
            return describe([model.state_dict(), counter.state_dict()])

        return accelerator, train

    accelerator, train = start(0)
    train()
    accelerator.save_state(tmp_path, safe_serialization=False)
    expected = train()
    assert {zipfile.is_zipfile(each) for each in tmp_path.iterdir()} == {saver is not libgmm.save}
    accelerator, train = start(1)
    accelerator.load_state(tmp_path)
    assert train() == expected


@pytest.mark.parametrize("kind", ["dict", "tensor", "parameter", "namespace"])
@pytest.mark.parametrize("writer", ["libgmm", "torch"])
def test_an_attribute_that_would_steer_a_later_pickling_is_refused(tmp_path, kind, writer):
    value = {
        "dict": OrderedDict(),
        "tensor": torch.ones(1),
        "parameter": torch.nn.Parameter(torch.ones(1)),
        "namespace": argparse.Namespace(),
    }[kind]
    vars(value)["__setstate__"] = "checkpoint.code"
    {"libgmm": libgmm.save, "torch": torch.save}[writer]({"value": value}, tmp_path / "state")
    with pytest.raises(ValueError, match="__setstate__"):
        libgmm.load(tmp_path / "state")


def test_load_model_takes_a_key_that_starts_longer_ones(tmp_path):
    saved, model = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    torch.save({"state_dict": saved.state_dict(prefix="model.")}, tmp_path / "last.ckpt")
    libgmm.torch.load_model(model, tmp_path / "last.ckpt", key="state_dict.model")
    assert torch.equal(model.weight, saved.weight)
