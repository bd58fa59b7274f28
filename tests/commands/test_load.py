# SPDX-License-Identifier: GPL-2.0
"""gmm load."""

import json

import pytest
from programs import runner


def test_load_reports_what_it_loaded(model, device):
    report = json.loads(runner("bin/gmm", device)("load", model, "--json").stdout)
    assert report["device"].startswith(device)
    assert (report["tensors"], report["bytes"]) == (3, 3_000_025)
    assert report["bytes_per_second"] == pytest.approx(report["bytes"] / report["seconds"])


def test_load_reads_in_one_way(gmm, model):
    for way in ("--buffered", "--direct"):
        assert json.loads(gmm("load", model, way, "--json").stdout)["bytes"] == 3_000_025
    assert b"exclude each other" in gmm("load", model, "--buffered", "--direct", status=2).stderr


def test_devices_that_are_not_there(gmm, model):
    assert (
        b"host, cuda or cuda:N, not tpu" in gmm("load", model, "--device", "tpu", status=2).stderr
    )
    assert b"cannot use cuda:99" in gmm("load", model, "--device", "cuda:99", status=1).stderr
