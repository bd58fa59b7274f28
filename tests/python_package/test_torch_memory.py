# SPDX-License-Identifier: GPL-2.0
"""Pinned tensors and MemPools."""

import gc

import pytest
import torch
from libgmm._abi import Place, gmm_alloc_opts
from libgmm.torch import ids, memory
from libgmm.torch._allocator import Allocator

from libgmm import Error, default_context
from libgmm import _abi as c

MIB = 1 << 20


@pytest.mark.cuda
def test_dead_pinned_tensors_stay_during_a_capture_and_go_when_the_pool_is_full(monkeypatch):
    monkeypatch.setattr(memory, "_QUARANTINE_BYTES", 1 << 40)
    gc.collect()
    memory.empty_cache()
    before, x = memory.pool_info(place="host").used, torch.ones(1, device="cuda")
    memory.empty_pinned([MIB])
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.add_(1)
        memory.empty_cache()
    assert memory.pool_info(place="host").used == before + 4 * MIB
    memory.empty_cache()
    assert memory.pool_info(place="host").used == before

    handle = default_context("cuda").handle
    c.gmm_pool_set_limit(handle, Place.HOST, memory.pool_info(place="host").reserved + 32 * MIB)
    try:
        for _ in range(10):
            assert memory.empty_pinned([2, 4 * MIB], torch.half).stride() == (4 * MIB, 1)
    finally:
        c.gmm_pool_set_limit(handle, Place.HOST, 0)
    assert memory.empty_pinned([]).shape == () and memory.empty_pinned([0, 3]).shape == (0, 3)
    with pytest.raises(ValueError, match="pageable"):
        ids.adopt(torch.ones(MIB), default_context("cuda"))


@pytest.mark.cuda
def test_memory_is_pinned_where_the_driver_registers_nothing(python, double):
    python(
        """
        import ctypes, pytest, torch
        from libgmm.torch import load_file, memory, save_file, save_file_async

        given = torch.randn(1 << 20)
        assert memory.pin(given).is_pinned() and memory.pin(given).equal(given)
        save_file({"w": given.cuda()}, "f")
        save_file_async(load_file("f", "cuda"), "g").result()
        assert load_file("g")["w"].equal(given)

        ctypes.CDLL("libcuda.so.1").cuda_double_fail(b"cuMemHostAlloc", 0, 2)
        with pytest.raises(MemoryError, match="neither register nor allocate"):
            memory.empty_pinned([1 << 24])
        assert memory.empty_pinned([1 << 24]).is_pinned()
        """,
        **double("no_register"),
    )


@pytest.mark.cuda
def test_a_slot_stays_until_its_last_segment_is_freed(python):
    python("""
        import pytest, torch, libgmm
        from libgmm.torch._allocator import Allocator

        context = libgmm.default_context("cuda")
        with torch.cuda.use_mem_pool(pool := Allocator(context).mem_pool()):
            tensor = torch.ones(4, device="cuda")
        del pool
        others = [Allocator(context) for _ in range(7)]
        with pytest.raises(libgmm.Error, match="slots are in use"):
            Allocator(context)
        del tensor
        torch.cuda.empty_cache()
        assert Allocator(context).slot == 0
    """)


def test_the_host_is_refused():
    with pytest.raises(ValueError, match="pinned for a GPU"):
        memory.empty_pinned([1], device="cpu")
    with pytest.raises(Error, match="it is not a GPU"):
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
def test_a_mem_pool_allocates_from_gmm_and_frees_to_it():
    before, pool = settled_use(), memory.mem_pool()
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.ones(16 * MIB, device="cuda")
    assert memory.pool_info().used >= before + tensor.nbytes
    assert tensor.sum() == 16 * MIB
    id = ids.id_of(tensor)
    del tensor, pool
    assert settled_use() == before and not ids.alive(id)


@pytest.mark.cuda
def test_empty_cache_releases_memory_while_work_is_queued():
    settled_use()
    memory.empty_cache()
    before, pool = memory.pool_info().reserved, memory.mem_pool()
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.ones(16 * MIB, device="cuda")
    torch.cuda._sleep(1 << 30)
    del tensor, pool
    torch.cuda.empty_cache()
    memory.empty_cache()
    assert memory.pool_info().reserved == before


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
