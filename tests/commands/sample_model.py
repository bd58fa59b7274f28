# SPDX-License-Identifier: GPL-2.0
"""A small checkpoint, with one name that would steer a terminal."""

import os

import pytest
import reference

HOSTILE = "a\x1b[2J\n\x9b"


@pytest.fixture
def model(tmp_path):
    tensors = {
        "w": ("F32", [2, 3], bytes(range(24))),
        HOSTILE: ("U8", [], b"x"),
        "big": ("U8", [3_000_000], os.urandom(3_000_000)),
    }
    return reference.write(tmp_path / "model.safetensors", tensors, {"k": "v\0w"})
