# SPDX-License-Identifier: GPL-2.0
"""safetensors' own calls under libgmm.enable(), beside the same calls without it."""

import json
import os
import re
import stat
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import libgmm.torch
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from libgmm._safetensors.switch import OWN_KEYS
from safetensors import SafetensorError, safe_open
from safetensors import _safetensors_rust as reference
from safetensors.torch import load_file, save_file

import libgmm
from libgmm import _abi

CHUNK = 256 << 10
BACKENDS = pytest.mark.parametrize("backend", ["mmap", "pread"])


@pytest.fixture(autouse=True)
def enabled():
    with libgmm.enable():
        yield


@pytest.fixture
def path(tmp_path):
    """A file whose tensor "big" has a row for each checksum."""
    big = torch.arange(2.0 * CHUNK).view(8, -1)
    save_file({"big": big, "small": torch.ones(3)}, tmp_path / "w.safetensors")
    return tmp_path / "w.safetensors"


def header_of(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:start]), start


def damage(path, name="big", offset=0):
    header, start = header_of(path)
    data = bytearray(path.read_bytes())
    data[start + header[name]["data_offsets"][0] + offset] ^= 1
    path.unlink()
    path.write_bytes(data)


def stock_load(path):
    return reference.safe_open(path, "pt").get_tensors()


def same(ours, theirs):
    def bits(tensors):
        return {
            name: (t.dtype, t.shape, t.clone().reshape(-1).view(torch.uint8).tolist())
            for name, t in tensors.items()
        }

    return bits(ours) == bits(theirs)


def file_under(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line.split()[-1]


def test_every_name_is_replaced_and_restored(monkeypatch):
    class Lazy(types.ModuleType):
        def __getattribute__(self, name):
            assert name != "__dict__", "this would run a lazy import"
            return super().__getattribute__(name)

    later = Lazy("later")
    later.renamed = safetensors.safe_open
    monkeypatch.setitem(sys.modules, "later", later)
    monkeypatch.setitem(sys.modules, "blocked", None)

    def stock():
        names = "safe_open", "serialize", "serialize_file", "deserialize"
        modules = safetensors, safetensors.torch, safetensors.numpy
        found = {getattr(each, n) is getattr(reference, n) for each in modules for n in names}
        return found | {each is reference.safe_open for each in (safe_open, later.renamed)}

    assert stock() == {False}
    libgmm.disable()
    libgmm.disable()
    assert stock() == {True}
    with pytest.raises(KeyError), libgmm.enable():
        with libgmm.enable():
            pass
        assert stock() == {False}
        raise KeyError
    assert stock() == {True}


def test_a_function_that_is_held_elsewhere_follows(path):
    damage(path)
    ours = partial(safe_open, path, "pt")
    libgmm.disable()
    load = partial(load_file, path)
    assert load()["big"][0, 0] == ours().get_tensor("big")[0, 0] != 0
    libgmm.enable()
    with pytest.raises(SafetensorError, match="checksum"):
        load()


def test_nothing_else_is_imported(python):
    python("""
        import sys, libgmm
        libgmm.disable()
        assert "safetensors" not in sys.modules
        libgmm.enable()
        heavy = "torch numpy transformers diffusers peft accelerate huggingface_hub".split()
        assert not sys.modules.keys() & heavy
    """)


@pytest.mark.parametrize(
    "module, said",
    [("None", "0.8 or later"), ("types.SimpleNamespace(__version__='0.7.0')", "this is 0.7.0")],
)
def test_a_missing_or_old_safetensors_is_named(python, module, said):
    script = f"""
        import sys, types, libgmm
        sys.modules["safetensors._safetensors_rust"] = {module}
        libgmm.enable()
    """
    assert re.search(f"ImportError.*{said}.*pip install", python(script, status=1).stderr)


@BACKENDS
def test_every_dtype_and_shape(tmp_path, backend):
    raw = torch.arange(48, dtype=torch.uint8) % 2
    tensors = {str(dtype): raw.view(2, 24).view(dtype).clone() for dtype in safetensors.torch._SIZE}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.ones(2, 0), "é\n": torch.ones(1)}
    save_file(tensors, path := tmp_path / "w")
    assert libgmm.verify(path) and same(stock_load(path), tensors)
    with torch.device("meta"):
        loaded = load_file(path, backend=backend)
    assert same(loaded, tensors)
    with safe_open(path, "pt", backend=backend) as ours, reference.safe_open(path, "pt") as theirs:
        assert ours.keys() == theirs.keys() and set(ours.offset_keys()) == set(tensors)
        assert same({name: ours.get_tensor(name) for name in tensors}, tensors)
        assert same({name: ours.get_slice(name)[...] for name in tensors}, tensors)
        for name in tensors:
            assert ours.get_slice(name).get_shape() == theirs.get_slice(name).get_shape()
            assert ours.get_slice(name).get_dtype() == theirs.get_slice(name).get_dtype()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_gpu_or_another_device(path, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU, or scripts/on-double")
    right, loaded = stock_load(path)["big"], load_file(path, device)["big"]
    assert loaded.device.type == device and loaded.cpu().equal(right)
    assert safe_open(path, "pt", device).get_slice("big")[2:4].cpu().equal(right[2:4])
    assert load_file(path, "meta")["big"].is_meta
    damage(path)
    with pytest.raises(SafetensorError, match="checksum"):
        load_file(path, device)


def test_bytes_and_numpy(tmp_path):
    tensors = {"a": torch.arange(6.0).view(2, 3), "none": torch.ones(0)}
    data = safetensors.torch.save(tensors)
    assert same(safetensors.torch.load(data), tensors)
    with pytest.raises(SafetensorError, match="checksum"):
        safetensors.torch.load(data[:-1] + b"\1")

    twice = np.arange(6).reshape(2, 3)
    safetensors.numpy.save_file({"a": twice, "b": twice}, path := tmp_path / "w")
    loaded = safetensors.numpy.load_file(path)
    loaded["a"] += 1
    assert libgmm.verify(path) and (loaded["b"] == twice).all() and (loaded["a"] == twice + 1).all()
    with pytest.raises(SafetensorError, match="outside"):
        safe_open(path, "np").get_slice("a")[2]


@pytest.mark.parametrize("padding", [0, 1], ids=["aligned", "unaligned"])
def test_tensors_are_mapped_and_writable_and_survive_a_save(tmp_path, padding):
    values, path = torch.arange(4096.0), tmp_path / "w"
    entry = {"dtype": "F32", "shape": [4096], "data_offsets": [0, values.nbytes]}
    header = json.dumps({"w": entry}).encode().ljust(128 + padding)
    path.write_bytes(len(header).to_bytes(8, "little") + header + values.numpy().tobytes())
    for step in 1, 2:  # the second file has checksums
        old, trained = load_file(path)["w"], load_file(path)["w"]
        assert file_under(old) == str(path)
        assert old.data_ptr() % 4096 == stock_load(path)["w"].data_ptr() % 4096
        trained += 1
        save_file({"w": trained}, path)
        assert old.equal(values + step - 1) and stock_load(path)["w"].equal(values + step)
    assert file_under(load_file(path, backend="pread")["w"]) != str(path)


def test_a_wrapper_that_casts_new_tensors_changes_no_result(path, monkeypatch):
    """DeepSpeed's zero.Init() has one in the place of torch.empty()."""

    def empty(*arguments, stock=torch.empty, **keywords):
        tensor = stock(*arguments, **keywords)
        return tensor.bfloat16() if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch, "empty", empty)
    assert same({"small": load_file(path)["small"]}, {"small": torch.ones(3)})


def test_a_mapping_holds_no_descriptor_and_ends_with_its_tensors(path):
    load_file(path)
    before = len(os.listdir("/proc/self/fd"))
    kept = [load_file(path), safe_open(path, "pt")]
    assert len(os.listdir("/proc/self/fd")) == before
    del kept
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_write_to_a_tensor_is_not_taken_for_damage(path):
    with safe_open(path, "pt") as file:
        big = file.get_slice("big")
        big[0, :5].fill_(-1)
        assert big[0, 4:6].tolist() == [-1, 5]
        file.get_tensor("big").fill_(-2)
        assert file.get_tensors()["big"].unique().tolist() == [-2]

    def write_row(big, row):
        big[row].fill_(-1)
        return big[...][row].unique().tolist()

    with ThreadPoolExecutor(4) as threads:
        for _ in range(20):
            big = safe_open(path, "pt").get_slice("big")
            assert list(threads.map(partial(write_row, big), range(8))) == [[-1]] * 8


@pytest.mark.parametrize(
    "call, index", [("gmm_checkpoint_read", 0), ("gmm_checkpoint_verify", ...)]
)
def test_nor_is_a_write_that_overtakes_a_verification(path, monkeypatch, call, index):
    big, verify = safe_open(path, "pt").get_slice("big"), getattr(_abi, call)

    def overtaken(*arguments):
        monkeypatch.setattr(_abi, call, verify)
        big[0].fill_(-1)
        return verify(*arguments)

    monkeypatch.setattr(_abi, call, overtaken)
    assert big[index].flatten()[0] == -1


@BACKENDS
def test_damage_fails_only_the_calls_that_touch_it(path, backend):
    right = stock_load(path)["big"]
    damage(path, offset=5 * CHUNK + 8)
    with safe_open(path, "pt", backend=backend) as file:
        big = file.get_slice("big")
        for index in slice(5), 6, (slice(6, 8), slice(2, 9, 3)), slice(0):
            assert big[index].equal(right[index])
        for index in ..., 5, slice(4, 6), (slice(None), 2), [0, 5], (5, 2), slice(1, 8, 2):
            with pytest.raises(SafetensorError, match=f'^{path}: tensor "big" does not match'):
                big[index]
        with pytest.raises(SafetensorError, match="checksum") as raised:
            file.get_tensors()
        assert isinstance(raised.value.__cause__, libgmm.FormatError)
        assert file.get_tensor("small").tolist() == [1, 1, 1]
    assert big[0].equal(right[0])
    damage(path, "small")
    with pytest.raises(SafetensorError, match='"small" does not match'):
        safe_open(path, "pt", backend=backend).get_tensor("small")


def test_the_keywords(path):
    damage(path)
    with libgmm.enable(verify=False, checksums=False, durable=False):
        assert load_file(path, backend="pread")["big"].equal(load_file(path)["big"])
        assert safetensors.torch.load(path.read_bytes())["big"][0, 0] != 0
        save_file({"a": torch.ones(1)}, plain := path.with_name("plain"))
        assert not libgmm.verify(plain)
    with pytest.raises(SafetensorError):
        load_file(path)


def closed(path, backend):
    with safe_open(path, "pt", backend=backend) as file:
        pass
    return file


def written(path, data):
    path.write_bytes(data)
    return path


def pickled(path, **options):
    torch.save({"a": torch.ones(1)}, path, **options)
    return path


def index_of(path):
    text = json.dumps({"weight_map": {"big": path.name, "small": path.name}})
    return written(path.with_name("model.safetensors.index.json"), text.encode())


BAD_FILES = {
    "missing": lambda path: path.with_name("none"),
    "under a file": lambda path: path / "none",
    "empty": lambda path: written(path, b""),
    "truncated": lambda path: written(path, path.read_bytes()[:-1]),
    "Git LFS": lambda path: written(path, b"version https://git-lfs.github.com/spec/v1\n"),
    "zip": pickled,
    "legacy": partial(pickled, _use_new_zipfile_serialization=False),
    "index": index_of,
}
BAD_CALLS = {
    "tensor": lambda path, b: safe_open(path, "pt", backend=b).get_tensor("none"),
    "slice": lambda path, b: safe_open(path, "pt", backend=b).get_slice("none"),
    "name": lambda path, b: safe_open(path, "pt", backend=b).get_tensor(1),
    "closed": lambda path, b: closed(path, b).keys(),
    "framework": lambda path, b: safe_open(path, "none", backend=b),
    "backend": lambda path, b: safe_open(path, "pt", backend="none"),
    "device": lambda path, b: safe_open(path, "pt", "none", backend=b),
    "NumPy's device": lambda path, b: safe_open(path, "np", "cuda", backend=b),
    "bytes": lambda path, b: safetensors.torch.load(pickled(path).read_bytes()),
    "no parent": lambda path, b: save_file({}, path / "none" / "w"),
    "directory": lambda path, b: save_file({}, path.parent),
    "new directory": lambda path, b: save_file({}, f"{path.parent}/new/"),
    "metadata": lambda path, b: save_file({}, path, {"a": 1}),
    "ties": lambda path, b: save_file(dict.fromkeys("ab", torch.ones(1)), path),
    "length": lambda path, b: safetensors.serialize(
        {"a": safetensors.TensorSpec(dtype="int8", shape=[9], data_ptr=id(path), data_len=1)}
    ),
}


def raised_by_both(call):
    for switch in libgmm.enable, libgmm.disable:
        switch()
        with pytest.raises(Exception) as raised:  # noqa: B017
            call()
        yield raised.value


@BACKENDS
@pytest.mark.parametrize("make", BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_raises_as_in_safetensors(path, make, backend):
    path = make(path)
    ours, theirs = raised_by_both(lambda: safe_open(path, "pt", backend=backend))
    assert type(ours) is type(theirs) and str(path) in str(ours)


@BACKENDS
@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_raises_as_in_safetensors(path, call, backend):
    ours, theirs = raised_by_both(lambda: call(path, backend))
    assert type(ours) is type(theirs)
    assert os.listdir(path.parent) == [path.name]


@BACKENDS
def test_a_path_is_never_a_url_or_a_directory(tmp_path, monkeypatch, backend):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError):
        load_file("memory://w", backend=backend)
    os.mkdir("memory:")
    save_file({"a": torch.ones(1)}, "memory://model.safetensors")
    assert load_file("memory://model.safetensors", backend=backend)["a"] == 1
    with pytest.raises(OSError):
        load_file("memory:", backend=backend)


@BACKENDS
@pytest.mark.parametrize("keep_views", [False, True])
def test_gmms_ties_and_views_look_as_they_do_to_safetensors(tmp_path, backend, keep_views):
    base, path = torch.arange(6.0), tmp_path / "w"
    libgmm.torch.save_file({"a": base, "b": base, "c": base[2:]}, path, keep_views=keep_views)
    loaded = load_file(path, backend=backend)
    assert same(loaded, stock_load(path))
    assert same(safetensors.torch.load(path.read_bytes()), loaded)
    with safe_open(path, "pt", backend=backend) as file:
        file.get_tensor("a").zero_()
        if keep_views:
            with pytest.raises(SafetensorError, match="does not contain"):
                file.get_tensor("b")
        else:
            assert file.get_tensor("b").equal(base)
    save_file(loaded, path)  # which refuses tensors that share memory


def test_one_shard_of_a_save_by_gmm(tmp_path):
    tensors = {name: torch.full((64,), float(at)) for at, name in enumerate("abc")}
    libgmm.torch.save_file(tensors, tmp_path, shard_size=256)
    shards = list(map(load_file, tmp_path.glob("*.safetensors")))
    assert len(shards) == 3 and same({n: t for each in shards for n, t in each.items()}, tensors)


@pytest.mark.parametrize("metadata", [None, {}, {"a": "b"}, {"gmm.components": "3"}])
def test_metadata_is_read_as_it_was_written(tmp_path, metadata):
    libgmm.disable()
    save_file({"a": torch.ones(1)}, tmp_path / "w", metadata)
    libgmm.enable()
    assert safe_open(tmp_path / "w", "pt").metadata() == metadata


def test_every_key_of_the_format_is_known():
    header = Path(__file__).parents[2] / "libgmm/checkpoint/safetensors/format.h"
    assert set(re.findall(r'_KEY "(gmm\.\w+)"', header.read_text())) == OWN_KEYS


@pytest.mark.parametrize("writer", [libgmm.enable, libgmm.disable])
def test_checksums_that_a_caller_copies_raise_no_alarm(path, writer):
    assert safe_open(path, "pt").metadata() == {"format": "pt"}
    copied = reference.safe_open(path, "pt").metadata()
    assert "gmm.checksums" in copied
    changed = {name: tensor + 1 for name, tensor in load_file(path).items()}
    writer()
    save_file(changed, path, copied)
    assert libgmm.verify(path) == (writer is libgmm.enable)
    libgmm.enable()
    assert load_file(path)["big"].equal(changed["big"])


@pytest.mark.parametrize(
    "tensors, metadata",
    [
        ({"a": torch.ones([1] * 9)}, None),
        ({"a\0": torch.ones(1)}, None),
        ({"a": torch.ones(1)}, {"a": "\0"}),
        ({"a": torch.ones(1)}, {"gmm.components": "3"}),
    ],
)
def test_safetensors_writes_what_gmm_cannot(tmp_path, tensors, metadata):
    save_file(tensors, path := tmp_path / "w", metadata)
    assert same(stock_load(path), tensors) and header_of(path)[0].get("__metadata__") == metadata
    assert path.read_bytes() == safetensors.torch.save(tensors, metadata)
    if "a" in tensors:
        assert same(load_file(path), tensors)


def test_a_save_changes_only_its_file(tmp_path):
    blob, path = tmp_path / "blob", tmp_path / "model.safetensors"
    save_file({"a": torch.ones(1)}, blob)
    path.symlink_to(blob)
    index = written(tmp_path / "model.safetensors.index.json", b'{"weight_map": {"a": "blob"}}')
    save_file({"a": torch.zeros(1)}, path)
    assert set(tmp_path.iterdir()) == {blob, path, index}
    assert load_file(blob)["a"] == 1 and load_file(path)["a"] == 0
    assert blob.stat().st_mode == index.stat().st_mode
    path.chmod(0o600)
    save_file({}, path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_the_helpers_that_libraries_import():
    whole = torch.ones(4, 3)
    for tensor in whole, whole[1:], whole.to("meta"), torch.ones(0):
        for name in "storage_ptr", "storage_size":
            assert getattr(libgmm.torch, name)(tensor) == getattr(safetensors.torch, name)(tensor)
    sparse = whole.to_sparse()
    assert (libgmm.torch.storage_ptr(sparse), libgmm.torch.storage_size(sparse)) == (0, 48)
    for name, dtype in safetensors.torch._TYPES.items():
        assert libgmm.torch._getdtype(name) == dtype
