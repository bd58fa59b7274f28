# SPDX-License-Identifier: GPL-2.0
"""Memory lives as long as its tensors and no longer: across closes, forks, exits and Ctrl-C."""

import os
import signal
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from conftest import BUILD
from libgmm._abi import gmm_check
from libgmm._dtypes import DType
from libgmm._storage import Storage
from libgmm._tensor import Tensor
from libgmm.torch import load_file, save_file, save_file_async
from sparse import zeroes
from torch.utils.data import DataLoader

import libgmm


@pytest.fixture
def path(tmp_path):
    save_file({"w": torch.arange(6.0).reshape(2, 3)}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize(
    "convert",
    [
        torch.from_dlpack,
        np.from_dlpack,
        lambda tensor: torch.from_dlpack(tensor.__dlpack__()),
        lambda tensor: np.frombuffer(tensor.storage.buffer(), "f").reshape(2, 3),
    ],
    ids=["torch", "numpy", "unversioned", "buffer"],
)
def test_a_tensor_is_exported_without_a_copy_and_outlives_its_context(path, convert):
    with libgmm.Context() as context:
        tensor = libgmm.load_tensors(path, context)["w"]
        handle = weakref.ref(context.handle)
    with pytest.raises(libgmm.Error, match="closed"):
        Storage.alloc(context, 1)
    theirs, address = convert(tensor), tensor.address
    tensor.__dlpack__(), tensor.__dlpack__(max_version=(1, 0))  # never consumed
    del tensor
    assert np.asarray(theirs).ctypes.data == address and theirs.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert handle()
    del theirs
    assert not handle()


def test_memory_is_freed_with_its_last_view_also_while_an_exception_is_raised(path):
    context = libgmm.default_context()
    row = load_file(path)["w"][1]
    address = row.untyped_storage().data_ptr()
    assert load_file(path)["w"].data_ptr() != address and row.tolist() == [3, 4, 5]
    del row
    assert address in [each.data_ptr() for each in [load_file(path)["w"] for _ in range(4)]]

    storage = Storage.alloc(context, 4)
    id, held = storage.id, [torch.from_dlpack(Tensor(storage, DType.U8, (4,), (1,)))]
    del storage
    with pytest.raises(ZeroDivisionError):
        print(held.pop(), 1 / 0)
    with pytest.raises(libgmm.StaleError):
        gmm_check(context.handle, id)


@pytest.mark.parametrize("view", [((5,), (1,), 0), ((2,), (-1,), 0), ((1,), (1,), -1)])
def test_a_view_outside_its_storage_is_not_exported(view):
    storage = Storage.alloc(libgmm.default_context(), 4)
    with pytest.raises(BufferError):
        Tensor(storage, DType.U8, *view).__dlpack__()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:This DataLoader")
def test_a_forking_data_loader(path, tmp_path):
    inherited, opened = load_file(path), libgmm.safe_open(path, "pt")
    saving = save_file_async(inherited, tmp_path / "parent")

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            with pytest.raises(libgmm.Error, match="forked"):
                saving.result()
            save_file_async(inherited, tmp_path / str(index)).result()
            own = load_file(tmp_path / str(index))["w"]
            inherited["w"] = inherited["w"].clone()  # frees the parent's
            return own[index % 2], opened.get_slice("w")[index % 2], os.getpid()

    loader = DataLoader(Rows(), None, num_workers=2, multiprocessing_context="fork", timeout=120)
    items = list(loader)
    rows = inherited["w"].tolist() * 2
    assert [a.tolist() for a, _, _ in items] == [b.tolist() for _, b, _ in items] == rows
    assert len({pid for _, _, pid in items} - {os.getpid()}) == 2 and saving.result() is None


def test_exit_waits_for_saves(path, python, tmp_path):
    script = """
        import atexit, libgmm, libgmm.torch, torch

        kept = libgmm.torch.load_file("model.safetensors")
        kept["cycle"] = kept
        opened = libgmm.safe_open("model.safetensors", "pt")
        atexit.register(libgmm.save_async, kept["w"], "late")
        libgmm.save_async(torch.ones(1 << 24), "large")
    """
    assert not python(script).stderr
    assert [libgmm.load(tmp_path / name).sum() for name in ("large", "late")] == [1 << 24, 15]


# The signal comes from a Python thread, once the I/O has begun: so the GIL was free.
INTERRUPTED = """
    import os, signal, sys, threading, time, libgmm, libgmm.numpy, numpy

    def moved():
        with open("/proc/self/io") as file:
            return sum(int(line.split()[1]) for line in file if "char" in line)

    def interrupt():
        while moved() < start + (8 << 20):
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    start = moved()
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        eval("lambda: " + sys.argv[1])()
    except KeyboardInterrupt:
        time.sleep(0.3)
        print(moved() - start, libgmm.numpy.load_file("model.safetensors")["w"].sum())
"""
HUGE = 3 << 30


@pytest.mark.parametrize(
    "call",
    [
        "libgmm.numpy.load_file('huge', buffered=True)",
        f"libgmm.save(numpy.broadcast_to(numpy.ones(1024, 'B'), ({HUGE >> 10}, 1024)),"
        "'model.safetensors')",
    ],
    ids=["load", "save"],
)
def test_ctrl_c_stops_the_io(path, python, tmp_path, call):
    zeroes(tmp_path / "huge", [HUGE])
    moved, total = python(INTERRUPTED, call).stdout.split()
    assert int(moved) < HUGE / 2 and total == "15.0"
    assert sorted(os.listdir(tmp_path)) == ["huge", "model.safetensors"]


def test_a_handlers_error_is_not_taken_for_a_lack_of_threads(path, monkeypatch):
    def start(thread, start=threading.Thread.start):
        start(thread)
        signal.raise_signal(signal.SIGUSR1)

    def handler(*_):
        raise RuntimeError("preempted")

    monkeypatch.setattr(threading.Thread, "start", start)
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(RuntimeError, match="preempted"):
            load_file(path)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_work_is_done_without_a_thread_if_none_can_be_made(path):
    before = threading.stack_size(1 << 60)
    try:
        with pytest.raises(RuntimeError):
            threading.Thread().start()
        assert load_file(path)["w"].sum() == 15
    finally:
        threading.stack_size(before)


@pytest.fixture
def double():
    if not (BUILD / "tests/double/libcuda.so.1").exists():
        pytest.skip("the CUDA double needs the CUDA toolkit")
    return str(BUILD / "tests/double")


@pytest.mark.skipif("on_double" in sys.modules, reason="scripts/on-double loads CUDA at the start")
def test_a_job_on_the_cpu_leaves_cuda_alone(path, python, double):
    script = """
        import sys, libgmm, libgmm.numpy

        def has_cuda():
            return "libcuda.so" in open("/proc/self/maps").read()

        libgmm.save_async(1, "state").result()
        assert libgmm.load("state") == 1
        libgmm.numpy.save_file(libgmm.numpy.load_file("model.safetensors", shared=True), "copy")
        assert not has_cuda() and "torch" not in sys.modules
        libgmm.Context("cuda")
        assert has_cuda()
    """
    python(script, LD_LIBRARY_PATH=double, GMM_DEVICE="cuda")


def test_device_memory_of_another_owner_on_the_double(path, python, double):
    """As PyTorch's: the default context knows nothing of the context that has allocated it."""
    script = """
        import dataclasses, libgmm, libgmm.numpy
        from libgmm import _loading as loading, _saving as saving
        from libgmm._load_dense import load_dense

        with libgmm.Context("cuda") as context:
            w = libgmm.load_tensors("model.safetensors", context)["w"]
        assert w.__dlpack_device__() == (2, 0)
        transposed = dataclasses.replace(w, shape=(3, 2), strides=(1, 3))
        host = libgmm.numpy.from_numpy("host", libgmm.numpy.np.full((2, 3), 7, "f2"))
        saving.save_file_async({"t": transposed, "host": host}, "mixed", None, {}).result()
        file = loading.Checkpoint("mixed")
        target, gpu = (w, w.address, w.dtype, w.shape), libgmm.default_context("cuda:0")
        load_dense(file, [loading.Part("host")], [target], loading.Options(), gpu)
        saving.save_file({"w": w}, "sevens", None, {})
    """
    python(script, LD_LIBRARY_PATH=double)
    assert load_file(path.with_name("mixed"))["t"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert load_file(path.with_name("sevens"))["w"].tolist() == [[7] * 3] * 2
