# SPDX-License-Identifier: GPL-2.0
"""The resident peak, rule by rule. tests/python_package/test_torch_traces.py has the profiler's."""

import itertools
import json

import pytest
from trace_files import document, node, tensor

BACKWARD = "autograd::engine::evaluate_function: "
ZERO_GRAD = ("Optimizer.zero_grad#SGD.zero_grad", [], [])


def op(name, inputs, outputs, *children):
    """A storage is given by its size, which is also its id."""
    return (f"aten::{name}", inputs, outputs, *children)


def backward(name, *children):
    return BACKWARD + name, [], [], (name, [], [], *children)


def accumulate(size):
    return backward("torch::autograd::AccumulateGrad", op("detach", [size], [size]))


def step(*children):
    return ("Optimizer.step#SGD.step", [], [], *children)


@pytest.fixture
def stats(gmm, tmp_path):
    def flatten(calls, parent, ids):
        for name, *sides in calls:
            number, schema = next(ids), "f" if name.startswith("aten::") else ""
            inputs, outputs = ([tensor(n, [n], itemsize=1) for n in side] for side in sides[:2])
            yield node(number, inputs, outputs, parent, name, schema)
            yield from flatten(sides[2:], number, ids)

    def run(*calls):
        (tmp_path / "t").write_bytes(document(flatten(calls, 1, itertools.count(2))))
        return json.loads(gmm("trace", "stats", "--json", "--all", tmp_path / "t").stdout)

    return run


def test_the_peak_has_all_that_is_older_than_the_trace_and_says_what_it_is(stats, gmm, tmp_path):
    report = stats(
        op("mm", [100], [10]),
        backward("MmBackward0", op("mm", [10], [20]), op("sum", [20], [1000])),
        step(op("lerp_", [200], [200])),
    )
    assert (report["peak_bytes"], report["resident_peak_bytes"]) == (1000, 1330)
    for figures in report, report["devices"][0]:
        assert {k: v for k, v in figures.items() if k.startswith("resident_")} == {
            "resident_peak_bytes": 1330,
            "resident_peak_moment": 5,
            "resident_peak_phase": "backward",
            "resident_peak_operator": "aten::sum",
            "resident_by_phase": [
                {"phase": "backward", "bytes": 1020, "storages": 2},
                {"phase": None, "bytes": 300, "storages": 2},
                {"phase": "forward", "bytes": 10, "storages": 1},
            ],
            "resident_by_operator": [
                {"operator": "aten::sum", "bytes": 1000, "storages": 1},
                {"operator": None, "bytes": 300, "storages": 2},
                {"operator": "aten::mm", "bytes": 30, "storages": 2},
            ],
        }
    headline = gmm("trace", "stats", tmp_path / "t").stdout.splitlines()[0]
    assert headline.endswith(b"cpu: 1.3 KiB, in the backward phase, at aten::sum (moment 5)")


GRADIENT = [backward("F", op("mm", [], [30])), accumulate(30)]
UPDATE, LARGE = step(op("add_", [30], [])), op("ones", [], [1000])
TEMPORARIES = [op("pow", [], [10]), op("mul", [10], [20]), op("mul", [20], [1000])]
IDLE = [op("resolve_conj", [], [])] * 200
CASES = {
    "an input lasts for its operator": ([op("ones", [], [10]), op("cos", [10], [1000])], 1010),
    "a forward temporary does not last": (TEMPORARIES, 1020),
    "a formula's temporary lasts": ([backward("PowBackward0", *TEMPORARIES)], 1030),
    "a long backward frees as it goes": ([backward("F", *TEMPORARIES, *IDLE)], 1020),
    "a compiled backward too": ([backward("CompiledFunctionBackward", *TEMPORARIES)], 1020),
    "a gradient lasts": ([*GRADIENT, UPDATE, LARGE], 1030),
    "until zero_grad": ([*GRADIENT, UPDATE, LARGE, ZERO_GRAD, op("ones", [], [1020])], 1030),
    "or its step's end": ([*GRADIENT, UPDATE, backward("F", LARGE), accumulate(1000)], 1000),
    "an old gradient goes too": ([accumulate(30), UPDATE, ZERO_GRAD, LARGE], 1000),
    "the first step makes state": ([step(op("zeros_like", [], [10])), LARGE], 1010),
    "a later step does not": ([step(), step(op("zeros_like", [], [10])), LARGE], 1000),
    "a fresh tensor is not old": ([LARGE, op("lift_fresh", [10], [10])], 1000),
}


@pytest.mark.parametrize("case", CASES)
def test_rule(stats, case):
    calls, peak = CASES[case]
    report = stats(*calls)
    assert report["resident_peak_bytes"] == peak
    for s in report["plan"]:
        assert s["resident_first"] <= s["first"] <= s["last"] <= s["resident_last"]
        assert s["resident_last"] < report["moments"]
