# SPDX-License-Identifier: MIT
"""Loads as inference engines do them: tensor by tensor, into parameters that already exist.

It uses a real model as it was published, 2 GiB of matrices, and 20,000 small tensors. Every
contender has its default options unless its name says otherwise. io_race.py has the method.

A --model must have one model.safetensors, of F32, F16 or BF16.

"Two bare copies" is the sum of a bare copy and a threaded pread from the same round.
"""

from __future__ import annotations

import importlib
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import engine_loaders as loaders
import io_peers
from engine_loaders import Fill, bare_copy, copying, get_tensor, load_into, mapped_stream
from engine_model import Engine, layers, read_weights
from io_race import (
    Contender,
    Model,
    Turn,
    as_it_comes,
    chosen,
    cold,
    fastest,
    native,
    prepare,
    race,
    ratio,
    warm,
)
from report import Ratio

REFERENCE = get_tensor("safetensors")
DEFAULT, MAPPED = get_tensor("libgmm"), get_tensor("libgmm", backend="mmap")
PEERS = {
    "safetensors, backend=pread": get_tensor("safetensors", backend="pread"),
    "runai-model-streamer": loaders.runai,
    "fastsafetensors": loaders.fastsafetensors,
}


@dataclass
class Table:
    title: str
    build: Path
    path: Path
    engine: Engine
    seconds: float
    all_peers: bool
    before: Callable[[Path], object] = warm

    def entry(self, name: str, fill: Fill, required: bool = True) -> Contender:
        return Contender(name, loaders.timed(self.engine, fill), self.path, self.before, required)

    def ways(self) -> list[Contender]:
        return [self.entry("load_into", load_into()), self.entry("mapped stream", mapped_stream())]

    def race(self, ours: list[Contender], *limits: Contender) -> tuple[Contender, Contender]:
        """Returns safetensors, and the best of the peers."""
        reference = self.entry("safetensors", copying(REFERENCE))
        peers = [self.entry(name, copying(PEERS[name]), False) for name in PEERS if self.all_peers]
        if self.before is warm:
            peers = [replace(peer, work=io_peers.buffered(peer.work)) for peer in peers]
        everyone = [*ours, reference, *limits, *peers]
        race(self.title, self.engine.model, everyone, self.seconds, as_it_comes)
        return reference, fastest([reference, *peers])

    def over(self, ours: Contender, theirs: Contender, target: float | None = None) -> Ratio:
        return ratio(f"{self.title}: {ours.name} over {theirs.name}", ours, theirs, target)

    def beside_peers(
        self,
        ways: list[Contender],
        target: float | None,
        others: list[Contender],
        *limits: Contender,
    ) -> tuple[Contender, list[Ratio]]:
        """Races everyone, and compares gmm's `ways` with safetensors and with a better peer."""
        reference, best = self.race(ways + others, *limits)
        ratios = [self.over(way, reference, target) for way in ways]
        if best is not reference:
            ratios += [self.over(way, best) for way in ways]
        return reference, ratios


def whole(table: Table) -> list[Ratio]:
    ways, bare = table.ways(), table.entry("a bare copy", bare_copy)
    default = table.entry("get_tensor", copying(DEFAULT))
    mapped = table.entry("mapped get_tensor", copying(MAPPED))
    pread = Contender("bare pread into a ring", native(table.build, "read"), table.path, warm, True)
    reference, ratios = table.beside_peers(ways, 1, [mapped, default], bare, pread)
    sums = [a + b for a, b in zip(pread.samples, bare.samples, strict=True)]
    return [
        *ratios,
        table.over(fastest(ways), bare, 0.9),
        table.over(default, replace(bare, name="two bare copies", samples=sums), 0.85),
        table.over(default, reference),
        table.over(mapped, reference),
    ]


def one_rank(table: Table) -> list[Ratio]:
    ways, bare = table.ways(), table.entry("a bare copy", bare_copy)
    default = table.entry("narrow", copying(DEFAULT))
    mapped = table.entry("mapped narrow", copying(MAPPED))
    reference, ratios = table.beside_peers(ways, 1, [default, mapped], bare)
    return [
        *ratios,
        table.over(fastest(ways), bare, 0.9),
        table.over(mapped, reference, 1),
        table.over(default, reference),
    ]


def with_a_cast(table: Table) -> list[Ratio]:
    casting = table.entry("mapped stream, dtype=", mapped_stream(casts=True))
    one_pass = table.entry("load_into, verify_first=False", load_into(verify_first=False))
    reference, ratios = table.beside_peers(table.ways(), 1.25, [casting, one_pass])
    return [*ratios, table.over(casting, reference), table.over(one_pass, reference)]


def from_a_cold_file(table: Table) -> list[Ratio]:
    table.before = cold
    direct = table.entry("load_into, direct", load_into(direct=True))
    return table.beside_peers([*table.ways(), direct], 2, [])[1]


def with_checksums(table: Table) -> list[Ratio]:
    """gmm verifies them, and no peer does."""

    def save(turn: Turn) -> float:
        io_peers.module("libgmm.torch").save_file(table.engine.weights, turn.path)
        return 0

    table.path = table.path.with_name("checksums.safetensors")
    prepare(table.engine.model, save, table.path)
    return table.beside_peers(
        [*table.ways(), table.entry("get_tensor", copying(DEFAULT))], None, []
    )[1]


def small_tensors(table: Table) -> list[Ratio]:
    reference, ratios = table.beside_peers(
        [table.entry("get_tensor", copying(DEFAULT))], 2, ways := table.ways()
    )
    return [*ratios, *(table.over(way, reference) for way in ways)]


def replicas(table: Table) -> list[Ratio]:
    ours, reference = (
        Contender(name, loaders.replicas(table.engine, source), table.path, warm, True, unit="MiB")
        for name, source in {"mapped get_tensor": MAPPED, "safetensors": REFERENCE}.items()
    )
    race(table.title, table.engine.model, [ours, reference], 0, as_it_comes)
    return [table.over(ours, reference, 1)]


@dataclass
class Case:
    name: str
    run: Callable[[Table], list[Ratio]]
    seconds: float  # for a real model; 2 GiB gets half as much again
    sharded: bool = False
    cast: bool = False


CASES = [
    Case("whole", whole, 18),
    Case("rank", one_rank, 10, sharded=True),
    Case("whole, cast", with_a_cast, 8, cast=True),
    Case("rank, cast", with_a_cast, 5, sharded=True, cast=True),
    Case("whole, cold", from_a_cold_file, 12),
    Case("rank, cold", from_a_cold_file, 12, sharded=True),
]
REAL_CASES = [
    *CASES,
    Case("whole, checksums", with_checksums, 8),
    Case("rank, checksums", with_checksums, 5, sharded=True),
    Case("whole, PSS of 4", replicas, 0),
    Case("rank, PSS of 4", replicas, 0, sharded=True),
]


def run_cases(build: Path, name: str, source: Path | Model, cases: list[Case]) -> list[Ratio]:
    """`source` is a real model's file, or the size of one to generate."""

    def generate(turn: Turn) -> float:
        io_peers.module("safetensors").save_file(layers(turn.model), turn.path)
        return 0

    titled = {f"{name}, {case.name}": case for case in cases}
    if not chosen(*titled):
        return []
    ratios, real = [], isinstance(source, Path)
    with tempfile.TemporaryDirectory(dir=build) as folder:
        path = Path(folder, "model.safetensors")
        if isinstance(source, Path):
            shutil.copyfile(source, path)
        else:
            prepare(source, generate, path)
        weights = read_weights(path)
        for title in filter(chosen, titled):
            case = titled[title]
            engine, seconds = (
                Engine(weights, case.sharded, case.cast),
                case.seconds * (1 if real else 1.5),
            )
            ratios += case.run(Table(title, build, path, engine, seconds, all_peers=real))
    return ratios


def run(build: Path) -> list[Ratio]:
    print(io_peers.preload("torch", "safetensors", "fastsafetensors", "runai-model-streamer"))
    io_peers.preload("libgmm.torch")
    importlib.import_module("libgmm.torch._framework")  # or each turn would compile it
    print("The parameters exist before the clock starts: zeroed, resident and in huge pages.")
    real = Path(os.environ["GMM_BENCH_MODEL"], "model.safetensors")
    name = os.environ["GMM_BENCH_MODEL_NAME"].removesuffix("-Instruct")
    large, small = Model.of(2048, 300), Model(20_000, 1024)
    return [
        *run_cases(build, name, real, REAL_CASES),
        *run_cases(build, f"{large.bytes / 2**30:.2g} GiB", large, CASES),
        *run_cases(build, "20,000 small tensors", small, [Case("whole", small_tensors, 10)]),
    ]
