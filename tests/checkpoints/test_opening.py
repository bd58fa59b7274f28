# SPDX-License-Identifier: GPL-2.0
"""Which files, indexes and directories open, and which tensors they have."""

import json
import random
import shutil
import struct
import subprocess

import numpy as np
import pytest
import reference
import safetensors
from huggingface_hub import split_state_dict_into_shards_factory
from programs import BUILD
from safetensors.numpy import save_file

INDEX = "model.safetensors.index.json"
TENSORS = {f"layer.{i}": np.arange(100 * i, 100 * i + 50, dtype=np.int32) for i in range(6)}


def names(gmm, path):
    return [tensor["name"] for tensor in json.loads(gmm("ls", path, "--json").stdout)["tensors"]]


def check_whole(gmm, path):
    assert sorted(names(gmm, path)) == sorted(TENSORS)
    for name in ("layer.0", "layer.5"):
        assert gmm("cat", path, name).stdout == TENSORS[name].tobytes()


def refusal(gmm, path):
    return gmm("load", path, status=1).stderr.decode()


@pytest.fixture
def folder(tmp_path):
    """Three shards, named and split by huggingface_hub."""
    split = split_state_dict_into_shards_factory(
        TENSORS,
        get_storage_size=lambda array: array.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=400,
    )
    folder = tmp_path / "model"
    folder.mkdir()
    for file, members in split.filename_to_tensors.items():
        save_file({name: TENSORS[name] for name in members}, folder / file, {"format": "pt"})
    index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    (folder / INDEX).write_text(json.dumps(index, indent=2))
    return folder


def shard(number):
    return f"model-0000{number}-of-00003.safetensors"


def remap(folder, changes):
    index = json.loads((folder / INDEX).read_text())
    pairs = (index["weight_map"] | changes).items()
    index["weight_map"] = {name: file for name, file in pairs if file is not None}
    (folder / INDEX).write_text(json.dumps(index))


def test_a_directory_or_its_index_with_other_files_beside_them(gmm, folder):
    save_file({"other": np.zeros(1)}, folder / "consolidated.safetensors")
    (folder / "._model.safetensors").write_bytes(b"\0\5\26\7")
    check_whole(gmm, folder)
    check_whole(gmm, folder / INDEX)


def test_an_index_as_an_editor_saves_it(gmm, folder):
    text = (folder / INDEX).read_text()
    (folder / INDEX).write_bytes(b"\xef\xbb\xbf\r\n" + text.replace("\n", "\r\n").encode())
    check_whole(gmm, folder)


def test_a_tensor_that_the_index_omits_still_loads(gmm, folder):
    remap(folder, {"layer.5": None})
    check_whole(gmm, folder)


def test_the_index_decides_between_two_copies(gmm, folder):
    stale = {"layer.0": TENSORS["layer.0"] + 1}
    save_file({name: TENSORS[name] for name in ("layer.4", "layer.5")} | stale, folder / shard(3))
    check_whole(gmm, folder)
    remap(folder, {"layer.0": None})
    assert "is in both" in refusal(gmm, folder)


@pytest.mark.parametrize("index", [INDEX, "other.safetensors.index.json"])
@pytest.mark.parametrize("spelling", ["model.safetensors", "./model.safetensors"])
def test_model_safetensors_as_one_of_the_shards(gmm, folder, tmp_path, index, spelling):
    (folder / shard(1)).rename(folder / "model.safetensors")
    remap(folder, {"layer.0": spelling, "layer.1": spelling})
    (folder / INDEX).rename(folder / index)
    check_whole(gmm, folder)

    before = {path: path.read_bytes() for path in folder.iterdir()}
    gmm("convert", folder, folder, status=1)
    gmm("convert", folder, tmp_path / "copy")
    check_whole(gmm, tmp_path / "copy")
    for options in ([], ["--shard-size=400"]):
        done = gmm("convert", tmp_path / "copy", folder, *options, status=1)
        assert b"one of several shards" in done.stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_the_hugging_face_cache(gmm, folder, tmp_path):
    repository = tmp_path / "models--org--name"
    snapshot = repository / "snapshots" / ("5e" * 20)
    for made in (snapshot, repository / "blobs", repository / "refs"):
        made.mkdir(parents=True)
    for number, file in enumerate(folder.iterdir()):
        shutil.move(file, repository / "blobs" / f"{number:064x}")
        (snapshot / file.name).symlink_to(f"../../blobs/{number:064x}")
    check_whole(gmm, repository)
    (repository / "snapshots" / ("6f" * 20)).mkdir()
    assert "no main branch" in refusal(gmm, repository)
    (repository / "refs/main").write_text(snapshot.name)
    for path in (repository, snapshot, snapshot / INDEX):
        check_whole(gmm, path)

    (snapshot / shard(2)).resolve().unlink()
    assert f'"{shard(2)}" is missing' in refusal(gmm, repository)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("../outside.safetensors", "outside its directory"),
        ("sub/../../outside.safetensors", "outside its directory"),
        ("{tmp}/outside.safetensors", "outside its directory"),
        ("gone.safetensors", '"gone.safetensors" is missing'),
        (shard(3), "which lacks it"),
        ("", "names no file"),
    ],
)
def test_an_index_that_names_the_wrong_shard(gmm, folder, tmp_path, file, message):
    save_file({"layer.0": TENSORS["layer.0"]}, tmp_path / "outside.safetensors")
    remap(folder, {"layer.0": file.format(tmp=tmp_path)})
    assert message in refusal(gmm, folder)


def test_a_bad_shard_is_named(gmm, folder):
    path = folder / shard(2)
    path.write_bytes(path.read_bytes()[:-1])
    assert f'shard "{shard(2)}": truncated' in refusal(gmm, folder)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert f'shard "{shard(2)}": this is a Git LFS pointer' in refusal(gmm, folder)


def test_directories_without_one_checkpoint(gmm, folder):
    text = (folder / INDEX).read_text()
    (folder / INDEX).write_text(text[:-20])
    assert "cannot be read as JSON" in refusal(gmm, folder)
    (folder / INDEX).write_text(f"// a comment\n{text}")
    assert "cannot be read as JSON: invalid token near '/'" in refusal(gmm, folder)
    (folder / INDEX).unlink()
    assert "but no index" in refusal(gmm, folder)
    for number in (1, 2, 3):
        (folder / shard(number)).rename(folder / f"{'abc'[number - 1]}.safetensors")
    assert "several checkpoints" in refusal(gmm, folder)
    (folder / "a.safetensors").unlink()
    (folder / "b.safetensors").rename(folder / "pytorch_model.bin")
    assert names(gmm, folder) == ["layer.4", "layer.5"]
    (folder / "c.safetensors").unlink()
    assert names(gmm, folder) == ["layer.2", "layer.3"]
    (folder / "pytorch_model.bin").rename(folder / "optimizer.bin")
    assert "no safetensors file" in refusal(gmm, folder)


def test_the_shards_of_a_killed_save_do_not_hide_the_old_weights(gmm, folder):
    (folder / INDEX).unlink()
    save_file({"old": np.zeros(1)}, folder / "adapter_model.safetensors")
    assert names(gmm, folder) == ["old"]


def test_more_shards_than_descriptors(gmm, tmp_path):
    save_file({str(i): np.zeros(1) for i in range(40)}, tmp_path / "a")
    gmm("convert", tmp_path / "a", tmp_path / "many", "--shard-size=1")

    def ls(limit):
        command = ["sh", "-c", f'ulimit {limit} && exec "$@"', "sh", BUILD / "bin/gmm", "ls"]
        return subprocess.run([*command, tmp_path / "many"], capture_output=True)

    assert ls("-Sn 20").returncode == 0
    assert b"ulimit -n" in ls("-n 20").stderr


def test_an_empty_tensor_whose_leading_sizes_overflow(gmm, tmp_path):
    path = reference.write(tmp_path / "a", {"e": ("U8", [2**62, 3, *[1] * 10, 0], b"")})
    gmm("load", path)
    gmm("verify", path)


HEADER = (
    '{"__metadata__":{"k":"v\\n"},"a":{"dtype":"U8","shape":[2,2],"data_offsets":[0,4]},'
    '"é":{"shape":[],"data_offsets":[4,8],"dtype":"F32"},'
    '"z":{"dtype":"I8","shape":[0],"data_offsets":[8,8]}}'
)
PIECES = [*'{}[],:"\\ \n\t\0-.e0148', "null", '"a"', '"x":1,', '"x":{"y":[]},', "\\u0061", "\x7f"]


def edits(count):
    rng = random.Random(0)
    yield HEADER.replace('{"dtype":"U8","shape":[2,2],"data_offsets":[0,4]}', '["U8",[4],[0,4]]')
    yield HEADER.replace('"U8"', '{"U8":null}')
    yield HEADER.replace('"z"', '"a":{"dtype":"U16","shape":[2],"data_offsets":[0,4]},"z"')
    yield HEADER.replace("{", '{"z":{"dtype":"U8","shape":[4],"data_offsets":[4,0]},', 1)
    for _ in range(count):
        text = rng.choice([HEADER, HEADER.replace("é", "e")])
        at = rng.randrange(len(text) + 1)
        yield text[:at] + rng.choice([*PIECES, ""]) + text[at + rng.randrange(2) :]


def test_edited_headers_get_the_verdict_of_the_reference(tmp_path):
    path = tmp_path / "edited.safetensors"
    accepted = 0
    for text in edits(600):
        header = text.encode()
        path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(range(8)))
        done = subprocess.run([BUILD / "bin/gmm", "ls", path, "--json"], capture_output=True)
        assert b"Sanitizer" not in done.stderr and b"runtime error" not in done.stderr
        try:
            theirs = {name: t[:2] for name, t in reference.read(path).items()}
        except safetensors.SafetensorError:
            assert done.returncode == 1, text
            continue
        assert done.returncode == 0, (text, done.stderr)
        listed = json.loads(done.stdout)["tensors"]
        assert {t["name"]: (t["dtype"], t["shape"]) for t in listed} == theirs, text
        accepted += 1
    assert accepted > 30
