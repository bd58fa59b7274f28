# SPDX-License-Identifier: GPL-2.0
"""How much memory is released when loaded tensors are dropped, and how long that takes."""

import os
import random
import time

import numpy as np
import pytest
from libgmm.torch import load_file
from sparse import resident, zeroes

import libgmm

MIB = 1 << 20

# The sizes of a load of about 400 MB, of which the smallest tensors are kept.
LOADS = {
    "one after small ones": [MIB] * 400 + [16],
    "one after each weight": [MIB, 16] * 400,
    "one among tiny ones": [40_000] * 5000 + [16] + [40_000] * 5000,
    "one among large ones": [*[13_000_001] * 15, 5_000_001, *[13_000_001] * 15],
}


@pytest.mark.parametrize("sizes", LOADS.values(), ids=LOADS)
@pytest.mark.parametrize("shuffled", [False, True], ids=["in order", "shuffled"])
def test_kept_tensors_hold_only_their_own_pages(tmp_path, sizes, shuffled):
    zeroes(tmp_path / "large", sizes)
    tensors, smallest = list(load_file(tmp_path / "large").values()), min(sizes)
    kept = [tensor.fill_(1) for tensor in tensors if len(tensor) == smallest]
    if shuffled:
        random.Random(0).shuffle(tensors)
    before = resident()
    del tensors
    assert before - resident() > sum(sizes) - 32 * MIB
    assert kept and all(tensor.all() for tensor in kept)


def test_a_whole_load_is_released(tmp_path):
    zeroes(tmp_path / "large", [133_333] * 3000)
    tensors, before = load_file(tmp_path / "large"), resident()
    del tensors
    assert before - resident() > 250_000_000


def vm_flags(address):
    inside = False
    with open("/proc/self/smaps") as file:
        for first, *rest in map(str.split, file):
            if "-" in first:
                start, end = (int(each, 16) for each in first.split("-"))
                inside = start <= address < end
            elif inside and first == "VmFlags:":
                return rest


def test_khugepaged_is_kept_from_the_holes_until_a_load_fills_them(tmp_path):
    if not os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        pytest.skip("the kernel has no transparent huge pages")
    zeroes(tmp_path / "large", [16] + [MIB] * 300)
    zeroes(tmp_path / "next", [MIB] * 20)
    with libgmm.Context() as context:
        kept = libgmm.load_tensors(tmp_path / "large", context)["0"]
        assert "nh" in vm_flags(kept.address)
        tensors = libgmm.load_tensors(tmp_path / "next", context)
    assert abs(tensors["10"].address - kept.address) < 300 * MIB
    assert "hg" in vm_flags(tensors["10"].address) and "nh" in vm_flags(kept.address)


@pytest.mark.parametrize("size", [256, 12_288], ids=["a small pool", "a pool that is purged"])
def test_dropping_out_of_order_takes_no_quadratic_time(tmp_path, size):
    def seconds(order):
        tensors = list(libgmm.load_tensors(tmp_path / "many", libgmm.Context()).values())
        tensors = [tensors[index] for index in order]
        start = time.thread_time()
        del tensors
        return time.thread_time() - start

    count = 40_000
    zeroes(tmp_path / "many", [size] * count)
    assert seconds(np.random.default_rng(0).permutation(count)) < 30 * seconds(range(count))
