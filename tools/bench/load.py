# SPDX-License-Identifier: MIT
"""A warm load of 2 GiB into memory that the process owns, beside safetensors.

Every run is a new process, which times its own load and so leaves out its start-up. The
contenders take turns, and the first round only warms the page cache.

A virtual machine may give free memory back to its host within seconds. The first touch of such
memory then costs more than the whole load, whoever loads. So every contender is run in two ways:
right after as much memory has been touched and freed, which is what the target is judged on, and
on memory as it comes.
"""

import json
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from report import Ratio
from safetensors.torch import load_file, save_file

TENSORS = 300
ELEMENTS = -(-(2 << 30) // (4 * TENSORS))
BYTES = 4 * ELEMENTS * TENSORS
ROUNDS = 7

OURS = "gmm load"
PEER = "safetensors load_file + clone"
CONTENDERS = {OURS: {}, PEER: {}, "the same, THP_MEM_ALLOC_ENABLE=1": {"THP_MEM_ALLOC_ENABLE": "1"}}
MEMORY = ["just freed", "as it comes"]


def touch_memory() -> None:
    with mmap.mmap(-1, BYTES * 5 // 4, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, len(memory), mmap.PAGESIZE):
            memory[offset] = 1


def contend(name: str, memory: str, build: str, path: str) -> None:
    """All start here, so that each has waited as long for PyTorch to be imported."""
    if memory == MEMORY[0]:
        touch_memory()
    if name == OURS:
        os.execl(f"{build}/bin/gmm", "gmm", "load", path, "--json", "--device=host")

    # load_file() only maps the file; the clone is what brings the bytes in.
    start = time.perf_counter()
    owned = [tensor.clone() for tensor in load_file(path).values()]
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "bytes": sum(tensor.nbytes for tensor in owned)}))


def measure(name: str, memory: str, build: Path, path: Path) -> float:
    command = [sys.executable, "-B", __file__, name, memory, str(build), str(path)]
    report = json.loads(subprocess.check_output(command, env=os.environ | CONTENDERS[name]))
    if report["bytes"] != BYTES:
        sys.exit(f"{name} loaded {report['bytes']} bytes, not the whole file")
    return float(BYTES / report["seconds"] / 1e9)


def run(build: Path) -> list[Ratio]:
    cases = [(name, memory) for memory in MEMORY for name in CONTENDERS]
    with tempfile.TemporaryDirectory(dir=build) as folder:
        path = Path(folder, "model.safetensors")
        save_file({f"layer.{i}": torch.rand(ELEMENTS) for i in range(TENSORS)}, path)
        os.sync()
        rounds = [{case: measure(*case, build, path) for case in cases} for _ in range(ROUNDS + 1)]

    print(f"2 GiB in {TENSORS} tensors, warm; torch {torch.__version__}; median of {ROUNDS}")
    medians = {}
    for case in cases:
        rates = [rates[case] for rates in rounds[1:]]
        medians[case] = statistics.median(rates)
        print(
            f"  {case[0]:<33} memory {case[1]:<11} {medians[case]:6.2f} GB/s"
            f"  ({min(rates):.2f} to {max(rates):.2f})"
        )
    ratio = medians[OURS, MEMORY[0]] / medians[PEER, MEMORY[0]]
    return [Ratio(f"gmm's rate over safetensors', memory {MEMORY[0]}", ratio, 3)]


if __name__ == "__main__":
    contend(*sys.argv[1:])
