# SPDX-License-Identifier: GPL-2.0
"""gmm graph show, on the library's files and on those written from the format."""

import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import graph_files as files
import pytest
import reference
from programs import runner

KERNEL = {
    "name": "scale",
    "args_size": 16,
    "host_call": False,
    "params": [{"offset": 0, "write": False}, {"offset": 8, "write": True}],
}
HOSTILE = 'a"]; b -> c [x="\\N \\" &lt; <b> \x1b[2J\n\u202e é\\'
SHOWN = 'a"]; b -> c [x="\\N \\" &lt; <b> \\x1b[2J\\x0a\\xe2\\x80\\xae é\\'


def with_kernel():
    graph = files.shift()
    call = files.node("kernel", [4], (1, 0, 0), (2, 0, 0), kernel=0, count=4, args="00" * 16)
    graph["nodes"].append(call)
    return graph


@pytest.fixture
def two(tmp_path):
    graphs = {"step": with_kernel(), "reset": files.constant()}
    return files.write(tmp_path / "two", graphs, [KERNEL], arch="sm_90")


@pytest.fixture
def hostile(tmp_path):
    graph = with_kernel()
    graph["bindings"][0]["name"] = HOSTILE
    graph["bindings"][1]["name"] = "é" * 20000
    kernels = [KERNEL | {"name": HOSTILE}]
    return files.write(tmp_path / "hostile", {HOSTILE: graph}, kernels, HOSTILE, HOSTILE)


def draw(source, form):
    if not shutil.which("dot"):
        pytest.skip("needs Graphviz")
    done = subprocess.run(["dot", f"-T{form}"], input=source, capture_output=True, check=True)
    assert not done.stderr
    return done.stdout


def test_text(gmm, two):
    text = " ".join(gmm("graph", "show", two).stdout.decode().split())
    for part in [
        "Captured on sm_90 (by hand)",
        "host only 2 scale",
        "Graph step: 5 bindings, 6 nodes, 5 edges, 256 B of scratch for a live peak of 12 B",
        "input host F32 [1] 4 B x",
        "4 fill, after 1 3 writes y + 8: F16 [1]",
        "5 kernel scale, count 4, after 4 reads w: F32 [4] writes history: F32 [4]",
        "Graph reset: 1 binding, 1 node, 0 edges ROLE",
    ]:
        assert part in text


def test_json(gmm, two):
    shown = json.loads(gmm("graph", "show", two, "--json").stdout)
    assert shown["device"] == {"arch": "sm_90", "model": "by hand"}
    assert shown["kernels"] == [{"name": "scale", "params": 2, "image": False, "host_call": False}]
    step, reset = shown["graphs"]
    assert (step["edges"], step["scratch_bytes"], step["scratch_peak_bytes"]) == (5, 256, 12)
    assert [n["after"] for n in step["nodes"]] == [n["after"] for n in with_kernel()["nodes"]]
    assert step["bindings"][3] == {"name": "y", "role": "output", "place": "device"} | {
        "bytes": 10,
        **files.layout("F16", 5),
    }
    assert (step["nodes"][5]["kernel"], step["nodes"][5]["count"]) == ("scale", 4)
    operand = {"binding": "y", "offset": 0, "write": True, **files.layout("I32")}
    assert reset["nodes"] == [{"op": "put", "after": [], "args": "07000000", "operands": [operand]}]


def test_dot_has_names_only_inside_its_strings(gmm, hostile):
    source = gmm("graph", "show", hostile, "--dot").stdout.decode()
    outside = re.sub(r'"(\\.|[^"\\])*"', "", source)
    assert "é" in source and outside.isascii() and '"' not in outside
    assert re.findall(r"(\d) -> g0n(\d)", outside) == [
        tuple(edge) for edge in ("01", "02", "14", "34", "45")
    ]


def test_a_drawing_has_the_nodes_and_edges(gmm, two):
    drawn = json.loads(draw(gmm("graph", "show", two, "--dot").stdout, "json"))
    step, reset, *nodes = drawn["objects"]
    assert [(g["label"], len(g["nodes"])) for g in (step, reset)] == [("step", 6), ("reset", 1)]
    index = {node["_gvid"]: int(node["label"].partition(":")[0]) for node in nodes}
    edges = {(index[edge["tail"]], index[edge["head"]]) for edge in drawn["edges"]}
    assert edges == {(0, 1), (0, 2), (1, 4), (3, 4), (4, 5)}


def test_one_graph_is_picked(gmm, two):
    shown = json.loads(gmm("graph", "show", two, "--graph", "reset", "--json").stdout)
    assert [(graph["name"], len(graph["nodes"])) for graph in shown["graphs"]] == [("reset", 1)]
    assert b'no graph "other"' in gmm("graph", "show", two, "--graph=other", status=1).stderr


def test_one_form_at_a_time(gmm, two):
    assert b"either" in gmm("graph", "show", two, "--json", "--dot", status=2).stderr


def test_it_opens_no_device(two):
    assert b"Graph step" in runner("bin/gmm", "no such device")("graph", "show", two).stdout


def test_names_stay_text(gmm, hostile):
    text = gmm("graph", "show", hostile).stdout.decode()
    assert text.count(SHOWN) == 7 and text.replace("\n", "").isprintable()
    line = gmm("graph", "show", hostile, "--json").stdout
    assert line.isascii() and json.loads(line)["graphs"][0]["name"] == HOSTILE


def test_names_stay_text_in_a_drawing(gmm, hostile):
    svg = ElementTree.fromstring(draw(gmm("graph", "show", hostile, "--dot").stdout, "svg"))
    texts = {text.text for text in svg.findall(".//{*}text")}
    assert {SHOWN, f"5: {SHOWN}", f"reads {SHOWN}: F32 [1]"} < texts
    assert f"reads {'é' * 100}...: F32 [4]" in texts
    assert len(svg.findall(".//{*}g[@class='node']")) == 6


@pytest.mark.parametrize(
    "where, value, cause",
    [
        ("layouts 0 dtype", "F\x1b", 'layout 0: dtype "F\\x1b" is unknown'),
        ("layouts 0 shape", [-1], "layout 0: its shape has a negative size"),
        ("layouts 0 strides", [], "layout 0: its shape and strides"),
        ("layouts 0", files.layout("U8", *[1] * 9), "layout 0: it has 9 dimensions"),
        ("layouts 0 strides", [1 << 62], "layout 0: its strides overflow"),
        ("layouts 0 strides", [1 << 58], "layout 0: it is too large"),
        ("layouts 0", files.layout("U8", 1 << 40, 1 << 40, strides=[0, 0]), "overflows 64 bits"),
        ("bindings 1 layout", 7, "binding 1: there is no layout 7"),
        ("bindings 1 role", "auto", 'binding 1: role "auto" is unknown'),
        ("bindings 1 place", "disk", 'binding 1: place "disk" is unknown'),
        ("bindings 1 name", 3, "binding 1: Expected string"),
        ("nodes", {}, 'its "nodes" is not a list'),
        ("nodes 1", None, "node 1: Expected object"),
        ("nodes 1 op", "exec", 'node 1: operation "exec" is unknown'),
        ("nodes 1 after", [1], "node 1: it waits for node 1"),
        ("nodes 1 after", [-1], "node 1: it waits for node -1"),
        ("nodes 4 after", [3, 1], "node 4: its edges are not a list of increasing"),
        ("nodes 4 args", "\x1b[", "node 4: its args must be 2 bytes in hex"),
        ("nodes 1 operands", [], "node 1: it takes 2 tensors, not 0"),
        ("nodes 1 operands 0", [0, 0], "node 1: operand 0: it is not a binding"),
        ("nodes 1 operands 0 0", 5, "node 1: operand 0: there is no binding 5"),
        ("nodes 1 operands 0 0", -1, "node 1: operand 0: there is no binding -1"),
        ("nodes 1 operands 0 1", 5, 'node 1: F32[3] at offset 5 is outside binding "history"'),
        ("nodes 1 operands 0 1", -4, "node 1: F32[3] at offset -4 is outside"),
        ("nodes 1 operands 0 1", (1 << 63) - 1, "is outside"),
        ("nodes 1 operands 0 2", 1 << 32, "node 1: operand 0: there is no layout 4294967296"),
        ("nodes 5 kernel", 1, "node 5: there is no kernel 1"),
        ("nodes 5 operands", [[0, 0, 2]] * 3, "node 5: it takes 2 tensors, not 3"),
        ("scratch_peak", -1, "negative"),
    ],
)
def test_a_bad_graph_is_refused(gmm, tmp_path, where, value, cause):
    part = graph = with_kernel()
    *steps, last = [int(word) if word.isdigit() else word for word in where.split()]
    for step in steps:
        part = part[step]
    part[last] = value
    done = gmm("graph", "show", files.write(tmp_path / "bad", {"g": graph}, [KERNEL]), status=1)
    assert 'bad: graph "g": ' in done.stderr.decode() and cause in done.stderr.decode()
    assert not done.stdout


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"manifest": None}, '"manifest" is missing'),
        ({"manifest": b"{"}, "manifest cannot be read as JSON"),
        ({"manifest": b"{}"}, "not found: device"),
        ({"graph.0": None}, '"graph.0" is missing'),
        ({"graphs": {}}, "names no graph"),
        ({"graphs": {1: {}}}, "the name of graph 0 is not a string"),
        ({"kernels": [KERNEL | {"image": 3}]}, 'kernel 0: its "image.3" is missing'),
        (
            {"kernels": [KERNEL | {"params": [{}]}]},
            "kernel 0: param 0: Object item not found: offset",
        ),
    ],
)
def test_a_bad_manifest_is_refused(gmm, tmp_path, change, cause):
    path = files.write(tmp_path / "bad", **{"graphs": {"g": files.constant()}} | change)
    assert cause in gmm("graph", "show", path, status=1).stderr.decode()


def test_a_later_format_is_refused(gmm, two):
    two.write_bytes(two.read_bytes().replace(b'"gmm.format": "1"', b'"gmm.format": "2"'))
    assert b"format" in gmm("graph", "show", two, status=1).stderr.rpartition(b"two")[2]


def test_a_checkpoint_is_no_graph_file(gmm, tmp_path):
    path = reference.write(tmp_path / "model", {"manifest": ("U8", [2], b"{}")})
    assert b"tensors, not a graph" in gmm("graph", "show", path, status=1).stderr


def test_the_demos_file_and_damage_to_it(gmm, demo, tmp_path):
    demo("model", tmp_path / "model")
    demo("capture", tmp_path / "model", tmp_path)
    path, weights = tmp_path / "graph.safetensors", reference.read(tmp_path / "model")
    (graph,) = json.loads(gmm("graph", "show", path, "--json").stdout)["graphs"]
    assert {b["name"]: b["shape"] for b in graph["bindings"]} == {
        prefix + name: tensor[1] for name, tensor in weights.items() for prefix in ("", "output:")
    }
    assert {node.get("kernel") for node in graph["nodes"]} == {None, "leaky_relu"}

    path.write_bytes(path.read_bytes().replace(b'"output:', b'"Output:', 1))
    assert b"checksum" in gmm("graph", "show", path, status=1).stderr
