# SPDX-License-Identifier: MIT
"""Loads in place. gmm writes dense tensors itself, and PyTorch copies into the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import torch

from .. import _abi as c
from .._checkpoint import Checkpoint
from .._dtypes import DType
from .._load_dense import Dense, load_dense
from .._loader import load_batches
from .._loading import CASTABLE, Options, Part
from .._progress import Progress, metered
from .._source import Source
from .._tensor import Tensor, overlapping
from .._verify import verify_parts
from . import _access, _streams
from . import _convert as convert
from ._load_file import _CODES, _wrap, copy_into, read
from ._selection import ByName, Index, Request, lookup, nbytes_of, request_for, source_of

Tensors = Mapping[str, torch.Tensor]

# Among these, gmm's casts give the same values as copy_().
_EXACT_CASTS = {DType.F32, DType.F16, DType.BF16}
# The first of CASTABLE that holds every value of these. BF16 does for the other dtypes.
_FITS_IN = {
    **{dtype: dtype for dtype in CASTABLE},
    **dict.fromkeys([DType.BOOL, DType.U8, DType.I8], DType.F8_E4M3),
    DType.I16: DType.F8_E5M2,
}
_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter


class _Target(NamedTuple):
    name: str
    tensor: torch.Tensor
    request: Request
    dtype: DType | None  # None if gmm cannot access its memory
    memory: Dense | None  # if it is contiguous


def _is_accessible(tensor: object) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and convert.is_plain(tensor)
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.dtype in convert.FROM_TORCH
    )


def memory_of(tensors: Tensors) -> dict[str, Tensor]:
    return {name: convert.from_torch(t) for name, t in tensors.items() if _is_accessible(t)}


def covered(tensors: Tensors, loaded: Collection[str]) -> Iterator[str]:
    """Yields the names whose memory is written through the `loaded` ones, as for a tie."""
    memory = {name: tensor for name, tensor in memory_of(tensors).items() if tensor.extent}
    written = {name: tensor for name, tensor in memory.items() if name in loaded}
    views = set(map(_view_key, written.values()))
    dense = {name for name, tensor in written.items() if tensor.extent == tensors[name].nbytes}
    end = 0  # of the dense tensors that start no later
    for name in sorted(memory, key=lambda name: (memory[name].address, name not in dense)):
        tensor = memory[name]
        if name in dense:
            end = max(end, tensor.address + tensor.extent)
        if tensor.address + tensor.extent <= end or _view_key(tensor) in views:
            yield name


def _view_key(tensor: Tensor) -> object:
    """Returns a key that is equal for tied tensors."""
    return tensor.address, tensor.dtype, tensor.shape, tensor.strides


def check_keys(what: str, missing: Collection[str], unexpected: Collection[str]) -> None:
    lines = [
        f"\n    {kind} key(s) in state_dict: " + ", ".join(map(repr, sorted(names)))
        for kind, names in (("Missing", missing), ("Unexpected", unexpected))
        if names
    ]
    if lines:
        raise RuntimeError(f"Error(s) in loading state_dict for {what}:" + "".join(lines))


def _target(file: Checkpoint, name: str, tensor: torch.Tensor, request: Request) -> _Target:
    """Raises if the tensor cannot be loaded into."""
    dtype = convert.FROM_TORCH[tensor.dtype] if _is_accessible(tensor) else None
    dense = dtype is not None and tensor.is_contiguous()
    if not dense:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name!r} is {type(tensor).__name__}, not a tensor")
        if tensor.is_meta:
            raise RuntimeError(f"{name!r} is on the meta device; call to_empty() first")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise RuntimeError(
                f"{name!r} is sparse or nested, and only a dense tensor is loaded into"
            )
        strides = zip(tensor.shape, tensor.stride(), strict=True)
        if tensor.numel() and any(size > 1 and not stride for size, stride in strides):
            raise RuntimeError(
                f"{name!r} is expanded, so its elements share memory; clone() it first"
            )
    stored_shape, shape = request.shapes()
    if tensor.shape != shape:
        if shape != (1,) or tensor.ndim:  # load_state_dict() allows this one
            stored = request.entry.name
            what = "" if stored == name else f" for {stored!r}"
            what += "" if shape == request.entry.shape or request.part.dim is None else " as sliced"
            raise RuntimeError(
                f"size mismatch for {name!r}: it is {list(tensor.shape)}, "
                f"and {file.path} has {list(shape)}{what}"
            )
        tensor = tensor.detach().view(1)
    memory = (tensor, tensor.data_ptr(), dtype, stored_shape) if dtype and dense else None
    return _Target(name, tensor, request, dtype, memory)


def _span(target: _Target) -> tuple[int, int]:
    tensor = target.tensor
    if target.memory:
        address, nbytes, storage = target.memory[1], tensor.nbytes, tensor.untyped_storage()
        if address and address + nbytes <= storage.data_ptr() + storage.nbytes():
            return address, nbytes
    return convert.from_torch(tensor).span  # it raises if the storage has been shrunk


def _indexed(request: Request, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if request.rest is None else tensor[request.rest]


def _check_ties(file: Checkpoint, first: _Target, second: _Target, options: Options) -> None:
    def data_of(request: Request) -> object:
        entry = request.entry
        return entry.source, entry.offset, entry.strides, request.part[1:], request.rest

    def values_of(request: Request) -> torch.Tensor:
        return _indexed(request, read(file, [request.part], options)[request.part.name])

    if data_of(first.request) == data_of(second.request):
        return
    a, b = values_of(first.request), values_of(second.request)
    as_bytes = (each.contiguous().view(-1).view(torch.uint8) for each in (a, b))
    if a.dtype != b.dtype or not torch.equal(*as_bytes):
        raise RuntimeError(
            f"{first.name!r} and {second.name!r} are tied, but differ in {file.path}"
        )


def _is_direct(target: _Target, options: Options) -> bool:
    entry = target.request.entry
    if not target.memory or entry.strides is not None or target.request.rest is not None:
        return False
    if options.backend == "mmap" and target.tensor.is_cpu:
        return False
    return target.dtype is entry.dtype or {target.dtype, entry.dtype} <= _EXACT_CASTS


def _divide(
    file: Checkpoint, targets: Sequence[_Target], options: Options
) -> tuple[list[_Target], list[_Target]]:
    """Returns the targets that gmm writes, and those that PyTorch copies into, in that order."""
    spans = {at: _span(each) for at, each in enumerate(targets) if each.dtype}
    direct, copied = [], []
    for group in overlapping(spans):
        if len(group) > 1:
            views: dict[object, int] = {}
            for at in sorted(group, reverse=True):
                if (tied := views.setdefault(convert.view_key(targets[at].tensor), at)) != at:
                    _check_ties(file, targets[at], targets[tied], options)
            group = list(views.values())
        if len(group) > 1 or not _is_direct(targets[group[0]], options):
            copied += group
        elif spans[group[0]][1]:
            direct.append(targets[group[0]])
    # A subclass may refuse the copy, so those come first. Of two that overlap, the last wins.
    subclasses = [each for each in targets if not each.dtype]
    return direct, subclasses + [targets[at] for at in sorted(copied)]


def _may_overflow(to: DType | None, stored: DType) -> bool:
    return to in CASTABLE[: CASTABLE.index(_FITS_IN.get(stored, DType.BF16))]


def _check_data(
    file: Checkpoint,
    loads: Iterable[tuple[Request, DType | None]],
    options: Options,
    then: Iterable[_Target] = (),
) -> None:
    """Reads what has checksums to verify, or a cast that may overflow, and nothing else.

    `then` is what the caller goes on to load, for the total of the progress.
    """
    groups: dict[DType | None, dict[Part, None]] = defaultdict(dict)
    for request, dtype in loads:
        if dtype is not request.entry.dtype and _may_overflow(dtype, request.entry.dtype):
            groups[dtype][source_of(request)] = None
        elif request.entry.checksums and options.verify:
            groups[None][source_of(request)] = None
    if options.meter:
        reads = [*chain(*groups.values()), *(source_of(each.request) for each in then)]
        options.meter.expect(sum(nbytes_of(file, part) for part in reads))
    for dtype, parts in groups.items():
        verify_parts(file, list(parts), replace(options, dtype=dtype))


def check_casts(file: Checkpoint, tensors: Tensors) -> None:
    """Raises on overflow in casts that PyTorch will make, since it would not report any."""
    loads = [
        (request_for(file.entries[name], None), tensor.dtype)
        for name, tensor in memory_of(tensors).items()
        if name in file.entries
    ]
    _check_data(file, loads, Options(verify=False))


def _copy(file: Checkpoint, targets: Sequence[_Target], options: Options) -> None:
    """Streams the parts through host memory. One that repeats in a row is read once."""
    runs: list[list[_Target]] = []
    for target in targets:
        if runs and runs[-1][0].request.part == target.request.part:
            runs[-1].append(target)
        else:
            runs.append([target])
    # A batch finds its tensors by name, so a name that comes again needs another pass.
    passes: list[dict[str, list[_Target]]] = [{}]
    for run in runs:
        if run[0].request.part.name in passes[-1]:
            passes.append({})
        passes[-1][run[0].request.part.name] = run
    for by_name in filter(None, passes):
        parts = [run[0].request.part for run in by_name.values()]
        with closing(load_batches(file, parts, options, codes=_CODES)) as batches:
            for tensors in map(_wrap, batches):
                for name in list(tensors):
                    source = tensors.pop(name)
                    for target in by_name[name]:
                        copy_into(target.tensor, _indexed(target.request, source))
                        if options.meter:
                            options.meter.advance(nbytes_of(file, source_of(target.request)))


def _write(file: Checkpoint, targets: Iterable[_Target], options: Options) -> None:
    by_gpu: dict[int, list[_Target]] = defaultdict(list)
    for target in targets:
        by_gpu[target.tensor.get_device()].append(target)
    for same in by_gpu.values():
        device, parts = same[0].tensor.device, [each.request.part for each in same]
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        memory = [each.memory for each in same if each.memory]
        load_dense(file, parts, memory, options, convert.context_for(device))


def _overwrite(
    file: Checkpoint, targets: Sequence[_Target], options: Options, verify_first: bool
) -> None:
    _access.check(((each.request.part.name, each.tensor) for each in targets), c.Access.WRITE)
    direct, copied = _divide(file, targets, options)
    # PyTorch would not report an overflow, so its casts are checked in any case.
    checked = copied + direct if verify_first else copied
    loads = [(each.request, each.dtype) for each in checked]
    checks = options if verify_first else replace(options, verify=False)
    _check_data(file, loads, checks, then=chain(copied, direct))
    try:
        with _streams.synchronous([each.tensor for each in copied]):
            _copy(file, copied, options)
        _write(file, direct, options)
    finally:
        for tensor in (each.tensor for each in targets):
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)


def load_by_name(
    file: Checkpoint,
    tensors: Tensors,
    strict_for: str | None,
    options: Options,
    verify_first: bool,
    *,
    slices: ByName[Index] = None,
    stored_names: ByName[str] = None,
) -> tuple[list[str], list[str]]:
    """Loads in place, and returns the missing names and the unexpected ones."""
    if options.verify:
        file.check_header()
    slice_of = lookup("slices", slices, tensors, "the tensors to load into")
    name_of = lookup("stored_names", stored_names, tensors, "the tensors to load into")
    entries, found = file.entries, {}
    for name in tensors:
        stored = name_of(name)
        if stored is not None and not isinstance(stored, str):
            raise TypeError(f"stored_names gives {stored!r} for {name!r}, and not a string")
        if entry := entries.get(name if stored is None else stored):
            found[name] = entry
    missing = sorted(tensors.keys() - found.keys())
    if missing:
        missing = sorted({*missing} - {*covered(tensors, found)})
    unexpected = sorted(entries.keys() - {entry.name for entry in found.values()})
    if strict_for:
        check_keys(strict_for, missing, unexpected)
    targets = [
        _target(file, name, tensors[name], request_for(entry, slice_of(name)))
        for name, entry in found.items()
    ]
    _overwrite(file, targets, options, verify_first)
    return missing, unexpected


def load_into(
    tensors: Tensors,
    filename: Source,
    strict: bool = True,
    *,
    variant: str | None = None,
    slices: ByName[Index] = None,
    stored_names: ByName[str] = None,
    backend: str = "pread",
    verify: bool = True,
    verify_first: bool = True,
    buffered: bool = False,
    direct: bool = False,
    progress: Progress = False,
) -> tuple[list[str], list[str]]:
    """Overwrites tensors in place, and returns the missing names and the unexpected ones.

    It casts to their dtypes, and a value that overflows is an error. Addresses do not change, and
    `_version` is incremented. Names, shapes, ties and checksums are checked before the first write.
    For that a file with checksums is read twice, unless `verify_first` is False. Ctrl-C or an I/O
    error can still leave the tensors partly overwritten.

    For a name in `tensors`, `stored_names` gives the checkpoint's name, and `slices` the index of
    the stored tensor to load. Each is a mapping or a function, where None or an absent key means
    the same name, or all. A key that is not in `tensors` is an error. The missing names are those
    of `tensors`, and the unexpected ones the checkpoint's.

    An index has slices with positive steps, integers and at most one `...`. gmm reads the range of
    the dimension that it narrows most, rounded to chunks of 256 KiB if there are checksums to
    verify, with the gaps between short rows. A cast covers all of that range, so a value that a
    step or another dimension leaves out can overflow. `backend="mmap"` copies into CPU tensors from
    a mapping, which skips those gaps.

    A contiguous tensor is read into directly. A strided view, or an index that narrows several
    dimensions or has a step, goes through host memory, at most 256 MiB or one tensor ahead of the
    copies. A tensor also goes through a copy if it partly overlaps another, or needs a cast beyond
    F32, F16 and BF16.

    The other keywords are as for load_file().
    """
    options = Options(verify=verify, buffered=buffered, direct=direct, backend=backend)
    what = "the tensors" if strict else None
    with Checkpoint(filename, variant) as file, metered(progress, "Loading", filename) as meter:
        options = replace(options, meter=meter)
        return load_by_name(
            file, tensors, what, options, verify_first, slices=slices, stored_names=stored_names
        )
