# SPDX-License-Identifier: MIT
"""The replacements for safetensors.serialize and safetensors.serialize_file."""

import math
import os
from collections.abc import Mapping
from typing import Any

from .. import _abi as c
from .. import _saving
from .._checkpoint import Path
from .._dtypes import DType
from .._errors import Error
from .._storage import Storage
from .._tensor import Tensor, dense_strides
from . import switch

Metadata = Mapping[str, str] | None


def _without_own_keys(metadata: Metadata) -> Metadata:
    """A caller that has read them with another tool would pass on another file's checksums."""
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata is {type(metadata).__name__}, where a dict is needed")
    return metadata and {key: metadata[key] for key in metadata if key not in switch.OWN_KEYS}


def _needs_reference(specs: Mapping[str, Any], metadata: Metadata) -> bool:
    """Returns whether gmm has no way to write this. The reference also reports wrong types."""
    pairs, spec_type = metadata or {}, switch.reference().TensorSpec
    return not (
        isinstance(specs, dict)
        and all(isinstance(s, spec_type) and len(s.shape) <= c.MAX_DIMS for s in specs.values())
        and all(isinstance(s, str) and "\0" not in s for s in [*specs, *pairs, *pairs.values()])
        and not any(key.startswith("gmm.") for key in pairs)
    )


def _tensor(name: str, spec: Any) -> Tensor:
    dtype, shape = DType[spec.dtype], tuple(spec.shape)
    if math.prod(shape) * dtype.bits != 8 * spec.data_len:
        what = f"{dtype.name} of shape {list(shape)}"
        raise switch.refusal(f"{name!r} has {spec.data_len} bytes, which do not fit {what}")
    return Tensor(
        Storage.foreign(spec, spec.data_ptr, spec.data_len), dtype, shape, dense_strides(shape)
    )


def _tensors(specs: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: _tensor(name, spec) for name, spec in specs.items()}


def serialize(tensor_dict: Mapping[str, Any], metadata: Metadata = None) -> Any:
    """safetensors.serialize through gmm: the bytes of a file, from a TensorSpec for each name."""
    settings = switch.settings
    metadata = _without_own_keys(metadata) if settings else metadata
    if settings is None or _needs_reference(tensor_dict, metadata):
        return switch.reference().serialize(tensor_dict, metadata)
    try:
        return _saving.save_bytes(_tensors(tensor_dict), metadata)
    except Error as failure:
        raise switch.refusal(failure) from failure


def serialize_file(
    tensor_dict: Mapping[str, Any], filename: Path, metadata: Metadata = None
) -> None:
    """safetensors.serialize_file through gmm. It replaces that one file, atomically."""
    settings = switch.settings
    metadata = _without_own_keys(metadata) if settings else metadata
    if settings is None or _needs_reference(tensor_dict, metadata):
        switch.reference().serialize_file(tensor_dict, filename, metadata)
        return
    path = os.fsdecode(filename).replace("://", ":/")  # the same path, and never a URL
    # gmm would replace the model in the directory.
    if path.endswith("/") or os.path.isdir(path):
        raise switch.refusal(f"{path}: this is a directory; name a file in it")
    options = _saving.SaveOptions(checksums=settings.checksums, durable=settings.durable)
    try:
        _saving.save_file(_tensors(tensor_dict), path, metadata, options)
    except Error as failure:
        raise switch.refusal(failure) from failure
