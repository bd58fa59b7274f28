# SPDX-License-Identifier: GPL-2.0
"""gmm graph replay, on both backends."""

import json

import graph_files as files
import numpy as np
import pytest
import reference
from programs import runner
from safetensors.numpy import load_file, save_file

W = np.array([0.5, 1, 2, 3], np.float32)
X = np.array([9], np.float32)


@pytest.fixture
def replay(device, tmp_path):
    """Replays graphs that claim to be the host's, with a checkpoint for each dict of arrays."""

    def run(graphs, *args, status=0, **manifest):
        words = [files.write(tmp_path / "graph", graphs, **manifest), "--any-device"]
        for i, arg in enumerate(args):
            if isinstance(arg, dict):
                save_file(arg, tmp_path / f"given{i}")
            words.append(tmp_path / f"given{i}" if isinstance(arg, dict) else arg)
        saved = tmp_path / "saved"
        done = runner("bin/gmm", device)("graph", "replay", *words, "--save", saved, status=status)
        assert saved.exists() == (status == 0)
        return done.stderr.decode() if status else (done.stdout.decode(), load_file(saved))

    return run


def test_outputs_and_state_are_made_and_saved(replay, device):
    said, saved = replay(
        {"g": files.shift()}, {"w": W, "unused": W}, {"x": X}, "--count=3", "--json"
    )
    assert {name: array.tolist() for name, array in saved.items()} == {
        "history": [0, 9, 9, 9],
        "y": [0.5, 1, 2, 3, -1],
    }
    report = json.loads(said)
    assert report.pop("seconds") > 0 and report.pop("device").startswith(device)
    assert (report.pop("kept"), report.pop("tested")) == (0, False)
    assert report == {"graph": "g", "nodes": 5, "launches": 3, "loaded": 2, "zeroed": 2, "saved": 2}


def test_state_is_resumed_and_the_last_checkpoint_wins(replay):
    first = {"w": W, "x": X, "history": W * 100}
    said, saved = replay({"g": files.shift()}, first, {"history": W})
    assert saved["history"].tolist() == [1, 2, 3, 9]
    assert "g: 1 launch of 5 nodes on " in said and "3 loaded, 1 zeroed, 2 saved" in said


def test_every_launch_of_many_runs(replay):
    length = 1100
    graph = files.shift()
    graph["layouts"] += [files.layout("F32", length), files.layout("F32", length - 1)]
    graph["bindings"][2]["layout"] = 7
    graph["layouts"][6] = files.layout("U8", 4 * length)
    graph["nodes"] = [
        files.node("copy", [], (4, 0, 8), (2, 4, 8)),
        files.node("copy", [0], (2, 0, 8), (4, 0, 8)),
        files.node("copy", [1], (2, 4 * length - 4, 2), (0, 0, 2)),
        files.node("cast", [], (3, 0, 4), (1, 0, 0), args="00000000"),
    ]
    _, saved = replay({"g": graph}, {"w": W, "x": X}, "--count", "1030")
    assert saved["history"].tolist() == [0] * 70 + [9] * 1030


def test_all_that_is_missing_is_named(replay):
    said = replay({"g": files.shift()}, {"history": W}, status=1)
    assert 'input "x" is missing: F32 [1]' in said and 'weight "w" is missing: F32 [4]' in said
    assert "2 bindings are in no checkpoint" in said


@pytest.mark.parametrize("w, cause", [(W[:3], "[3]"), (W.astype(np.float16), "F16")])
def test_a_tensor_that_does_not_fit_is_named(replay, w, cause):
    said = replay({"g": files.shift()}, {"w": w, "x": X}, status=1)
    assert '"w"' in said and cause in said and "given0" in said


def test_a_checkpoint_that_is_not_there(replay, tmp_path):
    assert "nowhere" in replay({"g": files.shift()}, {"w": W}, tmp_path / "nowhere", status=1)


def strided(strides):
    return files.graph(
        [files.layout("F32", 2, 3, strides=strides), files.layout("F32", 2, 3, strides=[1, 2])],
        [files.binding("x", "input", 0), files.binding("y", "output", 1)],
        [files.node("cast", [], (1, 0, 1), (0, 0, 0), args="00000000")],
    )


@pytest.mark.parametrize(
    "strides, second", [([1, 2], [4, 5, 6]), ([8, 2], [4, 5, 6]), ([0, 1], [1, 2, 3])]
)
def test_bindings_with_strides(replay, strides, second):
    x = np.array([[1, 2, 3], second], np.float32)
    assert np.array_equal(replay({"g": strided(strides)}, {"x": x})[1]["y"], x)


def test_a_broadcast_binding_needs_equal_rows(replay):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert "those differ" in replay({"g": strided([0, 1])}, {"x": x}, status=1)


def test_one_of_several_graphs_must_be_chosen(replay):
    graphs = {"a": files.constant(value=1), "b": files.constant(value=2)}
    assert '2 graphs; choose one, as with --graph "a"' in replay(graphs, status=2)
    assert 'no graph "c"' in replay(graphs, "--graph=c", status=1)
    assert replay(graphs, "--graph=b")[1] == {"y": 2}


@pytest.mark.parametrize("host_call", [False, True])
def test_host_functions_are_not_loaded(replay, host_call):
    kernels = [{"name": "system", "args_size": 8, "host_call": host_call, "params": []}]
    calls = files.constant()
    calls["nodes"].append(files.node("kernel", [0], kernel=0, count=1, args="00" * 8))
    graphs = {"calls": calls, "plain": files.constant()}
    said = replay(graphs, "--graph=calls", kernels=kernels, status=1)
    assert 'kernel "system"' in said and "host functions are never loaded from a file" in said
    assert ("is a host call" in said) == host_call
    assert replay(graphs, "--graph=plain", kernels=kernels)[1] == {"y": 7}


def test_another_devices_file_needs_the_option(gmm, tmp_path):
    path = files.write(tmp_path / "graph", {"g": files.constant()}, arch="sm_90")
    said = gmm("graph", "replay", path, status=1).stderr
    assert b"sm_90" in said and b"--any-device" in said
    assert b"1 launch of 1 node on host" in gmm("graph", "replay", path, "--any-device").stdout


@pytest.mark.parametrize(
    "option", ["--count=0", "--count=-1", "--count=2x", f"--count={1 << 63}", "--device=tpu"]
)
def test_bad_usage(gmm, tmp_path, option):
    path = files.write(tmp_path / "graph", {"g": files.constant()})
    said = gmm("graph", "replay", path, option, status=2).stderr.decode()
    assert option.partition("=")[2] in said.partition("\n")[0]


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_the_demos_graph_gives_its_eager_result_on_a_gpu_alone(gmm, demo, device, tmp_path):
    demo("model", tmp_path / "model")
    demo("capture", tmp_path / "model", tmp_path)
    command = "graph", "replay", tmp_path / "graph.safetensors", tmp_path / "model"
    runner("bin/gmm", device)(*command, "--save", tmp_path / "saved")
    assert reference.read(tmp_path / "saved") == reference.read(tmp_path / "eager.safetensors")

    said = gmm(*command, "--any-device", status=1).stderr
    assert b'"leaky_relu" would run on the host backend' in said and b"--device cuda" in said
