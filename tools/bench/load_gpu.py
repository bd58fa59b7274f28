# SPDX-License-Identifier: MIT
"""2 GiB in 300 tensors from a file to the GPU, for scripts/gpu-check.

The limit is the slower of a bare pinned copy and the fastest bare read, a threaded pread into
reused buffers. For a cold file, both that and gmm's load are tried buffered and direct. gmm's time
includes checksums, and allocating on the device and whatever it pins; opening the device is left
out, for the peers too. io_race.py has the method.

With a PyTorch for CUDA, load_file is timed too, beside InstantTensor and safetensors. InstantTensor
reads a warm file with its buffered backends. It reads a cold one with its default of direct I/O,
and so does load_file. Each time includes the loader's own start-up, which counts for more in 2 GiB
than in a large model.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import io_peers
from io_race import (
    Contender,
    Model,
    Turn,
    Work,
    cold,
    fastest,
    native,
    prepare,
    race,
    ratio,
    slowest,
    warm,
)
from report import Ratio

SECONDS = 45  # for each table
INSTANT = io_peers.loader("instanttensor", io_peers.instanttensor_load, gpu=True)
SAFETENSORS = io_peers.loader(
    "safetensors", partial(io_peers.safetensors_load, device="cuda:0"), gpu=True
)


def try_pytorch(turn: Turn) -> float:
    io_peers.open_gpu()
    return 0


def over_limit(what: str, ours: Contender, bus: Contender, storage: list[Contender]) -> Ratio:
    limit = slowest(bus, fastest(storage))
    return ratio(f"{what} over {'PCIe' if limit is bus else 'storage'}", ours, limit, 0.9)


def loads(build: Path, model: Model, path: Path, before: Callable[[Path], object]) -> list[Ratio]:
    def entry(name: str, work: Work, required: bool = False) -> Contender:
        return Contender(name, work, path, before, required)

    is_cold = before is cold
    title = f"{'Cold' if is_cold else 'Warm'} file to GPU"
    ours = [entry("gmm", native(build, "load", "device"), True)]
    storage = [entry("storage: bare pread", native(build, "read"))]
    if is_cold:
        ours.append(entry("gmm, direct", native(build, "load", "device", "direct"), True))
        storage.append(entry("storage: bare direct pread", native(build, "read", "direct")))
    bus = Contender("PCIe: bare pinned copy", native(build, "upload"), path, required=True)
    # Like for like: InstantTensor reads a cold file directly, and returns PyTorch's tensors.
    python = entry(
        "load_file" + ", direct" * is_cold, io_peers.package("cuda:0", direct=is_cold), True
    )
    python.failure = prepare(model, try_pytorch, path, required=False)
    instant = entry("InstantTensor", INSTANT if is_cold else io_peers.buffered(INSTANT))
    reference = entry("safetensors", SAFETENSORS)
    race(title, model, [*ours, bus, *storage, python, instant, reference], SECONDS)

    ratios = [over_limit(f"{title}: {each.name}", each, bus, storage) for each in ours]
    if not python.failure:
        ratios.append(over_limit(f"{title}: {python.name}", python, bus, storage))
    for peer in (instant, reference):
        if not peer.failure:
            ratios.append(ratio(f"{title}: {python.name} over {peer.name}", python, peer, 1))
    return ratios


def run(build: Path) -> list[Ratio]:
    print(io_peers.preload("torch", "safetensors", "instanttensor") or "There is no PyTorch")
    io_peers.preload("libgmm.torch")
    model = Model.of(2048, 300)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        prepare(model, native(build, "save", "durable"), path)
        return loads(build, model, path, warm) + loads(build, model, path, cold)
