# SPDX-License-Identifier: GPL-2.0
"""Casts, against ml_dtypes and against PyTorch's recorded results. NaNs may differ in bits."""

import json

import numpy as np
import pytest
import reference
from programs import runner
from reference import FLOATS

SMALL = {
    "BOOL": np.uint8,
    "U8": np.uint8,
    "I8": np.int8,
    "U16": np.uint16,
    "I16": np.int16,
    **{name: FLOATS[name] for name in ("F16", "BF16", "F8_E4M3", "F8_E5M2")},
}
RECORDED = {
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


@pytest.fixture
def cast(device, tmp_path):
    run = runner("tests/cast/cast_file", device)

    def cast(arrays, to, saturate=False):
        """Takes and returns {the source's dtype: array}."""
        tensors = {dtype: (dtype, [len(x)], x.tobytes()) for dtype, x in arrays.items()}
        source = reference.write(tmp_path / "in", tensors)
        run(source, tmp_path / "out", to, *["saturate"] * saturate)
        results = reference.read(tmp_path / "out")
        return {dtype: np.frombuffer(results[dtype][2], FLOATS[to]) for dtype in arrays}

    return cast


def unsigned(dtype):
    return np.dtype(f"u{np.dtype(dtype).itemsize}")


def from_hex(words, dtype):
    return np.array([int(word, 16) for word in words], unsigned(dtype)).view(dtype)


def assert_same(got, want, what):
    with np.errstate(invalid="ignore"):
        nan = np.isnan(want)
        np.testing.assert_array_equal(np.isnan(got), nan, what)
    bits = unsigned(want.dtype)
    np.testing.assert_array_equal(got.view(bits)[~nan], want.view(bits)[~nan], what)


@pytest.mark.parametrize(("to", "saturate"), [*((to, False) for to in FLOATS), ("F8_E4M3", True)])
def test_every_8_and_16_bit_input(cast, to, saturate):
    inputs = {
        name: np.arange(256 ** np.dtype(dtype).itemsize).astype(unsigned(dtype)).view(dtype)
        for name, dtype in SMALL.items()
    }
    for name, got in cast(inputs, to, saturate).items():
        with np.errstate(all="ignore"):
            # Every one of them is exact as an F32.
            x = (inputs[name] != 0 if name == "BOOL" else inputs[name]).astype(np.float32)
            want = (np.clip(x, -448, 448) if saturate else x).astype(FLOATS[to])
        assert_same(got, want, f"from {name}")


def recorded(data, version, dtype):
    path = data / f"dtypes/cast_vectors_torch{version}.json"
    return json.loads(path.read_text())["formats"][RECORDED[dtype]]


@pytest.mark.parametrize("to", RECORDED)
@pytest.mark.parametrize(("version", "saturates"), [("2.7", False), ("2.13", True)])
def test_the_recorded_vectors(cast, data, version, saturates, to):
    source, long, single, ml_dtypes = zip(*recorded(data, version, to)["rows"], strict=True)
    inputs = {"F32": from_hex(source, np.float32)}
    got = cast(inputs, to, saturates and to == "F8_E4M3")["F32"]
    assert_same(got, from_hex(long, FLOATS[to]), "torch, in a long tensor")
    assert_same(got, from_hex(single, FLOATS[to]), "torch, alone")
    if None not in ml_dtypes:
        assert_same(cast(inputs, to)["F32"], from_hex(ml_dtypes, FLOATS[to]), "ml_dtypes")


@pytest.mark.parametrize("source", ["F8_E4M3", "F8_E5M2"])
@pytest.mark.parametrize("version", ["2.7", "2.13"])
def test_the_recorded_widenings(cast, data, version, source):
    want = from_hex(recorded(data, version, source)["widen_all_256"], np.float32)
    assert_same(cast({source: np.arange(256, dtype=np.uint8)}, "F32")[source], want, "torch")
