# SPDX-License-Identifier: GPL-2.0
"""Telling a damaged file from one that another tool, here safetensors, has rewritten."""

import fcntl
import json
import os
import shutil
import signal
import struct
import subprocess
import time
from pathlib import Path

import libgmm.numpy
import pytest
import safetensors
import safetensors.torch
import torch
from conftest import BUILD
from libgmm.torch import load_file, load_into, save_file
from samples import assert_same

import libgmm

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
RELEASED = Path(__file__).resolve().parents[1] / "formats/1.0"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def model():
    embed = torch.arange(6.0).view(2, 3)
    return {"embed": embed, "head": embed, "row": embed[1], "norm": torch.ones(2)}


def rewrite(path, edit):
    with safetensors.safe_open(path, "pt") as file:
        tensors, metadata = safetensors.torch.load(path.read_bytes()), file.metadata()
    safetensors.torch.save_file(edit(tensors), path, metadata)


def gmm(*args):
    return subprocess.run([BUILD / "bin/gmm", *args], capture_output=True, timeout=60)


def commands(path):
    return [
        ("ls", path),
        ("verify", path),
        ("load", path),
        ("cat", path, "embed"),
        ("convert", path, path.with_name("converted.safetensors")),
        ("cache", "add", path),
    ]


def readers(path):
    return [
        lambda: load_file(path),
        lambda: load_file(path, resizable=True),
        lambda: load_file(path, shared=True),
        lambda: libgmm.numpy.load(path.read_bytes()),
        lambda: libgmm.safe_open(path, "pt"),
        lambda: load_into({"norm": torch.ones(2)}, path, strict=False),
        lambda: libgmm.load(path),
    ]


EDITS = {
    "nothing": lambda t: t,
    "values": lambda t: {n: v + 1 for n, v in t.items()},
    "dtype": lambda t: {n: v.half() for n, v in t.items()},
    "added": lambda t: t | {"a": torch.ones(1)},
    "removed": lambda t: {n: v for n, v in t.items() if n != "norm"},
}


@pytest.mark.parametrize("keep_views", [False, True])
@pytest.mark.parametrize("edit", EDITS.values(), ids=list(EDITS))
def test_a_rewritten_file_loads_and_keeps_its_ties(path, edit, keep_views):
    save_file(model(), path, keep_views=keep_views)
    rewrite(path, edit)
    loaded, expected = load_file(path), edit(model())
    assert_same(dict(sorted(loaded.items())), dict(sorted(expected.items())))
    assert loaded["head"].data_ptr() == loaded["embed"].data_ptr()


def test_every_command_takes_a_rewritten_file_as_a_foreign_one(path):
    save_file(model(), path, keep_views=True)
    rewrite(path, EDITS["values"])
    for command in commands(path):
        done = gmm(*command)
        assert (done.returncode, done.stderr) == (0, b""), command
    assert gmm("verify", "--strict", path).returncode == 1
    converted = path.with_name("converted.safetensors")
    assert gmm("verify", "--strict", converted).returncode == 0
    assert load_file(converted)["head"].tolist() == [[1, 2, 3], [4, 5, 6]]


def test_a_tie_follows_a_resized_tensor_and_another_view_does_not(path):
    save_file(model(), path, keep_views=True)
    rewrite(path, lambda t: t | {"embed": torch.ones(3, 4)})
    loaded = load_file(path)
    assert sorted(loaded) == ["embed", "head", "norm"] and loaded["head"].shape == (3, 4)
    assert loaded["head"].data_ptr() == loaded["embed"].data_ptr()


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("name", ["embed", "head"])
@pytest.mark.parametrize("shard_size", [None, 1])
def test_copies_that_a_tool_has_made_differ_are_not_tied(tmp_path, name, shard_size, checksums):
    weight = torch.zeros(100_000)
    tensors = {"embed": weight, "head": weight}
    save_file(tensors, tmp_path, shard_size=shard_size, checksums=checksums)
    assert len({t.data_ptr() for t in load_file(tmp_path).values()}) == 1
    changed = torch.cat([weight[1:], torch.ones(1)])
    files = sorted(tmp_path.glob("*.safetensors"))
    rewrite(files[0 if name == "embed" else -1], lambda t: t | {name: changed})
    assert_same(load_file(tmp_path), tensors | {name: changed})


def test_a_damaged_header_is_refused_by_all(path):
    save_file(model(), path)
    path.write_bytes(path.read_bytes().replace(b'"norm"', b'"norl"'))
    for read in *readers(path), lambda: load_file(path, verify=False):
        with pytest.raises(libgmm.FormatError, match="header is damaged: it does not match"):
            read()
    for command in commands(path):
        done = gmm(*command)
        assert done.returncode == 1 and b"header is damaged" in done.stderr, command


def test_an_ambiguous_file_from_1_0_names_both_causes_and_loads_unverified(path):
    raw = (RELEASED / "shards/model-00002-of-00003.safetensors").read_bytes()
    path.write_bytes(raw.replace(b'"F32"', b'"I32"'))
    loaded = load_file(path, verify=False, shared="require")
    assert loaded["embed"].view(torch.float32).tolist() == [[1, 2, 3], [4, 5, 6]]
    assert loaded["head"].data_ptr() == loaded["embed"].data_ptr()
    for read in readers(path):
        with pytest.raises(libgmm.FormatError, match="header is damaged, or another tool"):
            read()
    for command in commands(path):
        done = gmm(*command)
        assert done.returncode == 1 and b"damaged, or another tool" in done.stderr, command
    assert gmm("convert", "--no-verify", path, path.with_name("b.safetensors")).returncode == 0


def save_step(directory, step):
    save_file({name: torch.full((2,), step) for name in "abc"}, directory, shard_size=1)
    return sorted(directory.glob("*.safetensors"))


def test_shards_of_two_saves_are_refused_under_another_index_and_other_names(tmp_path):
    old, new = save_step(tmp_path / "old", 1), save_step(tmp_path / "new", 2)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {name: name for name in "abc"}}))
    for name, shard in zip("abc", old, strict=True):
        shutil.copy(shard, tmp_path / name)
    assert load_file(index)["b"].tolist() == [1, 1]
    shutil.copy(new[1], tmp_path / "b")
    with pytest.raises(libgmm.FormatError, match='"b" and "c" are from different saves'):
        load_file(index)


@pytest.mark.parametrize("which", range(3))
def test_a_shard_from_1_0_is_of_another_save(tmp_path, which):
    old = shutil.copytree(RELEASED / "shards", tmp_path / "old")
    assert gmm("convert", old, tmp_path / "new", "--shard-size", "24").returncode == 0
    names = sorted(shard.name for shard in old.glob("*.safetensors"))
    shutil.copy(tmp_path / "new" / names[which], old)
    with pytest.raises(libgmm.FormatError, match="different saves"):
        libgmm.safe_open(old, "pt")


@pytest.mark.parametrize("which", range(3))
def test_one_rewritten_shard_stays_part_of_its_checkpoint(tmp_path, which):
    rewrite(save_step(tmp_path, 1)[which], EDITS["values"])
    assert [int(t[0]) for t in load_file(tmp_path).values()] == [1 + (i == which) for i in range(3)]


def test_an_index_that_has_lost_a_shard_to_a_repeated_name_is_refused(tmp_path):
    save_step(tmp_path, 1)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"b"', '"c"'))
    with pytest.raises(libgmm.FormatError, match="duplicate"):
        load_file(tmp_path)


def test_a_tool_that_edits_only_the_header_has_rewritten_the_file(path):
    save_file(model(), path, keep_views=True)
    raw = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", raw)[0]
    header = json.loads(raw[8:end])
    header["__metadata__"]["title"] = "mine"
    text = json.dumps(header, indent=2).encode().ljust(4096)
    path.write_bytes(struct.pack("<Q", len(text)) + text + raw[end:])
    assert load_file(path)["row"].tolist() == [3, 4, 5]


def test_a_file_under_a_lease_opens(tmp_path):
    """The holder is this process, so its handler has to run during the open."""
    leased = [save_step(tmp_path, 1)[1], tmp_path / "model.safetensors.index.json"]
    for file in leased:
        fd, signalled = os.open(file, os.O_RDWR), []

        def release_lease(*_, fd=fd, signalled=signalled):
            signalled.append(True)
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)

        before = signal.signal(signal.SIGIO, release_lease)
        try:
            try:
                fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            except OSError as failure:
                pytest.skip(f"this file system does not support leases: {failure}")
            start = time.monotonic()
            assert load_file(tmp_path)["b"].tolist() == [1, 1] and signalled
            assert time.monotonic() - start < 40  # the kernel breaks a lease after 45 seconds
        finally:
            os.close(fd)
            signal.signal(signal.SIGIO, before)


def test_a_cast_does_not_give_an_ambiguous_file_new_checksums(path, tmp_path):
    raw = (RELEASED / "shards/model-00002-of-00003.safetensors").read_bytes()
    path.write_bytes(raw.replace(b'"embed":{', b'"embee":{'))
    done = gmm("convert", path, tmp_path / "half.safetensors", "--dtype=f16")
    assert done.returncode == 1 and b"damaged, or another tool" in done.stderr
    assert not (tmp_path / "half.safetensors").exists()
