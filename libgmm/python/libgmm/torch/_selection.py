# SPDX-License-Identifier: MIT
"""Turns the names, slices and dtypes that a caller asks for into parts of a checkpoint."""

from __future__ import annotations

import errno
import math
import operator
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

from .._checkpoint import Checkpoint, Entry
from .._dtypes import DType
from .._errors import error
from .._loading import Options, Part
from .._reclaim import retry_on_oom
from .._verify import verify_parts
from . import _convert as convert

T = TypeVar("T")

ByName: TypeAlias = Mapping[str, T | None] | Callable[[str], T | None] | None
Names: TypeAlias = Collection[str] | Callable[[str], object] | None
Index: TypeAlias = Any

_WHOLE = (slice(None),) * 8
_F4 = DType.F4  # looking up an enum's member is slow


class Request(NamedTuple):
    """What to read of a tensor, and the index, if any, that is left to apply to that."""

    entry: Entry
    part: Part
    rest: tuple[int | slice, ...] | None = None

    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the shape of the part, and that of the result as PyTorch counts it."""
        entry, (_, dim, start, stop, _), rest = self
        stored = entry.shape
        if dim is not None:
            stored = (*stored[:dim], stop - start, *stored[dim + 1 :])
        shape = torch_shape(entry.dtype, stored)
        if rest is None:
            return stored, shape
        pairs = zip(shape, rest, strict=True)
        return stored, tuple(len(range(n)[item]) for n, item in pairs if isinstance(item, slice))


class Job(NamedTuple):
    """A load whose arguments have been checked. A `budget` of 0 is the default."""

    file: Checkpoint
    requests: list[Request]
    options: Options
    device: torch.device
    budget: int = 0
    # Any other argument that the ranks of a group must agree on.
    agreed: object = None


def resolve_device(device: convert.Device) -> torch.device:
    """Binds "cuda" to the current GPU. Raises gmm's own error if it cannot use that."""
    device = convert.as_device(device)
    return torch.device(convert.context_for(device).device) if device.type == "cuda" else device


def torch_shape(dtype: DType, shape: tuple[int, ...]) -> tuple[int, ...]:
    return convert.packed_shape(shape) if dtype is _F4 else shape


def lookup(
    argument: str, value: ByName[T], known: Container[str], where: str
) -> Callable[[str], T | None]:
    """Returns a mapping or a function as a function. A misspelt key would be ignored: it raises."""
    if value is None:
        value = {}
    if isinstance(value, Mapping):
        for name in value:
            if name not in known:
                raise unknown_name(argument, name, where)
        return value.get
    if not callable(value):
        raise TypeError(f"{argument} is {value!r}, and must be a mapping or a function of a name")
    return value


def unknown_name(argument: str, name: str, where: str) -> Exception:
    return error(errno.ENOENT, f"{where}: no tensor is named {name!r}, which is in {argument}")


def _items(entry: Entry, index: Index) -> tuple[Any, ...]:
    """Returns the index without an ellipsis. It may leave out the last dimensions."""
    items = index if isinstance(index, tuple) else (index,)
    spare = len(entry.shape) - len(items)
    for at, item in enumerate(items):
        if item is ...:
            items = (*items[:at], *[slice(None)] * (spare + 1), *items[at + 1 :])
            break
    if len(items) > len(entry.shape):
        raise IndexError(f"{index!r} does not fit {entry.name!r}, of shape {list(entry.shape)}")
    return items


def _span(entry: Entry, dim: int, size: int, item: Any) -> tuple[int, int, int]:
    """Returns the start, the stop and the step of one item. An integer has the step 0."""
    if isinstance(item, slice):
        start, stop, step = item.indices(size)
        if step < 0:
            raise ValueError(f"the slice of {entry.name!r} has a negative step")
        return start, max(start, stop), step
    if isinstance(item, bool | torch.Tensor) or not hasattr(item, "__index__"):
        raise TypeError(
            f"the index of {entry.name!r} has {item!r}; it takes slices, integers and one ellipsis"
        )
    if not -size <= (at := operator.index(item)) < size:
        raise IndexError(f"index {at} is outside dimension {dim} of {entry.name!r} ({size})")
    return at % size, at % size + 1, 0


def request_for(entry: Entry, index: Index, dtype: DType | None = None) -> Request:
    """The library slices the dimension that the index narrows most, and PyTorch any others."""
    if index is None:
        return Request(entry, Part(entry.name, None, 0, 0, dtype))
    # Nearly every index is one range along one dimension, and a model has thousands.
    items = index if type(index) is tuple else (index,)
    dim = len(items) - 1
    if 0 <= dim < len(entry.shape) and type(items[dim]) is slice and items[:dim] == _WHOLE[:dim]:
        start, stop, step = items[dim].indices(entry.shape[dim])
        if step == 1 and 0 <= stop - start < entry.shape[dim] and entry.dtype is not _F4:
            return Request(entry, Part(entry.name, dim, start, stop, dtype))

    shape = torch_shape(entry.dtype, entry.shape)
    cuts = {}
    for dim, item in enumerate(_items(entry, index)):
        if (span := _span(entry, dim, shape[dim], item)) != (0, shape[dim], 1):
            cuts[dim] = span
    if not cuts:
        return Request(entry, Part(entry.name, dtype=dtype))

    dim = min(cuts, key=lambda dim: (cuts[dim][1] - cuts[dim][0]) / max(shape[dim], 1))
    start, stop, step = cuts[dim]
    packed = entry.shape[dim] // max(shape[dim], 1)
    part = Part(entry.name, dim, start * packed, stop * packed, dtype)
    if len(cuts) == 1 and step == 1:
        return Request(entry, part)
    cuts[dim] = 0, stop - start, step
    spans = (cuts.get(dim, (0, size, 1)) for dim, size in enumerate(shape))
    return Request(entry, part, tuple(slice(*span) if span[2] else span[0] for span in spans))


def _chosen(file: Checkpoint, names: Names) -> Iterable[Entry]:
    entries = file.entries
    if names is None:
        return entries.values()
    if callable(names):
        return [entry for name, entry in entries.items() if names(name)]
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise TypeError(f"names is {names!r}, and must be a collection of names or a predicate")
    wanted = dict.fromkeys(names)
    for name in wanted:
        if name not in entries:
            raise unknown_name("names", name, file.path)
    return [entry for name, entry in entries.items() if name in wanted]


def _check_dtypes(file: Checkpoint, requests: Iterable[Request], options: Options) -> None:
    """Raises for a dtype that PyTorch lacks, or a cast that the library does not make."""
    examples = {(each.entry.dtype, each.part.dtype): each.entry for each in requests}
    for (stored, dtype), entry in examples.items():
        convert.torch_dtype(stored)
        if dtype and dtype != stored:
            base = file.entries[entry.source]
            nothing = Part(base.name, 0 if base.shape else None, dtype=dtype)
            verify_parts(file, [nothing], Options(saturate=True, verify=options.verify))


def _in_data_order(file: Checkpoint, requests: list[Request]) -> list[Request]:
    """Moves ties and views next to their base, and those that read the same data together."""
    if all(each.entry.source == each.entry.name for each in requests):
        return requests
    groups: dict[str, dict[object, list[Request]]] = {
        name: {} for name in (*file.entries, *file.entries.bases)
    }
    for each in requests:
        groups[each.entry.source].setdefault(source_of(each), []).append(each)
    return [each for group in groups.values() for same in group.values() for each in same]


def select_tensors(
    file: Checkpoint,
    names: Names,
    slices: ByName[Index],
    dtypes: ByName[torch.dtype],
    options: Options,
) -> list[Request]:
    """Returns the requests in the order of their data. It raises for any that cannot be loaded."""
    if options.verify:
        file.check_header()
    if names is None:
        file.check_complete()
    slice_of = lookup("slices", slices, file.entries, file.path)
    dtype_of = lookup("dtype", dtypes, file.entries, file.path)
    requests = []
    for entry in _chosen(file, names):
        if options.dtype:
            cast = options.loaded_as(file, entry)
        else:
            dtype = dtype_of(entry.name)
            cast = entry.dtype if dtype is None else convert.gmm_dtype(dtype)
        index = slice_of(entry.name)
        requests.append(request_for(entry, index, None if cast is entry.dtype else cast))
    _check_dtypes(file, requests, options)
    return _in_data_order(file, requests)


def source_of(request: Request) -> Part:
    """Returns the stored data that a request needs. For a partial view that is all of its base."""
    entry, part = request.entry, request.part
    if entry.strides is not None:
        return Part(entry.source, dtype=part.dtype)
    return part if entry.source == entry.name else part._replace(name=entry.source)


def nbytes_of(file: Checkpoint, source: Part) -> int:
    entry = file.entries[source.name]
    return math.prod(source.shape_in(entry.shape)) * (source.dtype or entry.dtype).bits // 8


@retry_on_oom
def allocate(file: Checkpoint, source: Part, device: torch.device) -> torch.Tensor:
    """Returns a tensor from PyTorch's allocator to load `source` into."""
    entry = file.entries[source.name]
    shape = torch_shape(entry.dtype, source.shape_in(entry.shape))
    return torch.empty(shape, dtype=convert.torch_dtype(source.dtype or entry.dtype), device=device)


@retry_on_oom
def apply_rest(request: Request, tensor: torch.Tensor) -> torch.Tensor:
    """Returns the rest of the index as a complete copy, which keeps no other memory alive."""
    if request.rest is None:
        return tensor
    result = tensor[request.rest].clone(memory_format=torch.contiguous_format)
    if result.is_cuda:
        torch.cuda.current_stream(result.device).synchronize()
    return result


def from_source(request: Request, source: torch.Tensor) -> torch.Tensor:
    """Returns the result of a request, given the data of source_of()."""
    entry, part = request.entry, request.part
    if entry.strides is not None:
        if entry.dtype == DType.F4:
            raise ValueError(f"{part.name!r} is a view of F4, which only loads to the CPU, alone")
        source = source.as_strided(entry.shape, entry.strides, entry.offset)
        if part.dim is not None:
            source = source.narrow(part.dim, part.start, part.stop - part.start)
    return apply_rest(request, source.detach())
