# SPDX-License-Identifier: MIT
"""A warm alloc + free beside jemalloc's, and what a random mix reserves."""

from pathlib import Path

from report import Ratio, measure, medians

KIB = 1 << 10
MIB = 1 << 20
SIZES = {
    "64 KiB": 64 * KIB,
    "1 MiB": MIB,
    "8 MiB": 8 * MIB,
    "64 MiB": 64 * MIB,
    "random sizes": 0,
}


def run(build: Path) -> list[Ratio]:
    ratios = []
    print("Nanoseconds for an alloc + free, median of rounds taken in turn")
    for threads in (1, 2):
        for name, size in SIZES.items():
            ns = medians(build / "bench/pool", "speed", size, threads)
            case = f"{name}, {threads} thread{'s' * (threads > 1)}"
            print(f"  {case:<26} gmm {ns['gmm']:6.1f}   jemalloc {ns['jemalloc']:6.1f}")
            ratios.append(
                Ratio(f"time over jemalloc's, {case}", ns["gmm"] / ns["jemalloc"], 1, True)
            )

    runs = measure(build / "bench/pool", "waste")["reserved"]
    print("Peak reserved over peak live, in each run of the random mix")
    print("  " + " ".join(f"{ratio:.3f}" for ratio in runs))
    ratios.append(Ratio("reserved over live, the worst run", max(runs), 1.2, True))
    return ratios
