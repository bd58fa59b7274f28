# SPDX-License-Identifier: MIT
"""1 GiB from a file to the GPU and back, for scripts/gpu-check.

The ceiling is the slower of a bare pinned copy and the fastest bare use of the storage. gmm's
time includes checksums, and allocating on the device and whatever it pins; opening the device is
left out, for safetensors too. io_race.py has the method.
"""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import io_peers
from io_race import Contender, Model, Turn, Work, absent, cold, fastest, native, race, then, warm
from report import Ratio


def run(build: Path) -> list[Ratio]:
    print(io_peers.preload("torch", "safetensors") or "There is neither torch nor safetensors")
    model, bare = Model.of(1024, 150), partial(native, build)
    load = native(build, "load", "device")
    peer_load = io_peers.loader(
        "safetensors", partial(io_peers.safetensors_load, device="cuda:0"), gpu=True
    )

    def compare(
        title: str,
        before: Callable[[Path], object],
        ours: Work,
        peer: Work,
        bus: Contender,
        *storage: str,
    ) -> Ratio:
        gmm = Contender("gmm", ours, path, before, required=True)
        ceilings = [Contender(f"bare {way}", bare(*way.split()), path, before) for way in storage]
        race(title, model, [gmm, Contender("safetensors", peer, path, before), *ceilings])
        disk = fastest(ceilings)
        slower = disk if math.isnan(disk) else max(disk, bus.median)
        limit = "PCIe" if slower == bus.median else "storage"
        return Ratio(f"{title}, over {limit}", slower / gmm.median, 0.9)

    def saves(durable: bool) -> tuple[Work, Work]:
        ours = native(build, "save", "device", *["durable"] * durable)
        return then(ours, native(build, "load")), io_peers.saver("safetensors", durable, gpu=True)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        up = Contender("to the GPU", bare("upload"), path, required=True)
        down = Contender("from the GPU", bare("download"), path, required=True)
        race("Bare pinned copy", model, [up, down])
        native(build, "save", "durable")(Turn(model, path))
        durable_writes = "write durable", "write durable direct"
        return [
            compare("Warm file to GPU", warm, load, peer_load, up, "read"),
            compare("Cold file to GPU", cold, load, peer_load, up, "read", "read direct"),
            compare("GPU to file, no fsync", absent, *saves(False), down, "write"),
            compare("GPU to file, durable", absent, *saves(True), down, *durable_writes),
        ]
