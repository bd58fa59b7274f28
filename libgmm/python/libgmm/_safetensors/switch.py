# SPDX-License-Identifier: MIT
"""Whether gmm is enabled, and the reference's own functions and exception."""

import importlib
from functools import cache
from typing import Any, NamedTuple


class Settings(NamedTuple):
    verify: bool
    checksums: bool
    durable: bool


# None while disabled. A replacement that someone still holds then calls the reference.
settings: Settings | None = None

# The metadata that describes one file as gmm wrote it, and would be wrong for any other.
OWN_KEYS = frozenset(
    [
        "gmm.base_shapes",
        "gmm.checksums",
        "gmm.copies",
        "gmm.data_checksum",
        "gmm.format",
        "gmm.header_checksum",
        "gmm.layout",
        "gmm.shard_checksums",
        "gmm.shard_count",
        "gmm.views",
        "gmm.views_checksum",
    ]
)


@cache
def reference() -> Any:
    """Returns safetensors' extension module, whose names enable() never changes."""
    needs = "libgmm.enable() needs safetensors 0.8 or later"
    advice = 'run "pip install --upgrade safetensors"'
    try:
        extension = importlib.import_module("safetensors._safetensors_rust")
    except ImportError as failure:
        raise ImportError(f"{needs} ({failure}); {advice}") from failure
    if not hasattr(extension, "TensorSpec"):
        raise ImportError(f"{needs}, and this is {extension.__version__}; {advice}")
    return extension


def refusal(message: object) -> Exception:
    """Returns a SafetensorError. Callers take an OSError or a ValueError for something else."""
    failure: Exception = reference().SafetensorError(str(message))
    return failure
