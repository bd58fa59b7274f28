# SPDX-License-Identifier: GPL-2.0
"""The graph benchmarks run. Each fails by itself unless all the work that it timed was done."""

import json

import pytest
from programs import BUILD, runner


def figures(name, device, *args):
    if not (BUILD / "bench" / name).exists():
        pytest.skip('"make tests" builds the benchmarks')
    return json.loads(runner(f"bench/{name}", device)(*args).stdout)


def test_launch():
    ns = figures("graph_launch", "host", "churn")
    assert len(ns) == 8 and all(min(rounds) > 0 for rounds in ns.values())


def test_load(gmm, tmp_path):
    ns = figures("graph_load", "host", "100", tmp_path / "graph")
    assert min(ns["load"] + ns["first"]) > 0
    assert b", 100 nodes" in gmm("graph", "show", tmp_path / "graph").stdout


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_beside_a_bare_launch(device):
    ns = figures("graph_gpu", device, "10", "1")
    for side in ("gmm", "bare"):
        assert 0 < sum(ns[f"{side} call"]) < sum(ns[f"{side} whole"])
