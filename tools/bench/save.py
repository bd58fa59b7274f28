# SPDX-License-Identifier: MIT
"""Saves of 2 GiB to a new file, without fsync and then durably.

gmm writes its checksums, and safetensors reads its file back. A peer's durable save is its
ordinary one, and then an fsync of the file and the folder. io_race.py has the method.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import io_peers
from io_race import Contender, Model, absent, fastest, fio, native, race, then
from report import Ratio


def savers(build: Path, path: Path, durable: bool) -> list[Contender]:
    """gmm comes first, and safetensors second."""
    ours = then(native(build, "save", *["durable"] * durable), io_peers.read_by_reference)
    peers = [
        Contender(name, io_peers.saver(name, durable), path, absent) for name in io_peers.FORMATS
    ]
    return [Contender("gmm", ours, path, absent, required=True), *peers]


def saves(build: Path, model: Model, path: Path) -> list[Ratio]:
    quick = savers(build, path, durable=False)
    race("Save without fsync", model, quick)

    durable = savers(build, path, durable=True)
    direct = fio("write", "end_fsync=1", "bs=4M", "direct=1", "ioengine=libaio", "iodepth=8")
    buffered = fio("write", "end_fsync=1", "bs=4M", "ioengine=psync")
    ceilings = [
        Contender("fio, direct, libaio at depth 8", direct, path, absent),
        Contender("fio, buffered", buffered, path, absent),
    ]
    race("Durable save", model, durable + ceilings)
    return [
        Ratio("save over safetensors'", quick[1].median / quick[0].median, 1.25),
        Ratio("durable save over fio's", fastest(ceilings) / durable[0].median, 0.9),
    ]


def run(build: Path) -> list[Ratio]:
    print(io_peers.preload(*io_peers.FORMATS))
    print(" and ".join(sorted(io_peers.MODULES.keys() - io_peers.FORMATS)), "only load")
    ratios = []
    for model in (Model.of(2048, 300), Model.of(2048, 30_000)):
        io_peers.source(model.tensors, model.words)  # once, for every fork
        with tempfile.TemporaryDirectory(dir=build) as folder:
            # No suffix, since torch.load() takes that for the format.
            for ratio in saves(build, model, Path(folder, "model")):
                ratios.append(replace(ratio, what=f"{ratio.what}, {model.tensors:,} tensors"))
        io_peers.source.cache_clear()
    return ratios
