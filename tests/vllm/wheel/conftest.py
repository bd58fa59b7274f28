# SPDX-License-Identifier: GPL-2.0
"""vLLM's real worker, model runner and Llama. Attention cannot run, since Triton cannot."""

import os
import shutil

import pytest
import torch
import transformers

os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"

import libgmm.torch  # noqa: E402
from vllm import ModelRegistry  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402

CONFIG = transformers.LlamaConfig(
    architectures=["LlamaForCausalLM"],
    hidden_size=64,
    intermediate_size=128,
    max_position_embeddings=64,
    num_attention_heads=2,
    num_hidden_layers=2,
    num_key_value_heads=1,
    tie_word_embeddings=True,
    vocab_size=250,  # which vLLM pads
)


def configure(model, **options):
    defaults = {
        "attention_backend": "TRITON_ATTN",
        "dtype": "float16",
        "gpu_memory_utilization": 0.1,
        "max_num_batched_tokens": 64,
        "max_num_seqs": 2,
        "skip_tokenizer_init": True,
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL", "custom_ops": ["none"]},
    }
    return EngineArgs(model=str(model), **defaults | options).create_engine_config()


@pytest.fixture(scope="session")
def tensors():
    """Returns the weights of the model with that seed, without the tied head."""

    def make(seed):
        torch.manual_seed(seed)
        model = transformers.LlamaForCausalLM(CONFIG)
        return {name: torch.randn_like(each).half() / 8 for name, each in model.named_parameters()}

    return make


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    def save(tensors, **options):
        directory = tmp_path_factory.mktemp("model")
        libgmm.torch.save_file(tensors, directory, **{"shard_size": 64 << 10} | options)
        CONFIG.save_pretrained(directory)
        return directory

    return save


@pytest.fixture
def only_config(tmp_path):
    CONFIG.save_pretrained(tmp_path / "config")
    return tmp_path / "config"


@pytest.fixture(scope="session")
def first(save, tensors):
    return save(tensors(1))


@pytest.fixture(scope="session")
def second(save, tensors):
    return save(tensors(2))


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    """Returns a worker with a loaded model, as an executor starts it."""
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    # By name, vLLM would inspect it in a new process.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    store = f"file://{tmp_path_factory.mktemp('distributed')}/store"

    def start(model, **options):
        wrapper, config = WorkerWrapperBase(rpc_rank=0), configure(model, **options)
        ranks = {"local_rank": 0, "rank": 0, "is_driver_worker": True}
        wrapper.init_worker([{"vllm_config": config, "distributed_init_method": store, **ranks}])
        wrapper.init_device()
        wrapper.load_model()
        return wrapper.worker

    return start


@pytest.fixture(scope="session")
def worker_of_the_session(start, first, tmp_path_factory):
    """It has every part. Its checkpoint is deleted, as a trainer's may be."""
    copy = shutil.copytree(first, tmp_path_factory.mktemp("start") / "model")
    worker = start(
        copy,
        load_format="gmm",
        enable_sleep_mode=True,
        sleep_mode_backend="gmm",
        worker_cls="libgmm.vllm.CheckedWorker",
        weight_transfer_config={"backend": "gmm"},
    )
    shutil.rmtree(copy)
    return worker


@pytest.fixture
def worker(worker_of_the_session, first):
    """It is awake, and has the weights of `first`."""
    worker_of_the_session.wake_up()
    worker_of_the_session.reload_weights(weights_path=str(first))
    return worker_of_the_session


@pytest.fixture(scope="session")
def load(worker_of_the_session):
    """Returns the model that vLLM loads with these options."""
    from vllm.model_executor.model_loader import get_model

    def load(model, **options):
        config = configure(model, **options)
        with set_current_vllm_config(config):
            return get_model(vllm_config=config)

    return load


@pytest.fixture(scope="session")
def is_stock(load):
    """Tells whether a model equals the one that vLLM's own loader makes of a checkpoint."""
    stock = {}

    def is_stock(model, path):
        if path not in stock:
            stock[path] = dict(load(path).named_parameters())
        found = dict(model.named_parameters())
        assert found.keys() == stock[path].keys() and len(found) > 10
        return all(torch.equal(found[name], each) for name, each in stock[path].items())

    return is_stock


@pytest.fixture(scope="session")
def update():
    def update(worker, path, **options):
        worker.start_weight_update()
        worker.update_weights({"path": str(path), **options})
        worker.finish_weight_update()

    return update
