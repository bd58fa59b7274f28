# SPDX-License-Identifier: MIT
"""Warm loads of a real model that torch.save has written as pytorch_model.bin.

Every contender copies the tensors into its own memory, and none checks the CRC-32s. io_race.py has
the method.
"""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import io_peers
from io_peers import Tensors, module
from io_race import Contender, Model, Turn, Work, prepare, race, ratio, warm
from report import Ratio

SECONDS = 20
FORMATS = {"zip": True, "legacy": False}


def published(source: Path) -> Tensors:
    """Each tensor has a storage of its own, as in a model's state_dict()."""
    return {name: t.clone() for name, t in module("safetensors").load_file(source).items()}


def saver(source: Path, as_zip: bool) -> Work:
    def work(turn: Turn) -> float:
        module("torch").save(published(source), turn.path, _use_new_zipfile_serialization=as_zip)
        return 0

    return work


def loader(source: Path, load: Callable[[Path], Tensors]) -> Work:
    def work(turn: Turn) -> float:
        owned = io_peers.owned_bytes()
        turn.ready()
        start = time.perf_counter()
        tensors = load(turn.path)
        seconds = time.perf_counter() - start
        if turn.check:
            if io_peers.owned_bytes() - owned < 0.9 * turn.model.bytes:
                raise ValueError("the process does not own the bytes")
            right = module("safetensors").load_file(source)
            if tensors.keys() != right.keys() or not all(right[n].equal(tensors[n]) for n in right):
                raise ValueError("the tensors are wrong")
        return seconds

    return work


def run(build: Path) -> list[Ratio]:
    print(io_peers.preload("torch", "safetensors"))
    io_peers.preload("libgmm.torch")
    source = Path(os.environ["GMM_BENCH_MODEL"], "model.safetensors")
    name = os.environ["GMM_BENCH_MODEL_NAME"].removesuffix("-Instruct")
    with module("libgmm").safe_open(source, "pt") as file:
        count = len(file.keys())
    model = Model(count, source.stat().st_size // (4 * count))
    ours = loader(source, module("libgmm.torch").load_file)

    with tempfile.TemporaryDirectory(dir=build) as folder:
        pairs = {}
        for kind, as_zip in FORMATS.items():
            path = Path(folder, kind, "pytorch_model.bin")
            path.parent.mkdir()
            prepare(model, saver(source, as_zip), path)
            # PyTorch 2.16 refuses the legacy format with its default, weights_only=True.
            theirs = loader(source, partial(module("torch").load, weights_only=as_zip))
            pairs[kind] = (
                Contender(f"gmm, load_file, {kind}", ours, path, warm, True),
                Contender(f"torch.load, {kind}", theirs, path, warm, True),
            )
        title = f"{name} as pytorch_model.bin, warm"
        race(title, model, [each for pair in pairs.values() for each in pair], SECONDS)
    return [
        ratio(f"{title}: {kind}, over torch.load", *pair, 2 if FORMATS[kind] else None)
        for kind, pair in pairs.items()
    ]
