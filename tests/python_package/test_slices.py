# SPDX-License-Identifier: GPL-2.0
"""get_slice() gives what indexing the whole tensor gives, and reads only what the index covers."""

import os
import random

import numpy as np
import pytest
import torch
from libgmm.torch import _framework, save_file
from reading import reads
from samples import assert_same, damage, noise

import libgmm
from libgmm import _index, _sparse_read

S = np.s_
KIB = 1 << 10


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def random_index(rng, shape, as_array):
    """Returns an index, which now and then is wrong."""
    items, dim, points = [], 0, rng.randrange(4)
    while dim < len(shape) and rng.random() < 0.85:
        size, kind = shape[dim], rng.randrange(14)
        numbers = [rng.randrange(-size, size) for _ in range(points)]
        used = 1
        if kind < 4:
            ends = [rng.choice([None, rng.randint(-size - 1, size + 1)]) for _ in range(2)]
            item = slice(*ends, rng.choice([None, None, 1, 2, 3, -1, -2]))
        elif kind < 6:
            item = rng.choice([int, int, np.int64, as_array])(rng.randint(-size, size))
        elif kind == 6:
            item = rng.choice([list, tuple, np.array, as_array])(numbers)
        elif kind == 7:
            item = as_array(np.array(numbers, "i4").reshape(-1, 1))
        elif kind in (8, 9):
            used = rng.randint(1, min(2, len(shape) - dim))
            mask = np.random.default_rng(rng.randrange(99)).random(shape[dim : dim + used]) < 0.3
            item = rng.choice([mask, as_array(mask), mask.tolist(), as_array(mask.astype("u1"))])
        elif kind == 10:
            item, used = rng.choice([None, None, True, False, as_array(True)]), 0
        elif kind == 11 and not any(each is ... for each in items):
            item, used = ..., rng.randint(0, len(shape) - dim)
        else:
            item = slice(None)
        items.append(item)
        dim += used
    return items[0] if len(items) == 1 and rng.random() < 0.5 else tuple(items)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("framework", ["pt", "np"])
@pytest.mark.parametrize(
    "way",
    [{}, {"backend": "mmap"}, {"dtype": "float64"}, {"shared": "require"}],
    ids=["copied", "mapped", "cast", "shared"],
)
def test_random_indices(path, monkeypatch, framework, way):
    # Without slack in the cover, a byte that it misses is a wrong zero.
    monkeypatch.setattr(_sparse_read, "_GAP", 0)
    monkeypatch.setattr(_index, "_BLOCK", 12)
    base = torch.arange(1.0, 841).reshape(4, 5, 6, 7)
    tensors = {"a": base, "tie": base, "view": base[1:, :, ::2].permute(3, 0, 2, 1)}
    tensors |= {"row": base[2, 3, 4].clone(), "scalar": torch.tensor(3.0)}
    save_file(tensors, path, keep_views=True, checksums=False)
    module = torch if framework == "pt" else np
    if "dtype" in way:
        way, tensors = {"dtype": module.float64}, {k: v.double() for k, v in tensors.items()}
    file, rng, valid = libgmm.safe_open(path, framework, **way), random.Random(1), 0
    for _ in range(int(os.environ.get("GMM_TEST_ROUNDS", 1000))):
        name = rng.choice(["a", "a", "view", *tensors])
        whole = tensors[name] if framework == "pt" else tensors[name].numpy()
        index = random_index(rng, whole.shape, torch.tensor if framework == "pt" else np.array)
        try:
            expected = whole[index]
        except (IndexError, ValueError, TypeError, RuntimeError):
            with pytest.raises((IndexError, ValueError, TypeError, RuntimeError)):
                file.get_slice(name)[index]
            continue
        got, valid = file.get_slice(name)[index], valid + 1
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), (name, index)
        assert got.tolist() == expected.tolist(), (name, index)
        got[...] = 0
    assert valid > 500


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "index",
    [S[np.uint8(3), 1], S[np.array(True), ..., 1], S[np.array(1, "u1"), ..., 1]],
    ids=["integer", "mask", "byte mask"],
)
def test_numpy_values_without_dimensions_index_as_in_pytorch(path, index):
    whole = torch.randn(4, 4, 2048)
    save_file({"w": whole}, path, checksums=False)
    assert libgmm.safe_open(path, "pt").get_slice("w")[index].equal(whole[index])


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist])
@pytest.mark.parametrize("rest", [(1,), (..., [3])], ids=str)
def test_what_follows_a_mask_indexes_as_in_this_release_of_pytorch(path, convert, rest):
    whole, mask = torch.randn(4, 4, 4, 2048), torch.eye(4, dtype=torch.bool)
    save_file({"w": whole}, path, checksums=False)
    index = convert(mask), *rest
    assert libgmm.safe_open(path, "pt").get_slice("w")[index].equal(whole[index])


ROWS = np.zeros(64, bool)
ROWS[[3, 40]] = True
DIAGONAL = np.eye(64, 16, dtype=bool)

# For a tensor of 64 x 16 x 4096 floats: the KiB to read without and with checksums.
COVERS = [
    (S[8:16, 2:4], 256, 2048),
    (S[::16], 1024, 1024),
    (S[5, 3], 16, 256),
    (S[5, 3, 7], 0, 256),
    (S[[1, 60, 1]], 512, 512),
    (S[ROWS], 512, 512),
    (S[DIAGONAL], 256, 4096),
    (S[[1, 60], [2, 9]], 32, 512),
    (S[None, 2:4, ..., :1024], 128, 512),
    (S[7, ..., ::2], 256, 256),
    (S[np.array([[0], [63]]), :, [5, 4000]], 64, 512),
    (S[3:3, ::2], 0, 0),
]


@pytest.mark.parametrize("framework", ["pt", "np"])
@pytest.mark.parametrize("checksums", [False, True])
def test_an_index_reads_only_its_cover(path, framework, checksums):
    whole = torch.randn(64, 16, 4096)
    save_file({"w": whole}, path, checksums=checksums)
    part = libgmm.safe_open(path, framework).get_slice("w")
    for index, *limits in COVERS:
        if index is DIAGONAL and framework == "pt" and _framework._MISCOUNTS_MASKS:
            continue
        expected = torch.as_tensor(whole.numpy()[index])
        part[index]  # imports what it needs
        with reads() as count:
            got = part[index]
        assert torch.as_tensor(got).equal(expected), index
        assert count.bytes <= (limits[checksums] + 2) * KIB, index


@pytest.mark.parametrize("backend", ["pread", "mmap"])
def test_damage_fails_the_indices_that_cover_it(path, backend):
    whole = torch.randn(8, 1 << 16)
    save_file({"w": whole}, path)
    damage(path, -4 * 256 * KIB)
    part = libgmm.safe_open(path, "pt", backend=backend).get_slice("w")
    for index in S[1::2], S[[0, 7]], S[5:, ::3]:
        assert part[index].equal(whole[index])
    for index in S[::2], S[[0, 4]], S[3:, ::3], S[4, 9], S[4]:
        with pytest.raises(libgmm.FormatError, match='"w"'):
            part[index]


def test_only_selected_values_can_overflow(path, device):
    save_file({"w": torch.tensor([[1.0, 1e5, 2.0], [3.0, 1e5, 4.0]]).bfloat16()}, path)
    part = libgmm.safe_open(path, "pt", device, dtype=torch.float16).get_slice("w")
    assert part[:, ::2].tolist() == [[1, 2], [3, 4]] and part[:, ::2].device.type == device
    with pytest.raises(libgmm.Error, match='model.safetensors.*"w".*overflows'):
        part[1, 1]
    clamped = libgmm.safe_open(path, "np", dtype="float16", saturate=True).get_slice("w")
    assert clamped[1, 1:].tolist() == [65504, 4]


def test_index_tensors_may_be_on_the_device(path, device):
    whole = torch.randn(6, 5)
    save_file({"w": whole}, path)
    part = libgmm.safe_open(path, "pt", device).get_slice("w")
    for index in torch.tensor([4, 1]), whole > 0:
        got = part[index.to(device)]
        assert got.device.type == device and got.cpu().equal(whole[index])


@pytest.mark.parametrize("dtype", [torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.bool])
def test_narrow_dtypes(path, dtype):
    whole = noise(dtype, 6, 8)
    save_file({"w": whole, "empty": torch.ones(3, 0, 2)}, path)
    file = libgmm.safe_open(path, "pt")
    for index in S[:], S[2:4], S[1], S[2:4, 1:3], S[:, 5:]:
        expected = whole.view(torch.uint8)[index].contiguous().view(dtype)
        assert_same({"w": file.get_slice("w")[index]}, {"w": expected})
    assert file.get_slice("empty")[[0, 2], :, ::2].shape == (2, 0, 1)


@pytest.mark.parametrize("way", [{}, {"backend": "mmap"}, {"shared": "require"}], ids=str)
def test_a_slice_keeps_the_file_open_and_no_longer(path, way):
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    save_file({"w": torch.ones(4, 4)}, path)
    libgmm.default_context()
    before = descriptors()
    with libgmm.safe_open(path, "pt", **way) as file:
        part = file.get_slice("w")
    path.unlink()
    assert part[:2].shape == (2, 4) and part[:].sum() == 16 and part[::2, 1].sum() == 2
    for call in file.keys, lambda: file.get_tensor("w"), lambda: file.get_slice("w"):
        with pytest.raises(libgmm.Error, match="closed"):
            call()
    del part
    assert descriptors() == before
