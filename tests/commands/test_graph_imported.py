# SPDX-License-Identifier: GPL-2.0
"""gmm graph show and replay on imported graphs: the library's files, and ones from the format."""

import json
import struct

import graph_files as files
import numpy as np
import pytest
import reference
from cublas_example import whole_run
from programs import BUILD, runner
from safetensors.numpy import load_file, save_file

BASE = 0x2000_0000_0000
ARENA = {
    "base": BASE,
    "capacity": 1 << 30,
    "storages": [{"address": BASE, "bytes": 4096, "scratch": False}],
    "contents": [[BASE + 256, 28]],
    "zeroes": [[BASE + 512, 1024]],
}
KERNEL = {"name": "k\x1b", "image": 0, "params": [{"offset": 0, "size": 24}], "attributes": []}


def side(at, **more):
    return {"at": at, "pitch": 0, "rows": 0, **more}


def node(op, after, edge_data=(), **more):
    return {"op": f"cuda.{op}", "after": after, "edge_data": list(edge_data), **more}


def copying():
    """Sets y, on the host, to w and then all of "even", with the gaps between its elements."""
    layouts = [files.layout("F32", 2), files.layout("F32", 4, strides=[2]), files.layout("F32", 9)]
    bindings = [
        files.binding("w", "weight", 0) | {"address": BASE + 64},
        files.binding("even", "state", 1) | {"address": BASE + 256},
        files.binding("y", "output", 2, "host"),
    ]
    nodes = [
        node("copy", [], extent=[8, 1, 1], dst=side(0, binding=2), src=side(BASE + 64)),
        node("copy", [0], extent=[28, 1, 1], dst=side(8, binding=2), src=side(BASE + 256)),
        node("memset", [], extent=[16, 1, 1], dst=side(BASE + 512), value=0, element_size=4),
    ]
    return files.graph(layouts, bindings, nodes) | {"opaque": False}


def launching():
    args = struct.pack("<3Q", BASE + 68, 1 << 40, BASE + 600).hex()
    launch = {"kernel": 0, "grid": [4, 2, 1], "block": [32, 1, 1], "shared": 2048, "args": args}
    launch |= {"packed": False, "attributes": []}
    graph = copying()
    graph["nodes"] += [
        node("kernel", [1], **launch),
        node("kernel", [2, 3], [[1, "010001"]], **launch),
        node("empty", [4]),
    ]
    return graph


def in_steps(graph):
    """The graph as a file has it, and its nodes' args."""
    steps = [{k: v for k, v in n.items() if k not in ("after", "args")} for n in graph["nodes"]]
    args = [bytes.fromhex(n.get("args", "")) for n in graph["nodes"]]
    steps = [{"args_size": len(own)} | step for step, own in zip(steps, args, strict=True)]
    nodes = [[n.get("step", i), *n["after"]] for i, n in enumerate(graph["nodes"])]
    return graph | {"steps": steps, "nodes": nodes}, b"".join(args)


def write(path, graph, arena=ARENA):
    manifest = {
        "device": {"arch": "sm_90", "model": "H100"},
        "processors": 132,
        "driver": 12080,
        "test": False,
        "arena": arena,
        "kernels": [KERNEL],
        "graphs": ["g"],
    }
    graph, args = in_steps(graph)
    blobs = {"manifest": json.dumps(manifest).encode(), "graph.0": json.dumps(graph).encode()}
    blobs |= {"image.0": b"image", "memory.0": np.arange(7, dtype="f4").tobytes()}
    blobs |= {"args.0": args} if args else {}
    entries = {name: ("U8", [len(blob)], blob) for name, blob in blobs.items()}
    return reference.write(path, entries, {"gmm.format": "1", "gmm.kind": "cuda-graph"})


def test_the_text_has_the_device_the_arena_and_each_node(gmm, tmp_path):
    said = gmm("graph", "show", write(tmp_path / "g", launching())).stdout.decode()
    lines = [" ".join(line.split()) for line in said.splitlines()]
    assert lines[:3] == [
        "Captured on sm_90 (H100)",
        "Imported from CUDA, for 132 multiprocessors and a driver for CUDA 12.8, with no test",
        "Arena of 1.0 GiB at 0x200000000000, with 4.0 KiB in 1 storage: 28 B saved, "
        "1.0 KiB zeroed, 3.0 KiB of weights",
    ]
    assert "1 cuda.copy, 28 B, after 0|writes y + 8|reads even|2 cuda.memset, 16 B" in "|".join(
        lines
    )
    assert lines[-4:] == [
        "4 cuda.kernel k\\x1b, grid 4x2x1, block 32x1x1, 2.0 KiB shared, after 2 3 (programmatic)",
        "has w + 4",
        "has (arena) + 600",
        "5 cuda.empty, after 4",
    ]


def test_json_and_dot_mark_programmatic_edges(gmm, tmp_path):
    path = write(tmp_path / "g", launching())
    shown = json.loads(gmm("graph", "show", path, "--json").stdout)
    sizes = {"storages": 1, "bytes": 4096, "saved_bytes": 28, "zeroed_bytes": 1024}
    arena = {"base": hex(BASE), "capacity_bytes": 1 << 30, **sizes}
    assert shown["imported"] == {"processors": 132, "driver": 12080, "test": False, "arena": arena}
    (graph,) = shown["graphs"]
    assert [each.get("address") for each in graph["bindings"]] == [
        hex(BASE + 64),
        hex(BASE + 256),
        None,
    ]
    assert [each["programmatic"] for each in graph["nodes"]] == [[], [], [], [], [3], []]
    assert graph["nodes"][4]["pointers"] == [
        {"use": "has", "binding": "w", "offset": 4},
        {"use": "has", "binding": None, "offset": 600},
    ]
    dot = gmm("graph", "show", path, "--dot").stdout.decode()
    assert "g0n3 -> g0n4 [style=dashed];" in dot and "g0n2 -> g0n4;" in dot
    assert "has w + 4\\lhas (arena) + 600\\l" in dot


@pytest.mark.parametrize(
    "index, change, cause",
    [
        (4, {"edge_data": [[2, "01"]]}, "there is no edge 2"),
        (4, {"edge_data": [[0, "0g"]]}, "must be 1 bytes in hex"),
        (4, {"kernel": 1}, "there is no kernel 1"),
        (4, {"step": 6}, "there is no step 6"),
        (4, {"args_size": 25}, "args end before"),
        (4, {"args_size": -1}, "more than 32768 bytes"),
        (4, {"shared": -1}, "is negative"),
        (0, {"src": side(64)}, "its source: the memory at 0x40 is not within"),
        (0, {"dst": side(0, binding=3)}, "there is no binding 3"),
        (0, {"dst": side(36, binding=2)}, 'it is outside binding "y"'),
        (0, {"extent": [1 << 40] * 3}, "its extent is negative or too large"),
        (5, {"op": "fill"}, 'operation "fill" is unknown'),
    ],
)
def test_a_damaged_node_is_named(gmm, tmp_path, index, change, cause):
    graph = launching()
    graph["nodes"][index] |= change
    said = gmm("graph", "show", write(tmp_path / "g", graph), status=1).stderr.decode()
    assert (f"node {index}: " in said or f"step {index}: " in said) and cause in said


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"zeroes": [[BASE, 4090]]}, b"zeroed range 0: the ranges have more bytes"),
        ({"capacity": 64}, b"storage 0: it is outside the arena"),
        ({"base": 0}, b"its base and capacity are not"),
    ],
)
def test_a_damaged_arena_is_refused(gmm, tmp_path, change, cause):
    path = write(tmp_path / "g", copying(), ARENA | change)
    assert b"its arena: " + cause in gmm("graph", "show", path, status=1).stderr


def test_the_librarys_file_is_shown(gmm):
    shown = json.loads(gmm("graph", "show", whole_run()[0] / "graphs.gmm", "--json").stdout)
    arena = shown["imported"]["arena"]
    assert shown["imported"]["test"] and arena["saved_bytes"] == 256 * 4
    assert arena["bytes"] - arena["saved_bytes"] - arena["zeroed_bytes"] == 12 * 257 * 256 * 4
    assert [graph["name"] for graph in shown["graphs"]] == ["batch1", "batch8", "batch32"]
    first, *_, last = shown["graphs"][1]["nodes"]
    assert (first["bytes"], first["pointers"][1]["binding"]) == (8 * 256 * 4, "x")
    assert [pointer["binding"] for pointer in last["pointers"]] == ["y", "state", None]


@pytest.fixture
def replay(tmp_path):
    """Replays on the double, with a checkpoint for each dict of arrays."""
    if not (BUILD / "tests/double/libcuda.so.1").exists():
        pytest.skip("the CUDA double needs the CUDA toolkit")
    saved = tmp_path / "saved"

    def run(*args, status=0):
        words = [tmp_path / f"given{i}" if isinstance(a, dict) else a for i, a in enumerate(args)]
        for arg, word in zip(args, words, strict=True):
            if isinstance(arg, dict):
                save_file(arg, word)
        command = ["graph", "replay", *words, "--json", "--save", saved]
        done = runner("bin/gmm", "cuda")(*command, status=status)
        return done.stderr.decode() if status else (json.loads(done.stdout), load_file(saved))

    return run


def test_slots_get_a_checkpoints_data_and_keep_the_rest_of_the_files(replay, tmp_path):
    path, w = write(tmp_path / "g", copying()), {"w": np.array([8, 9], "f4")}
    report, saved = replay(path, w, "--any-device")
    assert saved["y"].tolist() == [8, 9, 0, 1, 2, 3, 4, 5, 6]
    assert [report[key] for key in ("loaded", "zeroed", "kept", "tested")] == [1, 1, 1, False]
    report, saved = replay(path, w, {"even": np.full(4, -1, "f4")}, "--any-device")
    assert saved["y"].tolist() == [8, 9, -1, 1, -1, 3, -1, 5, -1] and report["kept"] == 0


def test_args_that_no_node_takes_are_refused(replay, tmp_path):
    graph = copying()
    graph["nodes"][0]["args"] = "00"
    said = replay(write(tmp_path / "g", graph), "--any-device", status=1)
    assert "more args than its nodes take" in said


def test_another_device_is_refused(replay, gmm, tmp_path):
    path = write(tmp_path / "g", copying())
    said = replay(path, status=1)
    assert "another GPU model" in said and "--any-device" in said
    assert b"with --device cuda" in gmm("graph", "replay", path, status=1).stderr


@pytest.fixture
def example():
    folder = whole_run()[0]
    x = np.linspace(-1, 1, 8 * 256, dtype="f4").reshape(8, 256)
    return [folder / "graphs.gmm", "--graph=batch8", folder / "model.safetensors", {"x": x}]


def test_the_test_runs_first_and_leaves_the_files_state(replay, example):
    report, saved = replay(*example, "--count=2")
    assert [report[key] for key in ("loaded", "zeroed", "kept", "tested")] == [25, 1, 1, True]

    weights, rows = load_file(example[2]), example[3]["x"]
    for i in range(12):
        v = rows @ weights[f"layers.{i}.weight"].T + weights[f"layers.{i}.bias"]
        rows = rows + v / (1 + v * v)
    np.testing.assert_allclose(saved["y"], rows + (rows[0] + 0.25) / 2, atol=1e-4)


def test_other_weights_fail_the_test_unless_it_is_left_out(replay, example):
    bias = {"layers.0.bias": np.zeros(256, "f4")}
    assert "all weights from one checkpoint" in replay(*example, bias, status=1)
    said = replay(*example, load_file(example[2]) | bias, status=1)
    assert "fails its test" in said and "--no-test" in said
    assert not replay(*example, bias, "--no-test")[0]["tested"]


def test_missing_weights_are_named(replay, example):
    said = replay(*example[:2], example[3], status=1)
    assert 'weight "layers.0.weight" is missing' in said and "24 bindings are in no" in said
