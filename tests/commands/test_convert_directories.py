# SPDX-License-Identifier: GPL-2.0
"""gmm convert of the directories of transformers, peft, diffusers and sentence-transformers."""

import fcntl
import json
import os

import pytest
import reference
from test_convert import CONFIG, cast, contents, floats, metadata

TENSORS = {f"t{i}": floats("F32", 500 + i) for i in range(3)}
HALVES = {name: cast(tensor, "F16") for name, tensor in TENSORS.items()}
UNET = "diffusion_pytorch_model"


def lay_out(folder, *names):
    """Each file holds its own name, unless it is weights or a configuration."""
    for name in names:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            path.mkdir()
        elif path.suffix == ".safetensors":
            reference.write(path, TENSORS)
        else:
            path.write_text(CONFIG if path.name == "config.json" else name)
    return folder


def shard(folder, stem, variant="", **index):
    folder.mkdir(parents=True, exist_ok=True)
    files = {name: f"{stem}{variant}-0000{name[1]}-of-00003.safetensors" for name in TENSORS}
    for name, file in files.items():
        reference.write(folder / file, {name: TENSORS[name]})
    text = json.dumps({"metadata": {"total_size": 1}, "weight_map": files} | index)
    (folder / f"{stem}.safetensors.index{variant}.json").write_text(text)
    return folder


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def read_index(path):
    index = json.loads(path.read_text())
    files = index["weight_map"]
    return index, {name: reference.read(path.parent / file)[name] for name, file in files.items()}


@pytest.mark.parametrize(
    ("weights", "others"),
    [
        (
            ["model.safetensors"],
            "optimizer.pt scheduler.pt rng_state.pth training_args.bin trainer_state.json "
            "pytorch_model_fsdp.bin optimizer.safetensors value_head.safetensors "
            "global_step5/mp_rank_00_model_states.pt optimizer_0/.metadata",
        ),
        (["adapter_model.safetensors"], "adapter_config.json value_head.safetensors"),
        (["adapter_model.safetensors", "b/adapter_model.safetensors"], "b/adapter_config.json"),
        (
            ["model.safetensors", "2_Dense/model.safetensors"],
            "modules.json 1_Pooling/config.json 3_Dense/extra.bin 4_Normalize/",
        ),
        (
            [f"unet/{UNET}.safetensors", f"unet/{UNET}.fp16.safetensors", "te/model.safetensors"],
            "model_index.json scheduler/scheduler_config.json",
        ),
    ],
    ids=["trainer", "lora", "two adapters", "sentence-transformers", "pipeline"],
)
def test_weights_are_cast_and_all_else_is_copied(gmm, tmp_path, weights, others):
    source, out = lay_out(tmp_path / "a", *weights, *others.split()), tmp_path / "b"
    report = json.loads(gmm("convert", source, out, "--dtype=f16", "--json").stdout)
    assert listing(out) == listing(source)
    files = sorted(name for name in others.split() if not name.endswith("/"))
    assert sorted(report["copied"]) == files and report["tensors"] == 3 * len(weights)
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in files)
    assert all(reference.read(out / name) == HALVES for name in weights)

    gmm("convert", source, source, "--dtype=f16")
    assert listing(out) == listing(source)
    assert all(reference.read(source / name) == HALVES for name in weights)


def test_other_copies_of_the_weights_are_named_and_left_out(gmm, tmp_path):
    stale = "pytorch_model.bin.index.json", "pytorch_model-00001-of-00002.bin", "tf_model.h5"
    source = lay_out(tmp_path / "a", "model.safetensors", ".git/HEAD", *stale)
    message = gmm("convert", source, tmp_path / "b").stderr.decode()
    assert listing(tmp_path / "b") == ["model.safetensors"]
    assert all(name in message for name in stale)


@pytest.mark.parametrize(("stem", "variant"), [(UNET, ""), (UNET, ".ema"), ("model", ".fp16")])
def test_shards_keep_the_names_that_their_loader_looks_for(gmm, tmp_path, stem, variant):
    source = shard(lay_out(tmp_path / "a", "config.json"), stem, variant)
    single, index = f"{stem}{variant}.safetensors", f"{stem}.safetensors.index{variant}.json"
    for out, options in ("b", []), ("c", ["--shard-size=1G"]):
        gmm("convert", source, tmp_path / out, "--dtype=f16", *options)
        assert listing(tmp_path / out) == ["config.json", single]
        assert reference.read(tmp_path / out / single) == HALVES

    gmm("convert", tmp_path / "b", tmp_path / "d", "--shard-size=2.1K")
    shards = [f"{stem}{variant}-0000{i}-of-00002.safetensors" for i in (1, 2)]
    assert listing(tmp_path / "d") == sorted(["config.json", index, *shards])
    assert read_index(tmp_path / "d" / index)[1] == HALVES
    gmm("verify", tmp_path / "d" / index, "--strict")
    # The old index would be loaded in place of the new file.
    assert b"name another" in gmm("convert", source, tmp_path / "d", status=1).stderr


def test_only_what_loads_from_shards_is_split(gmm, tmp_path):
    lora = lay_out(tmp_path / "lora", "adapter_model.safetensors", "adapter_config.json")
    assert b"no shards" in gmm("convert", lora, tmp_path / "b", "--shard-size=3K", status=1).stderr
    source = lay_out(tmp_path / "a", "model.safetensors", "2_Dense/model.safetensors")
    gmm("convert", source, tmp_path / "b", "--shard-size=3K")
    assert read_index(tmp_path / "b/model.safetensors.index.json")[1] == TENSORS
    assert listing(tmp_path / "b/2_Dense") == ["model.safetensors"]


@pytest.mark.parametrize("stem", ["model", UNET])
def test_the_metadata_of_an_index_is_kept(gmm, tmp_path, stem):
    pairs = {"total_parameters": 1503, "run": {"seed": [1]}, "note": "é", "dtype": "float32"}
    source = shard(tmp_path / "a", stem, metadata=pairs | {"total_size": 6012}, origin="x")
    gmm("convert", source, tmp_path / "b", "--dtype=f16", "--shard-size=2.1K")
    index, tensors = read_index(tmp_path / f"b/{stem}.safetensors.index.json")
    assert tensors == HALVES and index["origin"] == "x"
    assert index["metadata"].items() >= (pairs | {"total_size": 3006, "dtype": "float16"}).items()
    gmm("verify", tmp_path / "b", "--strict")

    gmm("convert", source, tmp_path / "c", "--dtype=f16")
    assert metadata(tmp_path / f"c/{stem}.safetensors") == {
        "total_parameters": "1503",
        "run": '{"seed":[1]}',
        "note": "é",
        "dtype": "float16",
        "format": "pt",
    }


def test_a_refusal_in_a_later_part_changes_nothing(gmm, tmp_path):
    source = lay_out(tmp_path / "a", "model.safetensors", "config.json", "z/model.safetensors")
    gmm("convert", source, tmp_path / "old")
    reference.write(source / "z/model.safetensors", {"w": ("F32", [1], b"\0\0\0\x7f")})
    before = contents(tmp_path), listing(tmp_path)
    for out in "a", "old", "new":
        assert (
            b"overflows" in gmm("convert", source, tmp_path / out, "--dtype=f16", status=1).stderr
        )
    assert (contents(tmp_path), listing(tmp_path)) == before


def test_a_pipeline_in_the_hugging_face_cache(gmm, tmp_path):
    snapshot = lay_out(tmp_path / "repo/snapshots/5e", "model_index.json", "vae/config.json")
    lay_out(tmp_path / "repo", "blobs/a.safetensors", "refs/")
    (tmp_path / "repo/refs/main").write_text("5e")
    for name in f"vae/{UNET}.safetensors", "vae/extra.safetensors":
        (snapshot / name).symlink_to("../../../blobs/a.safetensors")
    gmm("convert", tmp_path / "repo", tmp_path / "b", "--dtype=f16")
    assert listing(tmp_path / "b") == listing(snapshot)
    assert reference.read(tmp_path / f"b/vae/{UNET}.safetensors") == HALVES
    # Or transformers would load its components in another dtype than diffusers does.
    assert (tmp_path / "b/vae/config.json").read_text() == CONFIG


def test_the_walk_ends(gmm, tmp_path):
    source = lay_out(tmp_path / "a", "model.safetensors", "sub/notes")
    for _ in range(2):
        gmm("convert", source, source / "out")
    assert listing(source / "out") == ["model.safetensors", "sub", "sub/notes"]
    (source / "sub/up").symlink_to("..")
    assert b"this link leads" in gmm("convert", source, tmp_path / "b", status=1).stderr


def test_what_a_killed_conversion_left_is_removed_but_not_a_running_one(gmm, tmp_path):
    source = lay_out(tmp_path / "a", "model.safetensors", "config.json")
    out = lay_out(tmp_path / "b", ".gmm-convert/0", ".gmm-convert/1/model.safetensors")
    held = os.open(out / ".gmm-convert", os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    assert b"another conversion" in gmm("convert", source, out, status=1).stderr
    assert (out / ".gmm-convert/0").exists()
    os.close(held)
    gmm("convert", source, out)
    assert listing(out) == listing(source)
