# SPDX-License-Identifier: MIT
"""An engine's side of a load: its parameters, its rank's slices, and the bytes that it expects.

As in vLLM, o_proj and down_proj are split by columns, other matrices by rows, and vectors not at
all.
"""

from __future__ import annotations

import contextlib
import json
import math
import mmap
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from io_race import Model

RANK, RANKS = 3, 8
# As in vLLM, these are split along their input, other matrices along their output, and vectors not.
ROW_PARALLEL = re.compile(r"\b(o_proj|down_proj)\b")
DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
ALIGNMENT = 64  # as in PyTorch's allocator

Tensors = dict[str, torch.Tensor]


def huge_pages(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def read_weights(path: Path) -> Tensors:
    """Reads a file without any contender's code, and without PyTorch's threads."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = huge_pages(path.stat().st_size - file.tell())
        file.readinto(data)
    header.pop("__metadata__", None)
    whole, weights = torch.frombuffer(data, dtype=torch.uint8), {}
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise SystemExit(f"bench: {name} is {entry['dtype']}; use a model of floats")
        part = whole[slice(*entry["data_offsets"])]
        weights[name] = part.view(DTYPES[entry["dtype"]]).view(entry["shape"])
    return weights


def layers(model: Model) -> Tensors:
    """Matrices of F32, of which every third is row-parallel. No two are the same."""
    columns = min(2048, math.isqrt(model.words) // RANKS * RANKS or RANKS)
    rows = max(round(model.words / columns / RANKS), 1) * RANKS
    first = torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))
    kinds = "down_proj", "gate_proj", "up_proj"
    return {
        f"layers.{i // 3:05}.{kinds[i % 3]}.weight": first * (1 + i / model.tensors)
        for i in range(model.tensors)
    }


@dataclass
class Engine:
    weights: Tensors  # as they are in the file
    sharded: bool = False
    cast: bool = False

    def __post_init__(self) -> None:
        self.cuts: dict[str, tuple[int, int, int]] = {}  # the arguments of narrow()
        self.slices: dict[str, tuple[slice, ...]] = {}
        for name, weight in self.weights.items():
            if self.sharded and weight.ndim > 1:
                dim = int(bool(ROW_PARALLEL.search(name)))
                start, stop = (weight.shape[dim] * rank // RANKS for rank in (RANK, RANK + 1))
                self.cuts[name] = dim, start, stop - start
                self.slices[name] = (*[slice(None)] * dim, slice(start, stop))
        single = next(iter(self.weights.values())).dtype == torch.float32
        self.dtype = (torch.bfloat16 if single else torch.float32) if self.cast else None

    @property
    def model(self) -> Model:
        """What is loaded, as it is in the file."""
        size = sum(self.narrow(name, weight).nbytes for name, weight in self.weights.items())
        return Model(len(self.weights), size // 4 // len(self.weights))

    def narrow(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.narrow(*self.cuts[name]) if name in self.cuts else tensor

    def parameters(self) -> Tensors:
        """Zeroed, and so resident. They have gaps between them, as separate allocations do."""
        parts = {name: self.narrow(name, weight) for name, weight in self.weights.items()}
        sizes = [part.numel() * (self.dtype or part.dtype).itemsize for part in parts.values()]
        memory, at, parameters = huge_pages(sum(sizes) + 2 * ALIGNMENT * len(sizes)), 0, {}
        torch.frombuffer(memory, dtype=torch.uint8).zero_()
        for (name, part), size in zip(parts.items(), sizes, strict=True):
            at += -at % ALIGNMENT + ALIGNMENT
            dtype = self.dtype or part.dtype
            flat = torch.frombuffer(memory, dtype=dtype, count=part.numel(), offset=at)
            parameters[name] = flat.view(part.shape)
            at += size
        return parameters

    def check(self, tensors: Tensors) -> None:
        for name, weight in self.weights.items():
            expected = self.narrow(name, weight).to(self.dtype or weight.dtype)
            bits = torch.int32 if expected.itemsize == 4 else torch.int16
            if not torch.equal(tensors[name].view(bits), expected.view(bits)):
                raise ValueError(f"the bytes of {name} are wrong")
