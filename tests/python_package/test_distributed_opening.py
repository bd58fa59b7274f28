# SPDX-License-Identifier: GPL-2.0
"""A distributed checkpoint opens as whole tensors, in the library and so in every command."""

import errno
import io
import json
import os
import random
import shutil
import subprocess

import pytest
import torch
import torch.distributed.checkpoint as dcp
from conftest import BUILD, TOP
from libgmm._checkpoint import Checkpoint
from libgmm.torch import load_file, load_into, load_model, safe_open, save_file
from libgmm.torch.distributed import StorageReader, StorageWriter
from samples import bits, noise
from tiled import bytes_read, flip, grid, save_tiled

import libgmm
from libgmm import _abi as c

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
MESHES = {"rows": (5,), "columns": (1, 12), "both": (3, 4)}
LARGE = (2051, 1531)


def save(path, tensors, boxes, **options):
    save_tiled(StorageWriter(path, durable=False, **options), tensors, boxes)
    return path


def gmm(*args, status=0):
    done = subprocess.run([BUILD / "bin/gmm", *args], capture_output=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done.stderr.decode() if status else done.stdout


def described(tensors):
    return {name: (each.dtype, each.shape, bits(each)) for name, each in tensors.items()}


def rank_file(directory, rank):
    return next(directory.glob(f"tensors-{rank}-*"))


@pytest.fixture
def weight():
    return torch.arange(48.0).view(6, 8)


@pytest.fixture
def small(tmp_path, weight):
    return save(tmp_path / "small", {"w": weight}, {"w": grid(weight.shape, 2, 2)})


def split_at_random(rng, offsets, sizes, depth):
    """Returns boxes that tile a box, and form no grid."""
    dims = [dim for dim, size in enumerate(sizes) if size > 1]
    if not (depth and dims):
        return [(offsets, sizes)]
    dim = rng.choice(dims)
    at = rng.randrange(1, sizes[dim])
    low, high, moved = list(sizes), list(sizes), list(offsets)
    low[dim], high[dim], moved[dim] = at, sizes[dim] - at, offsets[dim] + at
    halves = (offsets, low), (moved, high)
    return [box for half in halves for box in split_at_random(rng, *half, depth - 1)]


@pytest.mark.parametrize("checksums", [True, False])
def test_any_tiling_of_any_dtype_and_rank(tmp_path, checksums, device):
    rng, tensors, boxes = random.Random(1), {}, {}
    dtypes = [torch.uint8, torch.bfloat16, torch.float32, torch.complex64, torch.bool]
    shapes = [(), (7,), (0, 3), (9, 11), (5, 1, 6), (2, 3) * 4, (61, 47, 53), (3, 200003)] * 5
    for at, shape in enumerate(shapes):
        tensors[f"t{at}"] = noise(dtypes[at % 5], *shape)
        boxes[f"t{at}"] = split_at_random(rng, [0] * len(shape), list(shape), 3)
        rng.shuffle(boxes[f"t{at}"])
    tensors["one row"], boxes["one row"] = torch.ones(1, 5), grid((1, 5), 2)
    save(tmp_path, tensors, boxes, checksums=checksums)

    assert described(load_file(tmp_path, device)) == described(tensors)
    assert described(load_file(tmp_path, verify=False, backend="mmap")) == described(tensors)
    assert libgmm.verify(tmp_path) == checksums
    with safe_open(tmp_path, "pt") as file:
        for name in (name for name, tensor in tensors.items() if 1 < tensor.ndim < 4):
            for index in slice(1, 4), (slice(None), slice(1, 40)):
                assert bits(file.get_slice(name)[index]) == bits(tensors[name][index])


def test_pairs_of_f4(tmp_path):
    packed = noise(torch.uint8, 4, 6)
    boxes = {"w": grid(packed.shape, 2)}
    save(tmp_path, {"w": packed.view(torch.float4_e2m1fn_x2)}, boxes)
    assert torch.equal(load_file(tmp_path)["w"].view(torch.uint8), packed)


@pytest.mark.parametrize("mesh", MESHES.values(), ids=MESHES)
def test_a_load_reads_each_byte_about_once_and_a_slice_little_more(tmp_path, mesh):
    tensor = noise(torch.float32, *LARGE)
    save(tmp_path, {"w": tensor}, {"w": grid(LARGE, *mesh)})
    assert bits(load_file(tmp_path)["w"]) == bits(tensor) == gmm("cat", tmp_path, "w")
    assert 1 < bytes_read(lambda: load_file(tmp_path)) / tensor.nbytes < 1.05
    assert bytes_read(lambda: safe_open(tmp_path, "pt").get_slice("w")[:8]) < 0.3 * tensor.nbytes


@pytest.mark.parametrize("mesh", MESHES.values(), ids=MESHES)
@pytest.mark.parametrize("offset", [-1, -300_000, 5000])
def test_damage_names_the_chunk_and_its_file_unless_verification_is_off(tmp_path, mesh, offset):
    tensors = {"w": torch.zeros(LARGE[0], 600), "intact": torch.ones(3)}
    save(tmp_path, tensors, {"w": grid(tensors["w"].shape, *mesh)})
    flip(damaged := rank_file(tmp_path, 1), offset)
    for read in load_file, libgmm.verify:
        with pytest.raises(libgmm.FormatError, match=f'{damaged.name}: tensor "w@.* checksum'):
            read(tmp_path)
    assert "checksum" in gmm("cat", tmp_path, "w", status=1)
    assert safe_open(tmp_path, "pt").get_tensor("intact").tolist() == [1] * 3

    unverified = load_file(tmp_path, verify=False)["w"]
    assert unverified.view(torch.int32).count_nonzero() == 1
    assert gmm("cat", "--no-verify", tmp_path, "w") == bits(unverified)


def test_a_load_in_place_verifies_before_it_writes(small):
    flip(rank_file(small, 3), -1)
    target = torch.full((6, 8), -1.0)
    with pytest.raises(libgmm.FormatError, match="checksum"):
        load_into({"w": target}, small)
    assert (target == -1).all()


def test_so_does_the_librarys_own_load_in_place(small):
    context, tensors = libgmm.default_context().handle, c.to(c.gmm_list)()
    c.gmm_checkpoint_load(context, Checkpoint(small).handle, None, tensors)
    flip(rank_file(small, 3), -1)
    with pytest.raises(libgmm.FormatError, match="checksum") as info:
        c.gmm_checkpoint_load_into(context, Checkpoint(small).handle, tensors, None)
    c.gmm_list_release(tensors)
    assert "partly overwritten" not in str(info.value)


def test_a_file_that_is_written_to_after_the_open(small):
    with safe_open(small, "pt") as file:
        os.utime(rank_file(small, 2), (0, 0))
        with pytest.raises(libgmm.FormatError, match="tensors-2-.* was written to"):
            file.get_tensor("w")


def test_a_save_after_the_open_changes_nothing(small, weight):
    with safe_open(small, "pt") as file:
        save(small, {"w": -weight}, {})
        assert torch.equal(file.get_tensor("w"), weight)


def test_the_shared_cache_follows_the_ranks_files(small, weight):
    assert torch.equal(load_file(small, shared="require")["w"], weight)
    path = rank_file(small, 0)
    save_file({"w@0,0": torch.full((3, 4), -1.0)}, path)
    weight[:3, :4] = -1
    assert torch.equal(load_file(small, shared="require")["w"], weight)


def test_at_a_url(small, weight):
    pytest.importorskip("fsspec")
    assert torch.equal(load_file(f"file://{small}")["w"], weight)
    state = {"w": torch.zeros_like(weight)}
    dcp.load(state, storage_reader=StorageReader(f"file://{small}"))
    assert torch.equal(state["w"], weight)
    (small / ".metadata").touch()
    with pytest.raises(libgmm.FormatError, match="PyTorch's writer has saved here too"):
        load_file(f"file://{small}/manifest.safetensors")


def test_one_key_loads_into_a_model(tmp_path):
    saved, model = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    dcp.save({"model": saved.state_dict(), "step": 1}, storage_writer=StorageWriter(tmp_path))
    assert load_model(model, tmp_path, key="model") == ([], [])
    assert described(model.state_dict()) == described(saved.state_dict())


def test_a_file_without_checksums_is_reported(small, weight):
    path = rank_file(small, 1)
    save_file(load_file(path), path, checksums=False)
    assert not libgmm.verify(small) and torch.equal(load_file(small)["w"], weight)
    assert "--strict needs checksums" in gmm("verify", "--strict", small, status=1)


def test_values_are_listed_verified_and_converted(tmp_path):
    state = {"w": torch.ones(2), "step": 7, "seed": 2**100, "notes": io.BytesIO(b"raw")}
    state |= {"betas": (0.5, None), "format": "ours", "long": "x" * 70000, "odd": "\ud800"}
    state |= {"notes.stream": torch.zeros(1)}
    dcp.save(state, storage_writer=StorageWriter(source := tmp_path / "source"))
    values = next(source.glob("values-*"))
    gmm("convert", source, tmp_path / "converted")
    assert os.listdir(tmp_path / "converted") == ["model.safetensors"]
    for path in source, tmp_path / "converted":
        assert json.loads(gmm("ls", "--json", path))["metadata"] == {
            "format": "pt",
            "step": "7",
            "seed": str(2**100),
            "notes": '["bytes", "notes.stream"]',
            "betas": '["tuple", [0.5, null]]',
            "value:format": '"ours"',
            "long": f"(70002 bytes of JSON, in {values.name})",
            "odd": '"???"',
        }
        tensors = {name: tensor.tolist() for name, tensor in load_file(path).items()}
        assert tensors == {"w": [1, 1], "notes.stream": [0], "notes.stream#2": [*b"raw"]}

    for text in b"raw", b"xxxx":
        flip(values, at := values.read_bytes().rindex(text))
        assert f"{values.name}: " in (message := gmm("verify", source, status=1))
        assert "checksum" in message
        flip(values, at)


def test_the_checkpoint_of_1_0():
    path = TOP / "tests/formats/1.0/distributed"
    assert {name: tensor.tolist() for name, tensor in load_file(path).items()} == {
        "model.weight": torch.arange(12).view(4, 3).tolist(),
        "model.bias": [1, -2],
        "scale": 0.5,
        "notes.stream": [*b"raw"],
    }
    assert libgmm.verify(path) and safe_open(path, "pt").metadata()["step"] == "7"


def test_chunks_that_are_stored_as_views(small):
    manifest, path = libgmm.load(small / "manifest.safetensors"), rank_file(small, 0)
    base = torch.arange(16.0).view(4, 4)
    tensors = {"base": base, "tied": base, "turned": base.t(), "rows": base[1:3]}
    save_file({f"{name}@0,0": each for name, each in tensors.items()}, path, keep_views=True)
    manifest["items"] = {
        name: {"dtype": t.dtype, "size": [*t.shape], "chunks": [[[0, 0], [*t.shape], path.name]]}
        for name, t in tensors.items()
    }
    libgmm.save(manifest, small / "manifest.safetensors")
    assert "a view of" in gmm("ls", path).decode()
    assert described(load_file(small)) == described(tensors)


def set_chunk(at, field, value):
    return lambda item: item["chunks"][at].__setitem__(field, value)


EDITS = {
    "leave a gap: they have 144 of its 192 bytes": lambda item: item["chunks"].pop(),
    "two of its chunks overlap": lambda item: item["chunks"].__setitem__(3, item["chunks"][0]),
    "a chunk reaches outside it, in dimension 1": set_chunk(3, 0, [3, 5]),
    'lacks the chunk "w@3,3"': set_chunk(3, 0, [3, 3]),
    '"w@0,0" does not have the dtype and shape': set_chunk(0, 1, [2, 4]),
    '"w@0,0" does not have the dtype and': lambda item: item.update(dtype=torch.int32),
    'no dtype for "complex128"': lambda item: item.update(dtype=torch.complex128),
    'names the file "../elsewhere"': set_chunk(0, 2, "../elsewhere"),
    'item "w": it is not a valid manifest': set_chunk(0, 0, [0]),
    "not a valid manifest: a value is missing": lambda item: item.pop("size"),
    "is not a valid manifest": set_chunk(0, 1, [3, -4]),
}


@pytest.mark.parametrize("message", EDITS)
def test_a_manifest_that_disagrees_with_itself_or_its_files(small, message):
    manifest = libgmm.load(small / "manifest.safetensors")
    EDITS[message](manifest["items"]["w"])
    libgmm.save(manifest, small / "manifest.safetensors")
    with pytest.raises(libgmm.FormatError, match=message):
        load_file(small)


def test_missing_and_swapped_files(small, weight, tmp_path):
    other = save(tmp_path / "other", {"w": -weight}, {"w": grid(weight.shape, 2, 2)})
    shutil.copy(rank_file(other, 1), path := rank_file(small, 1))
    with pytest.raises(libgmm.FormatError, match=f"{path.name}: .* another save's file"):
        load_file(small)
    with pytest.raises(dcp.CheckpointException, match="another save's file"):
        dcp.load({"w": weight}, storage_reader=StorageReader(small))
    path.unlink()
    with pytest.raises(FileNotFoundError, match=f"{path.name}: it is missing"):
        load_file(small)


def test_a_damaged_manifest_and_a_newer_one(small):
    path = small / "manifest.safetensors"
    libgmm.save(libgmm.load(path) | {"version": 2, "items": None}, path)
    with pytest.raises(libgmm.Error, match="version is 2, which needs a newer libgmm") as info:
        load_file(small)
    assert info.value.errno == errno.EOPNOTSUPP
    flip(path, path.read_bytes().index(b"planner_data"))
    assert "does not match its checksum" in gmm("ls", small, status=1)


@pytest.mark.parametrize("name", [".metadata", "__0.metadata"])
def test_a_directory_that_pytorch_has_saved_to_as_well(small, name):
    (small / name).touch()
    for path in small, small / "manifest.safetensors":
        assert "PyTorch's" in gmm("ls", path, status=1)


def test_a_state_that_only_has_the_manifests_name(tmp_path):
    state = {"version": 3, "items": {"w": torch.ones(2)}}
    libgmm.save(state, path := tmp_path / "manifest.safetensors")
    assert load_file(path)["items.w"].tolist() == [1, 1]
    libgmm.save(state := state | {"planner_data": 1}, path)
    torch.testing.assert_close(libgmm.load(path), state)
    with path.open("rb") as file:
        torch.testing.assert_close(libgmm.load(file), state)
