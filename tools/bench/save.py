# SPDX-License-Identifier: MIT
"""Saves of 2 GiB to a new file, without fsync and then durably.

gmm writes its checksums, and safetensors reads its file back. A peer's durable save is its
ordinary one, and then an fsync of the file and the folder. io_race.py has the method.

The tables without fsync also show torch and tensorizer, whose index has no room for 30,000 tensors.
The bare loop copies each block to an aligned buffer, hashes it and writes it directly.

Only gmm, torch and tensorizer write checksums.
"""

import tempfile
from pathlib import Path

import io_peers
from io_race import Contender, Model, absent, chosen, fastest, fio, native, race, ratio, then
from report import Ratio


def gmm(build: Path, path: Path, *options: str) -> Contender:
    work = then(native(build, "save", *options), io_peers.read_by_reference)
    return Contender("gmm", work, path, absent, required=True)


def peer(name: str, path: Path, durable: bool = False, aside: bool = True) -> Contender:
    return Contender(name, io_peers.saver(name, durable), path, absent, aside=aside)


def quick_saves(title: str, build: Path, model: Model, path: Path) -> list[Ratio]:
    ours, reference = gmm(build, path), peer("safetensors", path, aside=False)
    race(title, model, [ours, reference, peer("torch", path), peer("tensorizer", path)], 25)
    return [ratio(f"{title}: gmm over safetensors", ours, reference, 1.25)]


def durable_saves(title: str, build: Path, model: Model, path: Path) -> list[Ratio]:
    ours = gmm(build, path, "durable")
    direct = fio("write", "end_fsync=1", "bs=4M", "direct=1", "ioengine=libaio", "iodepth=8")
    buffered = fio("write", "end_fsync=1", "bs=4M", "ioengine=psync")
    limits = [
        Contender("fio, direct, libaio at depth 8", direct, path, absent),
        Contender("fio, buffered", buffered, path, absent),
    ]
    loop = native(build, "write", "direct", "durable", "hash")
    bare = Contender("bare copy, XXH3 and direct write", loop, path, absent)
    reference = peer("safetensors", path, durable=True)
    race(title, model, [limits[0], ours, bare, limits[1], reference], 50)
    return [
        ratio(f"{title}: gmm over fio", ours, fastest(limits), 0.9),
        ratio(f"{title}: gmm over bare loop", ours, bare),
    ]


def run(build: Path) -> list[Ratio]:
    print(io_peers.preload(*io_peers.FORMATS))
    ratios = []
    for model in (Model.of(2048, 300), Model.of(2048, 30_000)):
        tables = {
            f"Without fsync, {model.tensors:,} tensors": quick_saves,
            f"Durable, {model.tensors:,} tensors": durable_saves,
        }
        for title in filter(chosen, tables):
            io_peers.source(model.tensors, model.words)  # once, for every fork
            with tempfile.TemporaryDirectory(dir=build) as folder:
                # No suffix, since torch.load() takes that for the format.
                ratios += tables[title](title, build, model, Path(folder, "model"))
        io_peers.source.cache_clear()
    return ratios
