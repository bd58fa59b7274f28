# SPDX-License-Identifier: MIT
"""Makes save_pretrained() write its weights asynchronously. It takes no argument for a writer."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from .torch import save_file_async

# Where the Trainer's saves find safetensors' save_file(). Any other writer stays synchronous.
_NAMES = [
    ("transformers.modeling_utils", "safe_save_file"),
    ("peft.peft_model", "safe_save_file"),
    ("safetensors.torch", "save_file"),
]


@contextmanager
def diverted(directory: str, saves: list[Future[None]]) -> Iterator[None]:
    """Within it, a save of weights under `directory` is started and appended to `saves`."""
    # A module that is imported meanwhile keeps the replacement.
    is_active = True

    def save(stock: Callable[..., None], tensors: Any, filename: Any, metadata: Any = None) -> None:
        if is_active and os.path.abspath(filename).startswith(directory + os.sep):
            saves.append(save_file_async(tensors, filename, metadata))
        else:
            stock(tensors, filename, metadata)

    with ExitStack() as stack:
        for name, attribute in _NAMES:
            if stock := getattr(module := sys.modules.get(name), attribute, None):
                setattr(module, attribute, partial(save, stock))
                stack.callback(setattr, module, attribute, stock)
        try:
            yield
        finally:
            is_active = False
