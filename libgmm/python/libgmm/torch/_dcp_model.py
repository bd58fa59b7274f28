# SPDX-License-Identifier: MIT
"""Presents a model's weights as a distributed checkpoint, in which each tensor is one chunk."""

import errno
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlanner, ReadItem

from .._checkpoint import Checkpoint, Entry
from .._errors import error
from .._loading import Options
from .._source import Source
from . import _convert as convert
from ._dcp_read import fill_from, read_tensors
from ._selection import torch_shape

_HEAD = "lm_head.weight"
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")


@dataclass
class _Weights:
    source: Source
    entries: dict[str, Entry]  # by their names in the state
    options: Options
    save: object = None

    def read(self, items: Sequence[ReadItem], planner: LoadPlanner) -> None:
        with Checkpoint(self.source) as file:
            for item in items:
                entry = self.entries[item.storage_index.fqn]
                if file.entries.get(entry.name) != entry:
                    raise error(errno.ESTALE, f"{file.path}: it has been replaced; load it again")
            fill = partial(fill_from, file, lambda at: self.entries[at.fqn].name, self.options)
            read_tensors(items, planner, fill)


def _configured_ties(file: Checkpoint) -> Iterator[tuple[str, str]]:
    """transformers leaves a tied head out of the weights, and says so only in config.json."""
    directory = file.path if os.path.isdir(file.path) else os.path.dirname(file.path)
    try:
        with open(os.path.join(directory, "config.json"), "rb") as config:
            tied = json.load(config).get("tie_word_embeddings")
    except (AttributeError, OSError, ValueError):
        return
    embeddings = [name for name in file.names if name.endswith(_EMBEDDINGS)]
    if tied is True and len(embeddings) == 1:
        yield _HEAD, embeddings[0]


def _with_ties(file: Checkpoint, ties: Mapping[str, str] | None) -> dict[str, Entry]:
    entries = dict(file.entries)
    for name, other in _configured_ties(file) if ties is None else ties.items():
        stored = entries.get(other) or entries.get(name)
        if stored is None:
            message = f"{file.path}: it has neither of the tied {name!r} and {other!r}"
            raise error(errno.ENOENT, message)
        entries.setdefault(name, stored)
        entries.setdefault(other, stored)
    return entries


def read_model(
    source: Source,
    key: str | None,
    variant: str | None,
    ties: Mapping[str, str] | None,
    options: Options,
) -> Metadata:
    items: dict[str, Any] = {}
    keys = key.removesuffix(".").split(".") if key else []
    with Checkpoint(source, variant) as file:
        weights, places = _Weights(file.source, {}, options), {}
        for name, entry in _with_ties(file, ties).items():
            fqn, size = ".".join([*keys, name]), torch.Size(torch_shape(entry.dtype, entry.shape))
            chunk = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
            properties = TensorProperties(convert.torch_dtype(entry.dtype))
            items[fqn] = TensorStorageMetadata(properties, size, [chunk])
            weights.entries[fqn], places[fqn] = entry, (*keys, name)
    return Metadata(items, places, weights)
