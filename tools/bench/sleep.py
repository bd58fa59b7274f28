# SPDX-License-Identifier: MIT
"""An arena's wake and its repeated sleep, on the host backend. io_race.py has the method.

The bare copy has a thread for each CPU, and writes to new huge pages.

A repeated sleep copies nothing, but on the host its digests and the unmapping take as long as a
copy.
"""

import tempfile
from pathlib import Path

from io_race import Contender, Model, native, prepare, race, ratio
from report import Ratio

SECONDS = 40


def run(build: Path) -> list[Ratio]:
    model, title = Model.of(2048, 300), "Sleep and wake"
    with tempfile.TemporaryDirectory(dir=build) as directory:
        path = Path(directory, "model.safetensors")
        prepare(model, native(build, "save", "durable"), path)
        modes = {"wake": "wake", "repeated sleep": "sleep", "bare copy into new pages": "copy"}
        wake, sleep, copy = (
            Contender(name, native(build, mode), path, required=True)
            for name, mode in modes.items()
        )
        race(title, model, [wake, sleep, copy], SECONDS)
    return [
        ratio(f"{title}: wake over a bare copy", wake, copy, 0.9),
        ratio(f"{title}: repeated sleep over a bare copy", sleep, copy),
    ]
