# SPDX-License-Identifier: GPL-2.0
"""Each of vLLM's three ways to capture, on one layer's MLP and a workspace."""

import types

import pytest
import torch
from vllm.config import CUDAGraphMode, set_current_vllm_config

import libgmm

TOKENS = 2


def full(worker, forward):
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    manager = CudaGraphManager(worker.vllm_config, worker.device, CUDAGraphMode.FULL, {1: TOKENS})
    manager.capture(lambda descriptor: lambda mode: forward())
    return lambda: manager.run_fullgraph(next(iter(manager.graphs)))


def wrapped(cls, worker, forward):
    from vllm.distributed.parallel_state import graph_capture
    from vllm.forward_context import BatchDescriptor, set_forward_context

    wrapper = cls(forward, worker.vllm_config, CUDAGraphMode.PIECEWISE)

    def run():
        with set_forward_context(
            None,
            worker.vllm_config,
            cudagraph_runtime_mode=CUDAGraphMode.PIECEWISE,
            batch_descriptor=BatchDescriptor(TOKENS),
        ):
            wrapper()

    with graph_capture(worker.device):
        run()
    return run


def piecewise(worker, forward):
    from vllm.compilation.cuda_graph import CUDAGraphWrapper

    return wrapped(CUDAGraphWrapper, worker, forward)


def breakable(worker, forward):
    from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphWrapper

    return wrapped(BreakableCUDAGraphWrapper, worker, forward)


@pytest.fixture(params=[full, piecewise, breakable])
def graph(request, worker, monkeypatch):
    from vllm.platforms import current_platform

    # PyTorch cannot capture into a pool whose graphs have all been destroyed.
    monkeypatch.setattr(type(current_platform), "_global_graph_pool", None)
    mlp = worker.get_model().model.layers[0].mlp
    x = torch.randn(TOKENS, 64, dtype=torch.float16, device="cuda")
    state = types.SimpleNamespace(mlp=mlp, workspace=torch.ones_like(x), out=torch.zeros_like(x))

    def forward():
        result = mlp(x) + state.workspace
        state.out.copy_(result)
        return result

    def is_right():
        x.copy_(torch.randn_like(x))
        state.replay()
        return torch.equal(state.out, mlp(x) + state.workspace) and state.out.isfinite().all()

    stock = torch.cuda.CUDAGraph
    with set_current_vllm_config(worker.vllm_config), worker._get_cudagraph_capture_context():
        state.replay, state.is_right = request.param(worker, forward), is_right
    assert torch.cuda.CUDAGraph is stock
    return state


def test_it_survives_an_update_and_a_sleep(graph, worker, update, second):
    assert graph.is_right()
    torch.cuda.empty_cache()
    update(worker, second)
    assert graph.is_right()
    worker.sleep(2)
    with pytest.raises(libgmm.StaleError, match="asleep"):
        graph.replay()
    worker.wake_up()
    with pytest.raises(libgmm.StaleError, match="discarded"):
        graph.replay()
    worker.reload_weights()
    assert graph.is_right()


def test_a_replaced_parameter_and_a_reallocated_workspace_are_refused(graph):
    old = graph.mlp.down_proj.weight
    graph.mlp.down_proj.weight = torch.nn.Parameter(old.clone(), requires_grad=False)
    try:
        with pytest.raises(libgmm.StaleError, match="layers.0.mlp.down_proj.weight.*was replaced"):
            graph.replay()
    finally:
        graph.mlp.down_proj.weight = old
    assert graph.is_right()
    graph.workspace = torch.ones_like(graph.workspace)
    with pytest.raises(libgmm.StaleError, match="aten.add.*test_vllm_graphs.py.*was freed"):
        graph.replay()
