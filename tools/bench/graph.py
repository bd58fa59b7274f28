# SPDX-License-Identifier: MIT
"""How launching and loading a graph scale, and how tightly the gpt2 example's scratch is packed.

A running sum verifies that every node of every launch ran. Loads have 1,000, 10,000 and 100,000
nodes, and their target also applies with the first bind and launch added.
"""

import math
import os
import re
import subprocess
import tempfile
from pathlib import Path

from report import Ratio, medians

CASES = {"quiet": "", "churn": ", with churn"}
BINDINGS = {"few": "10", "many": "10,000"}
PHASES = ("launch", "retire", "run", "churn")
NODES = (1_000, 10_000, 100_000)


def launches(build: Path) -> list[Ratio]:
    ratios = []
    print("Nanoseconds for a launch, median of rounds taken in turn")
    for case, suffix in CASES.items():
        ns = medians(build / "bench/graph_launch", case)
        for side, count in BINDINGS.items():
            phases = "   ".join(f"{phase} {ns[f'{side} {phase}']:6.0f}" for phase in PHASES)
            print(f"  {count + ' bindings' + suffix:<28} {phases}")
        for name, timed in {"launch + retire": PHASES[:2], "all phases": PHASES}.items():
            few, many = (sum(ns[f"{side} {phase}"] for phase in timed) for side in BINDINGS)
            ratios.append(Ratio(f"{name}, 10,000 over 10{suffix}", many / few, 2, True))
    return ratios


def loads(build: Path, directory: Path) -> list[Ratio]:
    load, ready = [], []
    print("Nanoseconds for each node, median of rounds")
    for nodes in NODES:
        ns = medians(build / "bench/graph_load", nodes, directory / "load.safetensors")
        load.append(ns["load"] / nodes)
        ready.append((ns["load"] + ns["first"]) / nodes)
        print(f"  {nodes:7,} nodes   load {load[-1]:6.0f}   load, bind and run {ready[-1]:6.0f}")
    return [
        Ratio(f"{name} per node, worst over 1,000's", max(each[1:]) / each[0], 1.5, True)
        for name, each in {"load": load, "load, bind and run": ready}.items()
    ]


def scratch_over_peak(build: Path, directory: Path) -> float:
    model = os.environ.get("GMM_BENCH_MODEL")
    if not model:
        print("The gpt2 example has no model; name its directory with --model=DIR")
        return math.nan
    done = subprocess.run(
        [build / "examples/gpt2", model, "--graph", directory / "gpt2.safetensors", "-n", "1", "0"],
        env=os.environ | {"GMM_DEVICE": "host"},
        capture_output=True,
        text=True,
    )
    found = re.search(r"scratch: (\d+) bytes, for a live peak of (\d+)", done.stderr)
    if done.returncode or not found:
        print(f"The gpt2 example gave no figure: {done.stderr.strip()}")
        return math.nan
    print(f"The gpt2 example's {found[0]}")
    return int(found[1]) / int(found[2])


def run(build: Path) -> list[Ratio]:
    with tempfile.TemporaryDirectory(dir=build) as name:
        directory = Path(name)
        return [
            *launches(build),
            *loads(build, directory),
            Ratio(
                "gpt2's scratch over its live peak", scratch_over_peak(build, directory), 1.05, True
            ),
        ]
