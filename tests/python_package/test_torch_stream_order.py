# SPDX-License-Identifier: GPL-2.0
"""Loads and saves wait for every stream of every GPU, and have finished on return."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from libgmm.torch import (
    load,
    load_file,
    load_into,
    load_model,
    safe_open,
    save,
    save_file,
    save_file_async,
)
from libgmm.torch.distributed import StorageReader, StorageWriter

import libgmm

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:torch.distributed is ")]

VALUES = torch.arange(24.0).view(2, 3, 4)
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
    "with gaps": lambda x: x.repeat_interleave(2, 2)[..., ::2],
    "float64": lambda x: x.double(),
}


@pytest.fixture(params=["cuda:0", "cuda:1"])
def gpu(request):
    return request.getfixturevalue("second_gpu") if request.param == "cuda:1" else request.param


def write_late(tensor, value):
    """On a stream that nothing else waits for. The double runs it only when something does."""
    torch.cuda.synchronize(tensor.device)
    with torch.cuda.stream(torch.cuda.Stream(tensor.device)):
        torch.cuda._sleep(1 << 26)
        tensor.fill_(value)


def read_at_once(tensor):
    """On a stream that waits for no other."""
    with torch.cuda.stream(torch.cuda.Stream(tensor.device)):
        return tensor.cpu()


def save_bytes(tensors, path):
    save_file(load(save(tensors)), path)


def save_distributed(tensors, path):
    dcp.save(tensors, storage_writer=StorageWriter(path.with_name("directory")), no_dist=True)
    back = {name: torch.empty(each.shape, dtype=each.dtype) for name, each in tensors.items()}
    dcp.load(back, storage_reader=StorageReader(path.with_name("directory")), no_dist=True)
    save_file(back, path)


@pytest.mark.parametrize(
    "saver",
    [
        save_file,
        lambda *args: save_file_async(*args).result(),
        libgmm.save,
        lambda *args: libgmm.save_async(*args).result(),
        save_bytes,
        save_distributed,
    ],
    ids=["file", "async", "state", "async state", "bytes", "distributed"],
)
@pytest.mark.parametrize("layout", [*LAYOUTS, "conjugate"])
def test_a_save_has_what_other_streams_were_to_write(tmp_path, gpu, layout, saver):
    make = LAYOUTS.get(layout, lambda x: x.to(torch.complex64))
    tensors = {"first": VALUES.to("cuda:0"), "x": make(VALUES.to(gpu))}
    for tensor in tensors.values():
        write_late(tensor, 7)
    if layout == "conjugate":
        tensors["x"] = tensors["x"].conj()
    saver(tensors, tmp_path / "f")
    saved = load_file(tmp_path / "f")
    assert (saved["first"] == 7).all() and (saved["x"] == 7).all()


def into_model(tensors, path, hook=False):
    model = torch.nn.Module()
    model.register_buffer("x", tensors["x"])
    if hook:
        model.register_load_state_dict_pre_hook(lambda *_: None)
    load_model(model, path)


def into_distributed(tensors, path):
    dcp.save(load_file(path), storage_writer=StorageWriter(path.with_name("d")), no_dist=True)
    dcp.load(tensors, storage_reader=StorageReader(path.with_name("d")), no_dist=True)


@pytest.mark.parametrize(
    "loader",
    [load_into, into_model, lambda *args: into_model(*args, hook=True), into_distributed],
    ids=["tensors", "model", "model with a hook", "distributed"],
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fault", ["overtaken", "unfinished"])
def test_a_load_in_place_follows_other_streams_and_has_ended(tmp_path, gpu, layout, loader, fault):
    save_file({"x": VALUES}, tmp_path / "f")
    target = LAYOUTS[layout](torch.zeros(VALUES.shape, device=gpu))
    write_late(target, 7)
    loader({"x": target}, tmp_path / "f")
    if fault == "overtaken":
        torch.cuda.current_stream(gpu).synchronize()
        torch.cuda.synchronize(gpu)
    assert read_at_once(target).float().equal(VALUES)


def test_new_tensors_are_complete_on_any_stream(tmp_path, gpu):
    save_file({"x": VALUES}, tmp_path / "f")
    assert read_at_once(load_file(tmp_path / "f", gpu)["x"]).equal(VALUES)
    assert read_at_once(load_file(tmp_path / "f", gpu, shared=True)["x"]).equal(VALUES)
    with safe_open(tmp_path / "f", "pt", gpu) as file:
        for index in (slice(None), slice(1, 3), slice(0, 4, 2)), [1, 0]:
            assert read_at_once(file.get_slice("x")[index]).equal(VALUES[index])
    libgmm.save(LAYOUTS["transposed"](VALUES.to(gpu)), tmp_path / "state")
    assert read_at_once(libgmm.load(tmp_path / "state")).equal(VALUES)
