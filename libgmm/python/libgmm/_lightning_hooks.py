# SPDX-License-Identifier: MIT
"""Wraps the places where Lightning goes around its CheckpointIO.

Each wrapper calls Lightning's own code unless the trainer has gmm's plug-in or, for a load, the
file is gmm's.
"""

import functools
import importlib
import os
import tempfile
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from . import _lightning_files as files
from . import _random_state, _save_queue, _state

_RANDOM_STATE = "libgmm.random_state"
# The Tuner's, after which a run should go on as it would without the plug-in.
_TUNER_PREFIXES = ".lr_find_", ".scale_batch_size_"
# Saved by a signal handler, where the ranks may be in different collectives.
_REQUEUE_PREFIX = "hpc_ckpt_"
_IDLE_LOGGER_HOOKS = "Logger.after_save_checkpoint", "TensorBoardLogger.after_save_checkpoint"

# The path that ModelCheckpoint is saving to, if nothing is about to read it. Any other caller of
# Trainer.save_checkpoint() may upload the file next, or have the job killed.
_background_path: ContextVar[object] = ContextVar("background_path", default=None)


def _plugin_of(strategy: Any) -> Any:
    plugin = getattr(strategy, "_checkpoint_io", None)
    return plugin if getattr(plugin, "_is_gmm", False) else None


def _reads_checkpoints(logger: Any) -> bool:
    hook = getattr(type(logger).after_save_checkpoint, "__qualname__", "")
    return hook not in _IDLE_LOGGER_HOOKS and bool(getattr(logger, "_log_model", True))


def _pl_load(stock: Callable[..., Any], path_or_url: Any, *args: Any, **keywords: Any) -> Any:
    files.wait_for(path_or_url)
    if not files.is_from_gmm(path_or_url):
        return stock(path_or_url, *args, **keywords)
    return files.load(path_or_url, args[0] if args else keywords.get("map_location"))


def _wants_random_state(trainer: Any, checkpoint: dict[str, Any], name: str) -> bool:
    if "optimizer_states" not in checkpoint or name.startswith(_TUNER_PREFIXES):
        return False
    in_step = not trainer.interrupted and not name.startswith(_REQUEUE_PREFIX)
    return in_step or not files.is_distributed()


def _save_checkpoint(
    stock: Callable[..., None],
    strategy: Any,
    checkpoint: dict[str, Any],
    filepath: Any,
    *args: Any,
    **keywords: Any,
) -> None:
    plugin, module = _plugin_of(strategy), strategy.lightning_module
    if not plugin or not (trainer := getattr(module, "_trainer", None)):
        return stock(strategy, checkpoint, filepath, *args, **keywords)
    if plugin.random_state and _wants_random_state(trainer, checkpoint, os.path.basename(filepath)):
        checkpoint = {**checkpoint, _RANDOM_STATE: _random_state.gather(strategy.root_device)}

    loader = type(strategy).load_checkpoint.__qualname__
    if loader != "Strategy.load_checkpoint" and (path := files.local_path(filepath)):
        if strategy.is_global_zero:
            files.save_with_torch(checkpoint, path, f"{loader}() does not use the plug-in")
        return None
    stock(strategy, checkpoint, filepath, *args, **keywords)
    if filepath != _background_path.get():
        _save_queue.wait()
    return None


def _save_by_callback(
    stock: Callable[..., None], callback: Any, trainer: Any, filepath: str
) -> None:
    own = vars(type(callback)).get("_save_checkpoint")
    is_subclass = getattr(own, "__wrapped__", None) is not stock
    waits = (
        not _plugin_of(trainer.strategy)
        or trainer.state.status != "running"  # no teardown may follow
        or getattr(callback, "reads_checkpoint", is_subclass)
        or any(map(_reads_checkpoints, trainer.loggers))
    )
    token = _background_path.set(None if waits else filepath)
    try:
        stock(callback, trainer, filepath)
    finally:
        _background_path.reset(token)


def _wait_on_every_rank(trainer: Any) -> None:
    if _plugin_of(trainer.strategy):
        _save_queue.wait()
        trainer.strategy.barrier()


def _on_run_end(stock: Callable[[Any], None], loop: Any) -> None:
    """Calls on_train_end(), which may read checkpoints and may save one more."""
    _wait_on_every_rank(loop.trainer)
    stock(loop)
    _wait_on_every_rank(loop.trainer)


def _parse_ckpt_path(stock: Callable[[Any], None], cli: Any) -> None:
    """LightningCLI reads the hyperparameters with torch.load(), so it is shown a file of those."""
    command = cli.config.get("subcommand")
    path = command and cli.config[command].get("ckpt_path")
    files.wait_for(path)
    if not (path and os.path.isfile(path) and files.is_from_gmm(path)):
        return stock(cli)
    try:
        values = _state.load(path, map_location="cpu", key="hyper_parameters")
    except KeyError:
        return None
    with tempfile.NamedTemporaryFile() as file:
        torch.save({"hyper_parameters": values}, file.name)
        cli.config[command]["ckpt_path"] = file.name
        try:
            return stock(cli)
        finally:
            cli.config[command]["ckpt_path"] = path


def _restore_training_state(stock: Callable[[Any], None], connector: Any) -> None:
    stock(connector)
    trainer, states = connector.trainer, connector._loaded_checkpoint.get(_RANDOM_STATE)
    plugin = _plugin_of(trainer.strategy)
    if states and plugin and plugin.random_state and trainer.state.fn == "fit":
        _random_state.restore(states, trainer.strategy.root_device)


def _call_teardown_hook(stock: Callable[[Any], None], trainer: Any) -> None:
    """The plug-in's own teardown comes before on_fit_end(), which may save too."""
    stock(trainer)
    if _plugin_of(trainer.strategy):
        _save_queue.wait()


def _file_exists(stock: Callable[..., bool], callback: Any, filepath: Any, trainer: Any) -> bool:
    if not _plugin_of(trainer.strategy) or not (path := files.local_path(filepath)):
        return stock(callback, filepath, trainer)
    queued = _save_queue.will_exist(path)
    exists = trainer.is_global_zero and (callback._fs.exists(path) if queued is None else queued)
    return bool(trainer.strategy.reduce_boolean_decision(exists, all=False))


def _link_checkpoint(
    stock: Callable[..., None], trainer: Any, filepath: str, linkpath: str
) -> None:
    target, path = files.local_path(filepath), files.local_path(linkpath)
    if not (_plugin_of(trainer.strategy) and target and path):
        return stock(trainer, filepath, linkpath)
    if trainer.is_global_zero:
        files.link(target, path)
    trainer.strategy.barrier()
    return None


def _remove_checkpoint(
    stock: Callable[..., None], callback: Any, trainer: Any, filepath: str
) -> None:
    """Lightning removes the target of last.ckpt before it moves that link. This moves it first."""
    links = callback.save_last == "link" and callback.save_top_k != 0
    if links and _plugin_of(trainer.strategy) and trainer.is_global_zero:
        names = callback._last_checkpoint_saved, callback.last_model_path
        newest, last = (name and files.local_path(name) for name in names)
        if newest and last and filepath not in names:
            files.link(newest, last)
    stock(callback, trainer, filepath)


_HOOKS: list[tuple[str, str, Callable[..., Any]]] = [
    ("core.saving", "pl_load", _pl_load),
    ("strategies.strategy", "Strategy.save_checkpoint", _save_checkpoint),
    (
        "trainer.connectors.checkpoint_connector",
        "_CheckpointConnector.restore_training_state",
        _restore_training_state,
    ),
    ("trainer.call", "_call_teardown_hook", _call_teardown_hook),
    ("loops.fit_loop", "_FitLoop.on_run_end", _on_run_end),
    ("cli", "LightningCLI._parse_ckpt_path", _parse_ckpt_path),
    ("callbacks.model_checkpoint", "ModelCheckpoint._save_checkpoint", _save_by_callback),
    ("callbacks.model_checkpoint", "ModelCheckpoint.file_exists", _file_exists),
    ("callbacks.model_checkpoint", "ModelCheckpoint._link_checkpoint", _link_checkpoint),
    ("callbacks.model_checkpoint", "ModelCheckpoint._remove_checkpoint", _remove_checkpoint),
]


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapper(*args: Any, **keywords: Any) -> Any:
        return hook(stock, *args, **keywords)

    is_static = isinstance(vars(owner)[name], staticmethod)
    setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)


def install(package: str) -> None:
    """Wraps the functions of lightning.pytorch or pytorch_lightning, or else raises."""
    found = []
    for module, qualified, hook in _HOOKS:
        owner: Any = importlib.import_module(f"{package}.{module}")
        cls, _, name = qualified.rpartition(".")
        owner = getattr(owner, cls, None) if cls else owner
        if name not in getattr(owner, "__dict__", ()):
            if hook is _parse_ckpt_path:
                continue  # an older LightningCLI reads no checkpoint by itself
            version = importlib.import_module(package).__version__
            raise ImportError(
                f"{package} {version} has no {qualified}, which libgmm.lightning needs; "
                "it was tested with 2.6"
            )
        found.append((owner, name, hook))
    for each in found:
        _wrap(*each)
