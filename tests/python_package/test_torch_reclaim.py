# SPDX-License-Identifier: GPL-2.0
"""On a full GPU, memory that one allocator only caches is reclaimed for the other."""

import pytest

pytestmark = pytest.mark.cuda

PRELUDE = """
    import torch, libgmm
    from libgmm.torch import cudagraphs, load_file, memory, save_file, save_file_async
    from libgmm.torch.casts import cache_info, cached_cast, frozen, set_cache_limit
    from libgmm.torch.graphs import Graph

    MIB, given = 1 << 20, torch.randn(8, 8, 3, 3)
    w = given.cuda().contiguous(memory_format=torch.channels_last)
    save_file({"big": torch.ones(8 * MIB)}, "big")

    def fill():
        "Takes all that is free, and returns it."
        taken = []
        while (free := torch.cuda.mem_get_info()[0]) >= 2 * MIB:
            size = free - free % (2 * MIB) if free >= 20 * MIB else MIB
            taken.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        return taken
"""


@pytest.fixture
def on_small_gpu(python, double):
    return lambda script: python(PRELUDE + script, **double("memory=256"))


def test_pytorchs_cache_serves_gmm(on_small_gpu):
    on_small_gpu("""
    def when_full(call):
        memory.empty_cache()
        fill()
        return call()

    with frozen(w):
        assert when_full(lambda: cached_cast(w, torch.half)).cpu().equal(given.half())
        assert cache_info("cuda").results == 1

    context = libgmm.default_context("cuda")
    assert when_full(lambda: torch.from_dlpack(libgmm.load_tensors("big", context)["big"]))[0] == 1
    assert when_full(lambda: cudagraphs.Arena().load_file("big"))["big"][0] == 1

    arena = cudagraphs.Arena()
    memory.empty_cache(), fill()
    with torch.cuda.use_mem_pool(arena.static):
        assert torch.ones(8 * MIB, device="cuda")[0] == 1

    x, y = torch.ones(MIB, device="cuda"), torch.zeros(MIB, device="cuda")
    def record(ops):
        ops.cast(half := ops.scratch(x.shape, torch.half), x)
        ops.cast(y, half)
    when_full(lambda: Graph.capture(record, {"x": x, "y": y})).launch()
    assert y.all()
    """)


def test_gmms_idle_casts_serve_a_load_into_pytorchs_memory(on_small_gpu):
    on_small_gpu("""
    source = torch.ones(16 * MIB, dtype=torch.half, device="cuda")
    set_cache_limit(128 * MIB, "cuda")
    with frozen(source):
        cached_cast(source, torch.float32)
        taken = fill()
        assert cache_info("cuda").results == 1
        assert load_file("big", "cuda")["big"][0] == 1
    """)


def test_a_save_and_a_cast_work_with_nothing_to_reclaim(on_small_gpu):
    on_small_gpu("""
    z = torch.randn(MIB, 2, dtype=torch.complex64)
    lazy = z.cuda()[:, 1].conj()
    taken = fill()
    save_file({"z": lazy, "imag": lazy.imag}, "f")
    assert load_file("f")["z"].equal(z[:, 1].conj()) and load_file("f")["imag"].equal(-z[:, 1].imag)
    save_file({"w": w}, "f")
    save_file_async({"w": w}, "g").result()
    assert load_file("f")["w"].equal(given) and load_file("g")["w"].equal(given)
    with frozen(w):
        assert cached_cast(w, torch.half).cpu().equal(given.half())
        assert cache_info("cuda").results == 0
    """)
