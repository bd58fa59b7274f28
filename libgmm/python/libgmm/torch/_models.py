# SPDX-License-Identifier: MIT
"""save_model() and load_model()."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.modules.batchnorm import _NormBase

from .. import _abi as c
from .. import _saving
from .._checkpoint import Checkpoint, Path
from .._loading import Options, Part
from .._open_state import open_state
from .._progress import Progress, metered
from .._saving import SaveOptions
from .._source import Source
from .._state_encoder import STRUCTURE, KeyPath, format_keys
from .._state_reader import Reader, Request, descend, key_path, read_at
from .._state_types import UnregisteredError
from . import _access, _streams
from ._convert import Device
from ._load_file import read
from ._load_into import Tensors, check_casts, check_keys, covered, load_by_name
from ._save_file import prepare_save

if TYPE_CHECKING:
    from typing_extensions import Unpack


def save_model(
    model: Module,
    filename: Path,
    metadata: Mapping[str, str] | None = None,
    force_contiguous: bool = True,
    **options: Unpack[SaveOptions],
) -> None:
    """Saves the model's state_dict(), as save_file() does.

    A tie is stored only under its first name, and other readers than gmm see only that one.
    """
    # A state-dict hook may compute its entries from these.
    _streams.wait_for([*model.parameters(), *model.buffers()])
    tensors = prepare_save(model.state_dict())
    _saving.save_file(tensors, filename, metadata, options, c.SaveFlags.TIES_ONCE)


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


class _Weights(NamedTuple):
    """A saved state dict."""

    file: Checkpoint | None
    entries: dict[str, str | None]  # each key's name in `file`, if it is a tensor there
    read: Callable[[], dict[str, Any]]


def _under_prefix(file: Checkpoint, where: KeyPath, request: Request) -> _Weights:
    prefix = "".join(f"{key}." for key in where)
    names = {name[len(prefix) :]: name for name in file.names if name.startswith(prefix)}
    if where and not names:
        raise KeyError(f"{file.path} has no tensor whose name starts with {prefix!r}")

    def load() -> dict[str, Any]:
        parts = list(map(Part, names.values())) if where else None
        loaded = read(file, parts, request.options, request.map_location)
        return {key: loaded[name] for key, name in names.items()}

    return _Weights(file, dict(names), load)


def _leaves(
    children_of: Callable[[Any], Any], node: Any, own: Collection[str], where: KeyPath = ()
) -> Iterator[tuple[KeyPath, Any]]:
    """Flattens nested dicts, except where the model has one as its extra state."""
    children = None if where and _joined(where) in own else children_of(node)
    if not isinstance(children, Mapping) or (where and not children):
        yield where, node
        return
    for key, child in children.items():
        yield from _leaves(children_of, child, own, (*where, key))


def _joined(where: KeyPath) -> str:
    return ".".join(map(str, where))


def _in_state(saved: Reader, where: KeyPath, own: Collection[str], request: Request) -> _Weights:
    def by_name(leaves: list[tuple[KeyPath, Any]]) -> dict[str, Any]:
        if leaves and not leaves[0][0]:
            raise TypeError(f"{saved.path}: {format_keys(where)} is not a state dict")
        named = OrderedDict((_joined(keys), leaf) for keys, leaf in leaves)
        if len(named) < len(leaves):
            raise ValueError(f"{saved.path}: two keys in {format_keys(where)} give the same name")
        return named

    def load() -> dict[str, Any]:
        value = read_at(saved, where)
        loaded: Any = by_name(list(_leaves(lambda each: each, value, own)))
        loaded._metadata = getattr(value, "_metadata", None)
        return loaded  # type: ignore[no-any-return]

    try:
        node, used = descend(saved, where)
    except KeyError:
        # A key may also be the start of longer ones, as "model" is of "model.weight".
        prefix = _joined(where) + "."
        if not (saved.file and any(name.startswith(prefix) for name in saved.file.names)):
            raise
        return _under_prefix(saved.file, where, request)
    if used < len(where) or not isinstance(saved.children(node), Mapping):
        try:
            loaded = load()
        except UnregisteredError:
            # The library names the tensors of a whole pickled module as its state dict does.
            if not saved.file or STRUCTURE in saved.file.names:
                raise
            return _under_prefix(saved.file, where, request)
        return _Weights(None, dict.fromkeys(loaded), lambda: loaded)
    nodes = by_name(list(_leaves(saved.children, node, own)))
    return _Weights(saved.file, {name: saved.entry_of(each) for name, each in nodes.items()}, load)


def _missing(state: Tensors, present: Collection[str]) -> list[str]:
    # Batch norms accept older files that do not have this buffer.
    absent = {
        name for name in state.keys() - present if name.split(".")[-1] != "num_batches_tracked"
    }
    return sorted(absent - {*covered(state, {*present})}) if absent else []


def load_model(
    model: Module,
    filename: Source,
    strict: bool = True,
    device: Device = "cpu",
    *,
    backend: str = "pread",
    key: Any = None,
    variant: str | None = None,
    verify: bool = True,
    verify_first: bool = True,
    buffered: bool = False,
    direct: bool = False,
    progress: Progress = False,
) -> tuple[list[str], list[str]]:
    """Loads into a model as load_into() does, and returns the missing and the unexpected names.

    It also takes a state dict that libgmm.save() or torch.save() wrote. `key` says where that is in
    a larger state, as for libgmm.load(), and no other tensor is read. In a file that has only
    tensors, `key="model"` selects the names that start with "model.".

    A model with state-dict hooks, extra state or loading code of its own gets load_state_dict() of
    a whole copy on `device`, and PyTorch's checks instead of gmm's. So does a state dict with
    sparse or quantised tensors.
    """
    options = Options(verify=verify, buffered=buffered, direct=direct, backend=backend)
    with metered(progress, "Loading", filename) as meter:
        request = Request(replace(options, meter=meter), map_location=device)
        return _load_model(model, filename, variant, key_path(key), request, strict, verify_first)


def _load_model(
    model: Module,
    filename: Source,
    variant: str | None,
    where: KeyPath,
    request: Request,
    strict: bool,
    verify_first: bool,
) -> tuple[list[str], list[str]]:
    what = type(model).__name__
    state = model.state_dict(keep_vars=True)
    with open_state(filename, variant, request) as saved:
        if isinstance(saved, Checkpoint):
            file, entries, load = _under_prefix(saved, where, request)
        else:
            file, entries, load = _in_state(saved, where, state, request)
        present = [name for name in state if name in entries]
        found = {name: entry for name in present if (entry := entries[name]) is not None}
        if _has_default_loading(model, state):
            missing, unexpected = _missing(state, present), sorted(entries.keys() - present)
            if strict:
                check_keys(what, missing, unexpected)
            if file and len(found) == len(present):
                tensors = {name: state[name] for name in found}
                load_by_name(file, tensors, None, request.options, verify_first, stored_names=found)
                return missing, unexpected
        _access.check(state.items(), c.Access.WRITE)
        if file:
            check_casts(file, {entry: state[name] for name, entry in found.items()})
        loaded = load()
    # The model's code may write tensors that its state dict omits, or has only copies of.
    touched = [*state.values(), *model.parameters(), *model.buffers(), *loaded.values()]
    with _streams.synchronous(touched):
        missing, unexpected = model.load_state_dict(loaded, strict=False)
    state = model.state_dict()
    missing = sorted(set(missing) - set(covered(state, state.keys() - missing)))
    if strict:
        check_keys(what, missing, unexpected)
    return missing, sorted(unexpected)
