# SPDX-License-Identifier: MIT
"""The Hugging Face Trainer, with atomic and asynchronous checkpoints.

The Trainer's own code writes a checkpoint into a staging directory, except that the weights and the
optimiser are snapshots. Once those are written, the directory is renamed into place, and only then
are older checkpoints removed.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers import trainer_utils
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.utils import is_sagemaker_mp_enabled, is_torch_xla_available

from . import _save_queue, _state
from ._divert_saves import diverted
from ._open_state import is_safetensors
from ._saving import warn
from ._staging import Staging
from ._state_encoder import NEEDS_PICKLE

__all__ = ["CheckpointMixin", "Seq2SeqTrainer", "Trainer"]

_PREFIX = trainer_utils.PREFIX_CHECKPOINT_DIR

# Whether the on_save() of each of these reads the checkpoint. Any other is taken to.
_READS_CHECKPOINT: dict[str, Callable[[Any], object]] = {
    "TrainerCallback.on_save": lambda callback: False,
    "ClearMLCallback.on_save": lambda callback: getattr(callback, "_log_model", True),
    "DVCLiveCallback.on_save": lambda callback: getattr(callback, "_log_model", "all") == "all",
    "MLflowCallback.on_save": lambda callback: getattr(callback, "_log_artifacts", False),
    "SwanLabCallback.on_save": lambda callback: False,
    "TrackioCallback.on_save": lambda callback: False,
    "WandbCallback.on_save": lambda callback: getattr(callback, "_log_model", "") == "checkpoint",
}


def _reads_checkpoint(callback: Any) -> bool:
    known = _READS_CHECKPOINT.get(getattr(callback.on_save, "__qualname__", ""), lambda _: True)
    return bool(getattr(callback, "reads_checkpoint", known(callback)))


def _is_stock(*methods: Any) -> bool:
    """Returns whether these bound methods are the Trainer's own."""
    stock = vars(transformers.Trainer).values()
    return all(getattr(each, "__func__", each) in stock for each in methods)


def _names_in(staging: Staging) -> list[str]:
    """Returns the checkpoints, oldest first."""
    paths = trainer_utils.sort_checkpoints(staging.parent, use_mtime=True)
    return [name for name in map(os.path.basename, paths) if re.fullmatch(rf"{_PREFIX}-\d+", name)]


def _rotate(staging: Staging, limit: int | None, keep: set[str]) -> None:
    if limit and limit > 0:
        names = _names_in(staging)
        for name in [name for name in names if name not in keep][: max(len(names) - limit, 0)]:
            staging.remove(name)


def _remove_placeholders(staging: Staging) -> None:
    """enable_jit_checkpoint makes the directory before the save, and a kill leaves that."""
    staging.clear()
    for name in _names_in(staging):
        if os.listdir(os.path.join(staging.parent, name)) in ([], ["checkpoint-is-incomplete.txt"]):
            staging.remove(name)


def _commit(staging: Staging, name: str, limit: int | None, best: str | None) -> None:
    staging.commit(name)
    _rotate(staging, limit, {name, os.path.basename(best or name)})


if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class CheckpointMixin(_Base):  # type: ignore[misc]
    """Gives any Trainer gmm's checkpoints: `class Mine(CheckpointMixin, SFTTrainer)`.

    If that base class adds files to a checkpoint, it must take the directory from
    `_get_output_dir()`. Only the optimiser is written in the background if a class overrides
    save_model() or `_save()`.

    The save waits if other code may use the directory at once: with `push_to_hub`, an existing
    directory, code that calls or overrides `_save_checkpoint`, or a callback that has `on_save` and
    does not set `reads_checkpoint = False`.
    """

    # Both are set only within _save_checkpoint().
    _gmm_staging: Staging | None = None
    _gmm_saves: list[Future[None]]
    # Whether the training loop is saving. Any other caller expects to find the checkpoint.
    _gmm_is_scheduled = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(CheckpointMixin)]:
            raise TypeError(f"{cls.__name__} must name CheckpointMixin before its Trainer")

    def wait_for_checkpoint(self) -> None:
        """Waits until the last checkpoint is in place, and raises if its save has failed."""
        _save_queue.wait()

    def train(self, *args: Any, **keywords: Any) -> Any:
        self.wait_for_checkpoint()
        if reason := self._gmm_unsupported():
            warn(f"with {reason}, checkpoints are the Trainer's: not atomic, and synchronous")
        else:
            staging = Staging(self.args.output_dir)
            if self.args.should_save:
                _remove_placeholders(staging)
            self._gmm_prepare(staging)
        try:
            return super().train(*args, **keywords)
        finally:
            self.wait_for_checkpoint()

    def _gmm_unsupported(self) -> str | None:
        """Names a setting with which more than one process writes the model or the optimiser."""
        settings = {
            "DeepSpeed": self.is_deepspeed_enabled,
            "FSDP": self.is_fsdp_enabled,
            "a sharded model": getattr(self, "is_distributed_loading_by_transformers", False),
            "save_on_each_node": self.args.save_on_each_node and self.args.world_size > 1,
            "SageMaker's model parallelism": is_sagemaker_mp_enabled(),
            "XLA": is_torch_xla_available(),
        }
        return next((name for name, is_on in settings.items() if is_on), None)

    def _gmm_prepare(self, staging: Staging) -> None:
        """Holds every rank back until nothing is in flight, or left from a killed run."""
        self.wait_for_checkpoint()
        if self.args.should_save:
            staging.clear()
        self.accelerator.wait_for_everyone()

    def _gmm_is_used_at_once(self, final: str) -> bool:
        """Returns whether the code that runs after _save_checkpoint() may use the directory."""
        return bool(
            not self._gmm_is_scheduled
            or self.args.push_to_hub
            or os.path.exists(final)
            or type(self)._save_checkpoint is not CheckpointMixin._save_checkpoint
            or any(map(_reads_checkpoint, self.callback_handler.callbacks))
        )

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._gmm_unsupported():
            return super()._save_checkpoint(model, trial)  # type: ignore[no-any-return]
        parent, name = self._get_output_dir(trial), f"{_PREFIX}-{self.state.global_step}"
        staging, best = Staging(parent), self.state.best_model_checkpoint
        self._gmm_prepare(staging)
        saves: list[Future[None]] = []
        self._gmm_staging, self._gmm_saves = staging, saves
        try:
            # A class that saves the model in its own way may go on to use the file.
            is_stock = _is_stock(self.save_model, self._save)
            with diverted(staging.path, saves) if is_stock else nullcontext():
                super()._save_checkpoint(model, trial)
            # The Trainer looked for the best checkpoint in the staging directory.
            candidate = os.path.join(parent, f"{_PREFIX}-{self.state.best_global_step}")
            is_new = self.state.best_model_checkpoint != best
            if self.state.best_global_step and (is_new or os.path.exists(candidate)):
                best = candidate
            self.state.best_model_checkpoint = best
            if self.args.should_save:
                self.state.save_to_json(os.path.join(staging.path, name, TRAINER_STATE_NAME))
            self.accelerator.wait_for_everyone()  # each rank has written its random state
        except BaseException:
            self.state.best_model_checkpoint = best
            if self.args.should_save:
                _save_queue.submit(saves=saves, cleanup=staging.clear)
            raise
        finally:
            self._gmm_staging = None
            del self._gmm_saves

        final = os.path.join(parent, name)
        at_once = self._gmm_is_used_at_once(final)
        if self.args.should_save:
            commit = partial(_commit, staging, name, self.args.save_total_limit, best)
            _save_queue.submit(commit, saves, cleanup=staging.clear)
            if at_once:
                self.wait_for_checkpoint()
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub:
            self._push_from_checkpoint(final)
        return None

    def _get_output_dir(self, trial: Any) -> Any:
        return self._gmm_staging.path if self._gmm_staging else super()._get_output_dir(trial)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._gmm_staging:
            super()._push_from_checkpoint(checkpoint_folder)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        stock, load = super()._save_optimizer_and_scheduler, super()._load_optimizer_and_scheduler
        # A base class that writes or reads these files in its own way keeps doing both.
        if not (self._gmm_staging and _is_stock(stock, load) and self.args.should_save):
            return stock(output_dir)  # type: ignore[no-any-return]
        path = os.path.join(output_dir, OPTIMIZER_NAME)
        try:
            self._gmm_saves.append(_state.save_async(self.optimizer.state_dict(), path))
        except NEEDS_PICKLE as cause:
            warn(f"the optimiser is written by torch.save(), synchronously: {cause}")
            return stock(output_dir)  # type: ignore[no-any-return]
        torch.save(self.lr_scheduler.state_dict(), os.path.join(output_dir, SCHEDULER_NAME))
        return None

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and os.path.isfile(path := os.path.join(checkpoint, OPTIMIZER_NAME)):
            with open(path, "rb") as file:
                is_from_gmm = is_safetensors(file)
            if is_from_gmm:
                # As in the Trainer: ranks that each loaded into host memory could exhaust it.
                device = self.args.device
                device = "cpu" if self.args.world_size == 1 or device.type == "cpu" else device
                self.optimizer.load_state_dict(
                    _state.load(path, map_location=device, resizable=True)
                )
                schedule = torch.load(os.path.join(checkpoint, SCHEDULER_NAME), weights_only=True)
                self.lr_scheduler.load_state_dict(schedule)
                return
        super()._load_optimizer_and_scheduler(checkpoint)

    def _maybe_log_save_evaluate(self, *args: Any, **keywords: Any) -> Any:
        _save_queue.check()
        self._gmm_is_scheduled = True
        try:
            return super()._maybe_log_save_evaluate(*args, **keywords)
        finally:
            self._gmm_is_scheduled = False

    def _finalize_training(self, trial: Any, *args: Any, **keywords: Any) -> Any:
        if not self._gmm_unsupported():
            self.wait_for_checkpoint()
            staging, best = Staging(self._get_output_dir(trial)), self.state.best_model_checkpoint
            # The Trainer is about to delete these file by file, and one of them is the newest.
            if self.args.should_save and best and self.args.save_total_limit == 1:
                for name in _names_in(staging):
                    if not os.path.samefile(os.path.join(staging.parent, name), best):
                        staging.remove(name)
            self._gmm_prepare(staging)
        return super()._finalize_training(trial, *args, **keywords)


def _check_interface() -> None:
    overrides = [name for name in vars(CheckpointMixin) if re.match("_(?!_|gmm)", name)]
    missing = [name for name in overrides if not hasattr(transformers.Trainer, name)]
    if missing or not hasattr(trainer_utils, "sort_checkpoints"):
        raise ImportError(
            f"transformers {transformers.__version__} has no {[*missing, 'sort_checkpoints'][0]}, "
            "which libgmm.transformers needs; it was tested with 5.27"
        )


_check_interface()


class Trainer(CheckpointMixin, transformers.Trainer):  # type: ignore[misc]
    """transformers.Trainer, with atomic and asynchronous checkpoints."""


class Seq2SeqTrainer(CheckpointMixin, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """transformers.Seq2SeqTrainer, with atomic and asynchronous checkpoints."""
