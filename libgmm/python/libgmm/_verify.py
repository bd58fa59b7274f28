# SPDX-License-Identifier: MIT
"""Reads a checkpoint only to check it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from . import _abi as c
from ._checkpoint import Checkpoint
from ._context import default_context
from ._interrupt import interruptible
from ._loading import Options, Part
from ._progress import Progress, metered
from ._source import Source


def verify_parts(checkpoint: Checkpoint, parts: Sequence[Part] | None, options: Options) -> None:
    """Checks the checksums of what the parts cover, and that their values fit their dtypes."""
    opts = options.to_c(parts)
    if options.dtype:
        opts.flags |= c.LoadFlags.CONVERT
    work = partial(c.gmm_checkpoint_verify, default_context().handle, checkpoint.handle, opts)
    interruptible(opts, work)


def has_checksums(file: Checkpoint) -> bool:
    """Returns whether verify_parts() would notice damage to any of the file's tensors."""
    return not file.unsupported and all(
        entry.checksums or entry.crc for entry in file.entries.values()
    )


def verify(
    filename: Source,
    *,
    variant: str | None = None,
    buffered: bool = False,
    direct: bool = False,
    progress: Progress = False,
) -> bool:
    """Reads all of a checkpoint, with no framework. Raises FormatError on damage.

    Returns whether every tensor has checksums. Changed data in one that has none goes unnoticed.
    The CRC-32s in a zip archive of torch.save count as checksums.
    """
    options = Options(buffered=buffered, direct=direct)
    with Checkpoint(filename, variant) as file, metered(progress, "Verifying", filename) as meter:
        verify_parts(file, None, replace(options, meter=meter))
        return has_checksums(file)
