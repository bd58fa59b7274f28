# SPDX-License-Identifier: MIT
"""The ways to fill an engine's parameters from a file, and what each costs in time or memory."""

from __future__ import annotations

import multiprocessing
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import torch
from engine_model import Engine, Tensors
from io_peers import module
from io_race import Turn, Work

REPLICAS = 4

Kept = TypeVar("Kept")

Pairs = Iterable[tuple[str, torch.Tensor]]
Source = Callable[[str], Pairs]  # gives a file's whole tensors
Fill = Callable[[Engine, Tensors, str], None]


def get_tensor(library: str, **options: str) -> Source:
    def source(path: str) -> Iterator[tuple[str, torch.Tensor]]:
        with module(library).safe_open(path, "pt", **options) as file:
            for name in file.keys():  # noqa: SIM118
                yield name, file.get_tensor(name)

    return source


def runai(path: str) -> Iterator[tuple[str, torch.Tensor]]:
    with module("runai-model-streamer").SafetensorsStreamer() as streamer:
        streamer.stream_file(path)
        yield from streamer.get_tensors()


def fastsafetensors(path: str) -> Iterator[tuple[str, torch.Tensor]]:
    with module("fastsafetensors").fastsafe_open([path], device="cpu", nogds=True) as file:
        for name in file.keys():  # noqa: SIM118
            yield name, file.get_tensor(name)


def copying(source: Source) -> Fill:
    """What engines do: take each tensor, narrow it to the rank's part, and copy that."""

    def fill(engine: Engine, parameters: Tensors, path: str) -> None:
        for name, tensor in source(path):
            parameters[name].copy_(engine.narrow(name, tensor))

    return fill


def bare_copy(engine: Engine, parameters: Tensors, path: str) -> None:
    copying(lambda path: engine.weights.items())(engine, parameters, path)


def load_into(**options: bool) -> Fill:
    def fill(engine: Engine, parameters: Tensors, path: str) -> None:
        module("libgmm.torch").load_into(parameters, path, slices=engine.slices, **options)

    return fill


def mapped_stream(casts: bool = False) -> Fill:
    """Unless the stream `casts`, copy_ does."""

    def fill(engine: Engine, parameters: Tensors, path: str) -> None:
        for name, tensor in module("libgmm.torch").stream_tensors(
            path, "cpu", backend="mmap", slices=engine.slices, dtype=engine.dtype if casts else None
        ):
            parameters[name].copy_(tensor)

    return fill


def timed(engine: Engine, fill: Fill) -> Work:
    def work(turn: Turn) -> float:
        module("libgmm").default_context()
        parameters = engine.parameters()
        turn.ready()
        time.sleep(0.02)  # OpenMP's threads spin for a while after zeroing the parameters
        start = time.perf_counter()
        fill(engine, parameters, str(turn.path))
        seconds = time.perf_counter() - start
        if turn.check:
            engine.check(parameters)
        return seconds

    return work


def pss_mib() -> float:
    return int(re.findall(r"\bPss:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text())[0]) / 1024


def pss_growth(
    load: Callable[[], Kept],
    check: Callable[[Kept], object] | None = None,
    setup: Callable[[], object] = lambda: None,
) -> float:
    """The MiB by which the replicas' PSS grows, when each keeps what `load` has returned."""
    fork = multiprocessing.get_context("fork")
    together, growth = fork.Barrier(REPLICAS, timeout=60), fork.Array("d", REPLICAS)

    def measure() -> float:
        together.wait()
        mib = pss_mib()
        together.wait()
        return mib

    def replica(number: int) -> None:
        torch.set_num_threads(1)
        setup()
        before = measure()
        kept = load()
        growth[number] = measure() - before
        if check:
            check(kept)

    processes = [fork.Process(target=replica, args=[number]) for number in range(REPLICAS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise RuntimeError("a replica failed")
    return float(sum(growth[:]))


def replicas(engine: Engine, source: Source) -> Work:
    """Each keeps its tensors, and has read all of them."""

    def work(turn: Turn) -> float:
        def load() -> Tensors:
            kept = {name: engine.narrow(name, tensor) for name, tensor in source(str(turn.path))}
            for tensor in kept.values():
                tensor.view(torch.uint8).amax()
            return kept

        turn.ready()
        return pss_growth(
            load, engine.check if turn.check else None, module("libgmm").default_context
        )

    return work
