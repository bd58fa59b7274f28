# SPDX-License-Identifier: GPL-2.0
"""--load-format gmm gives the parameters that vLLM's own loader gives."""

import copy
import shutil
import types

import libgmm.torch
import libgmm.vllm
import pytest
import safetensors.torch
import torch

import libgmm

EMBEDDINGS = "model.embed_tokens.weight"


def gmm(**options):
    return {"load_format": "gmm", "model_loader_extra_config": options}


@pytest.mark.parametrize("options", [{}, {"backend": "pread", "budget": "1MiB"}, {"direct": True}])
def test_shards(load, is_stock, first, second, options):
    assert len(list(first.glob("*.safetensors"))) > 1
    model = load(first, **gmm(**options))
    assert is_stock(model, first) and not is_stock(model, second)


@pytest.mark.parametrize(
    "name, write",
    [("model.safetensors", safetensors.torch.save_file), ("pytorch_model.bin", torch.save)],
)
def test_the_files_of_other_writers(load, is_stock, first, tensors, only_config, name, write):
    write(tensors(1), only_config / name)
    assert is_stock(load(only_config, **gmm()), first)


@pytest.mark.parametrize("seed, how", [(11, "both"), (12, "view"), (13, "only the head")])
def test_tied_embeddings(load, is_stock, save, tensors, only_config, seed, how):
    """Each has its own seed, since a parameter that is not loaded holds an earlier model's."""
    tied = tensors(seed)
    tied = {"lm_head.weight": tied[EMBEDDINGS]} | tied
    path = only_config / "model.safetensors"
    if how == "only the head":
        del tied[EMBEDDINGS]
        safetensors.torch.save_file(tied, path, {EMBEDDINGS: "lm_head.weight"})
    else:
        libgmm.torch.save_file(tied, path, keep_views=how == "view")
    assert is_stock(load(only_config, **gmm()), save(tensors(seed)))


def test_s3(load, is_stock, first, only_config, bucket):
    shutil.copytree(first, bucket / "first")
    assert is_stock(load(only_config, **gmm(weights="s3://bucket/first/")), first)
    with pytest.raises(FileNotFoundError, match="s3://bucket/none"):
        load(only_config, **gmm(weights="s3://bucket/none/"))


def test_weights_is_only_for_the_target(start, is_stock, first, second, only_config):
    from vllm.model_executor.model_loader import get_model_loader

    worker = start(only_config, **gmm(weights=str(first)))
    worker.reload_weights()
    assert is_stock(worker.get_model(), first)
    draft = copy.copy(worker.model_config)
    draft.model = str(second)
    [path] = get_model_loader(worker.load_config).files(draft)
    assert path.startswith(str(second))
    worker.reload_weights(weights_path=str(second))
    assert is_stock(worker.get_model(), second)


def test_secondary_weights_and_the_filter_of_experts(worker, save):
    from vllm.model_executor.model_loader import get_model_loader

    names = [f"mlp.experts.{index}.up.weight" for index in range(3)]
    other = save({name: torch.ones(2) for name in names})
    loader = get_model_loader(worker.load_config)
    loader.local_expert_ids = {1}
    model = types.SimpleNamespace(secondary_weights=[loader.Source(str(other), None, prefix="a.")])
    found = [name for name, _ in loader.get_all_weights(worker.model_config, model)]
    assert found[-1] == f"a.{names[1]}" and EMBEDDINGS in found
    assert sum("experts" in name for name in found) == 1


def test_damage_is_refused(load, save, tensors, flip_a_bit):
    with pytest.raises(libgmm.FormatError, match="checksum"):
        load(flip_a_bit(save(tensors(1))), **gmm())


def test_a_shard_of_another_save_is_refused(load, save, tensors, second):
    mixed = save(tensors(1))
    shutil.copy(min(second.glob("*.safetensors")), min(mixed.glob("*.safetensors")))
    with pytest.raises(libgmm.FormatError):
        load(mixed, **gmm())


@pytest.mark.parametrize(
    "options, message",
    [({"wieghts": "x"}, "gmm has no 'wieghts'"), ({"verify": "no"}, "'verify' cannot be 'no'")],
)
def test_bad_options(options, message):
    from vllm.config.load import LoadConfig

    with pytest.raises(ValueError, match=message):
        libgmm.vllm.Loader(LoadConfig(**gmm(**options)))


@pytest.mark.parametrize("backend", ["mmap", "pread"])
def test_a_modules_tensors_arrive_together(worker, only_config, backend):
    """safetensors stores by dtype, and vLLM calls a module once for each run of its names."""
    from vllm.config.load import LoadConfig

    stored = {
        "model.a.scale": torch.full([2], 1.0),
        "lm_head.weight": torch.full([2], 2.0).half(),
        "model.a.weight": torch.full([2], 3, dtype=torch.int8),
    }
    safetensors.torch.save_file(stored, only_config / "model.safetensors")
    loader = libgmm.vllm.Loader(LoadConfig(**gmm(weights=str(only_config), backend=backend)))
    found = dict(loader.get_all_weights(worker.model_config, worker.get_model()))
    assert list(found) == sorted(stored)
    assert all(torch.equal(found[name], each) for name, each in stored.items())


def test_weights_decides_whether_the_head_is_tied(load, is_stock, save, tensors, only_config):
    """vLLM decides that from the checkpoint beside the configuration, which is not loaded."""
    with_head = save(tensors(21) | {"lm_head.weight": tensors(22)[EMBEDDINGS]})
    without = save(tensors(23))
    assert is_stock(load(only_config, **gmm(weights=str(with_head))), with_head)
    assert is_stock(load(with_head, **gmm(weights=str(without))), without)
