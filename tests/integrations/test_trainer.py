# SPDX-License-Identifier: GPL-2.0
"""libgmm.transformers, against the stock Trainer."""

import fractions
import json
import os
import threading
from contextlib import suppress

import pytest
import safetensors.torch
import torch
import transformers
from libgmm._divert_saves import diverted
from libgmm._staging import Staging
from libgmm.transformers import CheckpointMixin, Seq2SeqTrainer, Trainer
from trainer_runs import At, Plain, gpt, lora, one_of_two_ranks, state_of, train, trainer_for
from training_faults import (
    assert_same,
    at_every_change,
    file_size_limit,
    kill_self,
    run_until_killed,
    saves_held,
)
from transformers.trainer_utils import get_last_checkpoint

import libgmm
from libgmm import _save_queue

STOCK = {"cls": transformers.Trainer}


def files_in(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


@pytest.fixture
def slow_commits(monkeypatch):
    """No checkpoint appears until the event is set, or for a fifth of a second."""
    event, commit = threading.Event(), Staging.commit
    event.seconds = 0.2
    monkeypatch.setattr(Staging, "commit", lambda *a: (event.wait(event.seconds), commit(*a)))
    return event


@pytest.mark.parametrize("model", [gpt, lora, Plain])
def test_the_checkpoints_are_the_stock_ones_and_resume_exactly(tmp_path, model):
    stock = train(tmp_path / "stock", model=model, **STOCK)
    train(tmp_path / "gmm", model=model)
    assert files_in(tmp_path / "gmm") == files_in(tmp_path / "stock")
    for theirs in tmp_path.glob("stock/*/*.safetensors"):
        ours = tmp_path / "gmm" / theirs.relative_to(tmp_path / "stock")
        assert_same(safetensors.torch.load_file(ours), safetensors.torch.load_file(theirs))
        assert libgmm.verify(ours) and libgmm.verify(ours.with_name("optimizer.pt"))
    for origin in "gmm", "stock":
        resume = str(tmp_path / origin / "checkpoint-4")
        assert_same(state_of(train(tmp_path / "new", model=model, resume=resume)), state_of(stock))
    assert transformers.modeling_utils.safe_save_file is safetensors.torch.save_file


@pytest.mark.parametrize("limit", [1, 2])
@pytest.mark.parametrize("losses", [None, [3, 1, 2, 2], [4, 3, 2, 1]])
def test_rotation_and_the_best_model(tmp_path, limit, losses):
    run = tmp_path / "gmm"

    def newest():
        with suppress(FileNotFoundError):
            if path := get_last_checkpoint(run):
                with open(f"{path}/trainer_state.json") as file:
                    best = json.load(file)["best_model_checkpoint"] or path
                return sorted(os.listdir(path)), sorted(os.listdir(best))
            return None
        return "broken" if run.exists() else None

    stock = train(tmp_path / "stock", save_total_limit=limit, losses=losses, **STOCK)
    with at_every_change(newest) as seen:
        ours = train(run, save_total_limit=limit, losses=losses)
    assert_same(state_of(ours), state_of(stock))
    assert files_in(run) == files_in(tmp_path / "stock")
    best = stock.state.best_model_checkpoint
    assert ours.state.best_model_checkpoint == (best and best.replace("/stock/", "/gmm/"))
    whole = sorted(os.listdir(get_last_checkpoint(run)))
    seen = seen[seen.index((whole, whole)) :]
    assert len(seen) > 10 and seen == [(whole, whole)] * len(seen)


def test_a_kill_during_a_save_leaves_the_last_checkpoint(tmp_path, slow_commits):
    settings = dict(save_total_limit=1, losses=[3, 1, 2, 2])
    slow_commits.set()
    hold = {
        5: lambda: (_save_queue.wait(), slow_commits.clear(), vars(slow_commits).update(seconds=60))
    }
    run_until_killed(lambda: train(tmp_path / "run", At(hold | {7: kill_self}), **settings))
    assert sorted(os.listdir(tmp_path / "run")) == ["_gmm-staging", "checkpoint-4"]
    resumed = train(tmp_path / "run", resume=True, **settings)
    assert_same(state_of(resumed), state_of(train(tmp_path / "whole", **settings, **STOCK)))
    assert os.listdir(tmp_path / "run") == ["checkpoint-4"]


def test_a_kill_while_a_checkpoint_is_replaced(tmp_path):
    train(tmp_path, max_steps=2)
    (tmp_path / "_gmm-staging").mkdir()
    (tmp_path / "checkpoint-2").rename(tmp_path / "_gmm-staging/replaced-checkpoint-2")
    assert train(tmp_path, max_steps=4, resume=True).state.global_step == 4
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-2", "checkpoint-4"]


def test_a_checkpoint_on_sigterm(tmp_path, monkeypatch):
    def train_until_sigterm():
        def request():
            manager.is_checkpoint_requested = True

        trainer = trainer_for(tmp_path, At({3: request}), enable_jit_checkpoint=True)
        [manager] = (c.jit_manager for c in trainer.callback_handler.callbacks if "JIT" in str(c))
        trainer.train(resume_from_checkpoint=True)

    train(tmp_path, max_steps=2)
    with monkeypatch.context() as patch:
        patch.setattr(Staging, "commit", lambda *_: kill_self())
        run_until_killed(train_until_sigterm)
    assert len(os.listdir(tmp_path)) == 3
    train_until_sigterm()
    newest = os.listdir(get_last_checkpoint(tmp_path))
    assert sorted(newest) == sorted(os.listdir(tmp_path / "checkpoint-2"))


def test_training_goes_on_during_a_save(tmp_path, slow_commits):
    slow_commits.seconds, listed = 60, []
    train(tmp_path, At({3: lambda: (listed.extend(os.listdir(tmp_path)), slow_commits.set())}))
    assert listed == ["_gmm-staging"]


@pytest.mark.parametrize("steps", [4, 8])
def test_a_failed_save_is_raised_and_costs_no_checkpoint(tmp_path, steps):
    with file_size_limit() as limit, pytest.raises(libgmm.Error, match="File too large"):
        # The weights fit, and the optimiser does not.
        fill_disk = At({3: lambda: (_save_queue.wait(), limit(100_000))})
        train(tmp_path, fill_disk, max_steps=steps, save_total_limit=1)
    assert os.listdir(tmp_path) == ["checkpoint-2"]
    assert train(tmp_path, max_steps=4, resume=True).state.global_step == 4


def test_an_error_in_training_waits_for_the_save(tmp_path, slow_commits):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, At({2: lambda: 1 / 0}))
    assert os.listdir(tmp_path) == ["checkpoint-2"]


def test_code_that_uses_the_checkpoint_finds_it(tmp_path, slow_commits, monkeypatch):
    found = []

    def look(directory):
        found.append(os.path.exists(f"{directory}/checkpoint-2/optimizer.pt"))

    class Callback(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            look(args.output_dir)

    class Indifferent(Callback):
        reads_checkpoint = False

    class Subclass(Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            look(self.args.output_dir)

    train(tmp_path / "a", Callback(), max_steps=2)
    train(tmp_path / "b", cls=Subclass, max_steps=2)
    pushing = trainer_for(tmp_path / "c", max_steps=2)
    pushing.args.push_to_hub = True
    monkeypatch.setattr(
        transformers.Trainer, "_push_from_checkpoint", lambda _, at: look(f"{at}/..")
    )
    pushing.train()
    train(tmp_path / "d", Indifferent(), max_steps=2)
    assert found == [True, True, True, False]


def test_a_direct_call_finds_its_checkpoint(tmp_path, slow_commits):
    trainer = train(tmp_path, max_steps=1, save_strategy="no")
    trainer._save_checkpoint(trainer.model, None)
    assert os.listdir(tmp_path) == ["checkpoint-1"]


@pytest.mark.parametrize("method", ["save_model", "_save"])
def test_a_subclass_finds_the_weights_that_it_has_saved(tmp_path, method):
    found = []

    def save(self, output_dir, **keywords):
        with saves_held() as release:
            getattr(Trainer, method)(self, output_dir, **keywords)
            found.append(os.path.exists(f"{output_dir}/model.safetensors"))
            release()

    train(tmp_path, cls=type("Mine", (Trainer,), {method: save}), max_steps=2)
    assert found == [True]


def test_a_writer_that_was_imported_during_a_save_is_synchronous_later(tmp_path):
    with diverted(str(tmp_path), saves := []):
        from safetensors.torch import save_file
    save_file({"w": torch.ones(1)}, tmp_path / "w")
    assert not saves and (tmp_path / "w").exists()


def test_other_files_in_a_replaced_checkpoint_stay(tmp_path):
    train(tmp_path, max_steps=2, learning_rate=0)
    (tmp_path / "checkpoint-2/notes").write_text("mine")
    trained = train(tmp_path, max_steps=2)
    assert (tmp_path / "checkpoint-2/notes").read_text() == "mine"
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-2")
    assert_same(loaded.state_dict(), trained.model.state_dict())


def test_an_optimiser_that_needs_pickle(tmp_path):
    trainer = trainer_for(tmp_path, max_steps=2)
    trainer.create_optimizer().param_groups[0]["share"] = fractions.Fraction(1, 3)
    with pytest.warns(RuntimeWarning, match="torch.save.*Fraction"):
        trainer.train()
    saved = torch.load(tmp_path / "checkpoint-2/optimizer.pt", weights_only=False)
    assert_same(saved["state"], state_of(trainer)[1])


def test_a_setting_that_is_not_supported_warns(tmp_path, monkeypatch):
    monkeypatch.setattr("libgmm.transformers.is_torch_xla_available", lambda: True)
    with pytest.warns(RuntimeWarning, match="with XLA.*not atomic"):
        train(tmp_path, max_steps=2)
    assert "state" in torch.load(tmp_path / "checkpoint-2/optimizer.pt")


def test_the_mixin():
    assert issubclass(Seq2SeqTrainer, transformers.Seq2SeqTrainer)
    with pytest.raises(TypeError, match="before its Trainer"):
        type("Wrong", (transformers.Trainer, CheckpointMixin), {})


def test_two_ranks(tmp_path):
    torch.multiprocessing.start_processes(one_of_two_ranks, (tmp_path,), 2, start_method="fork")
    assert {"rng_state_0.pth", "rng_state_1.pth"} < {*os.listdir(tmp_path / "whole/checkpoint-2")}
