# SPDX-License-Identifier: MIT
"""Compares an update's tensors with those that the engine started from, by their headers.

vLLM renames, fuses and repacks tensors, so its parameters cannot be compared with a checkpoint. It
finds a wrong name or shape only once it has written the tensors before that one.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from .._checkpoint import Checkpoint
from ._ties import dropped_embeddings

# vLLM casts among these. Any other dtype is quantized, and has a meaning only with its scales.
_FLOATS = {"F16", "BF16", "F32", "F64"}
_NAMED_AT_MOST = 8


class Spec(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    def can_replace(self, old: "Spec") -> bool:
        same_kind = self.dtype == old.dtype or {self.dtype, old.dtype} <= _FLOATS
        return same_kind and self.shape == old.shape


Layout = dict[str, Spec]


def layout_of(files: Iterable[Checkpoint], model_config: Any) -> Layout:
    """Returns the tensors that the loader yields from these checkpoints."""
    layout: Layout = {}
    for file in files:
        layout |= {n: Spec(each.dtype.name, each.shape) for n, each in file.entries.items()}
        for kept, dropped in dropped_embeddings(file, model_config).items():
            layout[dropped] = layout[kept]
    return layout


def differences(old: Layout, new: Layout) -> str:
    """Returns the first few as text, which is empty if there are none."""
    found = [f"{name} is missing" for name in old if name not in new]
    for name, spec in new.items():
        if name not in old:
            found.append(f"{name} is unexpected")
        elif not spec.can_replace(old[name]):
            found.append(f"{name} is {spec}, not {old[name]}")
    more = len(found) - _NAMED_AT_MOST
    return "; ".join(found[:_NAMED_AT_MOST]) + f"; and {more} more" * (more > 0)
