# SPDX-License-Identifier: MIT
"""The global random number generators of every rank, in types that any torch.load() accepts."""

import random
import sys
from typing import Any

import torch

from ._lightning_files import is_distributed
from ._saving import warn


def _collect(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):
        name, keys, *rest = numpy.random.get_state()
        state["numpy"] = name, keys.tolist(), *rest
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def gather(device: torch.device) -> list[Any]:
    """Returns each rank's state. Every rank must call it."""
    if not is_distributed():
        return [_collect(device)]
    states = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(states, _collect(device))
    return states


def restore(states: list[Any], device: torch.device) -> None:
    distributed = torch.distributed
    rank, size = (
        (distributed.get_rank(), distributed.get_world_size()) if is_distributed() else (0, 1)
    )
    if len(states) != size:
        warn(
            f"the random state is not restored: it is of {len(states)} ranks, and there are {size}"
        )
        return
    state = states[rank]
    random.setstate(state["python"])
    torch.set_rng_state(state["cpu"].cpu())
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])
    if "cuda" in state and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"].cpu(), device)
