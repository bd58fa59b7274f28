# SPDX-License-Identifier: GPL-2.0
"""A run under FSDP2 moves to gmm and back. Two gloo ranks run fsdp_ranks.py once."""

import os
import subprocess

import fsdp_ranks
import pytest
import ranks
import torch
import transformers
from conftest import BUILD


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    ranks.launch(fsdp_ranks.__file__, directory := tmp_path_factory.mktemp("fsdp"))
    return directory


@pytest.fixture(scope="module")
def results(directory):
    return torch.load(directory / "results")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("sharding", ["by rows", "by columns"])
def test_a_run_resumes_from_pytorchs_checkpoint_as_if_uninterrupted(results, sharding):
    assert len(results[sharding]["losses"]) == fsdp_ranks.STEPS - fsdp_ranks.SAVED_AT
    assert_equal(results[sharding], results["uninterrupted"])


def test_pytorchs_reader_resumes_from_a_conversion_of_ours(results):
    assert_equal(results["back"], results["uninterrupted"])


def test_a_run_starts_from_the_shards_of_a_tied_model(directory, results):
    index = (directory / "pretrained/model.safetensors.index.json").read_text()
    assert "embed_tokens" in index and "lm_head" not in index
    assert_equal(results["pretrained"]["weights"], results["uninterrupted"]["weights"])


def test_an_export_gives_the_same_logits(directory, results, tmp_path):
    command = [BUILD / "bin/gmm", "convert", directory / "final", tmp_path / "out"]
    subprocess.run([*command, "--key", "model"], check=True, timeout=120)
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors"]
    model, report = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values())
    assert_equal(model.state_dict(), results["uninterrupted"]["weights"])
    torch.testing.assert_close(model(fsdp_ranks.tokens(0)).logits, results["logits"])
