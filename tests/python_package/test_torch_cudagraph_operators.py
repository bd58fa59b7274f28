# SPDX-License-Identifier: GPL-2.0
"""Stale pointers in the unused arguments of PyTorch's real kernels, no-ops on the double."""

import textwrap

import pytest
import torch
from capturing import gpu
from conftest import TOP, double_settings
from libgmm.torch import cudagraphs
from torch.utils._python_dispatch import _get_current_dispatch_mode

pytestmark = pytest.mark.cuda

PRELUDE = f"""
    import gc, sys, pytest, torch
    sys.path.insert(0, {str(TOP / "tests/python_package")!r})
    from capturing import *
    from libgmm import Error, StaleError
    from libgmm.torch import _cudagraph_hooks, save_file
    torch.set_grad_enabled(False)
"""


@pytest.fixture
def child(python, recorder):
    settings = double_settings()
    env = {} if settings is None else {"CUDA_DOUBLE": ",".join([*settings, "empty_kernels"])}

    def run(*parts):
        python("".join(map(textwrap.dedent, (PRELUDE, *parts))), **recorder, **env)

    return run


def test_stack_garbage_from_an_unrelated_cat_fails_neither_a_save_nor_a_launch(child):
    child("""
        arena, stream = cudagraphs.Arena(), torch.cuda.Stream()
        x, captured = static(arena, *range(256)), torch.cuda.CUDAGraph(keep_graph=True)
        others = [torch.ones(1 << 22, device="cuda") for _ in range(16)]
        result, elsewhere = torch.cat(others), torch.cuda.current_stream()
        with torch.cuda.graph(captured, pool=arena.workspace.id, capture_error_mode="relaxed"):
            # Not captured, but through the same frames of the stack.
            torch.cuda.set_stream(stream), torch.cat(others, out=result)
            torch.cuda.set_stream(torch.cuda.graph.default_capture_stream)
            y = torch.cat([x, x], out=torch.empty(512, device="cuda"))

        def imported():
            return cudagraphs.import_graph(captured, inputs={"x": x}, outputs={"y": y}, arena=arena)

        graph = imported()
        del _cudagraph_hooks._operators[captured]
        with pytest.raises(Error, match="CatArray.*outside the arena"):
            cudagraphs.save({"unobserved": imported()}, "g")
        del others, result
        torch.cuda.empty_cache()
        graph.launch()
        cudagraphs.save({"observed": graph}, "g")
    """)


def test_a_real_pointer_outside_the_arena_is_not_taken_for_stack_garbage(child):
    child("""
        from torch.utils._python_dispatch import _disable_current_modes
        arena, w = cudagraphs.Arena(), torch.ones(1 << 23, device="cuda")
        x = static(arena, *range(256))

        def unseen():  # as an extension that calls ATen itself
            x + 1
            with _disable_current_modes():
                hidden = x + w[:256]
            return hidden + 1

        graphs = []
        for step in lambda: torch.cat([x, w[:256]]), lambda: x[::2] * w[:256:2], unseen:
            captured, y = capture(arena, step)
            graphs.append(cudagraphs.import_graph(captured, outputs={"y": y}, arena=arena))
            with pytest.raises(Error, match="outside the arena"):
                cudagraphs.save({"main": graphs[-1]}, "g")
        w = None
        torch.cuda.empty_cache()
        for graph in graphs:
            with pytest.raises(StaleError):
                graph.launch()
    """)


@pytest.mark.usefixtures("fixed_addresses")
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_an_unmodified_llama_is_imported_launched_saved_and_loaded(child, mode):
    pytest.importorskip("transformers")
    child(f"""
        import ctypes, transformers

        class DirtyStack(torch.overrides.TorchFunctionMode):
            "On the double, makes sure of what is otherwise a matter of luck."
            dirty = getattr(ctypes.CDLL(None), "torch_dirty_stack", None)

            def __torch_function__(self, func, types, args=(), kwargs=None):
                if self.dirty:
                    self.dirty(ctypes.c_uint64(outside.data_ptr()))
                return func(*args, **kwargs or {{}})

        outside = torch.empty(1 << 24, device="cuda")
        config = transformers.LlamaConfig(
            vocab_size=512, hidden_size=128, intermediate_size=256, num_hidden_layers=2,
            num_attention_heads=4, num_key_value_heads=2)
        arena, graphs = cudagraphs.Arena(), {{}}
        with torch.cuda.use_mem_pool(arena.static):
            model = transformers.LlamaForCausalLM(config).eval().to("cuda", torch.bfloat16)
        weights = model.state_dict()
        save_file(weights, "weights")
        stream = torch.cuda.Stream()
        with torch.cuda.use_mem_pool(arena.static), torch.cuda.stream(stream):
            model.lm_head(model.lm_head.weight)  # for cuBLAS's workspace

        for batch in 1, 4, 8:
            with torch.cuda.use_mem_pool(arena.static):
                x = torch.zeros(batch, 5, dtype=torch.long, device="cuda")
            captured = torch.cuda.CUDAGraph(keep_graph=True)
            torch.cuda.synchronize()
            with torch.{mode}():
                with torch.cuda.stream(stream):
                    kept = model(x)  # outside the arena
                with torch.cuda.graph(captured, pool=arena.workspace.id, stream=stream):
                    with DirtyStack():
                        y = model(x).logits
            named = {{"inputs": {{"x": x}}, "outputs": {{"y": y}}, "weights": weights}}
            graphs[str(batch)] = cudagraphs.import_graph(captured, **named, arena=arena)
        if DirtyStack.dirty:
            del _cudagraph_hooks._operators[captured]
            with pytest.raises(Error, match="outside the arena"):
                cudagraphs.save({{"unobserved": cudagraphs.import_graph(captured, **named)}}, "g")
        del kept, outside
        torch.cuda.empty_cache()
        for graph in graphs.values():
            graph.launch()
        cudagraphs.save(graphs, "g")
    """)
    child('assert [*cudagraphs.load("g", "weights")] == ["1", "4", "8"]')


def test_only_a_graph_that_is_kept_is_observed_and_only_until_its_capture_ends():
    x, modes = gpu(1), []
    for captured in torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(True):
        with pytest.raises(KeyError), torch.cuda.graph(captured):
            modes.append((x + 1, _get_current_dispatch_mode())[1])
            raise KeyError
        assert _get_current_dispatch_mode() is None
    assert modes[0] is None and modes[1] is not None


def test_compiled_code_is_captured_as_it_was_compiled():
    compiled, ran = [], []

    def backend(module, _):
        compiled.append(module)
        return lambda *args: (ran.append(1), module(*args))[1]

    step, x = torch.compile(lambda x: x * 2 + 1, backend=backend, fullgraph=True), gpu(1, 2)
    step(x)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph(keep_graph=True)):
        y = step(x)
    graph = cudagraphs.import_graph(captured, inputs={"x": x}, outputs={"y": y})
    x.fill_(3)
    graph.launch()
    assert (len(compiled), len(ran), y.tolist()) == (1, 2, [7, 7])


def test_a_backward_pass_is_captured_too():
    w, x = gpu(1, 2).requires_grad_(), gpu(3, 4)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph(keep_graph=True)):
        (grad,) = torch.autograd.grad((w * w * x).sum(), w)
    graph = cudagraphs.import_graph(captured, inputs={"x": x}, outputs={"grad": grad})
    x.fill_(5)
    graph.launch()
    assert grad.tolist() == [10, 20]
