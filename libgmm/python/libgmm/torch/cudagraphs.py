# SPDX-License-Identifier: MIT
"""PyTorch's own CUDA graphs: checked at each launch, saved, and loaded in another process."""

import ctypes
import enum
import errno
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping

import torch

from .. import _c as c
from .._checkpoint import Checkpoint, Path
from .._context import Context, Handle
from .._errors import AddressError, DeviceError, Error, SelfTestError, error
from .._storage import Storage, gmm_alloc_opts
from .._tensor import Tensor, gmm_list, make_list
from . import _streams
from ._allocator import Allocator
from ._cross import context_for, to_torch
from ._files import Device, load_file
from ._graph import (
    BaseGraph,
    GraphFlags,
    How,
    Watch,
    gmm_binding,
    gmm_graph_binding,
    gmm_graph_load_opts,
    roles_for,
    view_of,
)

__all__ = [
    "AddressError",
    "Arena",
    "DeviceError",
    "ImportedGraph",
    "SelfTestError",
    "import_graph",
    "load",
    "save",
]

Tensors = Mapping[str, torch.Tensor]


@c.enum("GMM_")
class Flags(enum.IntEnum):
    ALLOC_SCRATCH = 1
    IMPORT_OPAQUE = 1
    GRAPH_SAVE_TEST = 1
    GRAPH_SAVED_GLOBALS = 1


class gmm_arena_opts(c.Sized):
    _fields_ = [("size", c.size), ("base", c.u64), ("capacity", c.u64)]


class gmm_site(c.Struct):
    _fields_ = [("kernel", c.text), ("offset", c.u64)]


class gmm_import_opts(c.Sized):
    _fields_ = [
        ("size", c.size),
        ("roles", c.to(c.u32)),
        ("ignored", c.to(gmm_site)),
        ("nr_ignored", c.size),
        ("flags", c.u32),
        ("reserved", c.u32),
    ]


class gmm_graphs(c.Struct):
    _fields_ = [("count", c.size), ("graphs", c.to(c.pointer)), ("names", c.to(c.text))]


class gmm_graph_save_opts(c.Sized):
    _fields_ = [("size", c.size), ("flags", c.u32), ("reserved", c.u32), ("caveats", c.to(c.u32))]


_out, _graphs = c.to(c.pointer), c.to(gmm_graphs)
gmm_arena_create = c.call("gmm_arena_create", c.pointer, c.to(gmm_arena_opts), _out)
gmm_arena_destroy = c.function("gmm_arena_destroy", None, c.pointer)
gmm_graph_import = c.call(
    "gmm_graph_import", c.pointer, c.pointer, c.to(gmm_list), c.to(gmm_import_opts), _out
)
gmm_graphs_save = c.call("gmm_graphs_save", _graphs, c.text, c.to(gmm_graph_save_opts))
gmm_graphs_load = c.call(
    "gmm_graphs_load", c.pointer, c.text, c.to(gmm_graph_load_opts), c.to(_graphs)
)
gmm_stream_use = c.call("gmm_stream_use", c.pointer, c.u64)
gmm_graphs_release = c.function("gmm_graphs_release", None, _graphs)


class _Owner:
    """Calls `release` on something of the library's when it dies, and before the context closes."""

    def __init__(
        self, context: Context, release: Callable[[object], None], pointer: object
    ) -> None:
        weakref.finalize(self, self._end, context.handle, release, pointer).atexit = False

    @staticmethod
    def _end(_: Handle, release: Callable[[object], None], pointer: object) -> None:
        release(pointer)


class Arena:
    """Device memory at addresses that another process can have again, as two of PyTorch's pools.

    Build the model and warm it up in `static`, whose contents a file keeps but for the weights,
    inputs and outputs. Capture into `workspace`, which is loaded as zeros. `base` and `capacity`
    are as in `struct gmm_arena_opts`.
    """

    def __init__(self, device: Device = "cuda", *, base: int = 0, capacity: int = 0) -> None:
        if not (0 <= base < 1 << 64 and 0 <= capacity < 1 << 64):
            raise ValueError(f"there is no arena of {capacity} bytes at {base:#x}")
        self._context, handle = context_for(device), c.pointer()
        gmm_arena_create(self._context.handle, gmm_arena_opts(base=base, capacity=capacity), handle)
        owner = _Owner(self._context, gmm_arena_destroy, handle)
        self._static, self._workspace = (
            Allocator(self._context, gmm_alloc_opts(label=label, flags=flags, arena=handle), owner)
            for label, flags in ((b"the static pool", 0), (b"the workspace", Flags.ALLOC_SCRATCH))
        )

    @functools.cached_property
    def static(self) -> torch.cuda.MemPool:
        """The pool whose contents a file keeps."""
        return self._static.mem_pool()

    @functools.cached_property
    def workspace(self) -> torch.cuda.MemPool:
        """The pool that is loaded as zeros."""
        return self._workspace.mem_pool()

    def load_file(
        self, filename: Path, *, dtype: torch.dtype | None = None
    ) -> dict[str, torch.Tensor]:
        """Reads a checkpoint straight into `static`. Call it outside any use of that pool."""
        device = torch.device(self._context.device)
        with torch.cuda.device(device), torch.cuda.use_mem_pool(self.static):
            return load_file(filename, device, dtype=dtype)


class ImportedGraph(BaseGraph):
    """A graph that PyTorch captured, from import_graph() or load().

    Each binding has a *slot*, the memory that it was captured with. bind() says of each tensor
    whether the graph works on it in place, or copies it through the slot at each launch.
    """

    def __init__(self, context: Context, handle: c.pointer, needs: object) -> None:
        super().__init__(context, handle)
        self._needs = needs
        self._slots: dict[str, Watch] = {}
        self._kept: dict[str, object] = {}

    def _keep(self, names: Iterable[str]) -> None:
        self._kept.update({n: self._slots[n].adoption.hold() for n in names if n in self._slots})

    def _hold(self) -> list[torch.UntypedStorage]:
        for name in self._kept:
            self._slots[name].adoption.hold()
        return super()._hold()

    def bind(self, tensors: Tensors, *, ignore_extra: bool = False) -> dict[str, How]:
        with self._lock:
            held = [slot.adoption.hold() for slot in self._slots.values()]
            how = super().bind(tensors, ignore_extra=ignore_extra)
            self._keep(name for name in how if how[name] == "by copy")
            del held
        return how

    def slot(self, name: str) -> torch.Tensor:
        """A binding's slot, which is where a loaded graph leaves its outputs."""
        if name not in self.bindings:
            raise error(errno.ENOENT, f"the graph has no binding {name!r}")
        binding = gmm_binding()
        gmm_graph_binding(self, [*self.bindings].index(name), binding)
        storage = Storage(self._context, binding.slot.id, self._owner_of(name, binding.slot.id))
        return to_torch(Tensor.of(storage, binding.slot))

    def _owner_of(self, name: str, id: int) -> object:
        """What keeps a slot's memory. If that has gone, so has the id."""
        return [self._slots[name].adoption.hold()]


class _LoadedGraph(ImportedGraph):
    @staticmethod
    def _destroy(_: Handle, graph: c.pointer) -> None:
        """It goes with the others of its file."""

    def _owner_of(self, name: str, id: int) -> object:
        # The memory must outlast what PyTorch has queued on it when the owner dies.
        gmm_stream_use(_streams.current(self._context), id)
        return self._needs


def _uses_rng(graph: torch.cuda.CUDAGraph, device: torch.device, state: Tensors) -> bool:
    """PyTorch does not tell, but a replay moves the generator by what the graph draws."""
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    with torch.inference_mode(), torch.cuda.device(device):
        torch.cuda.synchronize()
        before = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
        graph.replay()
        torch.cuda.synchronize()
        for name, tensor in state.items():
            tensor.copy_(before[name])
        torch.cuda.synchronize()
    moved = bool(generator.get_offset() != offset)
    generator.set_offset(offset)
    return moved


def _untied(weights: Tensors) -> dict[str, torch.Tensor]:
    first: dict[object, str] = {}
    return {
        name: weight
        for name, weight in weights.items()
        if not isinstance(weight, torch.Tensor)
        or not weight.numel()
        or first.setdefault(view_of(weight), name) == name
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
    """Takes a finished capture of a CUDAGraph(keep_graph=True), bound to the tensors named.

    Name the weights as their checkpoint does; tied ones become one binding, under the first name.
    The result keeps `graph`, `arena`, the inputs and the outputs alive. `opaque` and `ignored`,
    pairs of a kernel's name and an offset, are as in `struct gmm_import_opts`.

    The graph is replayed once, to find out whether it draws random numbers; `state` is put back.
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
    bound = {name: Watch(name, tensor, context) for name, tensor in tensors.items()}

    sites = [gmm_site(c.encode(kernel), offset) for kernel, offset in ignored]
    opts = gmm_import_opts(roles=roles_for([*bound], roles), flags=opaque * Flags.IMPORT_OPAQUE)
    opts.ignored, opts.nr_ignored = (gmm_site * len(sites))(*sites), len(sites)
    bindings, handle = make_list([each.value for each in bound.values()], [*bound]), c.pointer()
    gmm_graph_import(context.handle, graph.raw_cuda_graph(), bindings, opts, handle)

    # A tuple lets go of its last item first, and a pool must outlive the graphs in it.
    result = ImportedGraph(context, handle, (arena, graph))
    result._bound, result._slots = bound, dict(bound)
    result._keep([*(inputs or {}), *(outputs or {})])
    if _uses_rng(graph, torch.device(context.device), state or {}):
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
    # The library takes each graph's own lock; these kill the ids of tensors that have moved.
    held: list[object] = [graph._hold() for graph in graphs.values()]
    held += [slot.adoption.hold() for graph in graphs.values() for slot in graph._slots.values()]
    torch.cuda.synchronize(next(iter(graphs.values()))._context.device)

    handles = (c.pointer * len(graphs))(*(graph._as_parameter_ for graph in graphs.values()))
    names, caveats = (c.text * len(graphs))(*map(c.encode, graphs)), c.u32()
    opts = gmm_graph_save_opts(flags=test * Flags.GRAPH_SAVE_TEST, caveats=ctypes.pointer(caveats))
    gmm_graphs_save(gmm_graphs(len(graphs), handles, names), c.path(path), opts)
    del held
    if caveats.value & Flags.GRAPH_SAVED_GLOBALS:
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

    AddressError, DeviceError and SelfTestError call for a new capture. The file holds code: trust
    it as a program.
    """
    context, out = context_for(device), _graphs()
    checkpoint = None if weights is None else Checkpoint(weights).handle
    opts = gmm_graph_load_opts(
        flags=test * GraphFlags.TEST + any_device * GraphFlags.ANY_DEVICE,
        weights=checkpoint._as_parameter_ if checkpoint else None,
    )
    try:
        gmm_graphs_load(context.handle, c.path(path), opts, out)
    except Error as failure:
        if failure.errno == errno.EXDEV:
            raise DeviceError(errno.EXDEV, str(failure)) from None
        raise
    owner, loaded = _Owner(context, gmm_graphs_release, out), out.contents
    return {
        loaded.names[i].decode(): _LoadedGraph(context, c.pointer(loaded.graphs[i]), owner)
        for i in range(loaded.count)
    }
