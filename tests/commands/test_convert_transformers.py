# SPDX-License-Identifier: GPL-2.0
"""transformers reads what gmm convert writes. It runs in an environment of its own."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors import safe_open

MODEL = "distilbert/distilgpt2"
CLIENT = Path(__file__).with_name("transformers_client.py")

pytestmark = pytest.mark.skipif(
    not os.environ.get("GMM_TEST_ALL"), reason="needs PyTorch; scripts/test --all runs it"
)


def dtypes(path):
    with safe_open(path, "numpy") as file:
        return {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118


def test_a_converted_model_gives_the_logits_of_its_own_bf16_load(gmm, tmp_path):
    env = os.environ.get("GMM_TEST_TRANSFORMERS")
    assert env, "GMM_TEST_TRANSFORMERS names no environment with transformers and PyTorch"
    weights = Path(hf_hub_download(MODEL, "model.safetensors"))
    original, converted = weights.parent, tmp_path / "converted"
    assert dtypes(weights) == {"F32"}

    gmm("convert", original, converted, "--dtype", "bf16", "--shard-size", "100M")
    shards = list(converted.glob("*.safetensors"))
    assert len(shards) > 1 and all(dtypes(shard) == {"BF16"} for shard in shards)
    shutil.copy(hf_hub_download(MODEL, "config.json"), converted)

    command = [Path(env, "bin/python"), "-B", CLIENT, tmp_path, original, converted]
    subprocess.run(command, check=True, timeout=600)
    expected, report = (json.loads((tmp_path / f"{n}.json").read_text()) for n in (0, 1))
    assert report == expected and report["weights"] and not report["missing_keys"]
    expected, logits = (np.load(tmp_path / f"{n}.npy") for n in (0, 1))
    assert np.ptp(expected) > 1 and np.array_equal(logits, expected)
