# SPDX-License-Identifier: MIT
"""The registration caches' hits beside UCX's, gmm_check() beside an empty call, and gmm watch.

A copy call under gmm watch is timed beside a direct call of the same function.
"""

import math
import os
from pathlib import Path

from report import Count, Ratio, medians

# Ranges, threads, and the most of UCX's time that an adoption and a gmm_rcache_get() may take.
CASES = [
    (1_000, 1, 1.0, 1.0),
    (100_000, 1, 0.5, 1.0),
    (1_000, 2, 0.25, 0.33),
    (100_000, 2, 0.25, 0.33),
]


def watch_overhead(build: Path) -> Ratio:
    what, program = "nanoseconds that gmm watch adds to a copy call", build / "bench/watch"
    if not program.exists():
        print("  gmm watch needs the CUDA toolkit")
        return Count(what, math.nan, 50, True)
    ns = medians(build / "bin/gmm", "watch", "--report", os.devnull, program)
    print("  a copy call: " + ", ".join(f"{name} {time:.2f}" for name, time in ns.items()))
    return Count(what, max(ns["linked"], ns["looked up"]) - ns["plain"], 50, True)


def run(build: Path) -> list[Ratio]:
    ratios = []
    print("Nanoseconds, median of rounds taken in turn")
    for ranges, threads, *targets in CASES:
        ns = medians(build / "bench/track", "cache", ranges, threads)
        case = f"{ranges:,} ranges, {threads} thread{'s' * (threads > 1)}"
        print(
            f"  {case:<26} adopt + free {ns['adopt']:6.1f}   get + put {ns['callbacks']:6.1f}"
            f"   UCX get + put {ns['ucx']:6.1f}"
        )
        for kind, target in zip(("adopt", "callbacks"), targets, strict=True):
            ratios.append(Ratio(f"{kind} over UCX, {case}", ns[kind] / ns["ucx"], target, True))

    ns = medians(build / "bench/track", "check")
    print(
        "  gmm_check: owned {owned:.2f}, adopted {adopted:.2f}; empty call {empty:.2f}".format(**ns)
    )
    for kind in ("owned", "adopted"):
        ratios.append(
            Ratio(f"gmm_check over an empty call, {kind}", ns[kind] / ns["empty"], 2, True)
        )
    return [*ratios, watch_overhead(build)]
