# SPDX-License-Identifier: MIT
"""Loads of a whole checkpoint of 2 GiB: copied, mapped, from the shared cache, and cold.

gmm writes the safetensors file, and verifies its checksums as it loads. The peers verify
nothing. io_race.py has the method.

A copy must show in the process's resident size. The bare loops hash every 256 KiB with gmm's XXH3;
one reads into new huge pages, and the other populates a mapping. fio is the better of its direct
reads with libaio at depth 32, and with four threads. With 30,000 tensors, each one's header entry,
storage and Python object add to gmm's time. The copy calls of a load to the device are counted, not
timed.
"""

import math
import os
import tempfile
from pathlib import Path

import io_peers
from io_race import (
    MIB,
    Contender,
    Model,
    Work,
    chosen,
    cold,
    fastest,
    fio,
    native,
    prepare,
    program,
    race,
    ratio,
    take_turn,
    twice_just_freed,
    warm,
)
from report import Count, Ratio

SECONDS = 40  # for each table
COPY_CALLS = "Copy calls on the test double"


def warm_loads(title: str, build: Path, model: Model, path: Path) -> list[Ratio]:
    def entry(name: str, work: Work, required: bool = True) -> Contender:
        return Contender(name, work, path, warm, required)

    copied = entry("gmm", native(build, "load"))
    pread = entry("bare pread and XXH3", native(build, "read", "keep", "hash"))
    python = entry("gmm, load_file", io_peers.package())
    clone = entry("safetensors, load_file and clone", io_peers.SAFETENSORS, False)
    mapped = entry("gmm, mapped", native(build, "load", "map"))
    mapping = entry("bare mapping and XXH3", native(build, "read", "map", "hash"))
    python_mapped = entry("gmm, mapped load_file", io_peers.package(backend="mmap"))
    runai = entry("runai-model-streamer, buffered", io_peers.buffered(io_peers.RUNAI), False)

    # Only a cache without room for the model may stop these.
    failure = prepare(model, native(build, "attach", "add"), path, required=False)
    attach = entry("gmm, cache attach", native(build, "attach"))
    touched = entry("gmm, attach and touch every page", native(build, "attach", "touch"))
    attach.failure = touched.failure = failure
    touched.aside = True

    everyone = [pread, copied, python, clone, mapping, mapped, python_mapped, runai]
    race(title, model, [*everyone, attach, touched], SECONDS)
    return [
        ratio(f"{title}: mapped over bare mapping and XXH3", mapped, mapping, 0.9),
        ratio(f"{title}: mapped load_file over runai", python_mapped, runai, 1.5),
        ratio(f"{title}: copy over bare pread and XXH3", copied, pread, 0.9),
        ratio(f"{title}: copy over safetensors and clone", copied, clone, 4),
        ratio(f"{title}: load_file over runai", python, runai),
        ratio(f"{title}: load_file over C", python, copied, 0.91),
        ratio(f"{title}: cache attach over copy", attach, copied, 20),
    ]


def cold_loads(title: str, build: Path, model: Model, path: Path) -> list[Ratio]:
    ours = Contender("gmm", native(build, "load"), path, cold, required=True)
    direct = Contender("gmm, direct", native(build, "load", "direct"), path, cold, required=True)
    python = Contender("gmm, load_file", io_peers.package(), path, cold, required=True)
    queued = fio("read", "direct=1", "bs=1M", "ioengine=libaio", "iodepth=32")
    threaded = fio("read", "direct=1", "bs=4M", "ioengine=psync", jobs=4)
    limits = [
        Contender("fio, direct, libaio at depth 32", queued, path, cold),
        Contender("fio, direct, 4 threads", threaded, path, cold),
    ]
    others = {
        "bare direct pread into new memory": native(build, "read", "direct", "keep"),
        "safetensors, load_file and clone": io_peers.SAFETENSORS,
        "fastsafetensors": io_peers.FAST,
        "runai-model-streamer": io_peers.RUNAI,
    }
    asides = [Contender(name, work, path, cold, aside=True) for name, work in others.items()]
    race(title, model, [python, ours, *limits, direct, *asides], SECONDS, twice_just_freed)
    return [
        ratio(f"{title}: default over fio", ours, fastest(limits), 0.9),
        ratio(f"{title}: direct over fio", direct, fastest(limits), 0.9),
        ratio(f"{title}: load_file over C", python, ours, 0.91),
    ]


def copy_calls(build: Path, path: Path) -> Count:
    model, double = Model(4096, 64 * MIB // 4096 // 4), (build / "tests/double").absolute()
    prepare(model, native(build, "save"), path)
    io = ["env", f"LD_LIBRARY_PATH={double}", str(build / "bench/io")]
    load = Contender("gmm", program(io, "copies", "device"), path)
    take_turn(load, model)
    if load.failure:
        print(f"\n{COPY_CALLS} cannot be counted: {load.failure}")
    calls = math.nan if load.failure else load.median
    return Count(f"{COPY_CALLS}: {model}", calls, 64, at_most=True)


def run(build: Path) -> list[Ratio]:
    print(io_peers.preload("torch", "safetensors", "fastsafetensors", "runai-model-streamer"))
    io_peers.preload("libgmm.torch")
    ratios: list[Ratio] = []
    for model in (Model.of(2048, 300), Model.of(2048, 30_000)):
        tables = {
            f"Warm, {model.tensors:,} tensors": warm_loads,
            f"Cold, {model.tensors:,} tensors": cold_loads,
        }
        if not chosen(*tables):
            continue
        with (
            tempfile.TemporaryDirectory(dir=build) as folder,
            tempfile.TemporaryDirectory(dir="/dev/shm") as shared,
        ):
            os.environ["GMM_SHARED_DIR"] = shared
            path = Path(folder, "model.safetensors")
            prepare(model, native(build, "save", "durable"), path)
            for title in filter(chosen, tables):
                ratios += tables[title](title, build, model, path)
    if chosen(COPY_CALLS):
        with tempfile.TemporaryDirectory(dir=build) as folder:
            ratios.append(copy_calls(build, Path(folder, "model.safetensors")))
    return ratios
