# SPDX-License-Identifier: GPL-2.0
"""A trace's file: damaged, saved in other ways, and written by gmm trace fix."""

import fcntl
import gzip
import json
import os
import resource
import signal
import subprocess
import zlib

import pytest
from programs import BUILD
from trace_files import document, flat, node, scalar, tensor

NODES = [node(i, [scalar(0.5, "Double")], [tensor(9)], name=f"op{i}") for i in (2, 3, 4)]
SOUND = document(NODES)
FIXED = document(
    each | {"outputs": node(0, [], [tensor(9 + i)])["outputs"]} for i, each in enumerate(NODES)
)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "trace.json").write_bytes(SOUND)
    return tmp_path / "trace.json"


@pytest.fixture
def stats(gmm, path):
    def run(text):
        path.write_bytes(text)
        done = gmm("trace", "stats", "--json", path)
        report = json.loads(done.stdout)
        said = [f"gmm: {path}: warning: {each}" for each in report["warnings"]]
        assert done.stderr.decode().splitlines() == said
        return report

    return run


@pytest.fixture
def fixed_json(gmm, path):
    def run():
        gmm("trace", "fix", path, path)
        once = path.read_bytes()
        assert not gmm("trace", "fix", path, path).stderr and path.read_bytes() == once
        return json.loads(once)

    return run


def position(text, byte):
    line, column = text.count(b"\n", 0, byte) + 1, byte - text.rfind(b"\n", 0, byte)
    return f"line {line}, column {column} (byte {byte})"


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf" + SOUND,
        SOUND.replace(b"\n", b"\r\n"),
        json.dumps(json.loads(SOUND), indent="\t", sort_keys=True).encode(),
        json.dumps(json.loads(SOUND), separators=(",", ":")).encode(),
        SOUND.replace(b",\n", b"," + b" " * 300000),
        SOUND.replace(b"0.5", b'"' + b"x" * 1000000 + b'"'),
        gzip.compress(SOUND),
        gzip.compress(SOUND[:500]) + gzip.compress(SOUND[500:]),
        gzip.compress(SOUND) + bytes(200000),
    ],
    ids=["bom", "crlf", "sorted", "compact", "spaces", "long node", "gzip", "two gzips", "padded"],
)
def test_the_way_it_is_saved_changes_nothing(stats, text):
    assert stats(text) == stats(SOUND)


@pytest.mark.parametrize(
    "padding", [b"", b"\0" * 300000, b" " * 300000], ids=["", "nuls", "spaces"]
)
@pytest.mark.parametrize(
    ("before", "nodes"), [(b'{"id": 2', 0), (b',\n{"id": 4', 2), (b'p4"', 2), (b"2}\n", 3)]
)
def test_a_cut_off_file_keeps_its_complete_nodes(stats, fixed_json, padding, before, nodes):
    cut = SOUND.index(before)
    report = stats(SOUND[:cut] + padding)
    assert report["nodes"] == report["storages"] == nodes
    assert f"cut off after {nodes} whole nodes" in report["warnings"][0]
    if not padding.startswith(b" "):
        assert report["warnings"][0].startswith(position(SOUND, cut))
    whole = fixed_json()
    assert whole["nodes"].pop()["id"] == 1
    assert whole == {"schema": "1.1.1-chakra.0.0.4", "nodes": json.loads(FIXED)["nodes"][:nodes]}


@pytest.mark.parametrize("lost", [1, 8, 3000])
def test_a_cut_off_gzip_keeps_its_complete_nodes(stats, fixed_json, lost):
    packed = gzip.compress(document(node(i, [], [tensor(i)]) for i in range(2, 2002)))[:-lost]
    text = zlib.decompressobj(31).decompress(packed)
    report = stats(packed)
    assert report["nodes"] == text.count(b'"}]}') == len(fixed_json()["nodes"]) - 1 > 0
    assert report["warnings"][0].startswith(position(text, len(text)))


@pytest.mark.parametrize("shape", [dict, flat])
@pytest.mark.parametrize("name", ['say "hi"', "c:\\", "c:\\x é", "a\n\tb", '", "a": {', 'x"}, "'])
def test_an_unescaped_name_is_read_literally(stats, fixed_json, shape, name):
    text = document(map(shape, NODES)).replace(b"op3", name.encode())
    report = stats(text)
    quote = document(map(shape, NODES)).index(b'"op3"')
    assert report["nodes"] == 3 and len(report["warnings"]) == 1
    assert report["warnings"][0].startswith(position(text, quote) + ": a node's name")
    assert [each["name"] for each in fixed_json()["nodes"]] == ["op2", name, "op4"]


def test_many_unescaped_names_cause_few_warnings(stats, fixed_json):
    name = '"}' + "x" * 500
    text = document(node(i) for i in range(2, 2002)).replace(b"aten::op", name.encode())
    warnings = stats(text)["warnings"]
    assert len(warnings) == 11 and warnings[-1] == "in all, 2000 names are not escaped"
    assert {each["name"] for each in fixed_json()["nodes"]} == {name}


def test_a_newer_schema_is_read_with_a_warning(stats):
    report = stats(document(NODES, "1.1.10"))
    assert report["storages"] == 3 and "newer than 1.1.1" in report["warnings"][0]


# In each, ^ marks the place that the message must name.
@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (b'{"schema"', b'^["schema"', "starts with '{'"),
        (b'{"schema"', b'^\xff\xfe{"schema"', "UTF-16"),
        (b'"schema"', b'^"traceEvents"', "a profiler's timeline"),
        (b'"1.1.1', b'^"2.0.0', "from 1.0.1 to 1.1.1"),
        (b'"finish_ts"', b'^"nodes"', '"nodes" twice'),
        (b"12}\n", b"12}\n^{}", "nothing after"),
        (b',\n{"id": 3', b'\n^{"id": 3', "',' or ']' after a node"),
        (b"\n]", b",\n^]", "expected a value"),
        (b',\n{"id": 3', b',\n^\0\0{"id": 3', "expected a value"),
        (b"0.5", b"n^an", "expected a value"),
        (b"0.5", b"0.^", "expected a digit"),
        (b"0.5", b"[" * 61 + b"^[", "nested too deeply"),
        (b"0.5", b'"\\^x"', "no such escape"),
        (b"op3", b"op^\xff", "not UTF-8"),
        (b'op3", "ctrl_deps":', b'op3", "ctrl_deps"^;', "expected ':'"),
        (b'{"id": 3', b'^{"id": 3.0', 'whole number as its "id"'),
        (b'{"id": 3', b'^{"id": 18446744073709551616', 'whole number as its "id"'),
        (b'{"id": 2', b'^{"id": 0', "before its parent"),
        (b'{"id": 3', b'^{"id": 2', "has the id of the one at line 2"),
        (b'{"id": 3, "name"', b'^{"id": 3, "nome"', 'no "name"'),
        (b'{"values": [0.5]', b'^{"vals": [0.5]', "with values, shapes and types"),
        (b"[7, 9, 0, 4, 4,", b"^[7, 9, 0, 4,", "expected a tensor"),
        (b"[7, 9, 0,", b"^[7, 9, -1,", "expected a tensor"),
        (b"[7, 9, 0,", b"^[7, 9, 18446744073709551615,", "no address space"),
        (
            b'[7, 9, 0, 4, 4, "cpu"]], "shapes": [[4',
            b'^[7,9,0,4,4,""]], "shapes": [[2,2',
            "strides",
        ),
    ],
)
def test_any_other_fault_is_an_error_with_its_position(gmm, path, old, new, problem):
    marked = SOUND.replace(old, new, 1)
    text = marked.replace(b"^", b"")
    path.write_bytes(text)
    done = gmm("trace", "fix", path, path, status=1)
    assert done.stderr.decode().startswith(f"gmm: {path}: {position(text, marked.index(b'^'))}: ")
    assert problem in done.stderr.decode() and path.read_bytes() == text


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: b"", "the file is empty"),
        (lambda: SOUND[:20], "ends before its nodes begin"),
        (lambda: b'{"nodes": []}', 'lacks "schema" or "nodes"'),
        (lambda: gzip.compress(SOUND)[:-8] + bytes(8), "gzip data is damaged"),
        (lambda: gzip.compress(SOUND) + SOUND, "not gzip follows"),
        (lambda: gzip.compress(SOUND) + bytes(200000) + b"x", "not gzip follows"),
        (lambda: SOUND.replace(b"0.5", b" " * 2**25 + b"0", 1), "longer than 32 MiB"),
        (lambda: document([node(2, [tensor(1, device=str(i)) for i in range(257)])]), "devices"),
        (lambda: document([node(2, [tensor(i, [2**59]) for i in range(1, 10)])]), "address space"),
    ],
)
def test_what_is_not_a_trace_or_beyond_a_limit_is_refused(gmm, path, make, problem):
    path.write_bytes(make())
    assert problem in gmm("trace", "stats", path, status=1).stderr.decode()


def test_fix_gzips_by_the_name_and_keeps_mode_and_link(gmm, path, tmp_path):
    packed, link = tmp_path / "out.gz", tmp_path / "link"
    assert gmm("trace", "fix", path, packed).stdout == b"3 storages, of which 2 got a new id\n"
    assert gzip.decompress(packed.read_bytes()) == FIXED
    path.chmod(0o640)
    link.symlink_to(path)
    gmm("trace", "fix", packed, link)
    assert link.is_symlink() and path.read_bytes() == FIXED and path.stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir(tmp_path)) == ["link", "out.gz", "trace.json"]


def test_fix_replaces_only_regular_files(gmm, path, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for out in tmp_path, tmp_path / "fifo", f"{tmp_path}/new/":
        assert b"regular file" in gmm("trace", "fix", path, out, status=1).stderr
    assert b"its directory" in gmm("trace", "fix", path, tmp_path / "no/out", status=1).stderr


def test_fix_keeps_a_dangling_link(gmm, path, tmp_path):
    (link := tmp_path / "link").symlink_to("nowhere")
    assert b"dangling" in gmm("trace", "fix", path, link, status=1).stderr
    assert link.is_symlink()


def test_fix_does_not_take_a_file_away_from_its_recorder(gmm, path, tmp_path):
    with path.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert b"is recording to it" in gmm("trace", "fix", path, path, status=1).stderr
        gmm("trace", "fix", path, tmp_path / "out")
    assert (path.read_bytes(), (tmp_path / "out").read_bytes()) == (SOUND, FIXED)


@pytest.mark.parametrize("verb", ["fix", "plot"])
def test_a_read_only_file_is_not_replaced(path, tmp_path, verb):
    (old := tmp_path / "old").write_text("old")
    old.chmod(0o444)
    humble = [] if os.geteuid() else ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    command = [*humble, BUILD / "bin/gmm", "trace", verb, path, old]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 1 and b"cannot write it: Permission denied" in done.stderr
    assert old.read_text() == "old"


def test_a_failed_write_leaves_the_old_file(path, tmp_path):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    command = [BUILD / "bin/gmm", "trace", "fix", path, path]
    done = subprocess.run(command, preexec_fn=limit, capture_output=True)
    assert done.returncode == 1 and b"cannot write: File too large" in done.stderr
    assert path.read_bytes() == SOUND and os.listdir(tmp_path) == ["trace.json"]


def test_a_pipe_can_be_read_but_not_fixed(tmp_path):
    def piped(*args):
        command = [BUILD / "bin/gmm", "trace", *args]
        return subprocess.run(command, input=gzip.compress(SOUND), capture_output=True)

    assert json.loads(piped("stats", "--json", "/dev/stdin").stdout)["storages"] == 3
    assert b"read twice" in piped("fix", "/dev/stdin", tmp_path / "out").stderr
