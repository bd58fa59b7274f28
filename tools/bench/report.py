# SPDX-License-Identifier: MIT
"""A benchmark's ratios, each beside its target."""

import json
import math
import statistics
import subprocess
from dataclasses import dataclass
from pathlib import Path


def measure(program: Path, *args: object) -> dict[str, list[float]]:
    """Runs a program that prints named lists of measurements."""
    results: dict[str, list[float]] = json.loads(
        subprocess.check_output([program, *map(str, args)])
    )
    return results


def medians(program: Path, *args: object) -> dict[str, float]:
    return {name: statistics.median(rounds) for name, rounds in measure(program, *args).items()}


@dataclass
class Ratio:
    what: str
    value: float
    target: float
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.value <= self.target if self.at_most else self.value >= self.target

    def __str__(self) -> str:
        bound = "at most" if self.at_most else "at least"
        verdict = "met" if self.met else "MISSED"
        if math.isnan(self.value):
            return f"{self.what:<50} not measured  ({bound} {self.target:g}: MISSED)"
        return f"{self.what:<50} {self.value:5.2f}x  ({bound} {self.target:g}: {verdict})"
