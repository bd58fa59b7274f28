# SPDX-License-Identifier: MIT
"""save_model(), and the loads in place: load_model() and load_into()."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

import torch
from torch.nn import Module
from torch.nn.modules.batchnorm import _NormBase

from .. import _abi as c
from .. import _loading, _saving
from .._checkpoint import Checkpoint, Path
from .._dtypes import DType
from .._loading import Options, Part
from .._saving import SaveOptions
from .._tensor import Tensor, overlapping
from . import _convert as convert
from . import _streams
from ._convert import Device
from ._load_file import copy_into, read, write_into
from ._save_file import prepare_save

if TYPE_CHECKING:
    from typing_extensions import Unpack

Tensors = Mapping[str, torch.Tensor]

# Among these, gmm's casts give the same values as copy_().
_EXACT_CASTS = {DType.F32, DType.F16, DType.BF16}


def save_model(
    model: Module,
    filename: Path,
    metadata: Mapping[str, str] | None = None,
    force_contiguous: bool = True,
    **options: Unpack[SaveOptions],
) -> None:
    """Saves the model's state_dict(), with any strides. A tie is stored under its first name."""
    # A state-dict hook may compute its entries from these.
    _streams.wait_for([*model.parameters(), *model.buffers()])
    tensors = prepare_save(model.state_dict())
    _saving.save_file(tensors, filename, metadata, options, c.SaveFlags.TIES_ONCE)


def _is_accessible(tensor: object) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and convert.is_plain(tensor)
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.dtype in convert.FROM_TORCH
    )


def memory_of(tensors: Tensors) -> dict[str, Tensor]:
    return {name: convert.from_torch(t) for name, t in tensors.items() if _is_accessible(t)}


def _covered(tensors: Tensors, loaded: Collection[str]) -> Iterator[str]:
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


def _check_keys(what: str, missing: Collection[str], unexpected: Collection[str]) -> None:
    lines = [
        f"\n    {kind} key(s) in state_dict: " + ", ".join(map(repr, sorted(names)))
        for kind, names in (("Missing", missing), ("Unexpected", unexpected))
        if names
    ]
    if lines:
        raise RuntimeError(f"Error(s) in loading state_dict for {what}:" + "".join(lines))


def _target(file: Checkpoint, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor in the file's shape. Raises if it cannot be loaded into."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name!r} is {type(tensor).__name__}, not a tensor")
    if tensor.is_meta:
        raise RuntimeError(f"{name!r} is on the meta device; call to_empty() first")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise RuntimeError(f"{name!r} is sparse or nested, and only a dense tensor is loaded into")
    if tensor.numel() and any(n > 1 and not tensor.stride(d) for d, n in enumerate(tensor.shape)):
        raise RuntimeError(f"{name!r} is expanded, so its elements share memory; clone() it first")
    entry = file.entries[name]
    shape = convert.packed_shape(entry.shape) if entry.dtype == DType.F4 else entry.shape
    if shape == (1,) and not tensor.ndim:  # as load_state_dict() allows
        return tensor.detach().view(1)
    if tuple(tensor.shape) != shape:
        raise RuntimeError(
            f"size mismatch for {name!r}: it is {list(tensor.shape)}, "
            f"and {file.path} has {list(shape)}"
        )
    return tensor


def _check_ties(file: Checkpoint, first: str, second: str, options: Options) -> None:
    entries = file.entries[first], file.entries[second]
    if len({(each.source, each.offset, each.strides) for each in entries}) == 1:
        return
    a, b = read(file, [Part(first), Part(second)], options).values()
    if a.dtype != b.dtype or not torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (a, b))):
        raise RuntimeError(f"{first!r} and {second!r} are tied, but differ in {file.path}")


def _overwrite(file: Checkpoint, tensors: Tensors, options: Options, verify_first: bool) -> None:
    """Loads in place. What gmm cannot write directly is staged before any write, then copied."""
    tensors = {name: _target(file, name, tensor) for name, tensor in tensors.items()}
    memory, others = memory_of(tensors), dict(tensors)
    direct: dict[torch.device, dict[Part, torch.Tensor]] = defaultdict(dict)
    for first, *rest in overlapping({name: tensor.span for name, tensor in memory.items()}):
        views = {_view_key(memory[first]): first}
        for name in rest:
            if (tied := views.setdefault(_view_key(memory[name]), name)) != name:
                _check_ties(file, tied, name, options)
        if len(views) > 1:  # they are copied in their order, so that the last one wins
            continue
        for name in rest:
            del others[name]
        entry, dtypes = file.entries[first], {file.entries[first].dtype, memory[first].dtype}
        fits = len(dtypes) == 1 or dtypes <= _EXACT_CASTS
        if fits and entry.strides is None and tensors[first].is_contiguous():
            direct[tensors[first].device][Part(first)] = others.pop(first).detach()

    staged = read(file, [Part(name) for name in others], options)
    _loading.check_casts(file, {name: memory[name] for name in others if name in memory})
    if verify_first:
        names = [part.name for each in direct.values() for part in each]
        _loading.verify(file, names, options, memory)
    try:
        # A subclass may refuse the copy, so those come first.
        with _streams.synchronous(others.values()):
            for name in sorted(others, key=memory.__contains__):
                copy_into(others[name], staged[name])
        for device, targets in direct.items():
            write_into(file, targets, device, options)
    finally:
        for tensor in tensors.values():
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)


def _load_into(
    file: Checkpoint,
    tensors: Tensors,
    strict_for: str | None,
    options: Options,
    verify_first: bool,
    optional: Collection[str] = (),
) -> tuple[list[str], list[str]]:
    if options.verify:
        file.check_header()
    found = {name: tensor for name, tensor in tensors.items() if name in file.entries}
    missing = sorted(tensors.keys() - found.keys() - {*_covered(tensors, found), *optional})
    unexpected = sorted(file.entries.keys() - tensors.keys())
    if strict_for:
        _check_keys(strict_for, missing, unexpected)
    _overwrite(file, found, options, verify_first)
    return missing, unexpected


def load_into(
    tensors: Tensors,
    filename: Path,
    strict: bool = True,
    *,
    verify: bool = True,
    verify_first: bool = True,
    buffered: bool = False,
    direct: bool = False,
) -> tuple[list[str], list[str]]:
    """Overwrites tensors in place, and returns the missing names and the unexpected ones."""
    options = Options(verify=verify, buffered=buffered, direct=direct)
    with Checkpoint(filename) as file:
        return _load_into(file, tensors, "the tensors" if strict else None, options, verify_first)


def _has_default_loading(model: Module, state: Tensors) -> bool:
    """Returns whether load_state_dict() would only copy into the tensors of `state`."""
    own: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
    own.update(model.named_buffers(remove_duplicate=False))
    defaults = Module._load_from_state_dict, _NormBase._load_from_state_dict
    return (
        type(model).load_state_dict is Module.load_state_dict
        and all(own.get(name) is tensor for name, tensor in state.items())
        and not any(
            module._load_state_dict_pre_hooks
            or module._load_state_dict_post_hooks
            or module._state_dict_hooks
            or type(module)._load_from_state_dict not in defaults
            for module in model.modules()
        )
    )


def load_model(
    model: Module,
    filename: Path,
    strict: bool = True,
    device: Device = "cpu",
    *,
    backend: str = "pread",
    verify: bool = True,
    verify_first: bool = True,
    buffered: bool = False,
    direct: bool = False,
) -> tuple[list[str], list[str]]:
    """Loads into a model in place, and returns the missing names and the unexpected ones.

    A model with hooks or loading code of its own gets load_state_dict() of a copy on `device`.
    """
    options = Options(verify=verify, buffered=buffered, direct=direct, backend=backend)
    what = type(model).__name__
    state = model.state_dict(keep_vars=True)
    with Checkpoint(filename) as file:
        if _has_default_loading(model, state):
            # Batch norms accept older files that do not have this buffer.
            optional = [name for name in state if name.split(".")[-1] == "num_batches_tracked"]
            return _load_into(
                file, state, what if strict else None, options, verify_first, optional
            )
        _loading.check_casts(file, memory_of(state))
        loaded = read(file, None, options, device)
    # The model's code may write tensors that its state dict omits, or has only copies of.
    touched = [*state.values(), *model.parameters(), *model.buffers(), *loaded.values()]
    with _streams.synchronous(touched):
        missing, unexpected = model.load_state_dict(loaded, strict=False)
    state = model.state_dict()
    missing = sorted(set(missing) - set(_covered(state, state.keys() - missing)))
    if strict:
        _check_keys(what, missing, unexpected)
    return missing, sorted(unexpected)
