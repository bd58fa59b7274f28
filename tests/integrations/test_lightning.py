# SPDX-License-Identifier: GPL-2.0
"""libgmm.lightning, in the real Trainer and Fabric of both distributions."""

import fractions
import os
import pickle
import threading
from concurrent import futures
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import fsspec
import lightning
import lightning_fabric
import pytest
import pytorch_lightning
import torch
from libgmm.lightning import CheckpointIO
from lightning.pytorch.cli import LightningCLI
from lightning_ranks import (
    Model,
    Steps,
    load_on_another_rank,
    rendezvous_at,
    resume_on_two_ranks,
    trainer_for,
)
from training_faults import (
    assert_same,
    at_every_change,
    file_size_limit,
    kill_self,
    run_until_killed,
    saves_held,
)

import libgmm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class StandaloneModel(Steps, pytorch_lightning.LightningModule):
    pass


class AtEpochStart(lightning.Callback):
    def __init__(self, actions):
        self.actions = actions

    def on_train_epoch_start(self, trainer, module):
        self.actions.get(trainer.current_epoch, lambda: None)()


def fit(directory, epochs, *callbacks, model=Model, seed=0, resume=None, **arguments):
    lightning.seed_everything(seed, verbose=False)
    trainer = trainer_for(directory, epochs, *callbacks, **arguments)
    trainer.fit(model(), ckpt_path=resume)
    return trainer


def state_of(trainer):
    return trainer.lightning_module.state_dict(), trainer.optimizers[0].state_dict()["state"]


@pytest.fixture(autouse=True)
def environment_restored():
    """Lightning leaves its seed and its rendezvous there."""
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        yield


@pytest.mark.parametrize(
    "package, model", [(lightning.pytorch, Model), (pytorch_lightning, StandaloneModel)]
)
def test_a_resumed_run_matches_an_uninterrupted_one(tmp_path, package, model):
    kind = dict(package=package, model=model, saves={"save_last": True})
    stock = fit(tmp_path / "stock", 4, plugins=None, **kind)
    fit(tmp_path / "run", 2, **kind)
    resumed = fit(tmp_path / "run", 4, seed=1, resume="last", **kind)
    assert_same(state_of(resumed), state_of(stock))

    best = resumed.checkpoint_callback.best_model_path
    assert libgmm.verify(best)
    with open(best, "rb") as file:
        for source in best, Path(best), f"file://{best}", file:
            loaded = model.load_from_checkpoint(source)
            assert_same(loaded.state_dict(), state_of(stock)[0])
            assert loaded.hparams.home == Path("data")


def test_the_random_state_can_be_left_out(tmp_path):
    fit(tmp_path, 1, plugins=CheckpointIO(random_state=False))
    assert "libgmm.random_state" not in libgmm.load(tmp_path / "epoch=0-step=4.ckpt")


def test_a_checkpoint_from_torch_save_resumes(tmp_path):
    first = fit(tmp_path, 2, plugins=None)
    path = first.checkpoint_callback.best_model_path
    assert_same(state_of(fit(tmp_path, 2, seed=1, resume=path)), state_of(first))
    assert fit(tmp_path, 3, resume=path).global_step == 12
    assert_same(
        Model.load_from_checkpoint(path, weights_only=False).state_dict(), state_of(first)[0]
    )


def test_a_kill_during_a_save_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    saves = {"save_last": "link"}
    holding = saves_held()
    actions = {2: lambda: (CheckpointIO().wait(), holding.__enter__()), 3: kill_self}
    run_until_killed(lambda: fit(tmp_path / "run", 4, AtEpochStart(actions), saves=saves))
    assert os.readlink(tmp_path / "run/last.ckpt") == "epoch=1-step=8.ckpt"
    resumed = fit(tmp_path / "run", 4, seed=1, resume="last", saves=saves)
    assert_same(state_of(resumed), state_of(fit(tmp_path / "whole", 4)))


def test_the_link_never_dangles(tmp_path):
    last = tmp_path / "last.ckpt"
    with at_every_change(lambda: last.is_symlink() and not last.exists()) as dangling:
        fit(tmp_path, 4, saves={"save_last": "link"})
    assert len(dangling) > 6 and not any(dangling)
    assert sorted(os.listdir(tmp_path)) == ["epoch=3-step=16.ckpt", "last.ckpt"]


def test_training_goes_on_during_a_save_which_has_the_state_at_the_call(tmp_path):
    # Each checkpoint has the same name, so the second gets a version although the first is absent.
    saves = dict(filename="same", monitor="step_number", mode="min", save_top_k=2)
    listed = []

    class Release(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 9:
                listed.extend(tmp_path.glob("run/*.ckpt"))
                release()

    with saves_held() as release:
        fit(tmp_path / "run", 3, Release(), saves=saves)
    assert listed == []
    fit(tmp_path / "stock", 3, saves=saves, plugins=None)
    assert sorted(os.listdir(tmp_path / "run")) == ["same-v1.ckpt", "same.ckpt"]
    for name in os.listdir(tmp_path / "stock"):
        ours, theirs = (libgmm.load(tmp_path / each / name) for each in ("run", "stock"))
        assert_same(ours["state_dict"], theirs["state_dict"])
        assert_same(ours["optimizer_states"][0]["state"], theirs["optimizer_states"][0]["state"])


@pytest.mark.parametrize("epochs", [2, 5])
def test_a_failed_save_is_raised_and_costs_no_checkpoint(tmp_path, epochs):
    with file_size_limit() as limit, pytest.raises(libgmm.Error, match="File too large"):
        fill_disk = AtEpochStart({1: lambda: (CheckpointIO().wait(), limit(30000))})
        fit(tmp_path, epochs, fill_disk, saves={"save_last": "link"})
    assert sorted(os.listdir(tmp_path)) == ["epoch=0-step=4.ckpt", "last.ckpt"]
    assert fit(tmp_path, 2, resume="last", saves={"save_last": "link"}).global_step == 8


@pytest.fixture
def late_saves(monkeypatch):
    def save_late(*arguments, save=libgmm._state.save_async, **options):
        stack = ExitStack()
        stack.enter_context(saves_held())
        threading.Timer(0.2, stack.close).start()
        return save(*arguments, **options)

    monkeypatch.setattr(libgmm._state, "save_async", save_late)


def test_whoever_reads_a_checkpoint_finds_it(tmp_path, late_saves):
    found = []

    class Uploader(lightning.pytorch.loggers.CSVLogger):
        def after_save_checkpoint(self, callback):
            found.append(os.path.exists(callback.best_model_path))

    class SaveAtEnd(lightning.Callback):
        def on_fit_end(self, trainer, module):
            trainer.save_checkpoint(tmp_path / "end.ckpt")

    fit(tmp_path, 1, logger=Uploader(tmp_path / "logs"))
    trainer = fit(tmp_path / "run", 1, SaveAtEnd())
    found.append((tmp_path / "end.ckpt").exists())
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    CheckpointIO().save_checkpoint(libgmm.load(tmp_path / "after.ckpt"), tmp_path / "copy.ckpt")
    Model.load_from_checkpoint(tmp_path / "copy.ckpt")
    assert found == [True, True]


def test_a_callback_finds_what_it_has_saved(tmp_path, late_saves):
    found = []

    def save_and_look():
        trainer.save_checkpoint(tmp_path / "mine.ckpt")
        found.append((tmp_path / "mine.ckpt").exists())

    trainer = trainer_for(tmp_path, 2, AtEpochStart({1: save_and_look}))
    trainer.fit(Model())
    assert found == [True]


def test_slurm_requeues_a_job_once_its_checkpoint_is_written(tmp_path, monkeypatch, late_saves):
    found = []
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setattr(
        "lightning.pytorch.trainer.connectors.signal_connector.call",
        lambda _: found.append((tmp_path / "hpc_ckpt_1.ckpt").exists()),
    )
    requeue = AtEpochStart({0: lambda: trainer._signal_connector._slurm_sigusr_handler_fn(0, None)})
    trainer = trainer_for(tmp_path, 1, requeue, default_root_dir=tmp_path)
    trainer.fit(Model())
    assert found == [True]


def test_a_subclass_of_model_checkpoint_finds_its_file(tmp_path, late_saves):
    found = []

    class Uploader(lightning.pytorch.callbacks.ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            found.append(os.path.exists(filepath))

    class Indifferent(Uploader):
        reads_checkpoint = False

    for saver in Uploader, Indifferent:
        fit(tmp_path, 1, saver(tmp_path / saver.__name__, every_n_train_steps=4))
    assert found == [True, False]


def test_the_best_checkpoint_exists_at_the_end_of_training(tmp_path, late_saves):
    found = []

    class Export(lightning.Callback):
        def on_train_end(self, trainer, module):
            found.append(os.path.exists(trainer.checkpoint_callback.best_model_path))

    fit(tmp_path, 1, Export())
    assert found == [True]


def test_every_rank_finds_the_checkpoint_at_the_end(tmp_path, late_saves):
    class Look(lightning.Callback):
        def on_fit_end(self, trainer, module):
            assert (tmp_path / "last.ckpt").exists()

    with rendezvous_at(tmp_path / "store"):
        fit(tmp_path, 1, Look(), saves={"save_last": True}, devices=2, strategy="ddp_fork")


def test_lightning_cli_takes_the_hyperparameters_from_a_checkpoint(tmp_path):
    class Config(dict):
        subcommand = "fit"

    def parse_object(new, old):
        return Config(fit=old["fit"] | new["fit"])

    path = str(tmp_path / "a.ckpt")
    CheckpointIO().save_checkpoint({"hyper_parameters": {"width": 3}}, path)
    # The real parser needs jsonargparse, which Lightning does not install.
    cli = mock.Mock(config=Config(subcommand="fit", fit={"ckpt_path": path}))
    cli.parser.parse_object = parse_object
    LightningCLI._parse_ckpt_path(cli)
    assert cli.config["fit"] == {"ckpt_path": path, "model": {"width": 3}}
    CheckpointIO().save_checkpoint({}, path)
    cli.config["fit"] = {"ckpt_path": path}
    LightningCLI._parse_ckpt_path(cli)
    assert cli.config["fit"] == {"ckpt_path": path}


def test_a_thread_that_waits_drops_no_step_of_another(monkeypatch):
    queue, release, stock_wait = libgmm._save_queue, threading.Event(), futures.wait

    def overtaken(steps):
        monkeypatch.undo()
        queue.wait()
        queue.submit(release.wait, exists={"/later": True})
        return stock_wait(steps)

    queue.submit()
    monkeypatch.setattr(futures, "wait", overtaken)
    queue.wait()
    is_queued = queue.will_exist("/later")
    release.set()
    queue.wait()
    assert is_queued


def test_a_strategy_that_loads_by_itself_gets_the_format_of_torch_save(tmp_path):
    class Own(lightning.pytorch.strategies.SingleDeviceStrategy):
        def load_checkpoint(self, path, weights_only=None):
            return torch.load(path, weights_only=False)

    with pytest.warns(RuntimeWarning, match="does not use the plug-in"):
        fit(tmp_path, 1, strategy=Own())
        assert fit(tmp_path, 2, strategy=Own(), resume=next(tmp_path.iterdir())).global_step == 8


@pytest.mark.parametrize("Fabric", [lightning.Fabric, lightning_fabric.Fabric])
def test_fabric(tmp_path, Fabric):
    fabric = Fabric(accelerator="cpu", plugins=pickle.loads(pickle.dumps(CheckpointIO())))
    model = fabric.setup(torch.nn.Linear(4, 4))
    before = model.weight.detach().clone()
    with saves_held():
        fabric.save(tmp_path / "new/state.ckpt", {"model": model, "step": 3})
        model.weight.data.zero_()
        assert not (tmp_path / "new/state.ckpt").exists()
    assert fabric.load(tmp_path / "new/state.ckpt", {"model": model}) == {"step": 3}
    assert_same(model.weight.detach(), before)


def test_a_save_after_a_removal_of_its_path_stays(tmp_path):
    plugin = CheckpointIO()
    with saves_held() as release:
        plugin.save_checkpoint({}, tmp_path / "slow/a")
        plugin.remove_checkpoint(tmp_path / "b")
        assert libgmm._save_queue.will_exist(str(tmp_path / "b")) is False
        (timer := threading.Timer(0.2, release)).start()
        plugin.save_checkpoint({"step": 2}, tmp_path / "b")
        assert (tmp_path / "slow/a").exists()
        timer.join()
    assert plugin.load_checkpoint(tmp_path / "b") == {"step": 2}


def test_what_needs_pickle_is_saved_with_a_warning(tmp_path):
    plugin, state = CheckpointIO(), {"share": fractions.Fraction(1, 3)}
    with pytest.warns(RuntimeWarning, match=r"state\['share'\] is fractions.Fraction"):
        plugin.save_checkpoint(state, tmp_path / "a")
    with pytest.raises(pickle.UnpicklingError):
        plugin.load_checkpoint(tmp_path / "a")
    assert plugin.load_checkpoint(tmp_path / "a", weights_only=False) == state
    assert os.listdir(tmp_path) == ["a"]


def test_urls(tmp_path):
    plugin, files = CheckpointIO(), fsspec.filesystem("memory")
    plugin.save_checkpoint({"step": 1}, "memory://run/a")
    plugin.save_checkpoint({"step": 2}, tmp_path / "b")
    plugin.wait()
    files.put(str(tmp_path / "b"), "/run/b")
    for step, url in enumerate(["memory://run/a", "memory://run/b"], 1):
        assert plugin.load_checkpoint(url) == {"step": step}
        plugin.remove_checkpoint(url)
        assert not files.exists(url)


def test_bad_input(tmp_path):
    plugin = CheckpointIO()
    with pytest.raises(FileNotFoundError, match="absent"):
        plugin.load_checkpoint(tmp_path / "absent")
    with pytest.raises(libgmm.Error, match="it is a directory"):
        plugin.save_checkpoint({}, tmp_path)
    with pytest.raises(TypeError, match="storage_options"):
        plugin.save_checkpoint({}, tmp_path / "a", {})
    with pytest.raises(ValueError, match="plenty"):
        CheckpointIO(snapshot_bytes="plenty")
    with pytest.raises(TypeError, match="progress is 'yes'"):
        CheckpointIO(progress="yes")
    plugin.save_checkpoint({"w": torch.ones(99)}, tmp_path / "a")
    plugin.wait()
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes().replace(b"\x80?", b"\x80>", 1))
    with pytest.raises(libgmm.FormatError):
        plugin.load_checkpoint(tmp_path / "a")


def test_a_failure_that_nobody_waits_for_fails_the_process(python):
    said = python(
        """
        import resource, libgmm
        from libgmm import _save_queue

        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        _save_queue.submit(saves=[libgmm.save_async(bytes(9999), "state")])
        _save_queue.submit(lambda: print("removed the last checkpoint"))
        """,
        status=1,
    )
    assert "never waited for" in said.stderr and not said.stdout


def test_two_ranks_resume(tmp_path):
    resume_on_two_ranks(tmp_path)
    assert not list(tmp_path.glob("*/.*"))


def test_another_rank_waits_for_the_save(tmp_path):
    fabric = lightning.Fabric(
        accelerator="cpu", strategy="ddp_fork", devices=2, plugins=CheckpointIO()
    )
    with rendezvous_at(tmp_path / "store"):
        fabric.launch(load_on_another_rank, tmp_path)
