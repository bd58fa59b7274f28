# SPDX-License-Identifier: GPL-2.0
"""gmm convert."""

import json
import os
import signal
import struct
import subprocess
import time

import numpy as np
import pytest
import reference
from gmm_keys import TENSORS, keys, view
from programs import BUILD
from safetensors import safe_open

INDEX = "model.safetensors.index.json"
CONFIG = '{\n  "limit": Infinity,\n  "torch_dtype": "float32",\n  "text": {"dtype":"float32"}\n}\n'


def read_all(folder):
    shards = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
    return {name: t for shard in shards for name, t in reference.read(folder / shard).items()}


def metadata(path):
    with safe_open(path, "numpy") as file:
        return {key: text for key, text in file.metadata().items() if not key.startswith("gmm.")}


def floats(dtype, count):
    """Values that every floating dtype has room for, and that bf16 and f8 must round."""
    values = np.random.default_rng(count).integers(-2000, 2000, count) / 16
    return dtype, [count], values.astype(reference.FLOATS[dtype]).tobytes()


def cast(tensor, to):
    dtype, shape, data = tensor
    if dtype not in reference.FLOATS:
        return tensor
    values = np.frombuffer(data, reference.FLOATS[dtype]).astype(np.float32)
    return to, shape, values.astype(reference.FLOATS[to]).tobytes()


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    tensors = {f"layer.{i}": floats("F32", 1000 + i) for i in range(5)}
    reference.write(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(CONFIG)
    (folder / "tokenizer.json").write_text("{}")
    (folder / "pytorch_model.bin").write_text("the same weights")
    return folder


@pytest.mark.parametrize("to", ["bf16", "F64", "f8_E4M3"])
def test_floating_tensors_are_cast_and_the_rest_kept(gmm, tmp_path, to):
    tensors = {dtype: floats(dtype, 999) for dtype in reference.FLOATS} | {
        "pieces": floats("F8_E5M2", 2_200_001),
        "none": ("F32", [0, 3], b""),
        "deep": ("F16", [1] * 11 + [2], b"\0<\0@"),
        "ints": ("I64", [], bytes(range(8))),
        "scales": ("F8_E8M0", [3], b"abc"),
        "packed": ("F4", [2, 3], b"xyz"),
    }
    source = reference.write(tmp_path / "a", tensors, {"note": "é\n"})
    report = json.loads(gmm("convert", source, tmp_path / "b", "--dtype", to, "--json").stdout)

    want = {name: cast(tensor, to.upper()) for name, tensor in tensors.items()}
    assert reference.read(tmp_path / "b") == want
    assert metadata(tmp_path / "b") == {"note": "é\n", "format": "pt"}
    size = sum(len(data) for _, _, data in want.values())
    assert report == {"tensors": len(want), "bytes": size, "copied": [], "atomic": True}
    gmm("verify", tmp_path / "b", "--strict")


def test_files_from_other_writers(gmm, data, tmp_path):
    paths = sorted((data / "safetensors").glob("*.safetensors"))
    assert paths
    for path in paths:
        gmm("convert", path, tmp_path / "out")
        assert reference.read(tmp_path / "out") == reference.read(path)
    gmm("convert", data / "safetensors/sharded", tmp_path / "one.safetensors")
    assert reference.read(tmp_path / "one.safetensors") == read_all(data / "safetensors/sharded")


def test_a_model_goes_to_shards_and_back_with_its_other_files(gmm, model, tmp_path):
    out, tensors = tmp_path / "out", reference.read(model / "model.safetensors")
    done = gmm("convert", model, out, "--dtype", "bf16", "--shard-size", "4.1K", "--json")
    want = {name: cast(tensor, "BF16") for name, tensor in tensors.items()}
    assert read_all(out) == want
    assert json.loads(done.stdout)["copied"] == ["config.json", "tokenizer.json"]
    assert (out / "config.json").read_text() == CONFIG.replace("float32", "bfloat16")
    assert not (out / "pytorch_model.bin").exists()
    assert [metadata(shard) for shard in out.glob("*.safetensors")] == [{"format": "pt"}] * 3

    gmm("convert", out, out)
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert reference.read(out / "model.safetensors") == want


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_single_file_keeps_its_name(gmm, model, tmp_path):
    gmm("convert", model, tmp_path / "taken")
    file = (model / "model.safetensors").rename(model / "adapter_model.safetensors")
    want = {name: cast(tensor, "F16") for name, tensor in reference.read(file).items()}
    assert b"would hide" in gmm("convert", model, tmp_path / "taken", status=1).stderr
    for out in tmp_path / "new", model:
        gmm("convert", model, out, "--dtype=f16")
        assert list(out.glob("*.safetensors")) == [out / file.name]
        assert reference.read(out / file.name) == want
        assert "float16" in (out / "config.json").read_text()


def test_in_place_is_refused_where_the_old_weights_would_stay(gmm, model, tmp_path):
    shards, cache = tmp_path / "shards", tmp_path / "models--a--b"
    gmm("convert", model, shards, "--shard-size=9K")
    index = (shards / INDEX).rename(shards / "unet.safetensors.index.json")
    for name in "refs", "snapshots":
        (cache / name).mkdir(parents=True)
    (cache / "refs/main").write_text("5e")
    gmm("convert", model, cache / "snapshots/5e")
    (model / "model.safetensors").rename(model / "adapter_model.safetensors")

    before = contents(tmp_path)
    for args in [
        [model, model, "--shard-size=9K"],
        [shards, shards],
        [index, shards],
        [shards, min(shards.glob("*.safetensors"))],
        [cache, cache],
    ]:
        assert b"name another" in gmm("convert", *args, "--dtype=f16", status=1).stderr
    assert contents(tmp_path) == before


def test_a_linked_config_is_replaced_and_not_written_through(gmm, model, tmp_path):
    blob = (model / "config.json").rename(tmp_path / "blob")
    (model / "config.json").symlink_to(blob)
    blob.chmod(0o600)
    gmm("convert", model, model, "--dtype", "f16")
    assert (model / "config.json").stat().st_mode & 0o777 == 0o600
    assert "float16" in (model / "config.json").read_text()
    assert blob.read_text() == CONFIG


@pytest.mark.parametrize("options", [[], ["--shard-size", "1K"]])
def test_ties_and_views_stay_and_a_second_conversion_changes_nothing(gmm, tmp_path, options):
    tie = view(offset=0, shape=[2, 3], strides=[3, 1])
    pairs = keys(TENSORS, turned=view(), twin=tie) | {"format": "pt"}
    source = reference.write(tmp_path / "a", TENSORS, pairs)
    gmm("convert", source, tmp_path / "b", *options)
    table = gmm("ls", tmp_path / "b").stdout.decode()
    assert "twin, tied to grid\n" in table and "turned, a view of grid\n" in table
    assert gmm("cat", tmp_path / "b", "turned").stdout == struct.pack("<4H", 1, 4, 2, 5)

    gmm("convert", source, tmp_path / "c.safetensors")
    gmm("convert", tmp_path / "b", tmp_path / "d.safetensors")
    assert (tmp_path / "c.safetensors").read_bytes() == (tmp_path / "d.safetensors").read_bytes()


def test_damage_is_not_given_new_checksums_unless_asked(gmm, tmp_path):
    path = reference.write(tmp_path / "a", TENSORS, keys(TENSORS))
    damaged = path.read_bytes().replace(b"tail!", b"tail?")
    path.write_bytes(damaged)
    for args in [[path], [tmp_path / "new", "--shard-size", "1K"]]:
        assert b'"long" does not match' in gmm("convert", path, *args, status=1).stderr
    assert os.listdir(tmp_path) == ["a"] and path.read_bytes() == damaged

    gmm("convert", path, path, "--no-verify")
    assert gmm("cat", path, "long").stdout.endswith(b"tail?")


def test_what_cannot_be_converted(gmm, model, tmp_path):
    graph = reference.write(tmp_path / "graph", {}, {"gmm.kind": "graph"})
    assert b"a graph file" in gmm("convert", graph, tmp_path / "b", status=1).stderr
    assert b"No such file" in gmm("convert", model, tmp_path / "no/such", status=1).stderr
    for source in model, graph:
        done = gmm("convert", source, graph, "--shard-size=1K", status=1)
        assert b"shards need a directory" in done.stderr
    assert sorted(os.listdir(tmp_path)) == ["graph", "model"]


def high_water(pid):
    """Not ru_maxrss, which starts from the size of the parent."""
    with open(f"/proc/{pid}/status") as status:
        return sum(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def test_memory_is_far_below_the_size_of_a_tensor(tmp_path, monkeypatch):
    monkeypatch.setenv("ASAN_OPTIONS", "quarantine_size_mb=0")
    source, peak = reference.write_zeroes(tmp_path / "a", 512 << 20), 0
    command = [BUILD / "bin/gmm", "convert", source, tmp_path / "b", "--dtype", "f16"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        while child.poll() is None:
            peak = max(peak, high_water(child.pid))
            time.sleep(0.002)
    assert child.returncode == 0
    assert 0 < peak < 64 << 20


def test_an_interruption_leaves_nothing_behind(tmp_path):
    source, out = reference.write_zeroes(tmp_path / "a", 4 << 30), tmp_path / "out"
    command = [BUILD / "bin/gmm", "convert", source, out, "--dtype=f8_e4m3", "--shard-size=1G"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as child:
        while child.poll() is None and not out.exists():
            time.sleep(0.002)
        child.terminate()
        assert b"nothing was written" in child.stderr.read()
    assert child.returncode == -signal.SIGTERM
    assert os.listdir(tmp_path) == ["a"]
