# SPDX-License-Identifier: GPL-2.0
"""Pinned tensors and MemPools. On the double, driver calls stand in for PyTorch's own."""

import gc
import textwrap

import pytest
import torch
from conftest import BUILD
from libgmm._storage import gmm_alloc_opts
from libgmm.torch import ids, memory
from libgmm.torch._allocator import Allocator

from libgmm import Error, default_context

MIB = 1 << 20
PRELUDE = """
    import ctypes, pytest, torch, libgmm
    from libgmm import _c as c
    from libgmm._storage import Place, Storage, gmm_alloc_opts
    from libgmm.torch._allocator import SHIM, Allocator
    from libgmm.torch import ids, memory

    MIB, context, driver = 1 << 20, libgmm.default_context("cuda"), ctypes.CDLL("libcuda.so.1")

    def cu(name, *args):
        assert getattr(driver, name)(*args) == 0, name

    primary, stream = c.pointer(), c.pointer()
    cu("cuDevicePrimaryCtxRetain", ctypes.byref(primary), 0)
    cu("cuCtxPushCurrent_v2", primary)
    cu("cuStreamCreate", ctypes.byref(stream), 1)
    torch.cuda.is_available = lambda: False
    memory._wait_for_gpus = lambda: not cu("cuCtxSynchronize")
"""


@pytest.fixture
def on_double(python):
    if not (BUILD / "tests/double/libcuda.so.1").exists():
        pytest.skip("the CUDA double is not built")

    def run(script):
        script = textwrap.dedent(PRELUDE) + textwrap.dedent(script)
        python(script, LD_LIBRARY_PATH=str(BUILD / "tests/double"))

    return run


def test_a_pinned_tensor_is_recycled_only_after_the_copy_that_reads_it(on_double):
    on_double("""
        target = Storage.alloc(context, MIB, Place.DEVICE)
        source = memory.pin(torch.full((MIB,), 7, dtype=torch.uint8))
        assert memory.pool_info(place="host").pinned >= MIB
        addresses = c.u64(target.address), c.pointer(source.data_ptr())
        cu("cuMemcpyHtoDAsync_v2", *addresses, c.size(MIB), stream)
        del source
        memory._QUARANTINE_BYTES = 8 * MIB
        for _ in range(100):
            memory.empty_pinned([MIB], torch.uint8).zero_()
        assert memory.pool_info(place="host").used <= 9 * MIB

        result = torch.zeros(MIB, dtype=torch.uint8)
        cu("cuCtxSynchronize")
        cu("cuMemcpyDtoH_v2", c.pointer(result.data_ptr()), c.u64(target.address), c.size(MIB))
        assert (result == 7).all()

        # What cannot be waited for stays, and a full pool waits at once.
        wait, memory._wait_for_gpus = memory._wait_for_gpus, lambda: False
        memory.empty_cache()
        assert memory.pool_info(place="host").used
        memory._wait_for_gpus, memory._QUARANTINE_BYTES = wait, 1 << 40
        memory.empty_cache()
        assert not memory.pool_info(place="host").used
        c.call("gmm_pool_set_limit", c.pointer, c.u32, c.u64)(context.handle, Place.HOST, 32 * MIB)
        for _ in range(10):
            assert memory.empty_pinned([2, 4 * MIB], torch.half).stride() == (4 * MIB, 1)
        assert memory.empty_pinned([]).shape == () and memory.empty_pinned([0, 3]).shape == (0, 3)

        with pytest.raises(ValueError, match="pageable"):
            ids.adopt(torch.ones(MIB), context)
    """)


def test_a_slot_stays_until_its_last_segment_is_freed(on_double):
    on_double("""
        import weakref

        shim, arena = ctypes.CDLL(str(SHIM)), torch.ones(1)
        alloc = c.function("gmm_torch_alloc_0", c.pointer, c.size, c.integer, c.pointer, dll=shim)
        allocator = Allocator(context, gmm_alloc_opts(label=b"static"), keep=arena)
        assert not alloc(1 << 60, 0, stream) and "memory for static" in allocator.last_error
        segment, kept = alloc(2 * MIB, 0, stream), weakref.ref(arena)
        assert memory.pool_info().used == 2 * MIB
        del allocator, arena

        others = [Allocator(context) for _ in range(7)]
        with pytest.raises(libgmm.Error, match="slots are in use"):
            Allocator(context)
        assert kept() is not None
        shim.gmm_torch_free_0(c.pointer(segment), c.size(2 * MIB), 0, stream)
        assert Allocator(context).slot == 0 and kept() is None
        assert memory.pool_info().used == 0
    """)


def test_the_reason_for_a_refusal_can_be_asked_for(on_double):
    on_double("""
        shim = ctypes.CDLL(str(SHIM))
        alloc = c.function("gmm_torch_alloc_0", c.pointer, c.size, c.integer, c.pointer, dll=shim)
        assert memory.last_error() == ""
        assert not alloc(1 << 60, 0, stream) and "cannot allocate" in memory.last_error()
    """)


def test_the_host_is_refused():
    with pytest.raises(ValueError, match="pinned for a GPU"):
        memory.empty_pinned([1], device="cpu")
    with pytest.raises(Error, match="it is no GPU"):
        memory.mem_pool("cpu")


@pytest.mark.cuda
def test_a_pinned_tensor_outlives_a_non_blocking_copy_on_any_stream(monkeypatch):
    monkeypatch.setattr(memory, "_QUARANTINE_BYTES", 16 * MIB)
    source, stream = memory.pin(torch.ones(MIB)), torch.cuda.Stream()
    assert source.is_pinned()
    with torch.cuda.stream(stream):
        target = torch.empty(MIB, device="cuda")
        torch.cuda._sleep(1_000_000_000)
        target.copy_(source, non_blocking=True)
    assert not stream.query()
    del source
    for _ in range(20):
        memory.empty_pinned([MIB]).zero_()
    stream.synchronize()
    assert target.all() and memory.pool_info(place="host").used <= 24 * MIB


def settled_use():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    return memory.pool_info().used


@pytest.mark.cuda
def test_a_mem_pool_takes_gmms_memory_and_gives_it_back():
    before, pool = settled_use(), memory.mem_pool()
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.ones(16 * MIB, device="cuda")
    assert memory.pool_info().used >= before + tensor.nbytes
    assert tensor.sum() == 16 * MIB
    id = ids.id_of(tensor)
    del tensor, pool
    assert settled_use() == before and not ids.alive(id)


@pytest.mark.cuda
def test_two_pools_serve_one_cuda_graph():
    context = default_context("cuda:0")
    static, work = (
        Allocator(context, gmm_alloc_opts(label=label)).mem_pool()
        for label in (b"static", b"workspace")
    )
    with torch.cuda.use_mem_pool(static):
        x = torch.ones(MIB, device="cuda")
    before, graph = settled_use(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=work.id):
        y = (x + 1) * 2
    assert memory.pool_info().used > before
    x.fill_(2)
    graph.replay()
    assert y.min() == y.max() == 6
    del graph, x, y


@pytest.mark.cuda
def test_running_out_is_pytorchs_error_and_gmm_has_the_reason():
    pool = memory.mem_pool()
    with pytest.raises(torch.OutOfMemoryError), torch.cuda.use_mem_pool(pool):
        torch.empty(1 << 44, dtype=torch.uint8, device="cuda")
    assert "cannot allocate" in memory.last_error()
