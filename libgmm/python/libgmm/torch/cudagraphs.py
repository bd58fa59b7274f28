# SPDX-License-Identifier: MIT
"""PyTorch's own CUDA graphs: checked at each launch, saved, and loaded in another process."""

import ctypes
import errno
import warnings
import weakref
from collections.abc import Iterable, Mapping

import torch

from .. import _abi as c
from .._checkpoint import Checkpoint, Path
from .._context import Context, Handle
from .._errors import AddressError, DeviceError, Error, SelfTestError, error
from .._storage import Storage
from .._tensor import Tensor
from . import _cudagraph_hooks
from ._arena import Arena, ArenaInfo, retry_on_address_error
from ._bindings import roles_for
from ._checked_graph import CheckedGraph
from ._convert import Device, as_bytes, bytes_of, context_for, to_torch, view_key
from ._cudagraph_operators import Extents, Operand
from ._device_owner import DeviceOwner
from ._graph_base import BaseGraph, BoundTensor, How, binding_list

__all__ = [
    "AddressError",
    "Arena",
    "ArenaInfo",
    "CheckedGraph",
    "DeviceError",
    "ImportedGraph",
    "SelfTestError",
    "import_graph",
    "load",
    "save",
]

Tensors = Mapping[str, torch.Tensor]

_cudagraph_hooks.install()


def _hold_unnamed(operand: Operand) -> torch.UntypedStorage:
    if (storage := operand.hold()) is None:
        address, nbytes = operand.extent
        raise error(
            errno.ESTALE,
            f"a tensor that {operand.operator} uses and no binding names, {nbytes} bytes at "
            f"{address:#x}, was freed or has moved; keep it alive and capture again, and pass "
            "torch.autocast cache_enabled=False",
        )
    return storage


class ImportedGraph(BaseGraph):
    """A graph that PyTorch captured, from import_graph() or load().

    Each binding has a *slot*, the memory that it was captured with. bind() returns for each tensor
    whether the graph works on it in place, or copies it through the slot at each launch.
    """

    def __init__(self, context: Context, handle: c.pointer, keep_alive: object) -> None:
        super().__init__(context, handle)
        self._keep_alive = keep_alive
        self._slots: dict[str, BoundTensor] = {}
        self._kept: dict[str, object] = {}
        self._unnamed: list[Operand] = []
        self._kept_unnamed: list[torch.UntypedStorage] = []

    def _keep(self, names: Iterable[str]) -> None:
        self._kept.update({n: self._slots[n].adoption.hold() for n in names if n in self._slots})

    def _track_unnamed(self, operands: Iterable[Operand], kept: Extents) -> None:
        """Tracks the tensors that no binding names, and keeps those in `kept` alive."""
        named = {id(slot.adoption.storage()) for slot in self._slots.values()}
        for operand in operands:
            if not operand.must_live:
                continue
            storage = _hold_unnamed(operand)
            if id(storage) not in named:
                self._unnamed.append(operand)
                if operand.is_in(kept):
                    self._kept_unnamed.append(storage)

    def _hold(self) -> list[torch.UntypedStorage]:
        for name in self._kept:
            self._slots[name].adoption.hold()
        return [*super()._hold(), *map(_hold_unnamed, self._unnamed)]

    def bind(self, tensors: Tensors, *, ignore_extra: bool = False) -> dict[str, How]:
        with self._lock:
            held = [slot.adoption.hold() for slot in self._slots.values()]
            how = super().bind(tensors, ignore_extra=ignore_extra)
            self._keep(name for name in how if how[name] == "by copy")
            del held
        return how

    def slot(self, name: str) -> torch.Tensor:
        """Returns a binding's slot, which is where a loaded graph leaves its outputs."""
        if name not in self.bindings:
            raise error(errno.ENOENT, f"the graph has no binding {name!r}")
        binding = c.gmm_binding()
        c.gmm_graph_binding(self, [*self.bindings].index(name), binding)
        owner = self._storage_of(name, binding.slot.id)
        storage = Storage(self._context, binding.slot.id, owner)
        return to_torch(Tensor.of(storage, binding.slot), as_bytes(owner))

    def _storage_of(self, name: str, id: int) -> torch.UntypedStorage:
        """Returns the same storage object at each call, since bindings track storages."""
        storage = self._slots[name].adoption.hold()
        if storage is None:
            raise error(errno.ESTALE, f"the slot of binding {name!r} was freed or has moved")
        return storage


class _LoadedFile:
    """What the graphs of one file share: their memory, and PyTorch's storages for it."""

    def __init__(self, context: Context, graphs: object) -> None:
        self._context = context
        self._owner = DeviceOwner(context, c.gmm_graphs_release, graphs)
        self._storages: dict[int, torch.UntypedStorage] = {}

    def storage(self, id: int) -> torch.UntypedStorage:
        if id not in self._storages:
            whole = bytes_of(Storage(self._context, id, self._owner))
            self._storages.setdefault(id, whole.untyped_storage())
        return self._storages[id]


class _LoadedGraph(ImportedGraph):
    _keep_alive: _LoadedFile

    @staticmethod
    def _destroy(_: Handle, graph: c.pointer) -> None:
        """Does nothing: the graphs of a file are released together."""

    def _storage_of(self, name: str, id: int) -> torch.UntypedStorage:
        return self._keep_alive.storage(id)


def _state_of(named: Tensors, operands: Iterable[Operand]) -> list[torch.Tensor]:
    """Returns what a replay changes: the named tensors, and any other that an operator writes."""
    written = [held for each in operands if each.written and (held := each.hold()) is not None]
    covered = {id(storage) for storage in written}
    others = [tensor for tensor in named.values() if id(tensor.untyped_storage()) not in covered]
    return [*map(as_bytes, written), *others]


def _uses_rng(graph: torch.cuda.CUDAGraph, device: torch.device, state: list[torch.Tensor]) -> bool:
    """Replays the graph to see if the generator's offset advances. PyTorch has no query for it."""
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    with torch.inference_mode(), torch.cuda.device(device):
        torch.cuda.synchronize()
        before = [tensor.to("cpu", copy=True) for tensor in state]
        graph.replay()
        torch.cuda.synchronize()
        for tensor, values in zip(state, before, strict=True):
            tensor.copy_(values)
        torch.cuda.synchronize()
    advanced = bool(generator.get_offset() != offset)
    generator.set_offset(offset)
    return advanced


def _untied(weights: Tensors) -> dict[str, torch.Tensor]:
    first: dict[object, str] = {}
    return {
        name: weight
        for name, weight in weights.items()
        if not isinstance(weight, torch.Tensor)
        or not weight.numel()
        or first.setdefault(view_key(weight), name) == name
    }


def import_graph(
    graph: torch.cuda.CUDAGraph,
    *,
    inputs: Tensors | None = None,
    outputs: Tensors | None = None,
    weights: Tensors | None = None,
    state: Tensors | None = None,
    arena: Arena | None = None,
    opaque: bool = False,
    ignored: Iterable[tuple[str, int]] = (),
) -> ImportedGraph:
    """Imports a finished capture of a CUDAGraph(keep_graph=True), bound to the tensors named.

    Name the weights as their checkpoint does; tied ones become one binding, under the first name.
    The result keeps `graph`, `arena`, the inputs and the outputs alive. `opaque` and `ignored`,
    pairs of a kernel's name and an offset, are as in `struct gmm_import_opts`; PyTorch's own
    kernels need no `ignored` if this module was imported before `graph` was made.

    The graph also keeps alive any slot that it copies through. If a weight or state tensor is freed
    or reallocated, launch() raises StaleError.

    An operator's tensor that no binding names is kept alive if it is in the arena, and otherwise
    checked like a weight. The import fails if it is already freed, as autocast's cached weights are
    without `cache_enabled=False`. If only Triton or the inside of a custom operator uses it, just
    its allocator segment is checked, unlike in CheckedGraph.

    A graph that draws random numbers is rejected, since only CUDAGraph.replay() advances the
    generator. In Triton's and extensions' kernels, only the default generator is detected. The
    import replays once to find out, and restores what operators wrote in place and `state`, so name
    there any other tensor that is written.
    """
    tensors: dict[str, torch.Tensor] = {}
    roles: dict[str, str] = {}
    groups = {"input": inputs, "output": outputs, "weight": _untied(weights or {}), "state": state}
    for role, group in groups.items():
        for name, tensor in (group or {}).items():
            if name in roles:
                raise ValueError(f"{name!r} is named twice, as {roles[name]} and as {role}")
            tensors[name], roles[name] = tensor, role
    gpus = (tensor.device for tensor in tensors.values() if getattr(tensor, "is_cuda", False))
    context = arena._context if arena else context_for(next(gpus, "cuda"))
    bound = {name: BoundTensor(name, tensor, context) for name, tensor in tensors.items()}

    sites = [c.gmm_site(c.encode(kernel), offset) for kernel, offset in ignored]
    opts = c.gmm_import_opts(roles=roles_for([*bound], roles), flags=opaque * c.Flag.IMPORT_OPAQUE)
    opts.ignored, opts.nr_ignored = c.array(c.gmm_site, sites), len(sites)
    cugraph, operators = graph.raw_cuda_graph(), _cudagraph_hooks.operators_of(graph)
    if operators:
        opts.operators = ctypes.pointer(operators.to_c(operators.pool_extents(graph.pool())))
    bindings, handle = binding_list(bound), c.pointer()
    c.gmm_graph_import(context.handle, cugraph, bindings, opts, handle)

    # A tuple releases its last item first, and a pool must outlive the graphs in it.
    result = ImportedGraph(context, handle, (arena, graph))
    # The collector may free it at any time, and destroying a CUDAGraph can invalidate a capture.
    weakref.finalize(result, _cudagraph_hooks.outside_captures, [arena, graph].clear).atexit = False
    result._bound, result._slots = bound, dict(bound)
    result._keep([*(inputs or {}), *(outputs or {})])
    operands = [*operators.operands.values()] if operators else []
    result._track_unnamed(operands, arena._extents() if arena else [])
    result.check()  # the replay below would not
    has_generator, device = operators and operators.has_generator, torch.device(context.device)
    if has_generator or _uses_rng(graph, device, _state_of(state or {}, operands)):
        raise ValueError(
            "the graph draws random numbers, which only its own replay() would renew; "
            "call eval() on the model, or pass them in as an input"
        )
    return result


def save(graphs: Mapping[str, ImportedGraph], path: Path, *, test: bool = True) -> None:
    """Writes graphs of one arena to a file, without the weights. See libgmm.recorder.

    With `test`, each is launched on what its inputs hold, and the file keeps those and the outputs.
    """
    if not graphs:
        raise ValueError("there is no graph to save")
    # The library takes each graph's own lock; these calls free the ids of tensors that have moved.
    held: list[object] = [graph._hold() for graph in graphs.values()]
    held += [slot.adoption.hold() for graph in graphs.values() for slot in graph._slots.values()]
    torch.cuda.synchronize(next(iter(graphs.values()))._context.device)

    handles = c.array(c.pointer, (graph._as_parameter_ for graph in graphs.values()))
    names, caveats = c.array(c.text, map(c.encode, graphs)), c.u32()
    flags = test * c.Flag.GRAPH_SAVE_TEST
    opts = c.gmm_graph_save_opts(flags=flags, caveats=ctypes.pointer(caveats))
    c.gmm_graphs_save(c.gmm_graphs(len(graphs), handles, names), c.path(path), opts)
    del held
    if caveats.value & c.Flag.GRAPH_SAVED_GLOBALS:
        message = (
            "a kernel's image has variables that this process may have set; a load resets them"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def load(
    path: Path,
    weights: Path | None = None,
    *,
    device: Device = "cuda",
    test: bool = True,
    any_device: bool = False,
) -> dict[str, ImportedGraph]:
    """Reads a file's graphs, and their weights from a checkpoint. The inputs are left to bind.

    AddressError, DeviceError and SelfTestError mean: capture again. The file contains code, so
    load only one that you would run as a program.
    """
    context, out = context_for(device), c.to(c.gmm_graphs)()
    checkpoint = None if weights is None else Checkpoint(weights).handle
    opts = c.gmm_graph_load_opts(
        flags=test * c.GraphLoadFlags.TEST + any_device * c.GraphLoadFlags.ANY_DEVICE,
        weights=checkpoint._as_parameter_ if checkpoint else None,
    )
    try:
        retry_on_address_error(lambda: c.gmm_graphs_load(context.handle, c.path(path), opts, out))
    except Error as failure:
        if failure.errno == errno.EXDEV:
            raise DeviceError(errno.EXDEV, str(failure)) from None
        raise
    file, loaded = _LoadedFile(context, out), out.contents
    return {
        loaded.names[i].decode(): _LoadedGraph(context, c.pointer(loaded.graphs[i]), file)
        for i in range(loaded.count)
    }
