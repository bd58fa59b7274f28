# SPDX-License-Identifier: MIT
"""gmm trace stats beside Python's json.load, on a trace and on one ten times as long.

They alternate, each in a new process. The long trace repeats the steps on the same storage ids.
"""

import gzip
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import trace_record
from report import Ratio

ROUNDS = 7
TIMES = 10
LINEAR = 1.2
# Python times itself, so that its start and its exit do not count.
LOAD = """
import json, os, sys, time
start = time.perf_counter()
with open(sys.argv[1]) as file:
    trace = json.load(file)
seconds = time.perf_counter() - start
print(json.dumps({"seconds": seconds, "nodes": len(trace["nodes"])}), flush=True)
os._exit(0)
"""


@dataclass
class Cost:
    seconds: float
    mib: float


def repeat(text: str, times: int) -> str:
    """Repeats the trace's steps on the same addresses, as a longer run would."""
    nodes = json.loads(text)["nodes"]
    parent = "ctrl_deps" if "ctrl_deps" in nodes[0] else "parent"
    span = max(node["id"] for node in nodes)
    head, body, tail = re.split(r'(?<="nodes": \[)|(?=\],\s*"finish_ts")', text)
    parts = re.split(f'(?:(?<="id": )|(?<="{parent}": ))(\\d+)', body)

    def shifted(by: int) -> str:
        return "".join(str(int(part) + by) if i % 2 else part for i, part in enumerate(parts))

    return head + ",".join(shifted(i * span) for i in range(times)) + tail


def measure(command: list[str], directory: Path) -> tuple[Cost, dict[str, float]]:
    """Uses time(1), since a child of this process would inherit its peak RSS."""
    peak = directory / "peak"
    start = time.perf_counter()
    output = subprocess.check_output(["time", "-f", "%M", "-o", peak, *command])
    seconds = time.perf_counter() - start
    report = json.loads(output)
    return Cost(report.get("seconds", seconds), int(peak.read_text()) / 1024), report


def race(build: Path, trace: Path) -> tuple[Cost, Cost, dict[str, float]]:
    commands = {
        "gmm trace stats": [str(build / "bin/gmm"), "trace", "stats", "--json", str(trace)],
        "json.load": [sys.executable, "-c", LOAD, str(trace)],
    }
    rounds = [[measure(each, trace.parent) for each in commands.values()] for _ in range(ROUNDS)]
    stats, loaded = (report for _, report in rounds[0])
    if stats["nodes"] != loaded["nodes"]:
        sys.exit("gmm and Python count different nodes")

    megabytes = trace.stat().st_size / 1e6
    print(f"{megabytes:.1f} MB, {stats['nodes']:,} nodes, {stats['storages']:,} storages")
    costs = []
    for name, runs in zip(commands, zip(*rounds, strict=True), strict=True):
        cost = Cost(
            statistics.median(each.seconds for each, _ in runs),
            statistics.median(each.mib for each, _ in runs),
        )
        print(f"  {name:<16} {cost.seconds * 1000:7.1f} ms {cost.mib:7.1f} MiB")
        costs.append(cost)
    return costs[0], costs[1], stats


def read(build: Path, source: Path) -> list[Ratio]:
    data = source.read_bytes()
    text = (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).decode()
    print(f"{source.name}, as plain text: time and peak RSS, medians of {ROUNDS} rounds in turn")
    with tempfile.TemporaryDirectory(dir=build) as directory:
        trace = Path(directory) / "trace.json"
        trace.write_text(text)
        ours, python, stats = race(build, trace)
        trace.write_text(repeat(text, TIMES))
        long, long_python, _ = race(build, trace)
    rows = [
        ("stats' time over json.load's", ours.seconds / python.seconds, 1),
        ("stats' memory over json.load's", ours.mib / python.mib, 0.2),
        ("the same time, on the long trace", long.seconds / long_python.seconds, 1),
        ("the same memory, on the long trace", long.mib / long_python.mib, 0.2),
        ("time per node, long trace over short", long.seconds / ours.seconds / TIMES, LINEAR),
        ("memory per node, long trace over short", long.mib / ours.mib / TIMES, LINEAR),
        ("planned over the live peak", stats["planned_bytes"] / stats["peak_bytes"], 1.03),
    ]
    return [Ratio(what, value, target, at_most=True) for what, value, target in rows]


def run(build: Path) -> list[Ratio]:
    return read(build, Path(os.environ["GMM_BENCH_TRACE"])) + trace_record.run(build)
