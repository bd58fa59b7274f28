# SPDX-License-Identifier: MIT
"""gmm's graphs on PyTorch's tensors. A graph keeps none alive, and never runs on a freed one."""

from collections.abc import Callable, Mapping

import torch

from .. import _abi as c
from .._checkpoint import Path
from .._context import Context
from .._reclaim import reclaim
from ._bindings import Binding, roles_for
from ._convert import Device, context_for
from ._graph_base import BaseGraph, BoundTensor, binding_list
from ._graph_ops import Capture, Kernel, Scratch

__all__ = ["Binding", "Capture", "Graph", "Kernel", "Scratch"]


# Room for the driver's own part of a graph, and for the rounding of the scratch.
_MARGIN = 64 << 20


def _make_room(context: Context, scratch_bytes: int) -> None:
    """Reclaims memory in advance, since gmm_capture_end() cannot be retried."""
    on_gpu = context.device != "host"
    if on_gpu and torch.cuda.mem_get_info(context.device)[0] < scratch_bytes + _MARGIN:
        reclaim()


class Graph(BaseGraph):
    """Captured operations on named tensors. Make one with capture() or load()."""

    @classmethod
    def capture(
        cls,
        record: Callable[[Capture], object],
        tensors: Mapping[str, torch.Tensor],
        *,
        roles: Mapping[str, str] | None = None,
    ) -> "Graph":
        """Records the calls that `record` makes on a Capture, and binds the graph to `tensors`.

        Each operand is one of `tensors`, a view inside one, or scratch. The graph is for the GPU
        that any of them is on. PyTorch's own operations are not recorded: they run at once.
        """
        gpus = (tensor.device for tensor in tensors.values() if getattr(tensor, "is_cuda", False))
        context = context_for(next(gpus, "cpu"))
        bound = {name: BoundTensor(name, tensor, context) for name, tensor in tensors.items()}
        opts = c.gmm_capture_opts(roles=roles_for([*bound], roles or {}))
        stream, handle = c.pointer(), c.pointer()
        c.gmm_stream_create(context.handle, None, stream)
        capture = Capture(context, stream)
        try:
            c.gmm_capture_begin(stream)
            record(capture)
            _make_room(context, capture._scratch_bytes)
            c.gmm_capture_end(stream, binding_list(bound), opts, handle)
        finally:
            capture._end()
            c.gmm_stream_destroy(stream)
        graph = cls(context, handle)
        graph._bound = bound
        return graph

    @classmethod
    def load(
        cls,
        path: Path,
        device: Device = "cpu",
        *,
        name: str | None = None,
        any_device: bool = False,
    ) -> "Graph":
        """Reads a graph, with nothing bound. The file contains code: trust it as a program."""
        context, handle = context_for(device), c.pointer()
        opts = c.gmm_graph_load_opts(
            name=None if name is None else c.encode(name),
            flags=c.GraphLoadFlags.ANY_DEVICE if any_device else 0,
        )
        c.gmm_graph_load(context.handle, c.path(path), opts, handle)
        return cls(context, handle)

    def save(self, path: Path) -> None:
        """Writes the graph to a file, atomically, without its tensors' data."""
        c.gmm_graph_save(self, c.path(path), None)
