# SPDX-License-Identifier: MIT
"""Opens a saved state with the reader for its format."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from ._checkpoint import Checkpoint
from ._lazy import module
from ._source import Source, resolve
from ._state_decoder import StateReader
from ._state_encoder import STRUCTURE
from ._state_reader import Reader, Request

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def _torch_format(stream: IO[bytes]) -> str | None:
    start = stream.tell()
    head = stream.read(32)
    stream.seek(start)
    if head[8:9] == b"{":  # safetensors, whose first bytes can be anything
        return None
    if head.startswith(b"PK\3\4"):
        return "zip"
    return "legacy" if head.startswith(b"\x80") and _LEGACY_MAGIC in head else None


@contextmanager
def open_state(
    source: Source, variant: str | None, request: Request
) -> Iterator[Reader | Checkpoint]:
    """Yields a reader, or the checkpoint itself if it has only tensors and no structure."""
    source = resolve(source, variant)
    with ExitStack() as stack:
        stream: Any = source if hasattr(source, "read") else None
        if stream is None and os.path.isfile(source):
            stream = stack.enter_context(open(source, "rb"))
        if stream is not None and (kind := _torch_format(stream)):
            reader = module(".torch._pickled_state").PickledReader(
                source, stream, kind == "zip", request
            )
            yield reader
            reader.container.finish()
            return
        file = stack.enter_context(Checkpoint(source))
        if request.options.verify:
            file.check_header()
        yield StateReader(file, request) if STRUCTURE in file.entries else file
