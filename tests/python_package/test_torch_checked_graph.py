# SPDX-License-Identifier: GPL-2.0
"""CheckedGraph refuses each replay on a tensor that is gone, and no other."""

import contextlib
import ctypes
import gc
import inspect
import weakref

import pytest
import torch
from capturing import gpu, static
from libgmm.torch import _checked_graph, cudagraphs, memory
from libgmm.torch.cudagraphs import CheckedGraph
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode

from libgmm import StaleError

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def no_collections():
    """On PyTorch 2.11, a CUDAGraph that is collected during another's capture invalidates that."""
    gc.disable()
    with torch.no_grad():
        yield
    gc.enable()


def teardown_module():
    gc.collect()


def capture(step, pool=None, **options):
    graph = CheckedGraph(**options)
    with torch.cuda.graph(graph, pool=pool):
        result = step()
    graph.replay()
    return graph, result


def refused(graph, pattern):
    for call in graph.check, graph.replay:
        with pytest.raises(StaleError, match=pattern):
            call()


def test_a_block_that_the_allocator_has_reused_is_refused_with_its_operator_and_line():
    held = {"w": gpu(1, 2, 3), "x": gpu(10, 10, 10), "neighbour": gpu(0)}
    line = inspect.currentframe().f_lineno + 1
    graph, y = capture(lambda: held["x"] + held["w"].view(3) * 2)
    assert isinstance(graph, torch.cuda.CUDAGraph) and y.tolist() == [12, 14, 16]
    assert _get_current_dispatch_mode() is None

    del held["neighbour"]
    torch.cuda.empty_cache()
    held["w"].fill_(2)
    graph.replay()
    address = held.pop("w").data_ptr()
    other = gpu(7, 7, 7)
    assert other.data_ptr() == address
    refused(graph, rf"float32\[3\], which aten.mul.Tensor uses at {__file__}:{line}, was freed")
    assert y.tolist() == [14, 14, 14]


@pytest.mark.parametrize(
    "move",
    [
        lambda w: w.resize_(1000),
        lambda w: w.untyped_storage().resize_(0),
        lambda w: torch.ones(1000, out=w.resize_(0), device="cuda"),
        lambda w: w.set_(gpu(1, 2, 3)),
        lambda w: setattr(w, "data", gpu(1, 2, 3)),
    ],
)
def test_a_move_is_refused(move):
    w = gpu(1, 2, 3)
    graph, _ = capture(lambda: w * 2)
    move(w)
    refused(graph, "was (freed|reallocated)")


def test_a_tensor_that_is_dropped_during_the_capture_is_refused():
    state, graph = [gpu(1)], CheckedGraph()
    with torch.cuda.graph(graph):
        state[0] = state[0] + 1
    refused(graph, "aten.add.Tensor .* was freed")


def test_the_cached_cast_of_autocast_is_refused():
    layer, x = nn.Linear(4, 4).cuda(), gpu(1, 2, 3, 4)
    with torch.enable_grad(), torch.autocast("cuda", torch.bfloat16):
        layer(x)
        graph, _ = capture(lambda: layer(x))
    refused(graph, "bfloat16.* was freed")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.unused = nn.Linear(4, 4)
        self.register_buffer("scale", torch.ones(4))

    def forward(self, x):
        return self.layers(x) * self.scale


def new_weight():
    return nn.Parameter(torch.ones(4, 4, device="cuda"))


def assign_data(model, change):
    model.layers[1].weight.data = change(model.layers[1].weight.data)


REPLACEMENTS = {
    "data": lambda m: assign_data(m, torch.clone),
    "transposed": lambda m: assign_data(m, torch.t),
    "reinterpreted": lambda m: assign_data(m, lambda w: w.view(torch.complex32)),
    "attribute": lambda m: setattr(m.layers[1], "weight", new_weight()),
    "dict": lambda m: m.layers[1]._parameters.update(weight=new_weight()),
    "removed": lambda m: delattr(m.layers[1], "weight"),
    "none": lambda m: setattr(m.layers[1], "weight", None),
    "submodule": lambda m: m.layers.__setitem__(1, nn.Linear(4, 4).cuda()),
    "container": lambda m: setattr(m, "layers", nn.Identity()),
    "assign": lambda m: m.load_state_dict(Model().cuda().state_dict(), assign=True),
    "swap": lambda m: torch.utils.swap_tensors(m.layers[1].weight, new_weight()),
    "cast": lambda m: m.double(),
}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("how", REPLACEMENTS)
def test_a_parameter_that_is_replaced_while_the_old_one_lives_is_refused(how):
    model, x = Model().cuda(), gpu(1, 2, 3, 4)
    old = model.state_dict()
    graph, _ = capture(lambda: model(x), module=model)
    unaware, _ = capture(lambda: model(x))
    REPLACEMENTS[how](model)
    refused(graph, "'layers.1.weight', which aten.* was replaced in the module")
    unaware.replay()
    del old


def test_a_replaced_buffer_is_refused_until_it_is_put_back():
    model, x = Model().cuda(), gpu(1, 2, 3, 4)
    graph, y = capture(lambda: model(x), module=model)
    old, model.scale = model.scale, model.scale + 1
    refused(graph, "'scale'")
    model.scale = old.mul_(3)
    graph.replay()
    assert y.equal(model(x))


def test_what_leaves_the_weights_where_they_are_is_no_alarm():
    model, x = Model().cuda(), gpu(1, 2, 3, 4)
    flat = torch.rand(32, device="cuda")
    model.layers[0].weight.data, model.unused.weight.data = flat.view(2, 4, 4)
    graph, y = capture(lambda: model(x), module=model)
    for change in (
        lambda: model.load_state_dict(Model().state_dict()),
        lambda: model.load_state_dict(model.state_dict(), assign=True),
        lambda: setattr(model.unused, "weight", new_weight()),
        lambda: model.cuda().float().eval().requires_grad_(False),
        lambda: assign_data(model, lambda w: w),
    ):
        change()
        graph.replay()
        assert y.equal(model(x))


def test_it_keeps_neither_the_module_nor_its_weights_alive():
    models, x = [Model().cuda()], gpu(1, 2, 3, 4)
    graph, _ = capture(lambda: models[0](x), module=models[0])
    storage = weakref.ref(models.pop().scale.untyped_storage())
    assert storage() is None
    refused(graph, "'layers.0.weight', .* was freed")


def test_the_modules_in_a_temporary_container_stay_checked():
    a, b, x = Model().cuda(), Model().cuda(), gpu(1, 2, 3, 4)
    graph, _ = capture(lambda: a(b(x)), module=nn.ModuleList([a, b]))
    graph.replay()
    old, b.scale = b.scale, b.scale.clone()
    refused(graph, "'1.scale'.* was replaced")
    del old


def test_a_replacement_during_a_check_does_not_become_the_snapshot(monkeypatch):
    model, x = Model().cuda(), gpu(1, 2, 3, 4)
    graph, old, faults = CheckedGraph(module=model), model.scale, _checked_graph._Capture._faults
    with torch.cuda.graph(graph):
        model(x)
    with monkeypatch.context() as patch:
        late = lambda self: (faults(self), setattr(model, "scale", old + 1))[0]  # noqa: E731
        patch.setattr(_checked_graph._Capture, "_faults", late)
        graph.check()
    refused(graph, "'scale'")


@pytest.mark.parametrize("make", ["alias", "six dimensions", "in the pool", "outside PyTorch"])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, _disable_current_modes])
def test_unusual_buffers_are_checked(make, mode):
    module, owner, pool = nn.Module(), gpu(1, 2), None
    buffer = owner.view(1, 1, 1, 1, 1, 2)
    if make == "alias":
        buffer = torch.from_dlpack(owner.__dlpack__())
    elif make == "in the pool":
        first, buffer = capture(lambda: owner + 1)
        pool = first.pool()
    elif make == "outside PyTorch":
        buffer = memory.pin(torch.ones(2))
    module.register_buffer("b", buffer)

    def step():
        with mode():
            return torch.empty_like(module.b, device="cuda").copy_(module.b, non_blocking=True)

    graph, _ = capture(step, pool, module=module)
    module.b = buffer.clone()
    refused(graph, "'b'.* was replaced")


@pytest.mark.parametrize("side_stream", [False, True])
def test_an_eager_tensor_in_the_graphs_pool_must_live(side_stream):
    pool, stream = torch.cuda.MemPool(), torch.cuda.Stream() if side_stream else None
    with torch.cuda.use_mem_pool(pool), torch.cuda.stream(stream):
        held = [gpu(1, 2)]
    graphs = [capture(lambda: held[0] * 2 + 1, pool.id)[0] for _ in range(2)]
    graphs[1].replay()
    held.clear()
    refused(graphs.pop(), "was freed"), refused(graphs.pop(), "was freed")


def test_a_check_of_unchanged_tensors_asks_none_of_them(monkeypatch):
    model, x = Model().cuda(), gpu(1, 2, 3, 4)
    graph, _ = capture(lambda: model(x), module=model)
    monkeypatch.setattr(_checked_graph._Capture, "_check_exactly", None)
    views = [weight.t() for weight in model.parameters()]
    model(x), model.scale.add_(1), views.clear(), torch.cuda.empty_cache()
    graph.replay()
    model.scale.data = gpu(1, 1, 1, 1)
    with pytest.raises(TypeError, match="not callable"):
        graph.replay()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_tensors_that_no_kernel_reads_may_be_freed(mode):
    x, other = gpu(1, 2), [gpu(3, 4).double(), torch.tensor(2.0).pin_memory(), gpu()]

    def step():
        like, scalar, empty = other
        y = torch.ones_like(like) + like.new_full((2,), 1) + x.type_as(like) + x.to(like)
        return torch.cat([y.view_as(like) * scalar + like[0].numel(), empty])

    with mode():
        graph, y = capture(step)
    other.clear()
    graph.replay()
    assert y.tolist() == [9, 13]


def test_graphs_of_one_pool_may_pass_each_other_tensors_that_are_dropped():
    x = gpu(1, 2)
    first, *hidden = capture(lambda: x * 2)
    second, y = capture(lambda: hidden[0] + 1, pool=first.pool())
    apart, _ = capture(lambda: hidden[0] + 1)
    hidden.clear()
    x.fill_(5)
    first.replay(), second.replay()
    assert y.tolist() == [11, 11]
    refused(apart, "was freed")


def test_random_numbers_are_those_of_a_plain_graph():
    x, draws = torch.ones(64, device="cuda"), []
    for graph in torch.cuda.CUDAGraph(), CheckedGraph():
        with torch.cuda.graph(graph):
            y = nn.functional.dropout(x) + torch.rand(64, device="cuda")
        torch.cuda.manual_seed(1)
        draws.append([(graph.replay(), y.tolist())[1] for _ in range(3)])
    assert draws[0] == draws[1] and draws[1][0] != draws[1][1]


def test_a_pinned_source_must_live_unless_the_capture_made_it():
    x, source = gpu(0, 0), [torch.ones(2).pin_memory()]
    graph, _ = capture(lambda: x.copy_(source[0], non_blocking=True))
    source.clear()
    refused(graph, "aten.copy_.* was freed")
    graph, *result = capture(lambda: x.to("cpu", non_blocking=True).to("cuda", non_blocking=True))
    graph.replay()
    assert result[0].tolist() == [1, 1]


def test_a_training_step_is_refused_once_its_gradients_are_dropped():
    model, x = Model().cuda(), gpu(1, 2, 3, 4)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.enable_grad():
        with torch.cuda.stream(stream):
            model(x).sum().backward()
        graph = CheckedGraph(module=model)
        with torch.cuda.graph(graph, stream=stream):
            model(x).sum().backward()
    graph.replay()
    assert model.layers[1].bias.grad.tolist() == [2] * 4
    model.zero_grad()
    refused(graph, "aten.add_.* was freed")


@pytest.mark.parametrize("mode", [contextlib.nullcontext, _disable_current_modes])
def test_a_tensor_that_a_custom_operator_is_not_given_is_checked(mode):
    workspace, lazy = [gpu(1, 2)], nn.LazyLinear(3, device="cuda")

    @torch.library.custom_op("gmm_test::hidden", mutates_args=())
    def hidden(x: torch.Tensor | None, times: int) -> torch.Tensor:
        with mode():
            return workspace[0] * times

    for x in gpu(1), None:
        graph, y = capture(lambda x=x: hidden(x, 2))
        assert y.tolist() == [2, 4]
        workspace[0] = gpu(1, 2)
        refused(graph, "was freed")
    del lazy


def test_a_kernel_that_is_no_operator_is_checked_by_its_arguments():
    model, x = Model().cuda(), gpu(1, 2, 3, 4)

    def compiled():
        with _disable_current_modes():
            return x[1:] * model.scale[1:]

    graph, y = capture(compiled, module=model)
    assert y.tolist() == [2, 3, 4]
    model.scale = model.scale.clone()
    refused(graph, "'scale', which kernel .* was replaced")
    graph, y = capture(compiled)
    model.scale = None
    refused(graph, "'scale', which kernel .* was freed")


def test_a_memset_that_is_no_operator_is_checked():
    memset, held = ctypes.CDLL("libcuda.so.1").cuMemsetD8Async, [gpu(1, 2)]

    def step():
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert not memset(ctypes.c_uint64(held[0].data_ptr() + 4), 0, ctypes.c_size_t(4), stream)

    graph, _ = capture(step)
    assert held.pop().tolist() == [1, 0]
    refused(graph, r"float32\[2\], which a copy .* was freed")


def test_an_alias_stands_for_the_tensor_that_owns_its_memory():
    owner = [gpu(1, 2, 3)]
    alias = [torch.from_dlpack(owner[0][1:].__dlpack__())]
    graph, y = capture(lambda: alias[0] * 2)
    alias.clear()
    graph.replay()
    assert y.tolist() == [4, 6]
    owner.clear()
    refused(graph, "was freed")


def test_a_sleeping_arena_and_its_discarded_weights_are_refused():
    arena = cudagraphs.Arena()
    w, unused = static(arena, *range(256)), static(arena, *range(256))
    graph, y = capture(lambda: w + 1)
    arena.sleep({"w": w, "unused": unused})
    refused(graph, "asleep")
    arena.wake()
    refused(graph, '"w"')
    w.fill_(1)
    graph.replay()
    assert y.tolist() == [2] * 256


def test_it_is_reset_captured_again_and_imported_as_a_plain_graph_is():
    x, w = gpu(1, 2), [gpu(3, 4)]
    graph, _ = capture(lambda: x * w[0], keep_graph=True)
    w[0] = gpu(5, 6)
    graph.reset()
    with torch.cuda.graph(graph):
        y = x * w[0]
    graph.replay()
    assert y.tolist() == [5, 12]
    x.fill_(2)
    cudagraphs.import_graph(graph, inputs={"x": x}, outputs={"y": y}).launch()
    assert y.tolist() == [10, 12]


@pytest.mark.skipif(not hasattr(torch.cuda.CUDAGraph, "capture_end_post"), reason="needs 2.16")
def test_the_newer_ways_to_capture_leave_no_mode_behind():
    held, graphs = [gpu(1)], (CheckedGraph(), CheckedGraph())
    with torch.cuda.graph(graphs[0], check_input_liveness=True):
        held[0] + 1
    with torch.cuda.stream(torch.cuda.Stream()):
        graphs[1].capture_begin()
        held[0] + 1
        graphs[1].capture_end_pre(), graphs[1].capture_end_post()
    assert _get_current_dispatch_mode() is None
    graphs[1].replay()
    held.clear()
    refused(graphs[0], "was freed"), refused(graphs[1], "was freed")


def test_a_capture_that_fails_leaves_no_mode_behind():
    with pytest.raises(RuntimeError, match="non-default stream"):
        CheckedGraph().capture_begin()
    x = gpu(1)
    with pytest.raises(ZeroDivisionError), torch.cuda.graph(CheckedGraph()):
        x + 1, 1 / 0
    assert _get_current_dispatch_mode() is None
    with pytest.raises(TypeError, match="Module"):
        CheckedGraph(module=x)


def test_a_decode_step_of_transformers():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).eval().cuda()
    prompt = torch.tensor([[1, 2, 3]], device="cuda")
    expected = model.generate(prompt, do_sample=False, max_new_tokens=4, min_new_tokens=4)[0, 3:]
    cache = transformers.StaticCache(config, max_cache_len=16)
    token = model(prompt, past_key_values=cache).logits[:, -1:].argmax(-1)
    tokens = [token.item()]

    def captured():
        graph = CheckedGraph(module=model)
        with torch.cuda.graph(graph):
            token.copy_(model(token, past_key_values=cache).logits[:, -1:].argmax(-1))
        graph.check()
        return graph

    graph = captured()
    for _ in range(3):
        torch.empty(1 << 22, device="cuda"), torch.cuda.empty_cache()
        graph.replay()
        tokens.append(token.item())
    assert tokens == expected.tolist()

    cache.layers[1].keys = cache.layers[1].keys.clone()
    refused(graph, "index_copy_.* at .*cache_utils.py:.* was freed")
    graph, old = captured(), model.state_dict()
    model.lm_head.weight.data = model.lm_head.weight.clone()
    refused(graph, "'lm_head.weight', .* at .*modeling_llama.py:.* was replaced")
    graph = captured()
    model.load_state_dict({name: value.clone() for name, value in old.items()}, assign=True)
    refused(graph, r"'model.embed_tokens.weight', .* and \d+ more")


def test_a_capture_that_has_not_ended_is_refused():
    graph, x = CheckedGraph(), torch.ones(4, device="cuda")
    with torch.cuda.graph(graph):
        x.add_(1)
        with pytest.raises(StaleError, match="not ended"):
            graph.check()
    graph.replay()
    assert x.tolist() == [2] * 4


def test_a_second_capture_is_refused_once_the_module_is_gone():
    model, x = torch.nn.Identity(), torch.ones(4, device="cuda")
    graph = CheckedGraph(module=model)
    with torch.cuda.graph(graph):
        x.add_(1)
    graph.reset()
    del model
    with pytest.raises(StaleError, match="module is gone"):
        graph.capture_begin()
