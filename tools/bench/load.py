# SPDX-License-Identifier: MIT
"""Loads of 2 GiB into memory that the process owns: warm, cold, and from the shared cache.

gmm writes the safetensors file, and verifies its checksums as it loads. The peers verify
nothing. io_race.py has the method.
"""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import io_peers
from io_race import (
    Contender,
    Model,
    Turn,
    Work,
    as_it_comes,
    cold,
    fastest,
    fio,
    native,
    race,
    take_turn,
    warm,
)
from report import Ratio


def prepare(model: Model, work: Work, path: Path, required: bool = False) -> str:
    """Does work that is neither timed nor checked. Gives the reason if it failed."""
    writer = Contender(path.name, lambda turn: work(Turn(model, path)), path, required=required)
    take_turn(writer, model)
    return writer.failure


def warm_peer(loader: io_peers.Loader, model: Model, path: Path) -> Contender:
    if loader.format == "safetensors":
        return Contender(loader.name, loader.work, path, warm)
    path = path.with_name(loader.format)
    failure = prepare(model, io_peers.saver(loader.format, durable=True), path)
    failure = failure and f"it cannot write this model ({failure})"
    return Contender(loader.name, loader.work, path, warm, failure=failure)


def attaches(build: Path, model: Model, path: Path) -> tuple[Contender, Contender]:
    """They take no new memory. Only a cache without room for the model may stop them."""
    failure = prepare(model, native(build, "attach", "add"), path)
    bare = Contender(
        "gmm, cache attach",
        native(build, "attach"),
        path,
        memory=lambda model: None,
        required=True,
        failure=failure,
    )
    touch = native(build, "attach", "touch")
    return bare, replace(bare, name="gmm, attach + touch every page", work=touch, seconds=[])


def warm_loads(build: Path, model: Model, path: Path) -> list[Ratio]:
    ours = Contender("gmm", native(build, "load"), path, warm, required=True)
    python = Contender("gmm, libgmm.torch.load_file", io_peers.package(build), path, warm)
    pread = Contender("bare threaded pread", native(build, "read", "keep"), path, warm)
    peers = [warm_peer(loader, model, path) for loader in io_peers.WARM]

    attach, touched = attaches(build, model, path)
    race("Warm load", model, [ours, python, pread, *peers, attach, touched])
    if not touched.failure:
        print(f"  Attaching and touching takes {touched.median / ours.median:.0%} of a load's time")

    if model.tensors < 1000:
        again = [replace(one, memory=as_it_comes, seconds=[], spent=0) for one in (ours, peers[0])]
        race("Warm load, on memory as it comes", model, again)
    return [
        Ratio("warm load over safetensors'", peers[0].median / ours.median, 4),
        Ratio("warm load over the best peer's", fastest(peers) / ours.median, 1.5),
        Ratio("warm load over pread's", pread.median / ours.median, 0.75),
        Ratio("Python's warm load time over C's", python.median / ours.median, 1.1, at_most=True),
        Ratio("attach over a warm load's rate", ours.median / attach.median, 20),
    ]


def cold_loads(build: Path, model: Model, path: Path) -> list[Ratio]:
    ours = Contender("gmm", native(build, "load"), path, cold, required=True)
    python = Contender("gmm, libgmm.torch.load_file", io_peers.package(build), path, cold)
    queued = fio("read", "direct=1", "bs=1M", "ioengine=libaio", "iodepth=32")
    threaded = fio("read", "direct=1", "bs=4M", "ioengine=psync", jobs=4)
    ceilings = [
        Contender("fio, direct, libaio at depth 32", queued, path, cold),
        Contender("fio, direct, 4 threads", threaded, path, cold),
    ]
    bare = io_peers.Loader("bare direct pread", native(build, "read", "direct", "keep"))
    others = [
        Contender(one.name, one.work, path, cold, aside=True) for one in (bare, *io_peers.COLD)
    ]
    race("Cold load", model, [ours, python, *ceilings, *others])
    return [
        Ratio("cold load over fio's", fastest(ceilings) / ours.median, 0.9),
        Ratio("Python's cold load time over C's", python.median / ours.median, 1.1, at_most=True),
    ]


def run(build: Path) -> list[Ratio]:
    print(io_peers.preload(*io_peers.MODULES))
    ratios = []
    for model in (Model.of(2048, 300), Model.of(2048, 30_000)):
        with (
            tempfile.TemporaryDirectory(dir=build) as folder,
            tempfile.TemporaryDirectory(dir="/dev/shm") as shared,
        ):
            os.environ["GMM_SHARED_DIR"] = shared
            path = Path(folder, "model.safetensors")
            prepare(model, native(build, "save", "durable"), path, required=True)
            for ratio in warm_loads(build, model, path) + cold_loads(build, model, path):
                ratios.append(replace(ratio, what=f"{ratio.what}, {model.tensors:,} tensors"))
    return ratios
