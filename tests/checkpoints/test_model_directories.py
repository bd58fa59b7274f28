# SPDX-License-Identifier: GPL-2.0
"""Directories as transformers, diffusers and peft write them: variants, stems and pipelines."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

UNET = "diffusion_pytorch_model"


def lay_out(directory, *names):
    """Each file has one tensor, which holds the file's name. An index gets one shard."""
    for name in names:
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if ".index." in name:
            stem, variant = path.name.split(".")[0], path.name.partition(".index")[2][:-5]
            shard = path.with_name(f"{stem}{variant}-00001-of-00001.safetensors")
            path.write_text(json.dumps({"weight_map": {"w": shard.name}}))
            path = shard
        if path.suffix == ".json":
            path.write_text("{}")
        else:
            save_file({"w": np.frombuffer(name.encode(), np.uint8)}, path)
    return directory


@pytest.mark.parametrize(
    ("chosen", "others", "variant"),
    [
        ("model.safetensors.index.fp16.json", "", None),
        ("model.fp16.safetensors", "pytorch_model.bin", None),
        ("model.safetensors", "model.fp16.safetensors adapter_model.safetensors", None),
        ("model.safetensors.index.json", "model.fp16.safetensors manifest.safetensors", None),
        ("model.safetensors.index.fp16.json", "model.safetensors model.bf16.safetensors", "fp16"),
        ("model.fp16.safetensors", "model.safetensors.index.json", "fp16"),
        (f"{UNET}.safetensors", f"{UNET}.safetensors.index.fp16.json {UNET}.bin", None),
        (f"{UNET}.non_ema.safetensors", f"{UNET}.safetensors", "non_ema"),
        ("adapter_model.safetensors", "value_head.safetensors training_args.bin", None),
        ("pytorch_model.bin", "optimizer.pt other.pt pytorch_model.fp16.bin", None),
        ("pytorch_model.fp16.bin", "pytorch_model.bin", "fp16"),
        ("last.ckpt", "optimizer.pt scheduler.pt rng_state_0.pth training_args.bin", None),
    ],
)
def test_which_weights_a_directory_opens_as(gmm, tmp_path, chosen, others, variant):
    lay_out(tmp_path, chosen, *others.split())
    options = ["--variant", variant] * bool(variant)
    assert gmm("cat", tmp_path, "w", *options).stdout.decode() == chosen


def test_a_choice_that_is_unclear_or_impossible_is_refused(gmm, tmp_path):
    lay_out(tmp_path, "model.fp16.safetensors", "model.safetensors.index.bf16.json")
    for arguments, cause in [
        ([tmp_path], "name one, or a variant"),
        ([tmp_path, "--variant=ema"], 'no weights of the variant "ema"'),
        ([tmp_path, "--variant=../x"], "part of a file's name"),
        ([tmp_path / "model.fp16.safetensors", "--variant=fp16"], "needs a directory"),
    ]:
        assert cause in gmm("ls", *arguments, status=1).stderr.decode()


PARTS = {
    "te": "te/model.safetensors",
    "unet": f"unet/{UNET}.safetensors.index.json",
}
HALF = f"unet/{UNET}.fp16.safetensors"


@pytest.fixture
def pipeline(tmp_path):
    configs = "te/config.json", "unet/config.json", "scheduler/scheduler_config.json"
    directory = lay_out(tmp_path / "a", *PARTS.values(), HALF, *configs, "unused/model.safetensors")
    index = {name: ["library", "Class"] for name in PARTS}
    index |= {"scheduler": ["diffusers", "DDIMScheduler"]}
    index |= {"_class_name": "Pipeline", "unused": [None, None]}
    (directory / "model_index.json").write_text(json.dumps(index))
    return directory


def test_a_pipeline_is_one_checkpoint(gmm, pipeline, tmp_path):
    listed = json.loads(gmm("ls", pipeline, "--json").stdout)["tensors"]
    assert [tensor["name"] for tensor in listed] == ["te.w", "unet.w"]
    for options, unet in ([], PARTS["unet"]), (["--variant=fp16"], HALF):
        gmm("convert", pipeline, tmp_path / "flat.safetensors", *options)
        flat = {
            k: v.tobytes().decode() for k, v in load_file(tmp_path / "flat.safetensors").items()
        }
        assert flat == {"te.w": PARTS["te"], "unet.w": unet}
        for command in "verify", "load":
            assert json.loads(gmm(command, pipeline, "--json", *options).stdout)["tensors"] == 2

    (pipeline / PARTS["te"]).unlink()
    assert 'component "te"' in gmm("ls", pipeline, status=1).stderr.decode()


def test_a_conversion_of_one_variant_leaves_the_others_out(gmm, pipeline, tmp_path):
    gmm("convert", pipeline, tmp_path / "b", "--variant=fp16")
    weights = (tmp_path / "b").rglob("*.safetensors*")
    found = {str(path.relative_to(tmp_path / "b")) for path in weights}
    assert found == {PARTS["te"], HALF, "unused/model.safetensors"}


def test_a_key_selects_tensors_and_leaves_their_names(gmm, tmp_path):
    tensors = {name: np.full(2, i, "f4") for i, name in enumerate(["model.a", "models", "optim.a"])}
    source, out = tmp_path / "state.safetensors", tmp_path / "out.safetensors"
    save_file(tensors, source, {"model.note": "kept", "step": "3"})
    gmm("convert", source, out, "--key", "model", "--dtype", "f16")
    assert {name: (t.dtype, t.tolist()) for name, t in load_file(out).items()} == {
        "a": ("f2", [0, 0])
    }
    assert json.loads(gmm("ls", out, "--json").stdout)["metadata"] == {
        "note": "kept",
        "format": "pt",
    }
    assert b"no tensor's name" in gmm("convert", source, out, "--key", "mod", status=1).stderr


def test_a_pipeline_never_opens_with_other_weights_or_without_some(gmm, pipeline, tmp_path):
    def refused(cause, *options):
        for command in ["ls", pipeline], ["convert", pipeline, tmp_path / "b"]:
            assert cause in gmm(*command, *options, status=1).stderr.decode()

    refused('the variant "fp61"', "--variant=fp61")
    (pipeline / PARTS["te"]).rename(pipeline / "te/model.ema.safetensors")
    refused('it has the variant "ema"', "--variant=fp16")
    (pipeline / "te").rename(pipeline / "moved")
    refused('component "te": its directory is missing', "--variant=fp16")


def test_a_key_takes_one_component(gmm, pipeline, tmp_path):
    gmm("convert", pipeline, tmp_path / "b", "--key=unet")
    assert gmm("cat", tmp_path / "b", "w").stdout.decode() == PARTS["unet"]


def test_an_export_does_not_hide_a_later_save(gmm, tmp_path):
    lay_out(tmp_path, "model.safetensors", "manifest.safetensors", "tensors-0-a.safetensors")
    os.utime(tmp_path / "model.safetensors", (1, 1))
    assert b"later distributed checkpoint" in gmm("ls", tmp_path, status=1).stderr


def test_a_misplaced_url_is_shown_without_its_credentials(gmm):
    url = "http://user:secret@127.0.0.1:9/model?token=secret"
    for arguments in [url], ["ls", "model", url]:
        assert b"secret" not in gmm(*arguments, status=2).stderr
