# SPDX-License-Identifier: MIT
"""Streaming loads: the library's thread reads batches of tensors ahead of the caller."""

import errno
from collections.abc import Generator, Sequence

from . import _abi as c
from ._checkpoint import Checkpoint
from ._context import Context, default_context
from ._errors import Error
from ._loading import NO_CAPSULES, Loaded, Options, Part, take
from ._store import outside_callbacks

# Python runs signal handlers only between calls.
_WAIT_MS = 50


class _Handle:
    """A `struct gmm_loader *`, which keeps its context and its checkpoint open."""

    def __init__(self, context: object, checkpoint: object) -> None:
        self._as_parameter_ = c.pointer()
        # Its thread uses both until it is closed, even if all three are in a garbage cycle.
        self._needs, self._close = c.gmm_py_keep((context, checkpoint)), c.gmm_loader_close
        self._outside_callbacks = outside_callbacks

    def close(self) -> None:
        pointer, self._as_parameter_ = self._as_parameter_, c.pointer()
        close, needs = self._close, self._needs
        self._outside_callbacks(lambda: (close(pointer), needs))

    __del__ = close


def load_batches(
    checkpoint: Checkpoint,
    parts: Sequence[Part],
    options: Options,
    budget: int = 0,
    context: Context | None = None,
    codes: bytes = NO_CAPSULES,
) -> Generator[Loaded, None, None]:
    """Starts to load `parts`, and returns their batches in order. Closing the result stops it."""
    context = context or default_context()
    loader = _Handle(context.handle, checkpoint.handle)
    opts, own = options.for_new_storage(parts, context), c.gmm_loader_opts(budget=budget)
    c.gmm_loader_open(context.handle, checkpoint.handle, opts, own, loader._as_parameter_)

    def next_batch(first: int) -> Loaded:
        out = c.to(c.gmm_list)()
        try:
            while not out:
                try:
                    c.gmm_loader_next(loader, _WAIT_MS, out)
                except Error as failure:
                    if failure.errno != errno.EAGAIN:
                        raise
            batch = parts[first : first + out.contents.count]
            return take(checkpoint, batch, context, out.contents, codes)
        finally:
            c.gmm_list_release(out)

    def batches() -> Generator[Loaded, None, None]:
        done = 0
        try:
            while done < len(parts):
                # No variable holds a batch while the caller has it, so the caller can free it.
                held = [next_batch(done)]
                done += len(held[0].names)
                yield held.pop()
        finally:
            loader.close()

    return batches()
