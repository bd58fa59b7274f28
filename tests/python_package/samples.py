# SPDX-License-Identifier: GPL-2.0
"""Tensors and checks that several tests use."""

from pathlib import Path

import torch


def noise(dtype, *shape):
    """Random bits, so that every pattern must survive."""
    count = torch.Size(shape).numel() * dtype.itemsize
    bits = torch.randint(0, 2 if dtype == torch.bool else 256, (count,), dtype=torch.uint8)
    return bits.view(dtype).reshape(shape) if count else torch.empty(shape, dtype=dtype)


def bits(tensor):
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert bits(got[name]) == bits(tensor), name


def damage(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def shares(a, b):
    return a.untyped_storage()._cdata == b.untyped_storage()._cdata


def bytes_read():
    """What this process has read by system calls so far."""
    return int(Path("/proc/self/io").read_text().split()[1])
