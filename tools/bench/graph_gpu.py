# SPDX-License-Identifier: MIT
"""A checked launch beside a bare cuGraphLaunch of an equal graph, for scripts/gpu-check.

Both are a chain of 10, 100 or 1,000 nodes of one small kernel, on the same memory and with a
read-only binding for each node. They alternate, in 9 rounds of 50 ms, and each launch is waited for
before the next. The target applies to the call alone, and to the call with the wait.
"""

from __future__ import annotations

from pathlib import Path

from report import Ratio, medians

ROUND_MILLISECONDS = 50
PARTS = {"call": "the call", "whole": "call and wait"}


def run(build: Path) -> list[Ratio]:
    ratios = []
    print("Microseconds for a launch, median of rounds taken in turn")
    for nodes in (10, 100, 1_000):
        ns = medians(build / "bench/graph_gpu", nodes, ROUND_MILLISECONDS)
        for part, name in PARTS.items():
            gmm, bare, case = ns[f"gmm {part}"], ns[f"bare {part}"], f"{nodes:,} nodes, {name}"
            print(f"  {case:<28} gmm {gmm / 1e3:9.2f}   cuGraphLaunch {bare / 1e3:9.2f}")
            ratios.append(Ratio(f"time over bare, {case}", gmm / bare, 1.05, True))
    return ratios
