# SPDX-License-Identifier: MIT
"""What ranks compare to see that they have opened the same checkpoint."""

import ctypes
import hashlib

from . import _abi as c
from ._checkpoint import Checkpoint

_SAMPLES, _SAMPLE_BYTES = 32, 64


def _samples(file: Checkpoint) -> list[bytes]:
    """Returns a little of the data, which tells apart two models that have the same layout."""
    entries = *file.entries.values(), *file.entries.bases.values()
    stored = [each for each in entries if each.source == each.name and each.nbytes]
    samples = []
    for entry in stored[:: -(-len(stored) // _SAMPLES) or 1]:
        size = min(entry.nbytes, _SAMPLE_BYTES)
        data, index = ctypes.create_string_buffer(size), file.index_of(entry.name)
        offset = (entry.nbytes - size) // 2
        c.gmm_checkpoint_read(file.handle, index, offset, data, size, c.LoadFlags.NO_VERIFY)
        samples.append(data.raw)
    return samples


def fingerprint(file: Checkpoint) -> bytes:
    """Covers the layout and all stored checksums. Without those, the data is only sampled."""
    digest = c.u64()
    c.gmm_checkpoint_digest(file.handle, digest)
    terms = list(file.entries.values()), digest.value, _samples(file)
    return hashlib.sha256(repr(terms).encode()).digest()
