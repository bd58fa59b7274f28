# SPDX-License-Identifier: MIT
"""The registration cache's hit path beside UCX's, and gmm_check() beside an empty call."""

from pathlib import Path

from report import Ratio, medians

# Ranges, threads, and the most that gmm may take of UCX's time.
CASES = [(1_000, 1, 1.0), (100_000, 1, 0.5), (1_000, 2, 0.25), (100_000, 2, 0.25)]


def run(build: Path) -> list[Ratio]:
    ratios = []
    print("Nanoseconds, median of rounds taken in turn")
    for ranges, threads, target in CASES:
        ns = medians(build / "bench/track", "cache", ranges, threads)
        case = f"{ranges:,} ranges, {threads} thread{'s' * (threads > 1)}"
        print(f"  {case:<26} adopt + free {ns['gmm']:6.1f}   UCX get + put {ns['ucx']:6.1f}")
        ratios.append(Ratio(f"time over UCX's, {case}", ns["gmm"] / ns["ucx"], target, True))

    ns = medians(build / "bench/track", "check")
    print(
        "  gmm_check: owned {owned:.2f}, adopted {adopted:.2f}; empty call {empty:.2f}".format(**ns)
    )
    for kind in ("owned", "adopted"):
        ratios.append(
            Ratio(f"gmm_check over an empty call, {kind}", ns[kind] / ns["empty"], 2, True)
        )
    return ratios
