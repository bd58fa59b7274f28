# SPDX-License-Identifier: MIT
"""What GMM_TRACE adds to the gpt2 example's eager run.

To run it alone: GMM_BENCH_MODEL=DIR python3 tools/bench/trace_record.py BUILD [ROUNDS]
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from report import Ratio

ROUNDS = 30
TOKENS = 64
WHAT = "gpt2's eager run, recorded over not"
TARGET = 1.02


def decode(build: Path, model: str, trace: Path | None) -> tuple[float, bytes]:
    """Returns the seconds from start to exit, and the tokens."""
    env = os.environ | {"GMM_DEVICE": "host", "GMM_TRACE": str(trace or "")}
    if trace:
        trace.unlink(missing_ok=True)
    start = time.perf_counter()
    tokens = subprocess.check_output(
        [build / "examples/gpt2", model, "-n", str(TOKENS), "0"], env=env
    )
    return time.perf_counter() - start, tokens


def compare(build: Path, model: str, trace: Path, rounds: int) -> float:
    """Each round's own ratio cancels drift. A second plain run shows what noise is left."""
    sides = [("plain", None), ("recorded", trace), ("plain again", None)]
    seconds: dict[str, list[float]] = {name: [] for name, _ in sides}
    _, expected = decode(build, model, None)
    for i in range(rounds):
        for name, path in sides[i % 3 :] + sides[: i % 3]:
            took, tokens = decode(build, model, path)
            if tokens != expected:
                sys.exit(f"the {name} run produced different tokens")
            seconds[name].append(took)

    nodes = len(json.loads(trace.read_bytes())["nodes"])
    print(f"{TOKENS} tokens; the trace has {nodes:,} nodes in {trace.stat().st_size:,} bytes")
    print(f"Seconds and the ratio to the plain run, medians of {rounds} rounds taken in turn")
    ratios = {}
    for name, each in seconds.items():
        pairs = zip(each, seconds["plain"], strict=True)
        ratios[name] = statistics.median(ours / plain for ours, plain in pairs)
        print(f"  {name:<12} {statistics.median(each):7.3f} {ratios[name]:7.3f}x")
    return ratios["recorded"]


def run(build: Path, rounds: int = ROUNDS) -> list[Ratio]:
    model = os.environ.get("GMM_BENCH_MODEL")
    if not model:
        print("The gpt2 example has no model; name its directory with --model=DIR")
        return [Ratio(WHAT, math.nan, TARGET, True)]
    with tempfile.TemporaryDirectory(dir=build) as directory:
        return [
            Ratio(WHAT, compare(build, model, Path(directory) / "gpt2.json", rounds), TARGET, True)
        ]


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    print(*run(Path(sys.argv[1]), *map(int, sys.argv[2:])))
