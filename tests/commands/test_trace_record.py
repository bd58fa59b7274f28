# SPDX-License-Identifier: GPL-2.0
"""GMM_TRACE, and what the commands make of a recorded trace."""

import fcntl
import json
import os
import resource
import subprocess

import pytest
from programs import BUILD, runner


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    runner("examples/demo", "host")("model", path)
    return path


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.setenv("GMM_TRACE", str(tmp_path / "run.json"))
    return tmp_path / "run.json"


def load(model, status=0):
    return runner("bin/gmm", "host")("load", model, status=status)


def test_a_recording_is_read_as_it_happened(device, model, trace):
    trace.write_text("older and longer" * 100_000)
    runner("examples/demo", device)("capture", model, trace.parent)
    text = trace.read_bytes()

    live, peak, storages = {}, 0, 0
    for node in json.loads(text)["nodes"]:
        if node["name"] in ("gmm::alloc", "gmm::adopt"):
            _, storage, _, size, _, _ = node["outputs"]["values"][0]
            storages += storage not in live
            live.setdefault(storage, size)
            peak = max(peak, sum(live.values()))
        elif node["name"] == "gmm::free":
            del live[node["inputs"]["values"][0][1]]
    assert storages and not live

    gmm = runner("bin/gmm", device)
    done = gmm("trace", "stats", trace, "--json")
    stats = json.loads(done.stdout)
    assert not done.stderr
    assert (stats["ids_in_file"], stats["storages"]) == (storages, storages)
    assert stats["peak_bytes"] == peak
    assert json.loads(gmm("trace", "replay", trace, "--json").stdout)["storages"] == storages
    assert trace.read_bytes() == text


def test_a_file_that_another_process_records_to_is_left_alone(model, trace):
    trace.write_text("the parent's")
    with trace.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        load(model)
    assert trace.read_text() == "the parent's"
    (own,) = trace.parent.glob("run.*.json")
    assert own.name == f"run.{json.loads(own.read_bytes())['pid']}.json"


def test_the_name_can_have_the_pid(model, tmp_path, monkeypatch):
    monkeypatch.setenv("GMM_TRACE", str(tmp_path / "run-%p.json"))
    load(model)
    (own,) = tmp_path.iterdir()
    assert own.name == f"run-{json.loads(own.read_bytes())['pid']}.json"


def test_a_file_that_cannot_be_made_fails_the_open(model, tmp_path, monkeypatch):
    monkeypatch.setenv("GMM_TRACE", str(tmp_path / "no/run.json"))
    assert b"GMM_TRACE: " + bytes(tmp_path) in load(model, status=1).stderr


def test_a_trace_that_is_cut_off_is_reported_and_still_read(model, trace, gmm):
    done = subprocess.run(
        [BUILD / "bin/gmm", "load", model],
        env=os.environ | {"GMM_DEVICE": "host"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2500, 2500)),
        capture_output=True,
        check=True,
    )
    assert done.stderr.count(b"run.json is cut off: File too large") == 1
    read = gmm("trace", "stats", trace, "--json")
    assert json.loads(read.stdout)["nodes"] == trace.read_text().count('{"id":')
    assert b"cut off" in read.stderr
