# SPDX-License-Identifier: MIT
"""--worker-cls libgmm.vllm.CheckedWorker, whose CUDA graphs are CheckedGraphs.

A platform can name the wrapper of piecewise graphs, but the full graphs that serve decoding, and
breakable ones, come straight from torch.cuda.CUDAGraph(). So that name is what the worker sets.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..torch.cudagraphs import CheckedGraph
from ._worker import Worker


@contextmanager
def _checked_graphs(module: torch.nn.Module) -> Iterator[None]:
    class Graph(CheckedGraph):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, module=module, **kwargs)

    stock = torch.cuda.CUDAGraph
    torch.cuda.CUDAGraph = Graph  # type: ignore[misc, unused-ignore]
    try:
        yield
    finally:
        torch.cuda.CUDAGraph = stock  # type: ignore[misc, unused-ignore]


class CheckedWorker(Worker):
    @contextmanager
    def _get_cudagraph_capture_context(self) -> Iterator[None]:
        model, draft = self.get_model(), self.get_draft_model()
        # A graph does not keep its module alive, and may be captured again.
        self._checked = torch.nn.ModuleDict({"target": model, "draft": draft}) if draft else model
        with super()._get_cudagraph_capture_context(), _checked_graphs(self._checked):
            yield
