# SPDX-License-Identifier: GPL-2.0
"""PyTorch's own graphs: imported, launched, saved and loaded."""

import gc
import os
import shutil
import textwrap
import weakref

import pytest
import torch
from capturing import capture, gpu, import_step, static
from conftest import BUILD, TOP
from libgmm.torch import cudagraphs, memory, save_file

from libgmm import Error, StaleError

PRELUDE = f"""
    import gc, sys, pytest, torch
    sys.path.insert(0, {str(TOP / "tests/python_package")!r})
    from capturing import *
    from libgmm import Error, StaleError
    from libgmm.torch import memory
"""
SAVE = """
    def save():
        arena = cudagraphs.Arena()
        w, state = static(arena, 10, 20, 30, 40), static(arena, 2, 2, 2, 2)
        graphs = {"one": import_step(arena, w, state), "two": import_step(arena, w, state, 2)}
        cudagraphs.save(graphs, "g")
    save()
"""


@pytest.fixture
def child(python):
    def run(*parts, **env):
        python("".join(map(textwrap.dedent, (PRELUDE, *parts))), **env)

    return run


@pytest.mark.cuda
def test_an_imported_graph_is_launched_rebound_and_checked():
    arena = cudagraphs.Arena()
    w, state = static(arena, 10, 20, 30, 40), static(arena, 2, 2, 2, 2)
    graph = import_step(arena, w, state)
    roles = {name: binding.role for name, binding in graph.bindings.items()}
    assert roles == {"x": "input", "y": "output", "w": "weight", "state": "state"}
    graph.launch()
    assert graph.slot("y").tolist() == [3] * 4 + [12, 22, 32, 42]

    x, y = gpu(5, 6, 7, 8), gpu(*[0] * 8)
    assert graph.bind({"x": x, "y": y}) == {"x": "by copy", "y": "by copy"}
    graph.launch()
    assert y.tolist()[:4] == [6.5, 7.5, 8.5, 9.5]

    # A slot that is copied through is kept from then on; any other weight or state is not.
    other = gpu(0, 0, 0, 0)
    assert graph.bind({"state": other}) == {"state": "by copy"}
    needs = weakref.ref(arena), weakref.ref(graph._keep_alive[1])
    del arena, state
    gc.collect()
    graph.launch()
    assert other.tolist() == [2.5, 3, 3.5, 4] and all(each() for each in needs)
    del w
    for call in graph.launch, lambda: graph.slot("w"):
        with pytest.raises(StaleError):
            call()


@pytest.mark.cuda
@pytest.mark.parametrize("opaque, how", [(False, "in place"), (True, "by copy")])
def test_a_binding_that_is_only_copied_from_is_rebound_in_place(opaque, how):
    x, other = torch.ones(4).pin_memory(), gpu(1, 2, 3, 4)
    captured, y = capture(cudagraphs.Arena(), lambda: x.to("cuda", non_blocking=True) * 2)
    graph = cudagraphs.import_graph(captured, inputs={"x": x}, outputs={"y": y}, opaque=opaque)
    assert graph.bind({"x": other}) == {"x": how}
    graph.launch()
    assert y.tolist() == [2, 4, 6, 8]


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["x", "y", "w", "state"])
def test_a_graphs_own_slot_can_be_bound(name):
    arena = cudagraphs.Arena()
    w, state = static(arena, 10, 20, 30, 40), static(arena, 2, 2, 2, 2)
    graph = import_step(arena, w, state)
    assert graph.bind({name: graph.slot(name)}) == {name: "in place"}
    gc.collect()
    graph.launch()
    assert graph.slot("y").tolist() == [3] * 4 + [12, 22, 32, 42]
    del w
    with pytest.raises(StaleError, match='"w"'):
        graph.launch()


@pytest.mark.cuda
def test_an_import_restores_unnamed_state():
    arena, counter = cudagraphs.Arena(), gpu(5)
    norm = torch.nn.BatchNorm1d(1, device="cuda").requires_grad_(False)
    x = gpu(1, 5).view(2, 1)
    captured, y = capture(arena, lambda: norm(x) + counter.add_(1))
    before = counter.tolist(), norm.running_mean.tolist()
    cudagraphs.import_graph(captured, outputs={"y": y})
    assert (counter.tolist(), norm.running_mean.tolist()) == before


@pytest.mark.cuda
@pytest.mark.parametrize("where", ["an earlier graph", "the workspace", "DLPack", "the host"])
def test_an_import_restores_state_wherever_it_is(where):
    arena, one = cudagraphs.Arena(), gpu(1)
    if where == "an earlier graph":
        earlier, state = capture(arena, lambda: one * 5)
        earlier.replay()
    elif where == "the workspace":
        with torch.cuda.use_mem_pool(arena.workspace):
            state = gpu(5)
    else:
        state = torch.from_dlpack(gpu(5)) if where == "DLPack" else gpu(5).cpu().pin_memory()
    captured, _ = capture(arena, lambda: state.copy_(one + 1, non_blocking=True), warm_up=False)
    graph = cudagraphs.import_graph(captured, arena=arena)
    assert state.tolist() == [5]
    graph.launch()
    torch.cuda.synchronize()
    assert state.tolist() == [2]


@pytest.mark.cuda
def test_a_graph_on_autocasts_dead_cache_is_refused():
    arena, x = cudagraphs.Arena(), gpu(1, 2)
    model = torch.nn.Linear(2, 2, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        captured, y = capture(arena, lambda: model(x).detach())
    with pytest.raises(StaleError, match="was freed.*cache_enabled=False"):
        cudagraphs.import_graph(captured, outputs={"y": y}, weights=model.state_dict())


@pytest.mark.cuda
def test_a_tensor_that_the_capture_replaces_is_kept():
    arena, cache = cudagraphs.Arena(), [gpu(1, 2)]

    def step():
        cache[0] = torch.cat([cache[0], cache[0]])
        return cache[0]

    captured, y = capture(arena, step, warm_up=False)
    graph = cudagraphs.import_graph(captured, outputs={"y": y})
    reusers = [gpu(7, 7) for _ in range(8)]
    graph.launch()
    assert y.tolist() == [1, 2, 1, 2] and reusers


@pytest.mark.cuda
@pytest.mark.parametrize("during_a_capture", [False, True])
def test_an_arena_outlasts_the_work_of_any_stream(during_a_capture):
    arena, other, side = cudagraphs.Arena(), gpu(0), torch.cuda.Stream()
    held = [static(arena, 1, 2), arena]
    del arena
    captured, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1 << 28)
        doubled = held[0] * 2
    del held[0]
    with torch.cuda.stream(stream):
        if during_a_capture:
            captured.capture_begin()
            other.add_(1)
        held.clear()
        if during_a_capture:
            captured.capture_end()
    torch.cuda.empty_cache()
    memory.pool_info()  # which looks at what has finished
    side.synchronize()
    assert doubled.tolist() == [2, 4]


@pytest.mark.cuda
def test_a_tensor_that_no_binding_names_is_checked_or_kept():
    arena, neighbour = cudagraphs.Arena(), gpu(0)
    tensors = {"inside": static(arena, 2), "outside": gpu(3)}
    captured, y = capture(arena, lambda: tensors["inside"] * tensors["outside"])
    graph = cudagraphs.import_graph(captured, outputs={"y": y}, arena=arena)
    del tensors["inside"]
    reusers = [static(arena, 100) for _ in range(4)]
    graph.launch()
    assert y.tolist() == [6]
    del tensors["outside"]  # its neighbour keeps its segment
    with pytest.raises(StaleError, match="aten.mul.* no binding names, 4 bytes at .* was freed"):
        graph.launch()
    del neighbour, reusers


@pytest.mark.cuda
def test_refusals_name_their_cause(child, recorder):
    child(
        """
        arena, outside = cudagraphs.Arena(), gpu(1, 2, 3, 4)
        x = static(arena, 1, 1, 1, 1)
        with pytest.raises(ValueError, match="'x' is named twice, as input and as weight"):
            cudagraphs.import_graph(None, inputs={"x": x}, weights={"x": x})

        captured, y = capture(arena, lambda: x + outside)
        graph = cudagraphs.import_graph(captured, inputs={"x": x}, outputs={"y": y})
        with pytest.raises(Error, match="node 0 .*outside the arena") as failure:
            cudagraphs.save({"main": graph}, "g")
        assert not isinstance(failure.value, cudagraphs.DeviceError)

        import re
        kernel, offset = re.search(r'kernel "(.*)".*offset (\\d+)', str(failure.value)).groups()
        ignored = [(kernel, int(offset))]
        graph = cudagraphs.import_graph(captured, inputs={"x": x}, ignored=ignored)
        cudagraphs.save({"main": graph}, "g", test=False)
        with pytest.raises(cudagraphs.AddressError):
            cudagraphs.load("g", test=False)
        with pytest.raises(Error, match="has no binding 'z'"):
            graph.slot("z")
        """,
        **recorder,
    )


@pytest.mark.cuda
@pytest.mark.usefixtures("fixed_addresses")
def test_graphs_are_saved_and_loaded_in_a_new_process(child, recorder, tmp_path):
    save_file({"w": torch.tensor([10.0, 20, 30, 40])}, tmp_path / "weights")
    save_file({"w": torch.zeros(4)}, tmp_path / "others")
    # An arena that was dropped is not in its own file's way.
    child(SAVE, 'cudagraphs.load("g", "weights")', **recorder)
    child("""
        with pytest.raises(cudagraphs.SelfTestError, match='output "y"'):
            cudagraphs.load("g", "others")
        one, two = cudagraphs.load("g", "weights").values()
        with pytest.raises(StaleError, match='"x"'):
            one.launch()
        x = gpu(4, 4, 4, 4)
        one.bind({"x": x})
        one.launch()
        assert one.slot("y").tolist() == [6] * 4 + [12, 22, 32, 42]

        two.slot("x").copy_(torch.arange(8.0))
        assert two.bind({"x": two.slot("x"), "w": one.slot("w")})["x"] == "in place"
        del one
        gc.collect()
        two.launch()
        y = two.slot("y")
        del two
        assert y.tolist() == [3, 4, 5, 6, 7, 8, 9, 10, 13, 23, 33, 43]

        # The arena is released with its last tensor, after the work on that tensor.
        with torch.cuda.stream(torch.cuda.Stream()):
            doubled, free = y * 2, torch.cuda.mem_get_info()[0]
        del y
        assert torch.cuda.mem_get_info()[0] > free and doubled[0] == 6
        assert [*cudagraphs.load("g", "weights")] == ["one", "two"]
    """)


@pytest.mark.cuda
@pytest.mark.usefixtures("fixed_addresses")
def test_a_file_of_another_gpu_is_refused(child, recorder, double, tmp_path):
    save_file({"w": torch.tensor([10.0, 20, 30, 40])}, tmp_path / "weights")
    child(SAVE, **recorder)
    child(
        """
        with pytest.raises(cudagraphs.DeviceError, match="another GPU model"):
            cudagraphs.load("g", "weights")
        assert len(cudagraphs.load("g", "weights", any_device=True)) == 2
        """,
        **double("model=Another"),
    )


@pytest.mark.cuda
@pytest.mark.parametrize("last", ["arena", "tensor"])
def test_a_dropped_arena_releases_its_memory_without_a_gmm_call(last):
    gc.collect()
    torch.cuda.empty_cache()
    memory.empty_cache()
    held = {"arena": cudagraphs.Arena()}
    with torch.cuda.use_mem_pool(held["arena"].static):
        held["tensor"] = torch.ones(32 << 20, dtype=torch.uint8, device="cuda")
    free = torch.cuda.mem_get_info()[0]
    torch.cuda._sleep(1 << 28)
    del held["tensor" if last == "arena" else "arena"]
    held.clear()
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] >= free + (32 << 20)


@pytest.mark.parametrize(
    "directory, files, cause",
    [("lib", [], "there is no "), ("a lib", ["libgmm_record.so"], "at a space or a colon")],
)
def test_a_recorder_that_cannot_be_preloaded_is_refused(python, tmp_path, directory, files, cause):
    (tmp_path / directory).mkdir()
    for name in ("libgmm.so.1", "libgmm_python.so"):
        shutil.copy(BUILD / "lib" / name, tmp_path / directory)
    for name in files:
        (tmp_path / directory / name).touch()
    script = "import runpy; runpy.run_module('libgmm.recorder', run_name='__main__')"
    done = python(script, status=1, GMM_LIBRARY=os.path.join(directory, "libgmm.so.1"))
    assert cause in done.stderr and not done.stdout


@pytest.mark.cuda
def test_pytorchs_graph_is_launched_rebound_and_checked(tmp_path):
    arena, given = cudagraphs.Arena(), torch.randn(64)
    save_file({"w": given}, tmp_path / "weights")
    weights = arena.load_file(tmp_path / "weights")
    with torch.cuda.use_mem_pool(arena.static):
        x = torch.ones(64, device="cuda")
    captured, y = capture(arena, lambda: x * weights["w"])
    graph = cudagraphs.import_graph(
        captured, inputs={"x": x}, outputs={"y": y}, weights=weights, arena=arena
    )
    del captured
    other = torch.full((64,), 2.0, device="cuda")
    assert graph.bind({"x": other}) == {"x": "by copy"}
    graph.launch()
    assert torch.equal(graph.slot("y").cpu(), 2 * given)
    weights.clear()
    gc.collect()
    with pytest.raises(StaleError, match='"w"'):
        graph.launch()


@pytest.mark.cuda
def test_pytorchs_graph_that_draws_random_numbers_is_refused():
    arena, state = cudagraphs.Arena(), gpu(2)
    captured, y = capture(arena, lambda: state.add_(1) * torch.rand(64, device="cuda"))
    offset = torch.cuda.default_generators[0].get_offset()
    with pytest.raises(ValueError, match="draws random numbers"):
        cudagraphs.import_graph(captured, outputs={"y": y}, state={"state": state}, arena=arena)
    assert torch.cuda.default_generators[0].get_offset() == offset and state.tolist() == [3]
    del captured


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:.*register_generator_state")
def test_a_graph_that_draws_from_a_generator_of_its_own_is_refused():
    captured, generator = torch.cuda.CUDAGraph(keep_graph=True), torch.Generator("cuda")
    captured.register_generator_state(generator)
    with torch.cuda.graph(captured):
        y = torch.rand(64, device="cuda", generator=generator)
    with pytest.raises(ValueError, match="draws random numbers"):
        cudagraphs.import_graph(captured, outputs={"y": y})
    # PyTorch 2.11 writes the seed on the capture's stream, and frees it without waiting for that.
    torch.cuda.synchronize()


def test_an_arena_needs_a_gpu():
    with pytest.raises(Error, match="GPU"):
        cudagraphs.Arena("cpu")
