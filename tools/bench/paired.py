# SPDX-License-Identifier: MIT
"""Paired rounds: their order, and the ratio of two contenders with its confidence interval.

A machine's speed drifts, so contenders are compared within each round. The estimate is Hodges and
Lehmann's, on the logarithms of the rounds' ratios, with the exact interval of Wilcoxon's
signed-rank test. It assumes no normal distribution, and one disturbed round hardly moves it.
This uses only Python's own library, since scripts/gpu-check cannot install SciPy.
"""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

CONFIDENCE = 0.95
LEAST_ROUNDS = 6  # fewer have no interval at that confidence

T = TypeVar("T")


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def order(contenders: Sequence[T], number: int) -> Sequence[T]:
    """Odd rounds run backwards, so that of any two contenders each is first equally often."""
    return contenders[::-1] if number % 2 else contenders


def _tail(rounds: int) -> int:
    """How many signed-rank sums, from the lowest up, fit in one tail outside the interval."""
    ways = [1]
    for rank in range(1, rounds + 1):
        ways = [a + b for a, b in zip(ways + [0] * rank, [0] * rank + ways, strict=True)]
    chances = [count / 2**rounds for count in itertools.accumulate(ways)]
    return bisect.bisect_right(chances, (1 - CONFIDENCE) / 2)


def estimate(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate:
    """Takes one positive measurement of each for every round."""
    logs = [math.log(a / b) for a, b in zip(numerators, denominators, strict=True)]
    means = sorted((a + b) / 2 for a, b in itertools.combinations_with_replacement(logs, 2))
    value, tail = math.exp(statistics.median(means)), _tail(len(logs))
    if not tail:
        return Estimate(value, 0, math.inf)
    return Estimate(value, math.exp(means[tail - 1]), math.exp(means[-tail]))
