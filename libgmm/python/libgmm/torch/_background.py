# SPDX-License-Identifier: MIT
"""Reads into PyTorch's memory on another thread, while the caller works."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from .._checkpoint import Checkpoint
from .._load_dense import Dense, load_dense
from .._loading import Options, Part
from .._store import outside_callbacks
from . import _convert as convert


class BackgroundReader:
    """The caller allocates, so that the memory belongs to its stream and its MemPool."""

    def __init__(self, file: Checkpoint, options: Options, device: torch.device) -> None:
        self._file, self._options, self._device = file, options, device
        self._context = convert.context_for(device)
        self._thread = ThreadPoolExecutor(1, "libgmm")

    def submit(self, parts: Sequence[Part], tensors: Sequence[torch.Tensor]) -> Future[None]:
        """Starts to load each part into the bytes of a new, contiguous tensor."""
        loaded: list[Part] = []
        targets: list[Dense] = []
        for part, tensor in zip(parts, tensors, strict=True):
            if tensor.numel():
                entry = self._file.entries[part.name]
                dtype, shape = part.dtype or entry.dtype, part.shape_in(entry.shape)
                loaded.append(part)
                targets.append((tensor, tensor.data_ptr(), dtype, shape))
        # PyTorch reuses memory that work on the current stream may still be using.
        on_gpu = self._device.type == "cuda"
        unused = torch.cuda.current_stream(self._device).record_event() if on_gpu else None

        def read() -> None:
            try:
                if unused is not None:
                    unused.synchronize()
                load_dense(self._file, loaded, targets, self._options, self._context)
            finally:
                targets.clear()  # before the caller wakes, so that it alone keeps them alive

        return self._thread.submit(read)

    def close(self) -> None:
        """Drops the reads that have not started. One that has keeps its tensors until it ends."""
        outside_callbacks(lambda: self._thread.shutdown(cancel_futures=True))
