# SPDX-License-Identifier: MIT
"""save_model() and load_model()."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch.nn import Module
from torch.nn.modules.batchnorm import _NormBase

from .. import _abi as c
from .. import _saving
from .._checkpoint import Checkpoint, Path
from .._loading import Options
from .._saving import SaveOptions
from .._source import Source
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
    """Saves the model's state_dict(), with any strides. A tie is stored under its first name."""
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


def load_model(
    model: Module,
    filename: Source,
    strict: bool = True,
    device: Device = "cpu",
    *,
    variant: str | None = None,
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
    with Checkpoint(filename, variant) as file:
        if _has_default_loading(model, state):
            # Batch norms accept older files that do not have this buffer.
            optional = [name for name in state if name.split(".")[-1] == "num_batches_tracked"]
            return load_by_name(
                file, state, what if strict else None, options, verify_first, optional=optional
            )
        _access.check(state.items(), c.Access.WRITE)
        check_casts(file, state)
        loaded = read(file, None, options, device)
    # The model's code may write tensors that its state dict omits, or has only copies of.
    touched = [*state.values(), *model.parameters(), *model.buffers(), *loaded.values()]
    with _streams.synchronous(touched):
        missing, unexpected = model.load_state_dict(loaded, strict=False)
    state = model.state_dict()
    missing = sorted(set(missing) - set(covered(state, state.keys() - missing)))
    if strict:
        check_keys(what, missing, unexpected)
    return missing, sorted(unexpected)
