# SPDX-License-Identifier: GPL-2.0
"""The faults of PyTorch's observer: forked processes, names, commas and lost parents."""

import json
import random

import pytest
from observer import LOADER, ROOT, THREAD, Process
from trace_files import document, flat, node


@pytest.fixture
def fix(gmm, tmp_path):
    """Returns the fixed nodes and the report, and checks that a second fix has nothing to do."""

    def run(text):
        path, once, twice = (tmp_path / name for name in ("in", "once", "twice"))
        path.write_bytes(text.encode(errors="surrogateescape"))
        report = json.loads(gmm("trace", "fix", "--json", path, once).stdout)
        assert not gmm("trace", "fix", once, twice).stderr
        assert once.read_bytes() == twice.read_bytes()
        nodes = json.loads(once.read_bytes())["nodes"]
        assert len(nodes) == report["nodes"] + report["added_nodes"]
        return nodes, report

    return run


def tree(nodes):
    return sorted((each["id"], each["name"], each["ctrl_deps"]) for each in nodes)


def train(rng, workers, backward_thread):
    """Two epochs, each with new workers, whose writes fall anywhere among the trainer's."""
    main, text = Process(), ""
    main.run("main", rng, rng.randrange(4))
    for _ in range(2):
        text += main.take()
        children = [main.fork() for _ in range(workers)]
        for child in children:
            for _ in range(rng.randrange(1, 12)):
                child.run("worker", rng, 4)
                child.run("feeder", rng, rng.randrange(2), thread=2)
        for _ in range(5):
            with main.call(LOADER):
                main.run("main", rng, 1)
            main.run("main", rng, 3)
            main.run("backward", rng, 3, backward_thread)
        with main.call(LOADER):
            pass
        while busy := [each for each in (main, *children) if each.writes]:
            text += rng.choice(busy).take(rng.randint(1, 3))
    main.run("main", rng, 3)
    main.finish()
    return main, text + main.take()


# Few addresses keep the processes' counters close. Some other seeds make a few nodes look alike.
@pytest.mark.parametrize("seed", range(16))
def test_only_the_trainers_nodes_are_kept(fix, seed):
    main, text = train(random.Random(seed), workers=1 + seed % 4, backward_thread=1 + seed % 3 // 2)
    nodes, report = fix(text)
    assert tree(nodes) == tree(main.nodes)
    foreign = text.count('"ctrl_deps"') - len(nodes)
    assert len(report["warnings"]) == 1 and f"wrote {foreign} of" in report["warnings"][0]


@pytest.mark.parametrize("before", [0, 20])
@pytest.mark.parametrize("child_does", ["precede", "finish", "outlast"])
def test_a_child_can_write_the_header_the_end_or_after_the_end(fix, before, child_does):
    rng, main = random.Random(1), Process()
    main.run("main", rng, before)
    start, child = main.take(), main.fork()
    child.run("child", rng, 30)
    main.run("main", rng, 10)
    main.finish()
    if child_does == "finish":
        child.finish()
    first, second = (main, child) if child_does == "outlast" else (child, main)
    nodes, report = fix(start + first.take() + second.take())
    assert tree(nodes) == tree(main.nodes) and len(report["warnings"]) == 1


def named(name):
    main = Process()
    with main.call(name):
        main.run("inner", random.Random(0), 1)
    main.finish()
    return main, main.take()


@pytest.mark.parametrize(
    "name",
    [
        'x", "y": "z',
        'x", "id": "y',
        '"inputs": 1',
        '{"id": 3, "name": "x"}',
        'x"}, {"id": 9',
        'x", "ctrl_deps": 1, "z": "',
        'x", "ctrl_deps": 1,\n      "inputs": {"values": [',
        "a\n}\\",
        "\\u12",
        '"}' + "\n" * 300000,
        "\udcff\udcc3é",
    ],
    ids=range(11),
)
def test_any_name_is_read_literally(fix, name):
    main, text = named(name)
    nodes, report = fix(text)
    assert tree(nodes) == [(i, n.replace("\udcff\udcc3", "??"), p) for i, n, p in tree(main.nodes)]
    assert "name is not escaped" in report["warnings"][0]


def test_damage_after_an_unescaped_name_is_an_error(gmm, tmp_path):
    before, name, behind = named('a"b')[1].partition('a"b')
    (tmp_path / "in").write_text(before + name + behind.replace('"outputs":', '"outputs";', 1))
    assert b"expected ':'" in gmm("trace", "stats", tmp_path / "in", status=1).stderr


@pytest.mark.parametrize(
    ("old", "new"),
    [("    },", "    }"), ("    },", "    },,"), ("[\n", "[,\n"), ("\n  ]", ",\n  ]")],
)
def test_commas_may_be_missing_or_doubled(fix, old, new):
    main, text = named("outer")
    nodes, report = fix(text.replace(old, new))
    assert tree(nodes) == tree(main.nodes) and "one comma" in report["warnings"][0]


def test_after_any_cut_the_root_reaches_every_node(fix):
    main, text = named('a"}')
    for cut in range(text.index("[") + 1, len(text), 61):
        nodes, report = fix(text[:cut])
        assert report["nodes"] == text[:cut].count("\n    }")
        by_id = {each["id"]: each for each in nodes}
        assert (by_id[1]["name"], by_id[1]["ctrl_deps"]) == (ROOT, 1) and len(by_id) == len(nodes)
        assert all(each["ctrl_deps"] in by_id for each in nodes)


def test_a_node_that_never_ended_gets_a_placeholder_on_its_thread(fix):
    main = Process()
    with main.call("first"):
        pass
    running = main.call("running", thread=5)
    running.__enter__()
    with main.call("inner", thread=5):
        pass
    main.finish()
    nodes, report = fix(main.take())
    assert tree(nodes)[3:] == [(4, THREAD, 1), (5, "[gmm|unfinished]", 4), (6, "inner", 5)]
    attrs = {each["name"]: each["value"] for each in nodes[-1]["attrs"]}
    assert (attrs["tid"], attrs["rf_id"], attrs["op_schema"], report["warnings"]) == (5, 0, "", [])


def test_a_node_without_a_parent_goes_below_the_root(fix):
    nodes, _ = fix(named("outer")[1].replace('"outer", "ctrl_deps": 2', '"outer", "ctrl_deps": 0'))
    assert (3, "outer", 1) in tree(nodes)


def test_a_flat_trace_gets_a_flat_root(fix):
    nodes, _ = fix(document([flat(node(2))], "1.0.1").decode()[:-20])
    assert nodes[1]["name"] == ROOT and nodes[1].keys() >= nodes[0].keys() | {"tid", "scope"}
