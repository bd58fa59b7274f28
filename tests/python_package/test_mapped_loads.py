# SPDX-License-Identifier: GPL-2.0
# ruff: noqa: SIM118
"""backend="mmap" and shared= give copy-on-write tensors, and the default a private copy."""

import json
import os

import libgmm.numpy
import libgmm.torch
import numpy as np
import pytest
import torch
from libgmm.torch import ids, load_file, save_file
from reading import is_mapped, reads
from samples import damage
from sparse import zeroes

import libgmm

WHOLE = torch.arange(4096.0).reshape(64, 64)


@pytest.fixture
def path(tmp_path):
    save_file({"w": WHOLE}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def load_whole(path, framework, **options):
    module = libgmm.torch if framework == "pt" else libgmm.numpy
    return module.load_file(path, **options)["w"]


CALLS = {
    "load_file": load_whole,
    "get_tensor": lambda *args, **options: libgmm.safe_open(*args, **options).get_tensor("w"),
    "get_tensors": lambda *args, **options: libgmm.safe_open(*args, **options).get_tensors()["w"],
    "get_slice": lambda *args, **options: libgmm.safe_open(*args, **options).get_slice("w")[:],
}
calls = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
frameworks = pytest.mark.parametrize("framework", ["pt", "np"])


def overwrite_last_value(path):
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    os.utime(path, (1, 1))


@calls
@frameworks
def test_a_mapped_tensor_is_verified_and_copy_on_write(path, framework, call):
    saved, tensor = path.read_bytes(), call(path, framework, backend="mmap")
    assert is_mapped(tensor, path) and tensor.tolist() == WHOLE.tolist()
    tensor[:] = 0
    assert path.read_bytes() == saved and call(path, framework, backend="mmap")[1, 0] == 64
    damage(path)
    with pytest.raises(libgmm.FormatError, match="checksum"):
        call(path, framework, backend="mmap")


@calls
@frameworks
def test_the_default_is_a_private_copy(path, framework, call):
    tensor = call(path, framework)
    overwrite_last_value(path)
    os.truncate(path, 0)
    assert not is_mapped(tensor, path) and tensor.tolist() == WHOLE.tolist()


@frameworks
def test_a_view_is_not_copied(path, framework):
    part = libgmm.safe_open(path, framework, backend="mmap").get_slice("w")
    for index in np.s_[8:16], np.s_[:, 8:16], np.s_[3, ::2], np.s_[None, 1::3, ..., 5:9]:
        view = part[index]
        assert is_mapped(view, path) and view.tolist() == WHOLE[index].tolist()
    assert not is_mapped(part[[1, 2]], path)


def test_a_file_without_checksums_is_not_read(path):
    zeroes(path, [1 << 20] * 100)
    with libgmm.safe_open(path, "pt", backend="mmap") as file, reads() as count:
        tensors = [file.get_tensor(name) for name in file.keys()]
    with open("/proc/self/smaps") as smaps:
        blocks = smaps.read().split(f"{path}\n")[1:]
    assert blocks and all(block.partition("Rss:")[2].split()[0] == "0" for block in blocks)
    assert count.bytes < 1 << 20 and len(tensors) == 100


@calls
def test_the_id_of_a_mapped_tensor_dies_with_a_change_of_the_file(path, call):
    mapped, copied = call(path, "pt", backend="mmap"), call(path, "pt")
    of_mapped, of_copied = ids.id_of(mapped), ids.id_of(copied)
    assert ids.alive(of_mapped)
    overwrite_last_value(path)
    assert not ids.alive(of_mapped) and ids.alive(of_copied)


def test_a_save_over_the_file_changes_nothing(path):
    mapped = load_file(path, backend="mmap")["w"]
    id = ids.id_of(mapped)
    save_file({"w": -WHOLE}, path)
    assert ids.alive(id) and mapped.equal(WHOLE)


def test_many_tensors_in_order_need_few_mappings(path, python):
    zeroes(path, [8] * 100_000)
    python("""
        import libgmm

        with libgmm.safe_open("model.safetensors", "np", backend="mmap") as file:
            kept = [file.get_tensor(name) for name in file.keys()]
        assert 0 < open("/proc/self/maps").read().count("model.safetensors") < 100
    """)


def test_tensors_are_copied_when_mappings_run_short(path, python):
    zeroes(path, [8] * 5000)
    python("""
        import libgmm
        from libgmm import _map_count

        assert _map_count._limit() > 1000
        _map_count._limit = lambda: 3000
        with libgmm.safe_open("model.safetensors", "np", backend="mmap") as file:
            kept = [file.get_tensor(name) for name in reversed(file.offset_keys())]
            assert 1000 < len(open("/proc/self/maps").readlines()) < 2500
            del kept
            for _ in range(512):
                file.get_tensor("0")
            kept = file.get_tensor("0"), open("/proc/self/maps").read()
        assert "model.safetensors" in kept[1]
    """)


@calls
@frameworks
def test_shared_tensors_map_the_cache(path, framework, call):
    tensor = call(path, framework, shared="require")
    assert is_mapped(tensor, os.environ["GMM_SHARED_DIR"])
    tensor[:] = 0
    assert call(path, framework, shared=True).tolist() == WHOLE.tolist()


def test_safe_open_without_the_shared_cache(path, monkeypatch):
    monkeypatch.setenv("GMM_SHARED_BUDGET", "1")
    with pytest.warns(RuntimeWarning, match="without the shared cache") as caught:
        assert libgmm.safe_open(path, "pt", shared=True).get_tensor("w").equal(WHOLE)
    assert caught[0].filename == __file__
    with pytest.raises(libgmm.Error):
        libgmm.safe_open(path, "pt", shared="require")
    with pytest.raises(ValueError, match="shared is"):
        libgmm.safe_open(path, "pt", shared="yes")


def test_tensors_that_are_not_aligned_are_copied_and_read_only_as_needed(path):
    size = 1 << 20
    entries = {
        f"{i:02}": {
            "dtype": "F32",
            "shape": [size // 4],
            "data_offsets": [i * size, (i + 1) * size],
        }
        for i in range(50)
    }
    header = json.dumps(entries).encode().ljust(8193)
    with path.open("wb") as file:
        file.truncate(file.write(len(header).to_bytes(8, "little") + header) + 50 * size)
    file = libgmm.safe_open(path, "pt", backend="mmap")
    with reads() as count, file:
        assert not any(is_mapped(file.get_tensor(name), path) for name in file.keys()[:6])
        assert all(file.get_slice(name)[:8].tolist() == [0] * 8 for name in file.keys())
    assert count.bytes < 30 * size
