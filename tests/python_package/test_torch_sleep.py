# SPDX-License-Identifier: GPL-2.0
"""An arena's sleep with PyTorch's tensors in it. The numbered tests are engines' faults."""

import gc

import pytest
import torch
from capturing import capture, gpu, static
from libgmm.torch import cudagraphs, ids, load_into, load_model, memory, save_file
from libgmm.torch.casts import cached_cast

import libgmm
from libgmm import StaleError

pytestmark = pytest.mark.cuda
MIB = 1 << 20


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(gpu(1, 2, 3, 4), requires_grad=False)
        self.register_buffer("draft", gpu(10, 10, 10, 10), persistent=False)

    def forward(self, x):
        return x * self.weight + self.draft


class Engine:
    def __init__(self):
        self.arena = cudagraphs.Arena()
        with torch.cuda.use_mem_pool(self.arena.static):
            self.model, self.x = Model(), gpu(2, 2, 2, 2)
        captured, self.y = capture(self.arena, lambda: self.model(self.x))
        self.graph = cudagraphs.import_graph(
            captured,
            inputs={"x": self.x},
            outputs={"y": self.y},
            weights=self.model.state_dict(),
            arena=self.arena,
        )

    def run(self):
        self.graph.launch()
        return self.y.tolist()


EXPECTED = [12, 14, 16, 18]


@pytest.fixture(autouse=True)
def no_collections():
    """On PyTorch 2.11, a CUDAGraph that is collected during another's capture invalidates that."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
def checkpoint(tmp_path):
    save_file({"weight": torch.tensor([1.0, 2, 3, 4])}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_the_graph_survives_and_unchanged_contents_are_not_copied_again(engine):
    arena = engine.arena
    assert engine.run() == EXPECTED
    mapped, free = arena.info.mapped, torch.cuda.mem_get_info()[0]
    arena.sleep()
    assert arena.info.asleep and not arena.info.mapped and arena.info.copied
    assert torch.cuda.mem_get_info()[0] >= free + mapped
    arena.wake()
    assert engine.run() == EXPECTED
    arena.sleep()
    assert arena.info.copied == 0
    arena.wake()
    engine.model.weight.mul_(2)
    arena.sleep()
    assert arena.info.copied == 16
    arena.wake()
    arena.release_backups()
    assert engine.run() == [14, 18, 22, 26] and arena.info.backups == 0


@pytest.mark.parametrize("refill", ["copy_", "data", "load_model", "load_state_dict"])
def test_1_discarded_weights_are_refused_until_anyone_has_written_them(engine, checkpoint, refill):
    weight, values = engine.model.weight, torch.tensor([1.0, 2, 3, 4])
    engine.arena.sleep([weight])
    engine.arena.wake()
    for call in engine.graph.launch, engine.graph.check, engine.arena.check:
        with pytest.raises(StaleError, match="discarded"):
            call()
    assert engine.model(engine.x).isnan().all()
    weight[:2].copy_(values[:2])
    with pytest.raises(StaleError, match="discarded"):
        engine.graph.launch()
    {
        "copy_": lambda: weight.copy_(values),
        "data": lambda: weight.data.copy_(values),
        "load_model": lambda: load_model(engine.model, checkpoint),
        "load_state_dict": lambda: engine.model.load_state_dict({"weight": values}),
    }[refill]()
    assert engine.run() == EXPECTED


def test_2_a_buffer_that_the_checkpoint_lacks_is_named(engine, checkpoint):
    engine.arena.sleep(discard=True)
    engine.arena.wake()
    load_model(engine.model, checkpoint)
    engine.x.fill_(2)
    for call in engine.graph.launch, engine.arena.check:
        with pytest.raises(StaleError, match='"draft"') as refusal:
            call()
        assert '"weight"' not in str(refusal.value)
    engine.model.draft.fill_(10)
    assert engine.run() == EXPECTED
    engine.arena.check()


def test_3_waking_the_weights_and_not_the_kv_cache(engine):
    cache = cudagraphs.Arena()
    kv, x = static(cache, 5, 5, 5, 5), engine.x
    captured, y = capture(engine.arena, lambda: engine.model(x) + kv)
    graph = cudagraphs.import_graph(captured, outputs={"y": y}, arena=engine.arena)
    for arena in engine.arena, cache:
        arena.sleep()
    engine.arena.wake()
    with pytest.raises(StaleError, match="asleep"):
        graph.launch()
    cache.wake()
    graph.launch()
    assert y.tolist() == [17, 19, 21, 23]


def test_4_work_in_flight_on_any_stream_finishes_first(engine):
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(100):
            engine.model.draft.add_(1)
    engine.arena.sleep()
    engine.arena.wake()
    assert engine.run() == [112, 114, 116, 118]


def test_5_a_wake_that_runs_out_of_memory_halfway_keeps_none(python, double):
    python(
        """
        import pytest, torch
        from libgmm.torch import cudagraphs

        arena, size = cudagraphs.Arena(), 24 << 20
        with torch.cuda.use_mem_pool(arena.static):
            parts = [torch.full((size,), i, dtype=torch.uint8, device="cuda") for i in range(3)]
        arena.sleep()
        rival = torch.empty(2 * size, dtype=torch.uint8, device="cuda")
        free = torch.cuda.mem_get_info()[0]
        with pytest.raises(MemoryError, match="stays asleep"):
            arena.wake()
        assert arena.info.asleep and torch.cuda.mem_get_info()[0] == free > size
        del rival  # which PyTorch keeps in its cache
        arena.wake()
        assert [part.cpu().unique().tolist() for part in parts] == [[0], [1], [2]]
        """,
        **double("memory=96"),
    )


def test_6_a_workspace_that_a_reload_has_reallocated(engine):
    workspace = {"scales": gpu(1, 1, 1, 1)}
    captured, y = capture(engine.arena, lambda: engine.model(engine.x) * workspace["scales"])
    graph = cudagraphs.import_graph(captured, outputs={"y": y}, arena=engine.arena)
    engine.arena.sleep()
    engine.arena.wake()
    graph.launch()
    assert y.tolist() == EXPECTED
    workspace["scales"] = gpu(1, 1, 1, 1)
    with pytest.raises(StaleError, match="was freed"):
        graph.launch()


def test_7_new_memory_is_a_new_generation_and_copy_nodes_follow_it():
    """tests/lib/sleep_test.c has the renewal of a caller's registration."""
    arena = cudagraphs.Arena()
    source, buffer = static(arena, 1, 2), static(arena, 0, 0)
    captured, _ = capture(arena, lambda: buffer.copy_(source), warm_up=False)
    graph = cudagraphs.import_graph(captured, arena=arena)
    for generation in 1, 2:
        arena.sleep()
        arena.wake()
        source.add_(1)
        graph.launch()
        assert arena.info.generation == generation
        assert buffer.tolist() == [1 + generation, 2 + generation]


USES = {
    "save_file": lambda w, path: save_file({"w": w}, path.with_name("copy")),
    "save_file of a view": lambda w, path: save_file({"w": w[::2]}, path.with_name("copy")),
    "save": lambda w, path: libgmm.save({"w": w}, path.with_name("copy")),
    "cached_cast": lambda w, path: cached_cast(w, torch.bfloat16),
    "pin": lambda w, path: memory.pin(w),
    "version_of": lambda w, path: ids.version_of([w]),
}
WRITES = {
    "load_into": lambda w, path: load_into({"weight": w}, path),
    "load_into a view": lambda w, path: load_into(
        {"weight": w[::2]}, path, slices={"weight": slice(2)}
    ),
    "mapped load_into": lambda w, path: load_into({"weight": w}, path, backend="mmap"),
}


@pytest.mark.parametrize("use", USES | WRITES)
def test_the_packages_own_calls_refuse_a_sleeping_tensor(engine, checkpoint, use):
    engine.arena.sleep()
    with pytest.raises(StaleError, match="asleep"):
        (USES | WRITES)[use](engine.model.weight, checkpoint)
    engine.arena.wake()
    assert engine.run() == EXPECTED


@pytest.mark.parametrize("use", USES)
def test_a_discarded_tensor_is_never_saved(engine, checkpoint, use):
    engine.arena.sleep(engine.model)
    engine.arena.wake()
    with pytest.raises(StaleError, match='"weight" was discarded'):
        USES[use](engine.model.weight, checkpoint)
    assert not checkpoint.with_name("copy").exists()


def test_a_cached_cast_does_not_outlive_a_discard(engine):
    from libgmm.torch.casts import frozen

    with torch.no_grad(), frozen(engine.model):
        assert cached_cast(engine.model.weight, torch.bfloat16).tolist() == [1, 2, 3, 4]
        engine.arena.sleep(engine.model)
        engine.arena.wake()
        engine.model.weight.data.fill_(7)
        assert cached_cast(engine.model.weight, torch.bfloat16).tolist() == [7] * 4


def test_a_kv_cache_is_declared_and_a_freed_tensor_is_forgotten(engine):
    kv, dropped = static(engine.arena, *range(8)), static(engine.arena, 1)
    engine.arena.sleep({"kv": kv, "dropped": dropped})
    engine.arena.wake()
    del dropped
    with pytest.raises(StaleError, match='^"kv" was'):
        engine.arena.check()
    engine.arena.declare(kv)
    engine.arena.check()
    assert engine.run() == EXPECTED


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_weights_that_equal_their_checkpoint_get_no_backup(tmp_path, dtype):
    values = {"same": torch.randn(MIB), "tuned": torch.ones(8)}
    save_file(values, tmp_path / "model")
    arena = cudagraphs.Arena()
    weights = arena.load_file(tmp_path / "model", dtype=dtype)
    weights["tuned"].add_(1)
    arena.sleep(checkpoint=tmp_path / "model")
    assert (arena.info.in_checkpoint, arena.info.copied) == tuple(
        w.nbytes for w in weights.values()
    )
    arena.wake()
    assert torch.equal(weights["same"].cpu(), values["same"].to(dtype or torch.float32))
    assert weights["tuned"].tolist() == [2] * 8


def test_a_saturated_variant_survives_a_sleep_with_its_checkpoint(tmp_path):
    path, reports = tmp_path / "model.large.safetensors", []
    save_file({"w": torch.tensor([1.0, 2.0])}, tmp_path / "model.safetensors")
    save_file({"w": torch.tensor([3.0, 1e9])}, path)
    arena = cudagraphs.Arena()
    options = {"variant": "large", "dtype": torch.float16}
    with pytest.raises(libgmm.Error, match="saturat"):
        arena.load_file(tmp_path, **options)
    weights = arena.load_file(
        tmp_path, saturate=True, progress=lambda *report: reports.append(report), **options
    )
    assert reports[-1] == (8, 8)
    for checkpoint in tmp_path, path:
        arena.sleep(checkpoint=checkpoint)
        arena.wake()
        assert weights["w"].tolist() == [3, 65504]


def test_a_damaged_checkpoint_loads_only_unverified(tmp_path):
    save_file({"w": torch.tensor([1, 2], dtype=torch.uint8)}, path := tmp_path / "model")
    path.write_bytes(path.read_bytes()[:-1] + b"\7")
    arena = cudagraphs.Arena()
    with pytest.raises(libgmm.FormatError):
        arena.load_file(path)
    assert arena.load_file(path, verify=False)["w"].tolist() == [1, 7]


def test_backups_can_be_pinned_ahead_and_a_limit_counts_only_what_is_awake(engine):
    engine.arena.pin_backups()
    pinned, mapped = engine.arena.info.backups, engine.arena.info.mapped
    engine.arena.sleep()
    assert engine.arena.info.backups == pinned > 0
    gc.collect()
    memory.empty_cache()
    try:
        memory.set_limit(memory.pool_info().reserved + mapped - 1)
        with pytest.raises(MemoryError):
            engine.arena.wake()
    finally:
        memory.set_limit(0)
    engine.arena.wake()
    assert engine.run() == EXPECTED


def test_a_wrong_argument_leaves_it_awake(engine):
    with pytest.raises(ValueError, match="'outside' is not in the arena"):
        engine.arena.sleep({"outside": gpu(1)})
    with pytest.raises(TypeError, match="not a tensor"):
        engine.arena.sleep(["weight"])
    assert engine.run() == EXPECTED


def test_a_graph_is_not_imported_while_its_memory_is_asleep(engine):
    captured, y = capture(engine.arena, lambda: engine.model(engine.x))
    engine.arena.sleep()
    with pytest.raises(StaleError, match="asleep"):
        cudagraphs.import_graph(captured, outputs={"y": y}, arena=engine.arena)
    engine.arena.wake()
    assert engine.run() == EXPECTED


def test_what_graphs_pass_to_each_other_in_free_blocks_is_kept():
    arena = cudagraphs.Arena()
    x = static(arena, 1, 2)
    first, hidden = capture(arena, lambda: x * 10, warm_up=False)
    passed = [hidden]
    second, y = capture(arena, lambda: passed[0] + 1, warm_up=False)
    first = cudagraphs.import_graph(first, arena=arena)
    second = cudagraphs.import_graph(second, outputs={"y": y}, arena=arena)
    del hidden, passed[0]
    first.launch()
    arena.sleep()
    arena.wake()
    second.launch()
    assert y.tolist() == [11, 21]


@pytest.mark.parametrize(
    "case", ["tail", "half refilled", "odd tail", "alias", "workspace", "frozen gc"]
)
def test_a_tensor_that_no_binding_names_is_refused_too(case):
    arena = cudagraphs.Arena()
    with torch.cuda.use_mem_pool(arena.workspace if case == "workspace" else arena.static):
        b = gpu(*range(9))
    captured, y = capture(arena, lambda: b + 1, warm_up=False)
    graph = cudagraphs.import_graph(captured, outputs={"y": y}, arena=arena)
    try:
        if case == "frozen gc":
            gc.freeze()
        arena.sleep({"tail": b[4:], "alias": torch.from_dlpack(b), "frozen gc": True}.get(case, b))
    finally:
        gc.unfreeze()
    arena.wake()
    if refilled := {"half refilled": 4, "odd tail": 8}.get(case):
        ids.version_of(b[:refilled].fill_(1))
    for call in graph.launch, arena.check:
        with pytest.raises(StaleError, match="discarded"):
            call()
    b.fill_(2)
    graph.launch()
    assert y.tolist() == [3] * 9


def test_what_would_lose_data_or_end_a_capture_is_refused(engine):
    with pytest.raises(ValueError, match="gaps"):
        engine.arena.sleep(engine.x[::2])

    def step():
        with pytest.raises(libgmm.Error, match="capture"):
            engine.arena.sleep()
        return engine.x + 1

    capture(engine.arena, step, warm_up=False)
    engine.arena.sleep([engine.model])
    with pytest.raises(StaleError, match="asleep"):
        static(engine.arena, 1)


def test_an_imported_graph_may_be_collected_during_a_capture(engine):
    gc.collect()
    garbage = Engine()
    garbage.cycle = garbage
    del garbage
    captured, y = capture(engine.arena, lambda: (gc.collect(), engine.x + 1)[1], warm_up=False)
    captured.replay()
    assert y.tolist() == [3] * 4


def teardown_module():
    gc.collect()
