# SPDX-License-Identifier: MIT
"""A benchmark's ratios, each beside its target."""

from dataclasses import dataclass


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
        return f"{self.what:<50} {self.value:5.2f}x  ({bound} {self.target:g}: {verdict})"
