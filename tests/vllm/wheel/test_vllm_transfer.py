# SPDX-License-Identifier: GPL-2.0
"""An update is written wholly, or refused before its first write."""

import shutil
from types import SimpleNamespace

import libgmm.torch
import pytest
import safetensors.torch
import torch

import libgmm

EMBEDDINGS = "model.embed_tokens.weight"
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
    update(worker, save(new | {"lm_head.weight": new[EMBEDDINGS]}))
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


@pytest.mark.parametrize("check_layout", [True, False])
def test_a_head_that_a_tied_model_would_drop_is_refused(refused, save, tensors, check_layout):
    path = save(tensors(2) | {"lm_head.weight": tensors(3)[EMBEDDINGS]})
    refused(path, "lm_head.weight differs from the embeddings", check_layout=check_layout)


@pytest.mark.parametrize("tied", [True, False])
def test_with_lora(start, update, save, tensors, tied):
    old, new = (
        tensors(n) | {"lm_head.weight": tensors(n if tied else n + 1)[EMBEDDINGS]} for n in (4, 6)
    )
    lora = {"enable_lora": True, "lora_target_modules": ["embed_tokens", "lm_head", "o_proj"]}
    worker = start(save(old), **lora, weight_transfer_config={"backend": "gmm"})
    other = tensors(2) | ({"lm_head.weight": new["lm_head.weight"]} if tied else {})
    with pytest.raises(libgmm.Error, match="no weight was written.*lm_head.weight"):
        update(worker, save(other))
    update(worker, save(new))
    model = worker.get_model()
    assert torch.equal(model.lm_head.weight[:250].cpu(), new["lm_head.weight"])
    assert torch.equal(model.model.embed_tokens.base_layer.weight[:250].cpu(), new[EMBEDDINGS])


@pytest.mark.parametrize("how", ["deleted", "replaced"])
def test_what_was_verified_is_written(
    worker, update, is_stock, save, tensors, second, monkeypatch, how
):
    from vllm.model_executor.model_loader import reload

    path, start_reload = save(tensors(2)), reload.start_reload

    def as_the_trainer_goes_on(model):
        shutil.rmtree(path) if how == "deleted" else libgmm.torch.save_file(tensors(3), path)
        start_reload(model)

    monkeypatch.setattr(reload, "start_reload", as_the_trainer_goes_on)
    update(worker, path)
    assert is_stock(worker.get_model(), second)


def test_a_module_that_cannot_reload_refuses(refused, worker, second, monkeypatch):
    from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

    class Table(torch.nn.Module, WeightReloadValidator):
        def validate_weight_reload(self):
            raise RuntimeError("this table is shared")

    monkeypatch.setitem(worker.get_model()._modules, "table", Table())
    refused(second, "this table is shared")


def test_a_rank_with_a_bad_request_tells_the_others(worker, monkeypatch):
    """They have their own requests, and would wait for it."""
    from libgmm.vllm import _transfer

    told = []
    monkeypatch.setattr(_transfer, "_any_ranks", told.append)
    worker.start_weight_update()
    with pytest.raises(ValueError, match="pth"):
        worker.update_weights([{"pth": "x"}])
    assert len(told) == 1 and "pth" in told[0]


def test_ranks_that_opened_different_saves_refuse(
    refused, worker, update, is_stock, save, tensors, second, monkeypatch
):
    """The other rank opened the path before a save that changed one value."""
    from libgmm._checkpoint import Checkpoint
    from libgmm._fingerprint import fingerprint
    from libgmm.vllm import _transfer

    def gather(every, own, group):
        every[:] = own, (None, fingerprint(Checkpoint(second)))

    pair, alone = SimpleNamespace(world_size=2, cpu_group=None), SimpleNamespace(world_size=1)
    groups = SimpleNamespace(
        get_tp_group=lambda: pair, get_pcp_group=lambda: alone, get_pp_group=lambda: alone
    )
    monkeypatch.setattr(_transfer, "distributed", groups)
    monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
    edited = tensors(2)
    edited[LAST][0] += 1
    refused(save(edited), "different checkpoints")
    update(worker, second)
    assert is_stock(worker.get_model(), second)
