# SPDX-License-Identifier: MIT
"""Sleep, wake and a device entry's attach, for scripts/gpu-check.

Each has 2 GiB in 300 tensors. A wake includes mapping new memory. io_race.py has the method.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from io_race import Contender, Model, native, prepare, race, ratio, warm
from report import Ratio

SECONDS = 30  # for each table


def sleeps(build: Path, model: Model, path: Path) -> list[Ratio]:
    modes = {
        "wake": "wake device",
        "bare pinned copy to the GPU": "upload",
        "repeated sleep": "sleep device",
        "bare pinned copy from the GPU": "download",
    }
    wake, up, sleep, down = (
        Contender(name, native(build, *mode.split()), path, required=True)
        for name, mode in modes.items()
    )
    race("Sleep and wake", model, [wake, up, sleep, down], SECONDS)
    return [
        ratio("Wake over a bare pinned copy", wake, up, 0.9),
        ratio("Repeated sleep over a bare pinned copy", sleep, down, 10),
    ]


@contextmanager
def held(build: Path, path: Path) -> Iterator[None]:
    command = [str(build / "bin/gmm"), "cache", "add", "--device", "cuda", str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        try:
            if not (holder.stdout and holder.stdout.readline()):
                sys.exit("gmm cache add has failed")
            yield
        finally:
            holder.terminate()


def attaches(build: Path, model: Model, path: Path) -> list[Ratio]:
    attach = Contender("attach", native(build, "attach", "device"), path, required=True)
    load = Contender("warm load", native(build, "load", "device"), path, warm, required=True)
    with held(build, path):
        race("Weights on the GPU", model, [attach, load], SECONDS)
    return [ratio("Attach over a warm load", attach, load, 20)]


def run(build: Path) -> list[Ratio]:
    model = Model.of(2048, 300)
    with tempfile.TemporaryDirectory() as directory:
        os.environ["GMM_SHARED_DIR"] = str(Path(directory, "cache"))
        path = Path(directory, "model.safetensors")
        prepare(model, native(build, "save", "durable"), path)
        return sleeps(build, model, path) + attaches(build, model, path)
