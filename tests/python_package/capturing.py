# SPDX-License-Identifier: GPL-2.0
"""Captures as the manual does, for the tests of imported graphs and for their children."""

import torch
from libgmm.torch import cudagraphs


def capture(arena, function, warm_up=True):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph(keep_graph=True)
    torch.cuda.synchronize()
    if warm_up:
        with torch.cuda.use_mem_pool(arena.static), torch.cuda.stream(stream):
            function()
    with torch.cuda.graph(graph, pool=arena.workspace.id, stream=stream):
        y = function()
    return graph, y


def gpu(*values):
    return torch.tensor(values, dtype=torch.float32, device="cuda")


def static(arena, *values):
    with torch.cuda.use_mem_pool(arena.static):
        return gpu(*values)


def import_step(arena, w, state, rows=1, **options):
    """y is each row of x and then w, each plus the state, which becomes half of y's first row."""
    x = static(arena, *[1] * 4 * rows)

    def step():
        hidden = torch.empty(rows + 1, 4, device="cuda")
        hidden[:rows].view(-1).copy_(x)
        hidden[rows].copy_(w)
        y = hidden + state
        state.copy_(y[0] / 2)
        return y.view(-1)

    captured, y = capture(arena, step, warm_up=False)
    return cudagraphs.import_graph(
        captured,
        inputs={"x": x},
        outputs={"y": y},
        weights={"w": w, "tied": w.detach()},
        state={"state": state},
        arena=arena,
        **options,
    )
