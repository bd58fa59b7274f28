# SPDX-License-Identifier: MIT
"""The streaming loader as vLLM needs it: on a checkpoint that is already open, and by name."""

from collections.abc import Iterable
from typing import Any

import torch

from .._checkpoint import Checkpoint
from .._loading import Options
from .._saving import _parse_size
from ..torch._selection import Job, select_tensors
from ..torch._stream_tensors import Stream, _on_host, _start


def stream_by_name(
    file: Checkpoint, names: Iterable[str], budget: int | str | None = None, **options: Any
) -> Stream:
    """As stream_tensors(), but sorted by name, as vLLM's own loader yields a file.

    vLLM calls a module once for each run of its names, and a module may need a weight and its
    scale in one call. The order of the data separates those, since safetensors stores by dtype.
    """
    checked = Options(**options)
    requests = select_tensors(file, list(names), None, None, checked)
    requests.sort(key=lambda request: request.entry.name)
    return _start(_on_host(Job(file, requests, checked, torch.device("cpu"), _parse_size(budget))))
