# SPDX-License-Identifier: MIT
"""The manifest of a distributed checkpoint, as the training state that it is."""

import os
from contextlib import ExitStack

from ._source import Path, name_of
from ._store import FileStore, Store

MANIFEST = "manifest.safetensors"


def as_state(source: Path | Store, stack: ExitStack) -> Path | Store:
    """Gives a manifest another name, since under its own it opens as the ranks' tensors."""
    name = name_of(source)
    if os.path.basename(name) != MANIFEST:
        return source
    if not isinstance(source, Store) and os.path.isfile(source):
        source = FileStore(stack.enter_context(open(source, "rb", buffering=0)))  # noqa: SIM115
    if isinstance(source, FileStore):
        source.name = f"{name} (as a state)"
    return source
