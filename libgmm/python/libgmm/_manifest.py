# SPDX-License-Identifier: MIT
"""The manifest of a distributed checkpoint, as the training state that it is."""

import os

from ._checkpoint import Checkpoint
from ._errors import Error, error
from ._source import Source

MANIFEST = "manifest.safetensors"


def open_state(source: Source) -> Checkpoint:
    """Opens a training state, even a manifest, which by its path opens as the ranks' tensors."""
    path = os.fsdecode(source) if isinstance(source, str | bytes | os.PathLike) else ""
    if os.path.basename(path) != MANIFEST or not os.path.isfile(path):
        return Checkpoint(source)
    try:
        with open(path, "rb") as stream:
            file = Checkpoint.from_bytes(stream.read())
    except OSError as failure:
        cause = str(failure).removeprefix("(memory): ") if isinstance(failure, Error) else None
        raise error(failure.errno or 0, f"{path}: {cause or failure.strerror}") from None
    file.path = path
    return file
