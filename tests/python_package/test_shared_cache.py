# SPDX-License-Identifier: GPL-2.0
"""The shared cache over files that change."""

import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from libgmm.numpy import load_file, save_file

import libgmm

ONES = {"a": np.ones(4)}


@pytest.fixture(params=["disk", "memory"])
def source(request, tmp_path, monkeypatch):
    monkeypatch.setenv("GMM_SHARED_DIR", str(tmp_path / "cache"))
    if request.param == "disk":
        yield tmp_path / "model.safetensors"
        return
    directory = tempfile.mkdtemp(dir="/dev/shm")
    yield Path(directory, "model.safetensors")
    shutil.rmtree(directory)


@pytest.mark.parametrize("shard_size", [None, 1])
def test_the_shared_cache_sees_stores_through_a_mapping(source, shard_size):
    tensors = {"a": np.zeros(4, "u1"), "z": np.zeros(5 << 20, "u1")}
    save_file(tensors, source.parent, checksums=False, shard_size=shard_size)
    last = max(source.parent.glob("*.safetensors"))

    def cached():
        return load_file(source.parent, shared="require")["z"][-1]

    # A page that is read first, then one that stays dirty, and last a file that was unmapped.
    assert cached() == 0
    mapping = np.memmap(last, "u1", "r+")
    for value in (1, 2, 3):
        assert mapping[-1] == value - 1
        mapping[-1] = value
        assert cached() == value
    mapping[-1] = 4
    del mapping
    assert cached() == 4

    [entry] = Path(os.environ["GMM_SHARED_DIR"]).iterdir()
    made = entry.stat().st_mtime_ns
    assert cached() == 4 and entry.stat().st_mtime_ns == made


@pytest.mark.filterwarnings("ignore:loaded without the shared cache")
def test_a_file_that_keeps_changing_is_loaded_without_the_cache(source):
    save_file(ONES, source)
    stop = threading.Event()

    def change():
        while not stop.is_set():
            os.chmod(source, 0o644)
            time.sleep(0.001)

    changer = threading.Thread(target=change)
    changer.start()
    try:
        assert all(load_file(source, shared=True)["a"].sum() == 4 for _ in range(5))
    finally:
        stop.set()
        changer.join()

    with source.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\1")
    with pytest.raises(libgmm.FormatError, match="checksum"):
        load_file(source, shared=True)
