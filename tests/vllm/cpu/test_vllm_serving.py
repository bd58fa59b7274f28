# SPDX-License-Identifier: GPL-2.0
"""Whole engines, each in a process of its own, from a third party's CPU build. See ../serve."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM

# By default each rank wants a NUMA node of its own.
os.environ.update(
    OMP_NUM_THREADS="1", VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_WORKER_MULTIPROC_METHOD="spawn"
)

import libgmm.torch  # noqa: E402
import libgmm.vllm  # noqa: E402
from vllm import LLM, SamplingParams  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPTS = ["The capital of France is", "def fibonacci(n):"]
GMM = {"load_format": "gmm", "weight_transfer_config": {"backend": "gmm"}}


@contextlib.contextmanager
def engine(model, **options):
    small = {
        "distributed_executor_backend": "uni",
        "dtype": "bfloat16",
        "enable_prefix_caching": False,
        "enforce_eager": True,
        "gpu_memory_utilization": 0.1,
        "kv_cache_memory_bytes": 64 << 20,
        "max_model_len": 256,
    }
    llm = LLM(str(model), **small | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def tokens(llm):
    answers = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=12), use_tqdm=False)
    return [list(each.outputs[0].token_ids) for each in answers]


def update(llm, info):
    llm.start_weight_update()
    llm.update_weights({"update_info": info})
    llm.finish_weight_update()


@pytest.fixture(scope="module")
def saved(tmp_path_factory, flip_a_bit):
    """Directories: the model's other files, its weights, other weights, and those with damage."""
    hub = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    root = tmp_path_factory.mktemp("saved")
    shutil.copytree(hub, root / "config", ignore=shutil.ignore_patterns("*.safetensors"))
    weights = libgmm.torch.load_file(hub / "model.safetensors")
    libgmm.torch.save_file(weights, root / "same", shard_size="100MB")
    torch.manual_seed(0)
    other = {name: each * (1 + torch.randn_like(each) / 4) for name, each in weights.items()}
    for name in "other", "damaged":
        libgmm.torch.save_file(other, root / name, shard_size="100MB")
    flip_a_bit(root / "damaged")
    return root


@pytest.fixture(scope="module")
def stock(saved):
    """What vLLM generates with its own loader, from the hub's weights and from the other ones."""
    with engine(MODEL) as llm:
        same = tokens(llm)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(saved / "other")})
        other = tokens(llm)
    assert same != other and all(len(each) == 12 for each in same)
    return {"same": same, "other": other}


def test_a_hub_name_a_swap_and_a_refused_update(stock, saved):
    with engine(MODEL, **GMM) as llm:
        assert tokens(llm) == stock["same"]
        with pytest.raises(Exception, match="no weight was written.*checksum"):
            update(llm, {"path": str(saved / "damaged")})
        assert tokens(llm) == stock["same"]
        for name in "other", "same":
            update(llm, {"path": str(saved / name)})
            assert tokens(llm) == stock[name]


def test_a_start_from_s3(stock, saved, bucket):
    shutil.copytree(saved / "same", bucket / "same")
    options = {"load_format": "gmm", "model_loader_extra_config": {"weights": "s3://bucket/same/"}}
    with engine(saved / "config", **options) as llm:
        assert tokens(llm) == stock["same"]


def test_two_ranks_of_which_one_has_a_damaged_copy(tmp_path, flip_a_bit):
    """SmolLM2's nine heads cannot be halved, so this model is a random one."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = AutoConfig.from_pretrained(MODEL, **sizes, num_hidden_layers=2, num_key_value_heads=2)
    config.initializer_range = 0.2
    for seed, name in (1, "old"), (2, "new"), (2, "damaged"):
        torch.manual_seed(seed)
        weights = dict(AutoModelForCausalLM.from_config(config).named_parameters())
        libgmm.torch.save_file(weights, tmp_path / name, shard_size="100MB")
        config.save_pretrained(tmp_path / name)
    flip_a_bit(tmp_path / "damaged")
    ranks = {"distributed_executor_backend": "mp", "tensor_parallel_size": 2}
    with engine(tmp_path / "old", tokenizer=MODEL, **GMM, **ranks) as llm:
        old = tokens(llm)
        update(llm, {"path": str(tmp_path / "new")})
        assert tokens(llm) != old
        update(llm, {"path": str(tmp_path / "old")})
        assert tokens(llm) == old
        with pytest.raises(Exception, match="no weight was written.*checksum"):
            update(llm, [{"path": str(tmp_path / name)} for name in ("new", "damaged")])
        assert tokens(llm) == old


def test_this_versions_sleep_interface_is_refused():
    with pytest.raises(libgmm.Error, match=r"vLLM 0.32.0.*suspend takes \(self, level\).*0.36.0"):
        _ = libgmm.vllm.SleepBackend
