# SPDX-License-Identifier: MIT
"""The time of CheckedGraph.check() as a graph grows, beside PyTorch's check_input_liveness.

Neither calls the driver, so this may run on the test double:

    PYTHONPATH=libgmm/python scripts/on-double --empty-kernels python tools/bench/checked_graph.py

Each tensor is the parameter of a submodule of its own.

The check grows not with the kernels but with the tensors, above all the parameters of module=,
since PyTorch gives no notice of resize_() or of an assignment to .data.
"""

import functools
import statistics
import time
import timeit
from collections.abc import Callable

import torch
from libgmm.torch.cudagraphs import CheckedGraph

# Kernels, and the distinct tensors that they use.
SIZES = (10, 10), (1000, 10), (10000, 10), (1000, 100), (1000, 1000)


def microseconds(call: Callable[[], object]) -> float:
    call()
    return (
        statistics.median(timeit.repeat(call, timer=time.thread_time, number=100, repeat=21)) * 1e4
    )


def measure(kernels: int, tensors: int) -> list[float]:
    layers = torch.nn.ModuleList(torch.nn.PReLU(device="cuda") for _ in range(tensors))
    x = torch.ones(1, device="cuda")
    graphs = CheckedGraph(), CheckedGraph(module=layers), torch.cuda.CUDAGraph()
    for graph in graphs:
        with torch.no_grad(), torch.cuda.graph(graph, check_input_liveness=graph is graphs[2]):
            for index in range(kernels):
                x.add_(layers[index % tensors].weight)
    peer = functools.partial(graphs[2]._tracker.check_alive, graphs[2].pools())
    return [microseconds(graphs[0].check), microseconds(graphs[1].check), microseconds(peer)]


if __name__ == "__main__":
    print("Kernels Tensors  check()  with module  check_input_liveness (microseconds)")
    for kernels, tensors in SIZES:
        plain, with_module, peer = measure(kernels, tensors)
        print(f"{kernels:7} {tensors:7} {plain:8.1f} {with_module:12.1f} {peer:21.1f}")
