# SPDX-License-Identifier: MIT
"""The base class of gmm's own graphs and imported ones: binding, checking and launching."""

import errno
import itertools
import threading
import weakref
from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal

import torch

from .. import _abi as c
from .._context import Context, Handle
from .._errors import NotFoundError, error
from .._tensor import make_list
from . import _streams, ids
from ._bindings import Binding, binding_of
from ._convert import view_key

How = Literal["in place", "by copy"]
_HOW: dict[int, How] = {c.Bound.IN_PLACE: "in place", c.Bound.BY_COPY: "by copy"}


class BoundTensor:
    """Tracks one bound tensor. It may be a temporary view, so only its storage has to live."""

    def __init__(self, name: str, tensor: torch.Tensor, context: Context) -> None:
        self.adoption = ids.adopt(tensor, context, name)
        self.value = self.adoption.describe(tensor)
        self.tensor = weakref.ref(tensor)
        self.view = view_key(tensor)
        self.counter = None if tensor.is_inference() else ids.counter_of(tensor)

    def has_moved(self, storage: torch.UntypedStorage) -> bool:
        """Returns whether the tensor is another view now, while `storage` and its id live on."""
        tensor = self.tensor()
        if tensor is None:
            return False
        if tensor.untyped_storage() is not storage or view_key(tensor) != self.view:
            return True
        self.adoption.sync_version(tensor)
        return False


def binding_list(bound: Mapping[str, BoundTensor]) -> c.gmm_list:
    return make_list([each.value for each in bound.values()], [*bound])


class BaseGraph:
    """Operations on named tensors. It keeps none of them alive, and never runs on a freed one."""

    def __init__(self, context: Context, handle: c.pointer) -> None:
        """Takes ownership of `handle`, a `struct gmm_graph *` of `context`."""
        self._context = context
        self._as_parameter_ = handle
        weakref.finalize(self, self._destroy, context.handle, handle).atexit = False
        self._lock = threading.RLock()
        self._bound: dict[str, BoundTensor] = {}
        self._bindings = MappingProxyType(self._read_bindings())

    @property
    def bindings(self) -> Mapping[str, Binding]:
        """The tensors that the graph takes, by name."""
        return self._bindings

    @staticmethod
    def _destroy(_: Handle, graph: c.pointer) -> None:
        c.gmm_graph_destroy(graph)

    def _read_bindings(self) -> dict[str, Binding]:
        bindings = {}
        for index in itertools.count():
            binding = c.gmm_binding()
            try:
                c.gmm_graph_binding(self, index, binding)
            except NotFoundError:
                break
            if binding.role != c.Role.SCRATCH:
                bindings[binding.name.decode()] = binding_of(binding)
        return bindings

    def bind(
        self, tensors: Mapping[str, torch.Tensor], *, ignore_extra: bool = False
    ) -> dict[str, How]:
        """Binds other tensors of the same layout: all of them, or on failure none.

        Returns how each is bound, which for gmm's own graphs is always in place. With
        `ignore_extra` it takes a whole state_dict(). Of a temporary, such as a value of that, only
        the storage is watched.
        """
        bound = {
            name: BoundTensor(name, tensor, self._context)
            for name, tensor in tensors.items()
            if not ignore_extra or name in self.bindings
        }
        values, how = binding_list(bound), (c.u32 * len(bound))()
        with self._lock:
            # The library checks the other bindings too, so first free the ids that are stale.
            held = [each.adoption.hold() for each in self._bound.values()]
            c.gmm_graph_bind(self, values, c.gmm_bind_opts(how=how))
            self._bound.update(bound)
            del held
        return {name: _HOW[each] for name, each in zip(bound, how, strict=True)}

    def _hold(self) -> list[torch.UntypedStorage]:
        """Returns references to the bound storages, and frees the ids of those that have moved."""
        held, moved = [], []
        for name, bound in self._bound.items():
            storage = bound.adoption.hold()
            if storage is not None:
                held.append(storage)
                if bound.has_moved(storage):
                    moved.append(f"binding {name!r} has moved: its tensor is another view now")
        if moved:
            raise error(errno.ESTALE, "; ".join([*moved, "bind it again"]))
        return held

    def check(self) -> None:
        """Raises StaleError, as launch() would, if a binding is dead, has moved or is not bound."""
        with self._lock:
            self._hold()
            c.gmm_graph_check(self, None, None)

    def launch(self) -> None:
        """Runs the graph as PyTorch runs an operation: on a GPU, on its current stream.

        There any host tensors must be pinned. On the CPU it is synchronous. Autograd records
        nothing, but the `_version` of what the graph writes is incremented. Unlike in C, each
        launch checks every binding.
        """
        stream = _streams.current(self._context)
        with self._lock:
            held = self._hold()
            c.gmm_graph_launch(self, stream)
            for name, bound in self._bound.items():
                if bound.counter is not None and self._bindings[name].written:
                    torch.autograd.graph.increment_version(bound.counter)
            _streams.finish(self._context, stream)
            del held
