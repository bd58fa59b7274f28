# SPDX-License-Identifier: MIT
"""Casts on the host, beside torch's copy_ into a reused output.

Both run in this process and take turns, with as many threads, from the same source into the same
output. gmm's time runs from the call until its stream is idle. Cases that have a target run in
huge pages, as gmm allocates them, and in small ones, as PyTorch does by default.
"""

import mmap
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from binding import DTYPES, Gmm
from paired import order
from report import Ratio, medians

SIDE = 8192  # a square of F32 is 256 MiB
ROUNDS = 16
PAGES = {"huge": mmap.MADV_HUGEPAGE, "small": mmap.MADV_NOHUGEPAGE}
VIEWS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "": lambda x: x,
    "transposed": lambda x: x.t(),
    "half of each row": lambda x: x[:, : SIDE // 2],
    "every other column": lambda x: x[:, ::2],
}


@dataclass
class Case:
    source: str
    to: str
    view: str = ""
    pages: str = "huge"
    target: float | None = None

    def __str__(self) -> str:
        return ", ".join(
            filter(None, [f"{self.source} to {self.to}", self.view, f"{self.pages} pages"])
        )


TARGETS = {"F16": 1.1, "BF16": 1.1, "F8_E4M3": 1.5, "F8_E5M2": 1.5}
CASES = [
    *(Case("F32", to, pages=pages, target=TARGETS[to]) for pages in PAGES for to in TARGETS),
    *(Case(source, "F32") for source in (*TARGETS, "F64", "I64")),
    Case("BF16", "F16"),
    Case("BF16", "F8_E4M3"),
    *(Case("F32", "BF16", view) for view in VIEWS if view),
]


def empty(shape: torch.Size, dtype: str, pages: str) -> torch.Tensor:
    memory = mmap.mmap(-1, shape.numel() * DTYPES[dtype].itemsize, mmap.MAP_PRIVATE)
    memory.madvise(PAGES[pages])
    return torch.frombuffer(memory, dtype=DTYPES[dtype]).view(shape)


def milliseconds(work: Callable[[], object]) -> float:
    # OpenMP's threads spin for a while after their work, and would take gmm's CPUs.
    time.sleep(0.03)
    start = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - start)


def race(gmm: Gmm, case: Case, values: torch.Tensor) -> dict[str, list[float]]:
    src = VIEWS[case.view](empty(values.shape, case.source, case.pages).copy_(values))
    dst = empty(src.shape, case.to, case.pages)
    adopted = gmm.adopt(dst), gmm.adopt(src)
    contenders: dict[str, Callable[[], object]] = {
        "gmm": lambda: gmm.cast(*adopted),
        "torch": lambda: dst.copy_(src),
    }

    contenders["gmm"]()
    ours = dst.view(torch.uint8).clone()
    contenders["torch"]()
    if not torch.equal(ours, dst.view(torch.uint8)):
        sys.exit(f"{case}: gmm and torch produce different bytes")

    rounds = [
        {name: milliseconds(work) for name, work in order([*contenders.items()], number)}
        for number in range(ROUNDS)
    ]
    for tensor in adopted:
        gmm.free(tensor)
    return {name: [times[name] for times in rounds] for name in contenders}


def beside_torch(build: Path) -> list[Ratio]:
    threads = torch.get_num_threads()
    gmm = Gmm(build, threads)
    # None comes near the limit of F8_E4M3, beyond which PyTorch's versions differ.
    values = torch.randn(SIDE, SIDE, generator=torch.Generator().manual_seed(0)).mul_(8)
    print(f"Milliseconds for {SIDE} x {SIDE} elements, median (least to most) of {ROUNDS}")
    print(f"torch {torch.__version__}; {threads} threads each")

    ratios = []
    for case in CASES:
        times = race(gmm, case, values)
        ratio = Ratio.of_speeds(
            f"speed over torch's, {case}", times["gmm"], times["torch"], case.target
        )
        columns = [
            f"{name} {statistics.median(ms):6.2f} ({min(ms):.1f} to {max(ms):.1f})".ljust(29)
            for name, ms in times.items()
        ]
        print(f"  {case!s:<44}", *columns, ratio.measured, flush=True)
        if case.target:
            ratios.append(ratio)
    return ratios


def hits(build: Path) -> Ratio:
    costs = medians(build / "bench/cast", "hit")
    print("Nanoseconds for a cache hit and its release, by the size of the source")
    print(*(f"  {size}: {ns:.0f}" for size, ns in costs.items()))
    spread = max(costs.values()) / min(costs.values())
    return Ratio("a hit's highest cost over its lowest", spread, 1.25, at_most=True)


def run(build: Path) -> list[Ratio]:
    return [*beside_torch(build), hits(build)]
