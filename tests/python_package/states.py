# SPDX-License-Identifier: GPL-2.0
"""The ways to save a state, and a comparison of states."""

import warnings
from argparse import Namespace
from collections import deque
from functools import partial

import numpy as np
import torch

import libgmm

SAVERS = {
    "libgmm": partial(libgmm.save, durable=False),
    "zip": torch.save,
    "protocol 5": partial(torch.save, pickle_protocol=5),
    "legacy": partial(torch.save, _use_new_zipfile_serialization=False),
}


def torch_load(path, **arguments):
    """PyTorch's own load, for files that a test has written."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(path, weights_only=False, **arguments)


def _tensor(tensor):
    kind = tensor.dtype, tensor.device, tensor.layout, tensor.requires_grad
    if tensor.is_nested:
        return kind, [describe(each) for each in tensor.unbind()]
    if tensor.is_meta:
        values = tensor.stride()
    elif tensor.is_quantized:
        values = tensor.qscheme(), tensor.int_repr().tolist(), tensor.dequantize().tolist()
    elif tensor.layout != torch.strided:
        values = tensor._nnz(), tensor.detach().to_dense().tolist()
    else:
        flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
        values = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()
    return kind, tensor.shape, values, describe(vars(tensor))


def describe(value):
    """Returns something that is equal for equal values of equal types."""
    if isinstance(value, torch.Tensor):
        return type(value), _tensor(value)
    if torch.is_storage(value):
        return value.untyped().tolist()
    if isinstance(value, dict):
        extras = getattr(value, "default_factory", None), getattr(value, "__dict__", None)
        return type(value), extras, [(describe(k), describe(v)) for k, v in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), list(map(describe, value))
    if isinstance(value, Namespace):
        return type(value), describe(vars(value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    return type(value), repr(value)
