# SPDX-License-Identifier: GPL-2.0
"""The statistics of paired rounds, and the verdicts that rest on them."""

import itertools
import math
import random

import pytest
from paired import LEAST_ROUNDS, estimate, order
from report import Count, Ratio, rst_table


def of_logs(logs):
    return [math.log(each) for each in estimate([*map(math.exp, logs)], [1] * len(logs))]


def test_the_textbook_example():
    """Hollander and Wolfe's depression scores, for which R's wilcox.test() gives these."""
    first = [1.83, 0.50, 1.62, 2.48, 1.68, 1.88, 1.55, 3.06, 1.30]
    second = [0.878, 0.647, 0.598, 2.05, 1.06, 1.29, 1.06, 3.14, 1.29]
    differences = [a - b for a, b in zip(first, second, strict=True)]
    assert of_logs(differences) == pytest.approx([0.46, 0.01, 0.786])


@pytest.mark.parametrize("rounds, most", [(6, 0.97), (8, 0.962), (10, 0.952), (12, 0.958)])
def test_the_interval_has_its_confidence_over_all_signs_of_the_noise(rounds, most):
    noise = [1.37**k / 100 for k in range(rounds)]
    outcomes = itertools.product(*((each, -each) for each in noise))
    covered = sum(low < 0 < high for _, low, high in map(of_logs, outcomes))
    assert 0.95 <= covered / 2**rounds <= most


def test_drift_that_both_share_cancels():
    dice = random.Random(0)
    machine = [dice.uniform(1, 5) for _ in range(10)]
    assert estimate([0.7 * each for each in machine], machine) == pytest.approx([0.7] * 3)


def test_one_disturbed_round_does_not_move_the_estimate():
    assert estimate([2] * 11 + [200], [1] * 12).value == pytest.approx(2)


def test_swapping_the_contenders_inverts_the_ratio():
    a, b = [3, 1, 4, 1, 5, 9, 2, 6], [2, 7, 1, 8, 2, 8, 1, 8]
    value, low, high = estimate(a, b)
    assert estimate(b, a) == pytest.approx([1 / value, 1 / high, 1 / low])


def test_rounds_that_are_not_paired_are_refused():
    with pytest.raises(ValueError):
        estimate([1] * 7, [1] * 6)


def test_each_of_any_two_is_first_equally_often():
    orders = [order("abcde", number) for number in range(LEAST_ROUNDS)]
    for one, other in itertools.combinations("abcde", 2):
        assert sum(each.index(one) < each.index(other) for each in orders) == LEAST_ROUNDS / 2


@pytest.mark.parametrize(
    "target, verdict", [(1, "met"), (1.1, "met"), (1.2, "undecided"), (1.7, "MISSED")]
)
def test_a_verdict_needs_the_whole_interval(target, verdict):
    ratio = Ratio.of_speeds("a load", [1] * 6, [1.1, 1.2, 1.3, 1.4, 1.5, 1.6], target)
    assert (ratio.verdict, ratio.met) == (verdict, verdict == "met")
    assert str(ratio).split()[2:] == f"1.34x (1.10-1.60) at least {target}: {verdict}".split()


def test_too_few_rounds_decide_nothing():
    rounds = LEAST_ROUNDS - 1
    ratio = Ratio.of_speeds("a load", [1] * rounds, [9] * rounds, 2)
    assert ratio.verdict == "undecided" and "too few rounds" in str(ratio)


def test_a_ratio_without_a_target_cannot_fail_a_check():
    assert Ratio.of_speeds("a load", [9] * 6, [1] * 6).met


@pytest.mark.parametrize("calls, verdict", [(64, "met"), (65, "MISSED"), (math.nan, "MISSED")])
def test_a_count_is_exact(calls, verdict):
    assert Count("copies", calls, 64, at_most=True).verdict == verdict


def test_the_table_for_the_manual():
    ratios = [
        Ratio("Warm: over fio", 1.5, 0.9, interval=(1.25, 2), figures=("2 ms", "3 ms")),
        Ratio("Warm: over C", 0.5, interval=(0.4, 0.6), figures=("2 ms", "1 ms")),
    ]
    assert rst_table(ratios).splitlines()[1:] == [
        "Case     gmm  Other Ratio            Target",
        "======== ==== ===== ================ ========",
        "**Warm**",
        "over fio 2 ms 3 ms  1.50 (1.25-2.00) 0.9, met",
        "over C   2 ms 1 ms  0.50 (0.40-0.60)",
        "======== ==== ===== ================ ========",
    ]
