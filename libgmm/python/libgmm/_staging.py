# SPDX-License-Identifier: MIT
"""Makes a checkpoint's directory appear and disappear in one rename.

A staging directory beside the checkpoints holds those that are being written, replaced or removed.
"""

import os
import shutil

from . import _durable

_REPLACED, _REMOVED = "replaced-", "removed-"


def _merge(old: str, new: str) -> None:
    """Moves what only `old` has into `new`, as if `new` had been written over it."""
    for name in os.listdir(old):
        source, target = os.path.join(old, name), os.path.join(new, name)
        if not os.path.lexists(target):
            os.rename(source, target)
        elif os.path.isdir(target) and os.path.isdir(source) and not os.path.islink(source):
            _merge(source, target)


class Staging:
    def __init__(self, parent: str) -> None:
        self.parent = os.path.abspath(parent)
        # The Trainer uploads no name that starts with an underscore to the Hub.
        self.path = os.path.join(self.parent, "_gmm-staging")

    def commit(self, name: str) -> None:
        """Moves a finished directory into the parent. clear() finishes a replacement."""
        staged, final = os.path.join(self.path, name), os.path.join(self.parent, name)
        _durable.sync_tree(staged)
        if os.path.isdir(final):
            os.rename(final, os.path.join(self.path, _REPLACED + name))
        os.rename(staged, final)
        _durable.sync(self.parent)

    def remove(self, name: str) -> None:
        """Takes a directory out of the parent. clear() deletes it."""
        os.makedirs(self.path, exist_ok=True)
        os.rename(os.path.join(self.parent, name), os.path.join(self.path, _REMOVED + name))

    def clear(self) -> None:
        """Deletes what is staged, also after a kill, and loses nothing of a replaced directory."""
        if not os.path.isdir(self.path):
            return
        for name in os.listdir(self.path):
            if name.startswith(_REPLACED):
                old = os.path.join(self.path, name)
                final = os.path.join(self.parent, name.removeprefix(_REPLACED))
                if os.path.isdir(final):
                    _merge(old, final)
                else:
                    os.rename(old, final)
        _durable.sync(self.parent)
        shutil.rmtree(self.path, ignore_errors=True)
