# SPDX-License-Identifier: GPL-2.0
"""PyTorch's own graphs. On the double, pretend_cuda.py stands in for torch.cuda."""

import gc
import os
import shutil
import textwrap

import pytest
import torch
from conftest import BUILD, TOP
from libgmm.torch import cudagraphs, save_file

from libgmm import Error, StaleError

PRELUDE = f"""
    import gc, sys, weakref, pytest, torch
    sys.path.insert(0, {str(TOP / "tests/package")!r})
    from pretend_cuda import CUDAGraph, at, c, cu, generator, stream, tensor, values
    from libgmm import Error, StaleError
    from libgmm.torch import cudagraphs, save_file
"""
CAPTURE = """
    arena = cudagraphs.Arena()
    static, workspace = arena._static, arena._workspace
    w, state = tensor(static, 10, 20, 30, 40), tensor(static, 2, 2, 2, 2)
    hidden = tensor(workspace, *[0] * 12)

    def imported(rows, hidden=hidden, draws=0, **options):
        x, y = tensor(static, *[1] * 4 * rows), tensor(workspace, *[0] * 4 * (rows + 1))
        return cudagraphs.import_graph(
            CUDAGraph(x, w, state, hidden, y, draws), inputs={"x": x}, outputs={"y": y},
            weights={"w": w, "tied": w.detach()}, state={"state": state}, arena=arena, **options)
"""


@pytest.fixture
def on_double(python):
    if not (BUILD / "tests/cublas/cublas").exists():
        pytest.skip("the CUDA double is not built")

    def run(*parts, **env):
        script = "".join(map(textwrap.dedent, (PRELUDE, *parts)))
        python(script, LD_LIBRARY_PATH=str(BUILD / "tests/double"), **env)

    return run


@pytest.fixture
def preload(python):
    if not (BUILD / "lib/libgmm_record.so").exists():
        pytest.skip("the recorder needs the CUDA toolkit")
    return python("import runpy; runpy.run_module('libgmm.recorder', run_name='__main__')").stdout


def test_an_imported_graph_is_launched_rebound_and_checked(on_double):
    on_double(
        CAPTURE,
        """
        graph = imported(1)
        roles = {name: binding.role for name, binding in graph.bindings.items()}
        assert roles == {"x": "input", "y": "output", "w": "weight", "state": "state"}
        graph.launch()
        assert values(graph.slot("y")) == [3] * 4 + [12, 22, 32, 42]

        x, y = tensor(None, 5, 6, 7, 8), tensor(None, *[0] * 8)
        assert graph.bind({"x": x, "y": y}) == {"x": "in place", "y": "by copy"}
        assert imported(1, opaque=True).bind({"x": x}) == {"x": "by copy"}
        graph.launch()
        assert values(y)[:4] == [6.5, 7.5, 8.5, 9.5]

        # A slot that is copied through is kept from then on; any other weight or state is not.
        other = tensor(None, 0, 0, 0, 0)
        assert graph.bind({"state": other}) == {"state": "by copy"}
        needs = weakref.ref(arena), weakref.ref(graph._needs[1])
        del arena, state
        gc.collect()
        graph.launch()
        assert values(other) == [2.5, 3, 3.5, 4] and all(each() for each in needs)
        del w
        for call in graph.launch, lambda: graph.slot("w"):
            with pytest.raises(StaleError):
                call()
        """,
    )


def test_refusals_name_their_cause(on_double, preload):
    on_double(
        CAPTURE,
        """
        with pytest.raises(ValueError, match="draws random numbers"):
            imported(1, draws=4)
        assert generator.offset == 0 and values(state) == [2] * 4
        with pytest.raises(ValueError, match="'w' is named twice, as input and as weight"):
            cudagraphs.import_graph(None, inputs={"w": w}, weights={"w": w})
        with pytest.raises(Error, match="node .*outside the arena") as failure:
            cudagraphs.save({"main": imported(1, hidden=tensor(None, *[0] * 8))}, "g")
        assert not isinstance(failure.value, cudagraphs.DeviceError)

        x, outside = tensor(static, *[0] * 4), tensor(None, *[0] * 4)
        captured = CUDAGraph(x, w, outside, hidden, hidden[8:])
        with pytest.raises(Error, match="mix_state.*the argument at offset 8"):
            cudagraphs.save({"main": cudagraphs.import_graph(captured, inputs={"x": x})}, "g")
        graph = cudagraphs.import_graph(captured, inputs={"x": x}, ignored=[("mix_state", 8)])
        cudagraphs.save({"main": graph}, "g", test=False)
        with pytest.raises(cudagraphs.AddressError):
            cudagraphs.load("g", test=False)
        with pytest.raises(Error, match="has no binding 'z'"):
            graph.slot("z")
        """,
        LD_PRELOAD=preload.strip(),
    )


def test_graphs_are_saved_and_loaded_in_a_new_process(on_double, preload, tmp_path):
    save_file({"w": torch.tensor([10.0, 20, 30, 40])}, tmp_path / "weights")
    save_file({"w": torch.zeros(4)}, tmp_path / "others")
    save = 'cudagraphs.save({"one": imported(1), "two": imported(2)}, "g")'
    on_double(CAPTURE, save, LD_PRELOAD=preload.strip())
    on_double("""
        with pytest.raises(cudagraphs.SelfTestError, match='output "y"'):
            cudagraphs.load("g", "others")
        one, two = cudagraphs.load("g", "weights").values()
        with pytest.raises(StaleError, match='"x"'):
            one.launch()
        x = tensor(None, 4, 4, 4, 4)
        one.bind({"x": x})
        one.launch()
        assert values(one.slot("y")) == [6] * 4 + [12, 22, 32, 42]

        del one
        slot = two.slot("x").copy_(torch.arange(8.0))
        assert two.bind({"x": slot}) == {"x": "in place"}
        two.launch()
        y = two.slot("y")
        del two, slot
        gc.collect()
        assert values(y) == [3, 4, 5, 6, 7, 8, 9, 10, 13, 23, 33, 43]

        # The arena goes with the last tensor in it, and after the work on that.
        result = torch.zeros(12)
        cu("cuMemcpyAsync", at(result), at(y), c.size(y.nbytes), stream)
        del y
        torch.cuda.synchronize()
        assert result[0] == 3
        assert [*cudagraphs.load("g", "weights")] == ["one", "two"]
    """)
    on_double(
        """
        with pytest.raises(cudagraphs.DeviceError, match="another GPU model"):
            cudagraphs.load("g", "weights")
        assert len(cudagraphs.load("g", "weights", any_device=True)) == 2
        """,
        CUDA_DOUBLE="model=Another",
    )


@pytest.mark.parametrize(
    "folder, files, cause",
    [("lib", [], "there is no "), ("a lib", ["libgmm_record.so"], "at a space or a colon")],
)
def test_a_recorder_that_cannot_be_preloaded_is_refused(python, tmp_path, folder, files, cause):
    (tmp_path / folder).mkdir()
    for name in ("libgmm.so.1", "libgmm_python.so"):
        shutil.copy(BUILD / "lib" / name, tmp_path / folder)
    for name in files:
        (tmp_path / folder / name).touch()
    script = "import runpy; runpy.run_module('libgmm.recorder', run_name='__main__')"
    done = python(script, status=1, GMM_LIBRARY=os.path.join(folder, "libgmm.so.1"))
    assert cause in done.stderr and not done.stdout


def capture(arena, function):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph(keep_graph=True)
    torch.cuda.synchronize()
    with torch.cuda.use_mem_pool(arena.static), torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, pool=arena.workspace.id, stream=stream):
        y = function()
    return graph, y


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
    arena = cudagraphs.Arena()
    captured, y = capture(arena, lambda: torch.rand(64, device="cuda"))
    with pytest.raises(ValueError, match="draws random numbers"):
        cudagraphs.import_graph(captured, outputs={"y": y}, arena=arena)
    del captured


def test_an_arena_needs_a_gpu():
    with pytest.raises(Error, match="GPU"):
        cudagraphs.Arena("cpu")
