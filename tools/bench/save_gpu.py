# SPDX-License-Identifier: MIT
"""1 GiB in 150 tensors from the GPU to a file, for scripts/gpu-check, by load_gpu.py's method.

The bare write is a threaded pwrite after fallocate. For a durable save it ends with an fsync, and
is tried buffered and direct.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import io_peers
from io_race import Contender, Model, absent, native, race, ratio, then
from load_gpu import over_limit
from report import Ratio

SECONDS = 30  # for each table


def saves(build: Path, model: Model, path: Path, durable: bool) -> list[Ratio]:
    title = "GPU to file, " + ("durable" if durable else "no fsync")
    save = then(native(build, "save", "device", *["durable"] * durable), native(build, "load"))
    ours = Contender("gmm", save, path, absent, required=True)
    bus = Contender("PCIe: bare pinned copy", native(build, "download"), path, required=True)
    ways = ["write durable", "write durable direct"] if durable else ["write"]
    storage = [
        Contender(f"storage: bare {way}", native(build, *way.split()), path, absent) for way in ways
    ]
    peer = Contender("safetensors", io_peers.saver("safetensors", durable, gpu=True), path, absent)
    race(title, model, [ours, bus, *storage, peer], SECONDS)
    return [
        over_limit(f"{title}: gmm", ours, bus, storage),
        ratio(f"{title}: gmm over safetensors", ours, peer),
    ]


def run(build: Path) -> list[Ratio]:
    print(io_peers.preload("torch", "safetensors") or "There is no PyTorch")
    model = Model.of(1024, 150)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        return saves(build, model, path, False) + saves(build, model, path, True)
