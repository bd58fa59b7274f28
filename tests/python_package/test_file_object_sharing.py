# SPDX-License-Identifier: GPL-2.0
"""A file object that has several readers."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from libgmm.numpy import save_file

from libgmm import safe_open

TENSORS = {f"t{i}": np.full(1 << 16, i, np.int32) for i in range(64)}


class Yielding(io.BytesIO):
    def seek(self, *args):
        position = super().seek(*args)
        np.ones(1 << 16).sum()  # lets another thread in
        return position


@pytest.fixture
def path(tmp_path):
    save_file(TENSORS, tmp_path / "model", checksums=False)
    return tmp_path / "model"


@pytest.mark.parametrize("plain", [True, False])
def test_two_handles_on_one_object_read_their_own_bytes(path, plain):
    def wrong(handle):
        names = np.random.default_rng(id(handle)).choice([*TENSORS], 200)
        return sum((handle.get_tensor(name) != TENSORS[name]).any() for name in map(str, names))

    with path.open("rb") as file, ThreadPoolExecutor() as pool:
        source = file if plain else Yielding(file.read())
        handles = [source.seek(0) or safe_open(source, "np") for _ in range(2)]
        assert [*pool.map(wrong, handles)] == [0, 0]


def test_forked_children_do_not_share_a_position(path, python):
    python(
        """
        import os, random, sys
        from libgmm import safe_open

        handle = safe_open(open(sys.argv[1], "rb"), "np")
        for child in range(3):
            if not os.fork():
                wanted = random.choices(range(64), k=400)
                os._exit(any((handle.get_tensor(f"t{i}") != i).any() for i in wanted))
        assert [os.wait()[1] for _ in range(3)] == [0] * 3
        """,
        path,
    )
