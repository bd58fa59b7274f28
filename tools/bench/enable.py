# SPDX-License-Identifier: MIT
"""transformers' from_pretrained to the first forward pass, under libgmm.enable() and without it.

It uses a real model as it was published, and a copy with checksums, which only gmm verifies. Every
module is imported, and enable() is called, before the clock starts. io_race.py has the method.
"""

from __future__ import annotations

import importlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import io_peers
from engine_loaders import pss_growth
from io_peers import module
from io_race import Contender, Model, Turn, Work, as_it_comes, chosen, prepare, race, ratio, warm
from report import Ratio

SECONDS = 60
TOKENS = 8


def first_forward(path: Path) -> tuple[Any, Any]:
    """Returns the model and its logits."""
    torch = module("torch")
    model = module("transformers").AutoModelForCausalLM.from_pretrained(path.parent)
    with torch.no_grad():
        return model, model(torch.arange(TOKENS)[None]).logits


def enabled() -> None:
    module("libgmm").enable()


def stock() -> None:
    """enable() touches every module, which in a forked turn copies pages ahead of the clock."""
    enabled()
    module("libgmm").disable()


def timed(start: Callable[[], object]) -> Work:
    def work(turn: Turn) -> float:
        start()
        turn.ready()
        began = time.perf_counter()
        _, logits = first_forward(turn.path)
        seconds = time.perf_counter() - began
        if turn.check:
            module("libgmm").disable()
            if not logits.equal(first_forward(turn.path)[1]):
                raise ValueError("the logits differ from the stock ones")
        return seconds

    return work


def replicas(start: Callable[[], object]) -> Work:
    def work(turn: Turn) -> float:
        start()
        turn.ready()
        return pss_growth(partial(first_forward, turn.path))

    return work


def add_checksums(turn: Turn) -> float:
    tensors = module("safetensors").load_file(turn.path)
    module("libgmm.torch").save_file(tensors, turn.path, {"format": "pt"})
    return 0


def preload(source: Path) -> None:
    """Imports what a first load would. That is most of its time, and the same for both."""
    print(io_peers.preload("torch", "safetensors", "transformers"))
    transformers = module("transformers")
    transformers.logging.disable_progress_bar()
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(source))]
    with module("libgmm").enable():
        importlib.import_module("libgmm._safetensors.mapped")  # or each turn would compile it


def run(build: Path) -> list[Ratio]:
    source = Path(os.environ["GMM_BENCH_MODEL"])
    name = os.environ["GMM_BENCH_MODEL_NAME"].removesuffix("-Instruct")
    preload(source)
    libgmm, ratios = module("libgmm"), []
    with libgmm.safe_open(source, "numpy") as file:
        count = len(file.keys())
    model = Model(count, (source / "model.safetensors").stat().st_size // (4 * count))

    with tempfile.TemporaryDirectory(dir=build) as folder:
        path = Path(folder, "model.safetensors")
        for each in "config.json", path.name:
            shutil.copyfile(source / each, path.with_name(each))
        for kind in "as published", "with checksums":
            if kind == "with checksums":
                prepare(model, add_checksums, path)
            for what, work, unit in ("first forward", timed, "s"), ("PSS of 4", replicas, "MiB"):
                title = f"{name}, {kind}: {what}"
                if not chosen(title):
                    continue
                ours = Contender("enabled", work(enabled), path, warm, True, unit=unit)
                theirs = Contender("stock", work(stock), path, warm, True, unit=unit)
                race(title, model, [ours, theirs], SECONDS * (unit == "s"), as_it_comes)
                ratios.append(ratio(f"{title}, over stock", ours, theirs, 1))
    return ratios
