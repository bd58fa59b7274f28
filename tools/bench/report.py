# SPDX-License-Identifier: MIT
"""A benchmark's ratios, each beside its target."""

from __future__ import annotations

import json
import math
import statistics
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from paired import estimate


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
    target: float | None = None
    at_most: bool = False
    interval: tuple[float, float] | None = None
    figures: tuple[str, str] = ("", "")  # gmm's and the baseline's

    @classmethod
    def of_speeds(
        cls, what: str, ours: Sequence[float], theirs: Sequence[float], target: float | None = None
    ) -> Ratio:
        """From what paired rounds cost. Above 1, gmm is the better."""
        if not (ours and theirs):
            return cls(what, math.nan, target)
        value, low, high = estimate(theirs, ours)
        return cls(what, value, target, interval=(low, high))

    @property
    def verdict(self) -> str:
        """An interval is judged as it is printed, to two decimals."""
        if self.target is None:
            return ""
        ends = [round(end, 2) for end in self.interval] if self.interval else [self.value]
        meet = [end <= self.target if self.at_most else end >= self.target for end in ends]
        return "met" if all(meet) else "undecided" if any(meet) else "MISSED"

    @property
    def met(self) -> bool:
        return self.verdict in ("met", "")

    @property
    def measured(self) -> str:
        if math.isnan(self.value):
            return "not measured"
        if not self.interval:
            return f"{self.value:.2f}x"
        low, high = self.interval
        return f"{self.value:.2f}x " + (f"({low:.2f}-{high:.2f})" if low else "(too few rounds)")

    @property
    def judged(self) -> str:
        bound = "at most" if self.at_most else "at least"
        return f"{bound} {self.target:g}: {self.verdict}" if self.verdict else ""

    def __str__(self) -> str:
        return f"{self.what:<66} {self.measured:<20} {self.judged}".rstrip()


@dataclass
class Count(Ratio):
    @property
    def measured(self) -> str:
        return "not measured" if math.isnan(self.value) else f"{self.value:.0f}"


def rst_table(ratios: Sequence[Ratio]) -> str:
    """For Documentation/figures.rst. What precedes ": " in a name becomes a subheading."""
    rows, last = [("Case", "gmm", "Other", "Ratio", "Target")], ""
    for ratio in ratios:
        group, _, what = ratio.what.rpartition(": ")
        if group != last:
            rows.append((f"**{group}**", "", "", "", ""))
        target = f"{ratio.target:g}, {ratio.verdict.lower()}" if ratio.verdict else ""
        rows.append((what, *ratio.figures, ratio.measured.replace("x", ""), target))
        last = group
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = " ".join("=" * width for width in widths)
    head, *body = (" ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join([rule, head, rule, *body, rule, ""])
