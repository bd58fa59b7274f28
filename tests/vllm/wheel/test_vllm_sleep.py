# SPDX-License-Identifier: GPL-2.0
"""The worker's sleep() and wake_up(), with the weights in an arena."""

import errno
import logging
import types

import pytest
import torch

import libgmm


@pytest.fixture
def step(monkeypatch):
    """Calls execute_model(), and tells whether that reached vLLM's own, which cannot run."""
    from vllm.v1.worker.gpu_worker import Worker

    monkeypatch.setattr(Worker, "execute_model", lambda self, scheduler_output: True)
    return lambda worker, tokens=1: worker.execute_model(
        types.SimpleNamespace(total_num_scheduled_tokens=tokens)
    )


def info(worker):
    return worker.sleep_mode_backend.arena.info


def test_level_1_frees_all_and_copies_only_changes(worker, step, update, is_stock, first, second):
    with worker._maybe_get_memory_pool_context("kv_cache"):
        cache = torch.ones(32 << 20, dtype=torch.uint8, device="cuda")
    free, mapped = torch.cuda.mem_get_info()[0], info(worker).mapped
    worker.sleep(1)
    assert mapped > 0 and torch.cuda.mem_get_info()[0] - free >= mapped + cache.nbytes
    worker.wake_up()
    assert step(worker) and is_stock(worker.get_model(), first)
    worker.sleep(1)
    assert info(worker).copied == 0
    worker.wake_up()
    update(worker, second)
    worker.sleep(1)
    assert info(worker).copied > 0
    worker.wake_up()
    assert is_stock(worker.get_model(), second)


def test_level_2_refuses_steps_until_an_update(worker, step, update, is_stock, second):
    buffers = {name: each.clone() for name, each in worker.get_model().named_buffers()}
    worker.sleep(1)
    worker.wake_up()
    level_1 = info(worker).backups
    worker.sleep(2)
    assert info(worker).backups < level_1 / 2
    for _ in range(2):  # a sleep of level 1 does not make it forget
        worker.wake_up()
        with pytest.raises(libgmm.StaleError, match="model.embed_tokens.weight.*level 2"):
            step(worker)
        assert step(worker, tokens=0)
        worker.sleep(1)
    worker.wake_up(["weights"])
    update(worker, second)
    worker.wake_up(["kv_cache"])
    assert step(worker) and is_stock(worker.get_model(), second)
    assert buffers and all(
        torch.equal(v, buffers[k]) for k, v in worker.get_model().named_buffers()
    )


def test_a_parameter_that_no_reload_writes_is_named(worker, step, monkeypatch):
    draft = torch.nn.Module()
    with worker._maybe_get_memory_pool_context("weights"):
        draft.scale = torch.nn.Parameter(torch.ones(64, device="cuda"), requires_grad=False)
    draft.offloaded = torch.nn.Parameter(torch.ones(4))
    for preserved in ["draft.*"], []:
        with monkeypatch.context() as patch:
            patch.setattr(worker, "get_draft_model", lambda: draft)
            patch.setattr(worker.model_config, "sleep_preserve_parameter_names", preserved)
            worker.sleep(2)
        worker.wake_up()
        worker.reload_weights()
        if preserved:
            assert step(worker) and draft.scale.sum() == 64
    with pytest.raises(libgmm.StaleError, match='^"draft.scale" was discarded'):
        step(worker)
    draft.scale.fill_(1)
    assert step(worker)


@pytest.mark.parametrize("how", ["sleep", "discard"])
def test_sleeping_weights_are_neither_read_nor_written(worker, step, how):
    worker.sleep(1) if how == "sleep" else worker.discard(("weights",))
    worker.wake_up(["kv_cache"])
    for use in step, type(worker).reload_weights, type(worker).start_weight_update:
        with pytest.raises(libgmm.StaleError, match="asleep") as caught:
            use(worker)
        assert caught.value.errno == errno.ENXIO


def test_a_wake_without_memory_loses_nothing(worker, is_stock, first):
    worker.sleep(1)
    other = torch.empty(torch.cuda.mem_get_info()[0] >> 21 << 21, dtype=torch.uint8, device="cuda")
    with pytest.raises(MemoryError):
        worker.wake_up()
    assert info(worker).asleep and info(worker).mapped == 0
    del other
    worker.wake_up()
    assert is_stock(worker.get_model(), first)


def test_without_the_worker_it_warns_and_vllm_sleeps(start, is_stock, first, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    worker = start(first, enable_sleep_mode=True, sleep_mode_backend="gmm")
    free = torch.cuda.mem_get_info()[0]
    worker.sleep(1)
    assert torch.cuda.mem_get_info()[0] > free
    worker.wake_up()
    assert "needs --worker-cls libgmm.vllm.Worker" in caplog.text
    assert is_stock(worker.get_model(), first)
