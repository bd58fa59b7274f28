# SPDX-License-Identifier: MIT
"""A warm load of 2 GiB into memory that the process owns, beside safetensors.

Every run is a new process, which times its own load and so leaves out its start-up. The
contenders take turns, and the first round only warms the page cache.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from report import Ratio
from safetensors.torch import load_file, save_file

TENSORS = 300
ELEMENTS = -(-(2 << 30) // (4 * TENSORS))
ROUNDS = 7

OURS = "gmm load"
PEER = "safetensors load_file + clone"


class Contender(NamedTuple):
    command: list[str]
    env: dict[str, str]


def peer(path: str) -> None:
    """load_file() only maps the file; the clone is what brings the bytes in."""
    start = time.perf_counter()
    owned = [tensor.clone() for tensor in load_file(path).values()]
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "bytes": sum(tensor.nbytes for tensor in owned)}))


def make_model(path: Path) -> None:
    save_file({f"layer.{i}": torch.rand(ELEMENTS) for i in range(TENSORS)}, path)
    os.sync()


def measure(contender: Contender) -> float:
    report = json.loads(subprocess.check_output(contender.command, env=os.environ | contender.env))
    if report["bytes"] != 4 * ELEMENTS * TENSORS:
        sys.exit(f"{contender.command[0]} loaded {report['bytes']} bytes, not the whole file")
    return float(report["bytes"] / report["seconds"] / 1e9)


def run(build: Path) -> list[Ratio]:
    with tempfile.TemporaryDirectory(dir=build) as folder:
        path = Path(folder, "model.safetensors")
        make_model(path)
        theirs = [sys.executable, __file__, str(path)]
        contenders = {
            OURS: Contender([f"{build}/bin/gmm", "load", str(path), "--json", "--device=host"], {}),
            PEER: Contender(theirs, {}),
            "  with THP_MEM_ALLOC_ENABLE=1": Contender(theirs, {"THP_MEM_ALLOC_ENABLE": "1"}),
        }
        rounds = [{name: measure(c) for name, c in contenders.items()} for _ in range(ROUNDS + 1)]

    print(f"2 GiB in {TENSORS} tensors, warm; torch {torch.__version__}; median of {ROUNDS}")
    medians = {}
    for name in contenders:
        rates = [rates[name] for rates in rounds[1:]]
        medians[name] = statistics.median(rates)
        print(f"  {name:<32} {medians[name]:6.2f} GB/s  ({min(rates):.2f} to {max(rates):.2f})")
    return [Ratio("warm load, gmm's rate over safetensors'", medians[OURS] / medians[PEER], 3)]


if __name__ == "__main__":
    peer(sys.argv[1])
