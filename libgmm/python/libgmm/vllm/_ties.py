# SPDX-License-Identifier: MIT
"""Tied embeddings, which a checkpoint may store under either name or under both."""

from typing import Any

import torch

from .._checkpoint import Checkpoint

HEAD = "lm_head.weight"


def dropped_embeddings(file: Checkpoint, model_config: Any) -> dict[str, str]:
    """Maps the name of a stored head to that of the tied embeddings, if they were left out.

    save_model() may keep either name, and records the other. vLLM needs the embeddings'.
    """
    # vLLM clears the first when it finds a head in the checkpoint, and then sets the second.
    if not (
        getattr(model_config.hf_config, "tie_word_embeddings", False)
        or getattr(model_config, "word_embeddings_untied_by_checkpoint", False)
    ):
        return {}
    return {
        kept: dropped
        for dropped, kept in file.metadata().items()
        if kept.endswith(HEAD) and kept in file.entries and dropped not in file.entries
    }


def has_own_head(model: torch.nn.Module) -> bool:
    """Whether the model needs a head from a checkpoint. A tied one is listed as the embeddings."""
    return any(name.endswith(HEAD) for name, _ in model.named_parameters())
