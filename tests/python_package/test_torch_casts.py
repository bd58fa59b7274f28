# SPDX-License-Identifier: GPL-2.0
"""The cast cache on PyTorch's tensors."""

import contextlib
import itertools
import threading

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from libgmm.torch import casts, ids, load_into, save_file
from libgmm.torch.casts import cache_info, cached_cast, frozen, set_cache_limit
from libgmm.torch.graphs import Graph
from torch.fx.experimental.proxy_tensor import make_fx

BF16 = torch.bfloat16
DTYPES = [torch.float32, torch.float16, BF16, torch.float8_e4m3fn, torch.float8_e5m2]


def is_fresh(tensor):
    return torch.equal(cached_cast(tensor, BF16), tensor.to(BF16))


def counts(device="cpu"):
    info = cache_info(device)
    return info.hits, info.misses


@pytest.fixture
def freeze():
    """Freezes a tensor for the rest of the test, and returns it."""
    with contextlib.ExitStack() as stack:
        yield lambda tensor: stack.enter_context(frozen(tensor)) or tensor


@pytest.fixture
def weight(device, freeze):
    weight = freeze(torch.nn.Parameter(torch.randn(16, 8, device=device)))
    cached_cast(weight, BF16)
    return weight


def test_a_frozen_tensor_is_cast_once(weight, device):
    hits, misses = counts(device)
    assert is_fresh(weight) and is_fresh(weight.t())
    assert counts(device) == (hits + 2, misses)


@pytest.mark.parametrize("source, target", list(itertools.permutations(DTYPES, 2)), ids=str)
def test_the_values_are_pytorchs(source, target, device, freeze):
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16)
    values = torch.cat([every.view(BF16).float(), every.view(torch.half).float() * 1.0003])
    tensor, before = freeze(values.to(device).to(source)), counts(device)
    ours, theirs = cached_cast(tensor, target).float(), tensor.to(target).float()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert counts(device) != before


def test_the_layout_is_pytorchs(freeze):
    image = freeze(torch.randn(2, 3, 4, 5))
    last = freeze(image.contiguous(memory_format=torch.channels_last))
    for tensor in (last, image.permute(2, 0, 3, 1), image[:, 1:, ::2], image[0, 0, 0, 0]):
        assert is_fresh(tensor) and cached_cast(tensor, BF16).stride() == tensor.to(BF16).stride()
    assert is_fresh(image[:1].expand(7, 3, 4, 5))


def under_inference_mode(weight):
    with torch.inference_mode():
        weight.add_(1)


WRITES = {
    "in place": lambda w: w.add_(1),
    "through a view": lambda w: w[3].zero_(),
    "through detach": lambda w: w.detach().mul_(2),
    "data": lambda w: setattr(w, "data", w + 1),
    "set_": lambda w: w.set_(w + 1),
    "inference mode": under_inference_mode,
    "a graph": lambda w: Graph.capture(lambda ops: ops.fill(w, 3), {"w": w}).launch(),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_counted_write_of_a_frozen_tensor_is_seen_and_leaves_the_old_result(weight, write):
    old, expected = cached_cast(weight, BF16), weight.to(BF16)
    with torch.no_grad():
        write(weight)
    assert is_fresh(weight)
    assert torch.equal(old, expected) and not torch.equal(old, weight.to(BF16))


def test_a_load_in_place_is_seen(weight, tmp_path):
    save_file({"w": torch.ones(16, 8)}, tmp_path / "w")
    load_into({"w": weight}, tmp_path / "w")
    assert cached_cast(weight, BF16).sum() == 128


def test_resize_and_a_reused_address_are_seen(device, freeze):
    addresses = set()
    for value in range(50):
        tensor = torch.full((1 << 16,), float(value), device=device)
        addresses.add(tensor.data_ptr())
        with frozen(tensor):
            assert is_fresh(tensor)
        del tensor
    assert len(addresses) < 50
    tensor = freeze(torch.ones(4, device=device))
    assert is_fresh(tensor)
    tensor.resize_(1 << 16).data.fill_(2)
    assert is_fresh(tensor)


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], lr=0.5, fused=True).step()


def refill(weight):
    """As FSDP does when it gathers a parameter again."""
    storage = weight.untyped_storage()
    nbytes = storage.nbytes()
    storage.resize_(0)
    storage.resize_(nbytes)
    weight.data.fill_(3)


SGD = dict(weight_decay=0, momentum=0, lr=0.5, dampening=0, nesterov=False, maximize=False)
SGD["is_first_step"] = True
UNCOUNTED = {
    "optimiser": fused_step,
    "refill": refill,
    "ema": lambda w: w.data.lerp_(torch.ones(64), 0.5),
    "dlpack": lambda w: torch.from_dlpack(w).zero_(),
    "data": lambda w: w.data.add_(1),
    "numpy": lambda w: w.detach().numpy().fill(3),
    "fused": lambda w: torch._fused_sgd_([w], [w.clone()], [], **SGD),
    "storage": lambda w: w.untyped_storage().fill_(0),
    "unsafe_chunk": lambda w: w.unsafe_chunk(2)[0].add_(1),
    "batch_norm": lambda w: torch.batch_norm(
        torch.randn(4, 64), None, None, w, torch.ones(64), True, 0.5, 1e-5, False
    ),
    "unscale_": lambda w: torch._amp_foreach_non_finite_check_and_unscale_(
        [w], torch.zeros(1), torch.tensor([0.5])
    ),
}


@pytest.mark.parametrize("write", UNCOUNTED.values(), ids=UNCOUNTED)
@pytest.mark.parametrize("scope", [contextlib.nullcontext, frozen], ids=["never", "before, after"])
def test_a_write_that_pytorch_does_not_count_is_seen(write, scope):
    weight = torch.randn(64)
    with scope(weight):
        old = cached_cast(weight, BF16)
    write(weight)
    assert is_fresh(weight) and not torch.equal(old, weight.to(BF16))
    with scope(weight):
        assert is_fresh(weight)


def test_a_result_outside_a_block_is_the_callers_own():
    weight = torch.ones(8)
    first, second = cached_cast(weight, BF16), cached_cast(weight, BF16)
    first.data.zero_()
    assert second.all() and is_fresh(weight)


def is_reused(tensor):
    first, second = cached_cast(tensor, BF16), cached_cast(tensor, BF16)
    return first.data_ptr() == second.data_ptr()


def test_only_what_is_declared_is_reused():
    model, flat = torch.nn.BatchNorm1d(4), torch.zeros(4, 4)
    left, right = flat[:, :2], flat[:, 2:]
    earlier = model.bias[:2]
    model.bias.data = torch.ones(4)
    with frozen([model, left]):
        assert all(map(is_reused, [model.weight, model.weight[1:], model.bias, left]))
        assert not any(map(is_reused, [model.running_mean, right, flat, earlier]))
    assert not is_reused(model.weight)


def test_a_tensor_is_frozen_on_all_threads_until_its_last_block_ends():
    weight, found = torch.ones(8), []
    with frozen(weight):
        with pytest.raises(ZeroDivisionError), frozen([weight, weight]):
            print(1 / 0)
        thread = threading.Thread(target=lambda: found.append(is_reused(weight)))
        thread.start()
        thread.join()
    assert found == [True] and not is_reused(weight)


def test_a_forked_child_keeps_no_declaration(python):
    python("""
        import os, torch
        from libgmm.torch.casts import cached_cast, frozen
        weight = torch.ones(8)
        with frozen(weight):
            cached_cast(weight, torch.half)
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
            else:
                cached_cast(weight, torch.half)
                weight.data.zero_()
                assert cached_cast(weight, torch.half).sum() == 0
    """)


@pytest.mark.parametrize("wrong", [None, "weight", {"weight": torch.ones(1)}], ids=repr)
def test_what_is_no_weight_is_refused_and_freezes_nothing(wrong):
    weight = torch.ones(8)
    for weights in (wrong, [weight, wrong]):
        with pytest.raises(TypeError, match="takes modules and tensors"), frozen(weights):
            pass
    assert not is_reused(weight)


@pytest.mark.parametrize("convert", ["to", "load_state_dict"])
def test_a_module_swaps_parameters_that_have_been_forgotten(convert):
    model, other = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    weight = model.weight
    with frozen(model):
        assert is_fresh(weight.t()) and is_fresh(model.bias)
    ids.id_of(weight.t())
    earlier, weight.data = weight.data, weight.data.clone()
    ids.id_of(weight)
    ids.forget(weight)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.half() if convert == "to" else model.load_state_dict(other.state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert model.weight is weight and is_fresh(weight) and is_fresh(earlier)


def test_the_debug_mode_finds_a_broken_declaration(python):
    script = """
        import torch
        from libgmm.torch.casts import cached_cast, frozen
        weight = torch.ones(64)
        with frozen(weight):
            cached_cast(weight, torch.half)
            weight.data.add_(1)
            cached_cast(weight, torch.half)
    """
    assert "has changed since it was cached" in python(script, status=1, GMM_DEBUG="verify").stderr


def test_an_inference_tensor_is_never_cached(device, freeze):
    before = counts(device)
    with torch.inference_mode():
        tensor = freeze(torch.ones(8, device=device))
        assert is_fresh(tensor) and is_fresh(tensor.add_(1))
    assert counts(device) == before


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_result_that_was_written_is_not_reused(weight, mode):
    with mode():
        cached_cast(weight, BF16)[2].add_(1)
        assert is_fresh(weight)
        cached_cast(weight.t(), BF16).zero_()
    assert is_fresh(weight)


def test_a_write_to_a_shared_result_fails_the_backward_that_needs_it(weight):
    loss = cached_cast(weight, BF16).square().sum()
    with torch.no_grad():
        cached_cast(weight, BF16).zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_are_pytorchs_after_a_first_use_without_them(mode, device, freeze):
    weight = freeze(torch.randn(8, 8, device=device, requires_grad=True))
    with mode():
        assert not cached_cast(weight, BF16).requires_grad

    def gradients(cast):
        loss = (cast(weight, BF16) * cast(weight.t(), BF16) * cast(weight, BF16)).sum()
        (first,) = torch.autograd.grad(loss, weight, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), weight)

    assert all(map(torch.equal, gradients(cached_cast), gradients(torch.Tensor.to)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_transforms_and_tracers_get_the_cast_itself(freeze):
    x, tangent = freeze(torch.randn(4)), torch.randn(4)

    def cast(x):
        return cached_cast(x, BF16)

    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(cast(forward_ad.make_dual(x, tangent)))
    assert torch.equal(dual.tangent, tangent.to(BF16))
    compiled = torch.compile(cast, backend="eager", fullgraph=True)
    traced = [torch.jit.trace(cast, x)] if hasattr(torch.jit, "trace") else []
    for other in (torch.func.vmap(cast), make_fx(cast)(x), compiled, *traced):
        assert torch.equal(other(tangent), tangent.to(BF16))


def test_what_gmm_would_round_otherwise_or_cannot_reach_is_left_to_pytorch(freeze):
    before, tie = counts(), torch.tensor([1 + 2**-8 + 2**-40], dtype=torch.float64)
    for tensor in (tie, torch.arange(9), torch.ones(0), torch.ones([1] * 9)):
        assert is_fresh(freeze(tensor))
    assert cached_cast(freeze(torch.eye(2).to_sparse()), BF16).is_sparse
    assert cached_cast(tie, torch.float64) is tie
    assert counts() == before


def test_results_go_with_their_block_or_the_budget_but_stay_while_held(freeze):
    def cast_frozen(tensor):
        with frozen(tensor):
            return cached_cast(tensor, BF16)

    before = cache_info().results
    held = cast_frozen(torch.ones(1000))
    others = [cast_frozen(torch.zeros(1000)) for _ in range(200)]
    assert held.sum() == 1000
    del held, others
    source = torch.ones(1000)
    for _ in range(1000):
        cast_frozen(source)
    assert cache_info().results <= before and len(casts._cache.counters) < 600

    freeze(source)
    set_cache_limit(0)
    try:
        hits, misses = counts()
        assert is_fresh(source) and is_fresh(source)
        assert counts() == (hits, misses + 2)
    finally:
        set_cache_limit(None)


@pytest.mark.cuda
def test_a_cast_is_ordered_with_the_current_stream(freeze):
    weight, stream = freeze(torch.zeros(1 << 20, device="cuda")), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        cached_cast(weight, BF16)
        torch.cuda._sleep(200_000_000)
        assert cached_cast(weight.add_(1), BF16).min() == 1


@pytest.mark.cuda
def test_a_cuda_graph_records_the_cast(freeze):
    weight, graph = freeze(torch.zeros(64, device="cuda")), torch.cuda.CUDAGraph()
    cached_cast(weight, BF16)
    with torch.cuda.graph(graph):
        result = cached_cast(weight, BF16)
    weight.add_(1)
    graph.replay()
    assert result.sum() == 64
