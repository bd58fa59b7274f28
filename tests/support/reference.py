# SPDX-License-Identifier: GPL-2.0
"""Reads and writes safetensors files without libgmm."""

import json
import struct

import ml_dtypes
import numpy as np
import safetensors

FLOATS = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}


def read(path):
    """{name: (dtype, shape, bytes)}, by the safetensors package."""
    tensors = safetensors.deserialize(path.read_bytes())
    return {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in tensors}


def write(path, tensors, metadata=None):
    """For the dtypes that the package reads but has no array type to write."""
    header, payload = {"__metadata__": metadata}, b""
    for name, (dtype, shape, data) in tensors.items():
        span = [len(payload), len(payload) + len(data)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": span}
        payload += data
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + payload)
    return path


def write_zeroes(path, size):
    """One F64 tensor of that many bytes, which take no room on the disk."""
    tensor = {"dtype": "F64", "shape": [size // 8], "data_offsets": [0, size]}
    text = json.dumps({"zeroes": tensor}).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + size)
    return path


def check_demo_output(source, output):
    """The demo's cast and kernel, by ml_dtypes and numpy. NaNs need not have the same bits."""
    dtype, shape, data = source
    if dtype not in FLOATS:
        assert output == source
        return
    assert output[:2] == ("BF16", shape)
    with np.errstate(all="ignore"):
        x = np.frombuffer(data, FLOATS[dtype]).astype(np.float32)
        x = x.astype(ml_dtypes.bfloat16).astype(np.float32)
        want = np.where(x < 0, x * np.float32(0.125), x).view(np.uint32) >> 16
    got = np.frombuffer(output[2], np.uint16)
    nan = np.isnan(x)
    assert np.array_equal((got & 0x7FFF) > 0x7F80, nan)
    assert np.array_equal(got[~nan], want[~nan])
