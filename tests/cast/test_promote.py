# SPDX-License-Identifier: GPL-2.0
"""Promotion against PyTorch's recorded tables."""

import ctypes
import errno
import json

import pytest
from programs import TOP

# Not GMM_BUILD: Python cannot load a library that was built with ASan.
LIBRARY = TOP / "build/lib/libgmm.so"
NAMES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
HOST = 0


class Tensor(ctypes.Structure):
    _fields_ = (
        ("id", ctypes.c_uint64),
        ("offset", ctypes.c_uint64),
        ("dtype", ctypes.c_uint32),
        ("ndim", ctypes.c_uint32),
        ("shape_and_strides", ctypes.c_int64 * 16),
    )


class List(ctypes.Structure):
    _fields_ = (
        ("count", ctypes.c_size_t),
        ("tensors", ctypes.POINTER(Tensor)),
        ("names", ctypes.c_void_p),
    )


class Library:
    def __init__(self):
        self.c = ctypes.CDLL(LIBRARY)
        self.c.gmm_dtype_name.restype = ctypes.c_char_p
        ours = {self.c.gmm_dtype_name(code).decode(): code for code in range(1, 23)}
        self.codes = {theirs: ours[name] for theirs, name in NAMES.items()}
        self.gmm, self.stream, storage = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_uint64()
        assert self.c.gmm_open(None, ctypes.byref(self.gmm)) == 0
        assert self.c.gmm_stream_create(self.gmm, None, ctypes.byref(self.stream)) == 0
        assert self.c.gmm_alloc(self.gmm, ctypes.c_size_t(8), None, ctypes.byref(storage)) == 0
        self.id = storage.value

    def scalars(self, dtypes):
        """With an absent entry between any two."""
        tensors = (Tensor * (2 * len(dtypes)))()
        tensors[::2] = [Tensor(self.id, 0, self.codes[dtype]) for dtype in dtypes]
        return ctypes.pointer(List(len(tensors), tensors))

    def promote(self, tensors):
        code = ctypes.c_uint32()
        status = self.c.gmm_promote(tensors, ctypes.byref(code))
        assert status in (0, -errno.EOPNOTSUPP)
        return None if status else code.value

    def autocast(self, low, dtypes):
        """The result dtype of a promoting op: autocast's casts, then the ordinary rule."""
        tensors, code, cast = self.scalars(dtypes), ctypes.c_uint32(), ctypes.POINTER(List)()
        low = self.codes[low]
        assert self.c.gmm_autocast_dtype(self.gmm, tensors, HOST, low, ctypes.byref(code)) == 0
        assert self.c.gmm_autocast(self.stream, tensors, HOST, code, None, ctypes.byref(cast)) == 0
        result = self.promote(cast)
        self.c.gmm_list_release(cast)
        return result


@pytest.fixture
def library(monkeypatch):
    if not LIBRARY.exists():
        pytest.skip("there is no build without a sanitizer")
    monkeypatch.setenv("GMM_DEVICE", "host")
    library = Library()
    yield library
    library.c.gmm_close(library.gmm)


@pytest.fixture
def tables(data):
    return json.loads((data / "dtypes/promote_torch2.13.json").read_text())


def test_the_ordinary_rule(library, tables):
    """An error of PyTorch's, or a dtype that safetensors lacks, is a refusal."""
    for first in NAMES:
        for second in NAMES:
            expected = library.codes.get(tables["promote_types"][first][second])
            assert library.promote(library.scalars([first, second])) == expected, (first, second)


@pytest.mark.parametrize(("low", "other"), [("bfloat16", "float16"), ("float16", "bfloat16")])
def test_the_autocast_rule(library, tables, low, other):
    """Where PyTorch raises, the answer is its own with the other 16-bit type taken for f32."""
    recorded = tables["autocast_cpu"][low]
    cases = {tuple(key.split(",")): result for key, result in recorded["cat_triples"].items()}
    cases |= {(a, b): result for a, row in recorded["cat"].items() for b, result in row.items()}
    assert len(cases) == 216 + 36 and recorded["stack"] == recorded["cat"]

    for dtypes, result in cases.items():
        widened = tuple("float32" if dtype == other else dtype for dtype in dtypes)
        expected = cases[widened] if result == "error:prioritize" else result
        assert library.autocast(low, dtypes) == library.codes[expected], dtypes
