# SPDX-License-Identifier: GPL-2.0
"""gmm convert of what torch.save and transformers really write, and variant= in Python."""

import subprocess

import pytest
import safetensors.torch
import torch
from conftest import BUILD
from libgmm.torch import load_file, load_into, safe_open, stream_tensors

import libgmm


def convert(*arguments, status=0):
    command = [BUILD / "bin/gmm", "convert", *arguments]
    done = subprocess.run(command, env={"PATH": ""}, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stderr


def test_a_real_model_in_a_bin_gives_the_same_logits(tmp_path):
    transformers = pytest.importorskip("transformers")
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, tokens = load("distilbert/distilgpt2"), torch.arange(0, 50000, 5000)[None]
    model.config.save_pretrained(tmp_path / "old")
    torch.save(model.state_dict(), tmp_path / "old/pytorch_model.bin")
    convert(tmp_path / "old", tmp_path / "new")
    assert {p.name for p in (tmp_path / "new").iterdir()} == {"config.json", "model.safetensors"}
    with torch.no_grad():
        assert torch.equal(load(tmp_path / "new")(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("zipped", [True, False])
def test_the_reference_reader_finds_every_view_and_tie(tmp_path, zipped):
    fused, w = torch.arange(24.0), torch.arange(6.0).view(2, 3)
    model = {"q": fused[2:10], "k": fused[6:18].view(3, 4).T, "w": w, "tied": w, "turned": w.T}
    state = {"epoch": 3, "model": model, "ema": {"w": w}}
    torch.save(state, tmp_path / "run.pt", _use_new_zipfile_serialization=zipped)
    for key, expected in state.items():
        if key != "epoch":
            convert(tmp_path / "run.pt", tmp_path / "out.safetensors", "--key", key)
            found = safetensors.torch.load_file(tmp_path / "out.safetensors")
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_what_cannot_be_converted_is_named(tmp_path):
    torch.save({"model": {"w": torch.ones(2)}, "mask": torch.eye(2).to_sparse()}, tmp_path / "a.pt")
    assert '"mask" is' in convert(tmp_path / "a.pt", tmp_path / "b.safetensors", status=1)
    convert(tmp_path / "a.pt", tmp_path / "b.safetensors", "--key=model")
    assert [*load_file(tmp_path / "b.safetensors")] == ["w"]


def test_a_damaged_archive_does_not_get_valid_checksums(tmp_path):
    torch.save({"w": torch.full((64,), 65, dtype=torch.uint8)}, path := tmp_path / "a.pt")
    path.write_bytes(path.read_bytes().replace(b"A" * 64, b"A" * 63 + b"B"))
    assert "CRC" in convert(path, tmp_path / "b.safetensors", status=1)
    convert(path, tmp_path / "b.safetensors", "--no-verify")


def test_every_load_takes_a_variant_as_transformers_shards_it(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=64, n_positions=8)
    model, name = transformers.GPT2Model(config), "wte.weight"
    model.save_pretrained(tmp_path)
    model.half().save_pretrained(tmp_path, variant="fp16", max_shard_size=1000)
    half, into = model.state_dict()[name], {name: torch.empty(64, 8)}
    load_into(into, tmp_path, strict=False, variant="fp16")
    with safe_open(tmp_path, "pt", variant="fp16") as file:
        for found in (
            file.get_tensor(name),
            load_file(tmp_path, variant="fp16")[name],
            load_file(tmp_path, variant="fp16", shared="require")[name],
            dict(stream_tensors(tmp_path, variant="fp16"))[name],
            torch.from_dlpack(libgmm.load_tensors(tmp_path, variant="fp16")[name]),
        ):
            assert found.dtype == torch.float16 and torch.equal(found, half)
    assert torch.equal(into[name], half.float()) and not torch.equal(
        load_file(tmp_path)[name], into[name]
    )


def test_values_that_are_lost_are_named_and_their_file_stays(tmp_path):
    state = {"w": torch.ones(2), "rng": b"state", "format": "v2"}
    torch.save(state, path := tmp_path / "run.pt")
    assert "name another file" in convert(path, path, status=1)
    assert '"rng"' in convert(path, tmp_path / "out.safetensors")
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata() == {"rng": "<bytes>", "_format": "v2", "format": "pt"}


def test_a_bin_beside_other_safetensors_is_cast_too(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "pytorch_model.bin")
    safetensors.torch.save_file({"a": torch.ones(2)}, tmp_path / "adapter_model.safetensors")
    convert(tmp_path, tmp_path / "out", "--dtype=bf16")
    assert load_file(tmp_path / "out")["w"].dtype == torch.bfloat16


def test_cat_of_a_large_transposed_tensor(tmp_path):
    w = torch.arange(1 << 20, dtype=torch.int32).view(1024, -1).T
    torch.save({"w": w}, tmp_path / "a.pt")
    command = [BUILD / "bin/gmm", "cat", tmp_path / "a.pt", "w"]
    assert subprocess.check_output(command) == w.contiguous().numpy().tobytes()
