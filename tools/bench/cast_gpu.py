# SPDX-License-Identifier: MIT
"""Casts on the GPU, beside torch's copy_ into a reused output, for scripts/gpu-check.

Each of 11 pairs of dtypes has 2^28 elements, and both must first give the same bits. Both run in
this process, in 20 paired rounds, from the same source into the same output. A turn queues ten
casts and then waits for them, so that it times the kernels and not one launch.
"""

from __future__ import annotations

import os
import statistics
import sys
import time
from pathlib import Path

import torch
from binding import DTYPES, Gmm
from paired import order
from report import Ratio

NARROW = "F16", "BF16", "F8_E4M3", "F8_E5M2"
PAIRS = [
    *(("F32", to) for to in NARROW),
    *((source, "F32") for source in NARROW),
    ("BF16", "F16"),
    ("BF16", "F8_E4M3"),
    ("F8_E4M3", "BF16"),
]
MIB = int(os.environ.get("GMM_BENCH_MIB", 1024))  # of F32; far more than the GPU's caches hold
ROUNDS, CASTS = (20, 10) if MIB >= 512 else (1, 1)


def race(gmm: Gmm, values: torch.Tensor, source: str, to: str) -> Ratio:
    src = values.to(DTYPES[source])
    dst = torch.empty_like(src, dtype=DTYPES[to])
    adopted = gmm.adopt(dst), gmm.adopt(src)

    def by_gmm() -> None:
        gmm.cast(*adopted, CASTS)

    def by_torch() -> None:
        for _ in range(CASTS):
            dst.copy_(src)
        torch.cuda.synchronize()

    dst.view(torch.uint8).zero_()
    torch.cuda.synchronize()
    by_gmm()
    first = dst.view(torch.uint8).clone()
    by_torch()
    if not torch.equal(first, dst.view(torch.uint8)):
        sys.exit(f"{source} to {to}: gmm and torch produce different bytes")

    ours: list[float] = []
    theirs: list[float] = []
    for number in range(ROUNDS):
        for work, seconds in order([(by_gmm, ours), (by_torch, theirs)], number):
            start = time.perf_counter()
            work()
            seconds.append((time.perf_counter() - start) / CASTS)
    for tensor in adopted:
        gmm.free(tensor)

    rates = [(src.nbytes + dst.nbytes) / statistics.median(each) / 1e9 for each in (ours, theirs)]
    print(f"  {source + ' to ' + to:<18} gmm {rates[0]:7.1f}   torch {rates[1]:7.1f}")
    return Ratio.of_speeds(f"{source} to {to}, over torch", ours, theirs, 1)


def run(build: Path) -> list[Ratio]:
    # None comes near the limit of F8_E4M3, beyond which PyTorch's versions differ.
    mib = torch.randn(1 << 18, generator=torch.Generator().manual_seed(0)).mul_(8)
    values = mib.cuda().repeat(MIB)
    gmm = Gmm(build, device="cuda")
    print(f"torch {torch.__version__}; GB/s read and written, for {values.numel():,} elements")
    return [race(gmm, values, source, to) for source, to in PAIRS]
