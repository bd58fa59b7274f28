# SPDX-License-Identifier: GPL-2.0
"""Each limit of Documentation/limits.rst on a file: what is past it is refused, and cheaply."""

import gzip
import json
import os
import random
import resource
import struct
import sys
from itertools import pairwise, repeat
from subprocess import DEVNULL, PIPE, Popen

import graph_files as graphs
import pytest
import reference
import test_graph_imported as imported
import trace_files as traces
from programs import TOP
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

# A sanitizer cannot run under a cap on memory.
BUILD = TOP / "build"
MIB = 1 << 20
JSON_MAX = 100_000_000
MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
EMPTY = b'"t":{"dtype":"U8","shape":[0],"data_offsets":[0,0]'
START = b'{"schema": "1.1.1", '
WHOLE = START + b'"nodes": []}'
STATS = "trace", "stats", "/dev/stdin"
LOAD = """
import ctypes, struct, sys
lib, gmm, out = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p(), ctypes.c_void_p()
lib.gmm_last_error.restype = ctypes.c_char_p
path, ref = sys.argv[2].encode(), ctypes.byref
any_device = struct.pack("NPPIIP", struct.calcsize("NPPIIP"), 0, 0, 1, 0, 0)
if lib.gmm_open(None, ref(gmm)) or lib.gmm_graphs_load(gmm, path, any_device, ref(out)):
    sys.exit(lib.gmm_last_error().decode())
"""


def capped(*args, mib=64, feed=None, out=DEVNULL, device="host", program=BUILD / "bin/gmm"):
    """Runs it with `mib` MiB of data and 20 s of CPU. `feed` goes to standard input."""

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (mib * MIB, mib * MIB))
        resource.setrlimit(resource.RLIMIT_STACK, (MIB, MIB))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    env = dict(os.environ, GMM_DEVICE=device, LD_LIBRARY_PATH=str(BUILD / "tests/double"))
    pipes = {"stdin": PIPE, "stdout": out, "stderr": PIPE}
    command = [program, *args]
    with Popen(command, env=env, preexec_fn=cap, bufsize=0, **pipes) as child:
        try:
            for piece in feed or []:
                child.stdin.write(piece)
        except BrokenPipeError:
            pass
        said = child.communicate()[1].decode()
    return child.returncode, said


def refused(words, *args, **more):
    status, said = capped(*args, **more)
    assert status == 1 and words in said, (status, said)


def accepted(*args, **more):
    status, said = capped(*args, **more)
    assert status == 0, said


def load_refused(words, path, **more):
    refused(words, "-c", LOAD, BUILD / "lib/libgmm.so.1", path, program=sys.executable, **more)


def write(path, data, size=None):
    """The rest of `size` takes no room on the disk."""
    with path.open("wb") as file:
        file.write(data)
        file.truncate(size)
    return path


def header(path, text, data=0):
    return write(path, struct.pack("<Q", len(text)) + text, 8 + len(text) + data)


def index(folder, shards):
    text = json.dumps({"weight_map": {f"t{i}": name for i, name in enumerate(shards)}})
    return write(folder / "model.safetensors.index.json", text.encode())


def test_header(tmp_path):
    accepted("ls", header(tmp_path / "at", (b"{%s}}" % EMPTY).ljust(JSON_MAX)), mib=128)
    (tmp_path / "at").unlink()
    past = write(tmp_path / "past", struct.pack("<Q", JSON_MAX + 1) + b"{", 2 * JSON_MAX)
    refused("limit is 100000000", "ls", past)


def pairs(count, value):
    return b",".join(b'"%x":%s' % (i, value) for i in range(count))


@pytest.mark.parametrize(
    "make",
    [
        lambda: b'{%s,"x":[%s{}]}}' % (EMPTY, b"{}," * 3_300_000),
        lambda: b'{%s,"x":{%s}}}' % (EMPTY, pairs(1_000_000, b"[]")),
        lambda: b'{"t":["U8",[0%s],[0,0]]}' % (b",1" * 5_000_000),
        lambda: b"{%s}" % pairs(450_000, b'["U8",[0],[0,0]]'),
        lambda: b'{"__metadata__":{%s}}' % pairs(1_000_000, b'""'),
        lambda: (
            b'{"__metadata__":{"gmm.header_checksum":"","gmm.copies":%s}}'
            % json.dumps((b"{%s}" % pairs(700_000, b'""')).decode()).encode()
        ),
    ],
    ids=["objects", "keys", "dimensions", "tensors", "metadata", "copies"],
)
def test_a_header_takes_a_small_multiple_of_its_size(tmp_path, make):
    text = make()
    assert 9e6 < len(text) < 12e6
    accepted("verify", header(tmp_path / "f", text), mib=128)


def test_nesting_of_a_header_and_an_index(tmp_path):
    def nested(depth):
        return b"[" * depth + b"]" * depth

    accepted("ls", header(tmp_path / "f", b'{%s,"x":%s}}' % (EMPTY, nested(2046))))
    for depth in 2047, MIB:
        path = header(tmp_path / "f", b'{%s,"x":%s}}' % (EMPTY, nested(depth)))
        refused("the limit is 2048", "ls", path)
    refused("the limit is 2048", "ls", write(tmp_path / "i", b'{"x":%s}' % nested(2048)))


def test_names_and_ranks_are_bounded_by_the_header_alone(tmp_path):
    entry = {"dtype": "U8", "shape": [1] * 100_000, "data_offsets": [0, 1]}
    accepted("load", header(tmp_path / "f", json.dumps({"n" * MIB: entry}).encode(), 1))


def test_a_number_in_a_header(tmp_path):
    entry = b'{"t":{"dtype":"U8","shape":[0,%d],"data_offsets":[0,0]}}'
    accepted("ls", header(tmp_path / "f", entry % (2**63 - 1)))
    refused("sizes from 0 to 2^63 - 1", "ls", header(tmp_path / "f", entry % 2**63))


def test_rank_of_a_view(tmp_path):
    def having(rank):
        view = {"of": "t", "offset": 0, "shape": [1] * rank, "strides": [1] * rank}
        views = json.dumps({"v": view})
        layout = xxh3_64_hexdigest(b"U8", xxh3_64_intdigest(b"t"))
        sums = {"gmm.layout": layout, "gmm.views_checksum": xxh3_64_hexdigest(views.encode())}
        return reference.write(tmp_path / "f", {"t": ("U8", [], b"x")}, sums | {"gmm.views": views})

    accepted("cat", having(8), "v")
    for rank in 9, 100_000:
        refused("at most 8 dimensions", "ls", having(rank))


def test_the_json_of_views(tmp_path):
    def having(views):
        layout = xxh3_64_hexdigest(b"U8", xxh3_64_intdigest(b"t"))
        sums = {"gmm.layout": layout, "gmm.views_checksum": xxh3_64_hexdigest(views.encode())}
        return reference.write(tmp_path / "f", {"t": ("U8", [], b"x")}, sums | {"gmm.views": views})

    view = '"v":{"\\u006ff":"t","offset":0,"shape":[1],"strides":[1]}'
    accepted("cat", having("{" + view + "}"), "v")
    refused("gmm.views has a name twice", "ls", having("{" + view + "," + view + "}"))


def test_index(tmp_path):
    past = write(tmp_path / "index", b'{"weight_map": {', JSON_MAX + 1)
    refused("100000001 bytes; the limit is 100000000", "ls", past)
    refused("cannot be read as JSON", "ls", write(past, b'{"weight_map": {', JSON_MAX), mib=128)


def test_shards(tmp_path):
    names = [f"s{i}" for i in range(100_000)]
    refused("100000 shards; the limit is 99999", "ls", index(tmp_path, names))
    refused('"s0" is missing', "ls", index(tmp_path, names[:-1]))


def test_one_shard_under_many_names(tmp_path):
    write(tmp_path / "s", struct.pack("<Q", JSON_MAX) + b"{", 8 + JSON_MAX)
    names = ["./" * i + "s" for i in range(11)]
    refused("1100000000 bytes; the limit is 1000000000", "ls", index(tmp_path, names))
    refused("cannot be read as JSON", "ls", index(tmp_path, names[:-1]), mib=128)


def test_a_save_keeps_to_the_limit_on_shards(tmp_path):
    entries = {
        f"t{i}": {"dtype": "U8", "shape": [1], "data_offsets": [i, i + 1]} for i in range(100_000)
    }
    source = header(tmp_path / "f", json.dumps(entries).encode(), len(entries))
    args = "convert", source, tmp_path / "out", "--shard-size=1"
    refused("100000 shards; the limit is 99999", *args, mib=256)
    assert not list(tmp_path.glob("out/*"))


def test_a_save_keeps_to_the_limit_on_the_index(tmp_path):
    for shard in "ab":
        entry = b'{"dtype":"U8","shape":[1],"data_offsets":[%d,%d]}'
        entries = shard.encode(), entry % (0, 1), shard.encode() * (JSON_MAX // 2), entry % (1, 2)
        header(tmp_path / shard, b'{"%s":%s,"%s":%s}' % entries, 2)
    source = write(tmp_path / "index", b'{"weight_map": {"a": "a", "b": "b"}}')
    refused("the index would have", "convert", source, tmp_path / "out", "--shard-size=2", mib=1024)
    assert not list(tmp_path.glob("out/*"))
    for shard in "ab":
        (tmp_path / shard).unlink()


def test_manifest(tmp_path):
    size = 1 << 32
    entry = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    text = json.dumps({"__metadata__": {"gmm.kind": "graph"}, "manifest": entry}).encode()
    refused("the limit is 100000000", "graph", "show", header(tmp_path / "g", text, size))
    load_refused("4294967296 bytes; the limit is 100000000", tmp_path / "g")


@pytest.mark.parametrize(
    ("blob", "key", "limit", "next_fault"),
    [
        ("manifest", "graphs", 1 << 16, "graph 0 is not a string"),
        ("graph.0", "bindings", 1 << 20, "binding 0"),
        ("graph.0", "nodes", 1 << 20, "node 0"),
        ("graph.0", "edges", 1 << 22, None),
    ],
)
def test_counts_of_a_graph_file(tmp_path, blob, key, limit, next_fault):
    def having(count):
        base = graphs.graph([], [], []) | {"device": {"arch": "host", "model": ""}, "kernels": []}
        items = {"nodes": [{"after": [0] * count}]} if key == "edges" else {key: [0] * count}
        text = json.dumps(base | items, separators=",:").encode()
        return graphs.write(tmp_path / "g", {"g": graphs.constant()}, **{blob: text})

    load_refused(f"{limit + 1} {key}; the limit is {limit}", having(limit + 1), mib=320)
    if next_fault:
        load_refused(next_fault, having(limit), mib=1024)


def test_rank_of_a_layout(tmp_path):
    path = graphs.write(tmp_path / "g", {"g": many(graphs.layout("U8", *[1] * 9), "state", 1)})
    load_refused("9 dimensions; the limit is 8", path)
    refused("9 dimensions; the limit is 8", "graph", "show", path)
    graphs.write(path, {"g": many(graphs.layout("U8", *[1] * 8), "state", 1)})
    accepted("graph", "replay", path)


def many(layout, role, count, place="host"):
    bindings = [graphs.binding(f"b{i}", role, 0, place) for i in range(count)]
    return graphs.graph([layout], bindings, [])


@pytest.mark.parametrize("place", ["host", "device"])
def test_scratch(tmp_path, device, place):
    graph = many(graphs.layout("U8", 1 << 50), "scratch", 1, place)
    path = graphs.write(tmp_path / "g", {"g": graph})
    words = f"{1 << 50} bytes of {place if device == 'cuda' else 'host'} memory; the limit is"
    refused(words, "graph", "replay", "--any-device", path, device=device)


def test_bindings_that_fit_only_one_by_one(tmp_path):
    path = graphs.write(tmp_path / "g", {"g": many(graphs.layout("U8", MEMORY // 2), "state", 3)})
    refused("of host memory; the limit is", "graph", "replay", path)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_memory_of_an_imported_graph(tmp_path, device):
    args = "graph", "replay", "--any-device", tmp_path / "g"
    graph = imported.copying()
    graph["layouts"][2] = graphs.layout("U8", 1 << 50)
    imported.write(tmp_path / "g", graph)
    refused("of host memory; the limit is", *args, device=device)

    storage = {"address": imported.BASE, "bytes": 1 << 40, "scratch": False}
    arena = imported.ARENA | {"capacity": 1 << 40, "storages": [storage]}
    imported.write(tmp_path / "g", imported.copying(), arena)
    refused("of device memory; the limit is", *args, device=device)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_an_edge_has_its_data_once(tmp_path, device):
    graph = imported.copying()
    graph["nodes"][1]["edge_data"] = [[0, "010001"]] * 2
    refused("there is no edge 1", "graph", "show", imported.write(tmp_path / "g", graph))
    load_refused("there is no edge 1", tmp_path / "g", device=device)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"args_size": 32768}, "args end before"),
        ({"args_size": 32769}, "more than 32768 bytes"),
        ({"attributes": [[9, "0001"]] * 33}, "at most 32"),
    ],
)
def test_an_imported_kernel(tmp_path, device, change, words):
    blobs = reference.read(TOP / "tests/formats/1.0/imported.safetensors")
    graph = json.loads(blobs["graph.0"][2])
    next(step for step in graph["steps"] if step["op"] == "cuda.kernel").update(change)
    text = json.dumps(graph).encode()
    blobs["graph.0"] = "U8", [len(text)], text
    path = reference.write(tmp_path / "g", blobs, {"gmm.kind": "cuda-graph"})
    load_refused(words, path, device=device, mib=256)


def test_endless_nodes():
    """The limit on their count takes 2.3 GiB to reach."""
    nodes = json.dumps(traces.node(2)).encode() + b","
    feed = [START, b'"nodes": [', *repeat(nodes * 4096, 1024)]
    refused("out of host memory", *STATS, feed=feed, mib=16)


def test_endless_nuls():
    refused("past the limit of 256 MiB", "trace", "stats", "/dev/zero")


def test_endless_spaces():
    refused("past the limit of 256 MiB", *STATS, feed=[START, *repeat(b" " * MIB, 1024)])


def test_nuls_after_a_cut_up_to_the_limit(tmp_path):
    accepted("trace", "stats", write(tmp_path / "t", WHOLE, len(WHOLE) + 256 * MIB))


def test_endless_gzip_without_text():
    feed = [gzip.compress(START), *repeat(bytes(MIB), 1024)]
    refused("without text past the limit of 256 MiB", *STATS, feed=feed)


def test_keys_of_a_trace():
    accepted(*STATS, feed=[START, b'"a": 1, ' * 4094, b'"nodes": []}'])
    refused("keys; the limit is 4096", *STATS, feed=[START, b'"a": 1, ' * 4095, b'"nodes": []}'])


def test_nesting_of_a_trace():
    accepted(*STATS, feed=[START, b'"a": ', b"[" * 64, b"]" * 64, b', "nodes": []}'])
    refused("the limit is 64", *STATS, feed=[START, b'"a": ', b"[" * MIB])


def test_devices():
    def on(count):
        tensors = [traces.tensor(1, device=f"cuda:{i}") for i in range(count)]
        return [traces.document([traces.node(2, tensors)])]

    accepted(*STATS, feed=on(256))
    refused("devices; the limit is 256", *STATS, feed=on(257))


def test_text_of_a_node():
    feed = [START, b'"nodes": [{"name": "', *repeat(b"x" * MIB, 1024)]
    refused("longer than 32 MiB, the limit", *STATS, feed=feed, mib=96)


def test_gzip_expansion():
    def members(count, noise):
        filler = random.Random(1).randbytes(noise).hex().encode().ljust(MIB - 16, b"x")
        member = gzip.compress(b'"a": "%s", ' % filler)
        ratio = MIB / len(member)
        return ratio, [gzip.compress(START), *repeat(member, count), gzip.compress(b'"nodes": []}')]

    ratio, bomb = members(4000, 0)
    assert ratio > 900
    refused("expands past the limit of 256 times", *STATS, feed=bomb)
    accepted(*STATS, feed=members(63, 0)[1])
    ratio, dense = members(80, 3000)
    assert 200 < ratio < 256
    accepted(*STATS, feed=dense)


def test_planning_past_its_steps(tmp_path):
    """Random lifetimes fragment the arena."""
    rng = random.Random(1)
    tensors = [traces.tensor(i + 1, [64 * rng.randint(1, 4096)]) for i in range(60_000)]
    tensors += rng.sample(tensors, len(tensors))
    nodes = [traces.node(i + 2, tensors[i : i + 8]) for i in range(0, len(tensors), 8)]
    path = write(tmp_path / "t", traces.document(nodes))
    with (tmp_path / "stats").open("w") as out:
        accepted("trace", "stats", "--json", "--all", path, out=out, mib=512)
    report = json.loads((tmp_path / "stats").read_text())
    assert "the plan leaves some gaps unsearched" in report["warnings"][0]
    assert report["storages"] == len(report["live_at_peak"]) == 60_000
    spans = sorted((each["offset"], each["offset"] + each["bytes"]) for each in report["plan"])
    assert all(low[1] <= high[0] for low, high in pairwise(spans))
    assert spans[-1][1] == report["planned_bytes"] == report["peak_bytes"]
