# SPDX-License-Identifier: MIT
"""Atomic, asynchronous checkpoints for Lightning's Trainer and for Fabric.

Importing this module also lets `load_from_checkpoint()` read them.

The import wraps the functions in which Lightning goes around its plug-in, such as the one that
links last.ckpt. A Trainer without the plug-in behaves as before.
"""

from __future__ import annotations

import importlib
import importlib.util
import inspect
from typing import Any

from ._checkpoint import Path
from ._progress import Progress, check_progress
from ._saving import SaveOptions, _parse_size
from ._state_types import UnregisteredError

# Each distribution has its own copy of every class: its Trainer's package, and its Fabric's.
_DISTRIBUTIONS = {
    "lightning": ("lightning.pytorch", "lightning.fabric"),
    "pytorch_lightning": ("pytorch_lightning", "lightning_fabric"),
}
_installed = [pair for name, pair in _DISTRIBUTIONS.items() if importlib.util.find_spec(name)]
if not _installed:
    raise ImportError('libgmm.lightning needs Lightning; run "pip install lightning"')

from . import _lightning_files as files  # noqa: E402
from . import _lightning_hooks, _save_queue  # noqa: E402

__all__ = ["CheckpointIO"]

_plugins = [importlib.import_module(f"{fabric}.plugins") for _, fabric in _installed]
_stock = _plugins[0].TorchCheckpointIO()


class CheckpointIO:
    """The plug-in: `Trainer(plugins=CheckpointIO())`, or `Fabric(plugins=CheckpointIO())`.

    With `random_state`, a Trainer's checkpoints also have the global random number generators,
    which `fit(ckpt_path=...)` restores. The other arguments are those of libgmm.save_async().

    ModelCheckpoint and `fabric.save` write in the background. Your own call of
    `trainer.save_checkpoint` waits. So does ModelCheckpoint if a logger uploads checkpoints, and a
    subclass of it unless that sets `reads_checkpoint = False`. Loads and `on_train_end` wait for
    every rank's saves. Anywhere else, call wait() on the saving rank before you use the file.
    """

    _is_gmm = True

    def __init__(
        self,
        *,
        random_state: bool = True,
        checksums: bool = True,
        durable: bool = True,
        snapshot_bytes: int | str | None = None,
        progress: Progress = False,
    ) -> None:
        # These fail now, and not after the first epoch.
        _parse_size(snapshot_bytes)
        check_progress(progress)
        self.random_state = random_state
        self._options = SaveOptions(
            checksums=checksums, durable=durable, snapshot_bytes=snapshot_bytes, progress=progress
        )

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Path, storage_options: Any = None
    ) -> None:
        """Takes a snapshot, and writes it in the background. Raises if an earlier save failed."""
        if storage_options is not None:
            raise TypeError("libgmm's CheckpointIO takes no storage_options")
        if local := files.local_path(path):
            files.save(checkpoint, local, self._options)
        else:
            self.wait()
            _stock.save_checkpoint(checkpoint, path)

    def load_checkpoint(
        self, path: Path, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> Any:
        """Waits for the saves in flight, and loads what gmm or torch.save() wrote.

        Lightning loads a file from torch.save() that needs pickle, or if `weights_only` is False.
        """
        files.wait_for(path)
        if files.is_from_gmm(path):
            return files.load(path, map_location)
        if files.local_path(path) and weights_only is not False:
            try:
                return files.load(path, map_location)
            except UnregisteredError:
                pass  # Lightning decides whether to unpickle it
        # Lightning has the argument since 2.6.
        takes = "weights_only" in inspect.signature(_stock.load_checkpoint).parameters
        return _stock.load_checkpoint(path, map_location, *[weights_only] * takes)

    def remove_checkpoint(self, path: Path) -> None:
        """Removes a checkpoint once the saves in flight have succeeded, and never if one fails."""
        if local := files.local_path(path):
            files.remove(local, _stock.remove_checkpoint)
        else:
            self.wait()
            _stock.remove_checkpoint(path)

    def wait(self) -> None:
        """Waits for this process's saves and removals, and raises if one has failed."""
        _save_queue.wait()

    def teardown(self) -> None:
        self.wait()


for _module in _plugins:
    _module.CheckpointIO.register(CheckpointIO)
for _package, _ in _installed:
    _lightning_hooks.install(_package)
