# SPDX-License-Identifier: GPL-2.0
"""A model of 20 MiB, with large tensors and many small ones."""

import numpy as np

_random = np.random.default_rng(1)
TENSORS = {
    **{f"large.{i}": _random.random((1024, 1200 + i), np.float32) for i in range(4)},
    **{f"small.{i:03}": _random.random(200 + i, np.float32) for i in range(600)},
    "empty": np.zeros((0, 3), np.float32),
}
BYTES = sum(tensor.nbytes for tensor in TENSORS.values())


def check(loaded, expected=TENSORS):
    assert loaded.keys() == expected.keys()
    for name, tensor in expected.items():
        assert loaded[name].dtype == tensor.dtype and np.array_equal(loaded[name], tensor), name
