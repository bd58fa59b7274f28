# SPDX-License-Identifier: GPL-2.0
"""gmm cat of large views."""

from pathlib import Path

import numpy as np
import pytest
import reference
from gmm_keys import keys

VIEWS = {
    "transposed": lambda a: a.reshape(1500, 3000).T,
    "permuted": lambda a: a.reshape(3, 500, 3000).transpose(2, 0, 1)[5:, :, 1::2],
    "long rows": lambda a: a.reshape(-1, 2).T,
    "expanded": lambda a: np.broadcast_to(a[7:400_007], (9, 400_000)),
    "ordered": lambda a: a.reshape(1500, 3000)[:, ::2],
}


def bytes_read():
    """It includes the children that have been waited for."""
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_reads_its_base_about_once(gmm, tmp_path, kind):
    if not Path("/proc/self/io").exists():
        pytest.skip("the kernel does not count I/O")
    base = np.arange(4_500_000, dtype=np.uint32)
    view, tensors = VIEWS[kind](base), {"base": ("U32", [base.size], base.tobytes())}
    record = {
        "of": "base",
        "offset": int(view.flat[0]),
        "shape": view.shape,
        "strides": [stride // 4 for stride in view.strides],
    }
    path = reference.write(tmp_path / "a", tensors, keys(tensors, view=record))
    with open(tmp_path / "out", "wb") as out:
        before = bytes_read()
        gmm("cat", path, "view", stdout=out)
        assert bytes_read() - before < 2 * base.nbytes
    assert np.array_equal(np.fromfile(tmp_path / "out", np.uint32), view.ravel())
