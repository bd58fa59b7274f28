# SPDX-License-Identifier: GPL-2.0
"""An update is written wholly, or refused before its first write."""

import shutil

import pytest
import safetensors.torch
import torch

import libgmm

LAST = "model.norm.weight"


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_a_swap_keeps_the_addresses(start, update, is_stock, first, second, monkeypatch, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    worker = start(first, weight_transfer_config={"backend": "gmm"})
    worker.init_weight_transfer_engine({})
    model = worker.get_model()
    addresses = [each.data_ptr() for each in model.parameters()]
    for path in second, first:
        update(worker, path)
        assert is_stock(model, path)
        assert [each.data_ptr() for each in model.parameters()] == addresses


def test_another_float_dtype_and_a_tied_head_fit(worker, update, is_stock, save, tensors, second):
    new = {name: each.float() for name, each in tensors(2).items()}
    update(worker, save(new | {"lm_head.weight": new["model.embed_tokens.weight"]}))
    assert is_stock(worker.get_model(), second)


def test_from_s3(worker, update, is_stock, second, bucket):
    shutil.copytree(second, bucket / "second")
    update(worker, "s3://bucket/second/")
    assert is_stock(worker.get_model(), second)


@pytest.fixture
def refused(worker, update, is_stock, first):
    def refused(path, message, **options):
        with pytest.raises(libgmm.Error, match=f"no weight was written.*{message}") as caught:
            update(worker, path, **options)
        assert is_stock(worker.get_model(), first)
        return caught.value

    return refused


def test_damage_is_refused(refused, worker, save, tensors, flip_a_bit):
    assert isinstance(refused(flip_a_bit(save(tensors(2))), "checksum"), libgmm.FormatError)
    # vLLM counts any update that did not finish as incomplete. An empty one clears that.
    assert worker.has_incomplete_weight_update()
    worker.start_weight_update()
    worker.finish_weight_update()
    assert not worker.has_incomplete_weight_update()


def test_a_missing_file_or_shard_is_refused(refused, save, tensors, tmp_path):
    refused(tmp_path / "nothing", "nothing")
    (shard := max(save(tensors(2)).glob("*.safetensors"))).unlink()
    refused(shard.parent, shard.name)


@pytest.mark.parametrize(
    "change, message",
    [
        ({LAST: None}, f"{LAST} is missing"),
        ({"zz.weight": torch.ones(1)}, "zz.weight is unexpected"),
        ({LAST: torch.ones(65).half()}, rf"{LAST} is F16 \[65\], not F16 \[64\]"),
        ({LAST: torch.ones(64, dtype=torch.int8)}, f"{LAST} is I8"),
    ],
    ids=["missing", "unexpected", "shape", "dtype"],
)
def test_another_model_is_refused(refused, save, tensors, change, message):
    refused(save({k: v for k, v in (tensors(2) | change).items() if v is not None}), message)


def test_no_checksums_need_consent(refused, worker, update, is_stock, tensors, second, tmp_path):
    safetensors.torch.save_file(tensors(2), tmp_path / "model.safetensors")
    refused(tmp_path, "lacks checksums")
    with pytest.raises(ValueError, match="must be true or false"):
        update(worker, tmp_path, require_checksums="false")
    update(worker, tmp_path, require_checksums=False)
    assert is_stock(worker.get_model(), second)


def test_a_start_from_dummy_weights(start, update, is_stock, only_config, second):
    worker = start(only_config, load_format="dummy", weight_transfer_config={"backend": "gmm"})
    with pytest.raises(libgmm.Error, match="cannot be compared.*check_layout"):
        update(worker, second)
    update(worker, second, check_layout=False)
    assert is_stock(worker.get_model(), second)


def test_a_failed_write_is_reported_until_an_update_repairs_it(
    worker, update, is_stock, save, tensors, second
):
    with pytest.raises(libgmm.Error, match="mix of old and new"):
        update(worker, save(tensors(3) | {"zz.weight": torch.ones(1)}), check_layout=False)
    worker.start_weight_update()
    with pytest.raises(libgmm.Error, match="earlier update failed"):
        worker.finish_weight_update()
    update(worker, second)
    assert is_stock(worker.get_model(), second)
