# SPDX-License-Identifier: MIT
"""Tied embeddings, which a checkpoint may store under either name or under both."""

import errno
from contextlib import closing
from typing import Any

import torch

from .._checkpoint import Checkpoint
from .._errors import error
from ._reading import stream_by_name

HEAD = "lm_head.weight"


def _declares_tie(model_config: Any) -> bool:
    # vLLM clears the first when it finds a head in the checkpoint, and then sets the second.
    return bool(
        getattr(model_config.hf_config, "tie_word_embeddings", False)
        or getattr(model_config, "word_embeddings_untied_by_checkpoint", False)
    )


def _stored_heads(file: Checkpoint) -> list[str]:
    """Returns the heads that have data of their own."""
    return [n for n, entry in file.entries.items() if n.endswith(HEAD) and entry.source == n]


def tie_as_in(file: Checkpoint, model_config: Any) -> None:
    """Has vLLM build a separate head only if this checkpoint has one, as it does for its own."""
    if _declares_tie(model_config):
        untied, config = bool(_stored_heads(file)), model_config.hf_config
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = not untied
        model_config.word_embeddings_untied_by_checkpoint = untied


def dropped_embeddings(file: Checkpoint, model_config: Any) -> dict[str, str]:
    """Maps the name of a stored head to that of the tied embeddings, if they were left out.

    save_model() may keep either name, and records the other. vLLM needs the embeddings'.
    """
    if not _declares_tie(model_config):
        return {}
    return {
        kept: dropped
        for dropped, kept in file.metadata().items()
        if kept.endswith(HEAD) and kept in file.entries and dropped not in file.entries
    }


def _has_head(model: torch.nn.Module, *, tied_too: bool) -> bool:
    """Without duplicates, a tied head is listed as the embeddings."""
    parameters = model.named_parameters(remove_duplicate=not tied_too)
    return any(name.endswith(HEAD) for name, _ in parameters)


def has_own_head(model: torch.nn.Module) -> bool:
    """Whether the model needs a head from a checkpoint."""
    return _has_head(model, tied_too=False)


def _has_equal(file: Checkpoint, name: str) -> bool:
    def read(name: str) -> torch.Tensor:
        with closing(stream_by_name(file, [name])) as tensors:
            return next(tensors)[1]

    shape = file.entries[name].shape
    others = [each for each in file.entries.values() if each.shape == shape and each.name != name]
    if any(each.source == name and each.strides is None for each in others):
        return True
    tensor = read(name)
    return any(torch.equal(tensor, read(each.name).to(tensor.dtype)) for each in others)


def check_head(file: Checkpoint, model: torch.nn.Module, model_config: Any) -> None:
    """Raises if the model is tied and the checkpoint is not, since vLLM would drop its head."""
    if has_own_head(model) or not _has_head(model, tied_too=True):
        return
    dropped = dropped_embeddings(file, model_config)
    for name in _stored_heads(file):
        if name not in dropped and not _has_equal(file, name):
            raise error(
                errno.EINVAL,
                f"{file.path}: {name} differs from the embeddings, to which the engine has tied "
                "it. Leave it out, or start the engine from this checkpoint",
            )
