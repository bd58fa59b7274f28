# SPDX-License-Identifier: GPL-2.0
"""Sparse checkpoints, and the resident memory that their loads take. This needs no framework."""

import itertools
import json
import os
import struct


def zeroes(path, sizes):
    """A sparse file of U8 tensors, which are named by their index."""
    starts = [0, *itertools.accumulate(sizes)]
    entries = {
        str(i): {"dtype": "U8", "shape": [size], "data_offsets": starts[i : i + 2]}
        for i, size in enumerate(sizes)
    }
    header = json.dumps(entries).encode()
    with open(path, "wb") as file:
        file.truncate(file.write(struct.pack("<Q", len(header)) + header) + starts[-1])


def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")
