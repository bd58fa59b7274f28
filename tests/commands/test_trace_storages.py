# SPDX-License-Identifier: GPL-2.0
"""gmm trace stats and fix: the repair and the plan, on real traces and on synthetic ones."""

import csv
import json
import random
from collections import defaultdict

import numpy as np
import pytest
from trace_files import (
    document,
    flat,
    group,
    mentions,
    node,
    repair,
    same_groups,
    scalar,
    tensor,
    text_of,
    without_storage_ids,
)

PAIRS = [f"{model}_torch{v}" for model in ("mlp", "conv", "reuse") for v in ("2.7", "2.13")]
RESNET = "traces/public/et_resnet_2gpu.json.gz"


def stats(gmm, path):
    return json.loads(gmm("trace", "stats", "--json", "--all", path).stdout)


def nodes_of(path):
    return json.loads(text_of(path))["nodes"]


def slots_of(path):
    return [m.slot for m in mentions(nodes_of(path))]


@pytest.fixture
def fixed(gmm, tmp_path):
    """Fixes a trace, and checks that a second fix has nothing to do."""

    def fix(path):
        once, twice = tmp_path / "once.json", tmp_path / "twice.json"
        first = json.loads(gmm("trace", "fix", "--json", path, once).stdout)
        second = json.loads(gmm("trace", "fix", "--json", once, twice).stdout)
        assert once.read_bytes() == twice.read_bytes()
        assert second == first | {
            "ids_in_file": first["storages"],
            "new_ids": 0,
            "warnings": [],
        } | {"nodes": first["nodes"] + first["added_nodes"], "added_nodes": 0}
        return once

    return fix


@pytest.fixture
def made(tmp_path):
    def make(*nodes, **options):
        (tmp_path / "made.json").write_bytes(document(nodes, **options))
        return tmp_path / "made.json"

    return make


def check_plan(report):
    for device in report["devices"]:
        ours = [s for s in report["plan"] if s["device"] == device["device"]]
        first, last, start, size = (
            np.array([s[key] for s in ours]) for key in ("first", "last", "offset", "bytes")
        )
        before = (last[:, None] < first) | ((start + size)[:, None] <= start)
        assert np.array_equal(~(before | before.T), np.eye(len(ours), dtype=bool))
        assert not (start % 256).any() and (start + size).max() == device["planned_bytes"]
    for figures in [report, *report["devices"]]:
        assert sum(s["bytes"] for s in figures["live_at_peak"]) == figures["peak_bytes"]
        resident = sum(total["bytes"] for total in figures["resident_by_operator"])
        assert resident == figures["resident_peak_bytes"] >= figures["peak_bytes"]
    assert report["planned_bytes"] == sum(each["planned_bytes"] for each in report["devices"])


@pytest.mark.parametrize("name", PAIRS)
def test_the_repair_finds_the_true_storages(gmm, fixed, data, name):
    with (data / "traces/expected.tsv").open() as file:
        rows = {row.pop("trace"): row for row in csv.DictReader(file, delimiter="\t")}
    assert set(rows) == set(PAIRS)
    expected = {key: int(value) for key, value in rows[name].items()}
    reused, exact = (data / f"traces/{kind}/{name}.json.gz" for kind in ("reused", "exact"))

    report = stats(gmm, reused)
    assert (report["nodes"], report["ids_in_file"]) == (
        expected["nodes"],
        expected["ids_in_reused"],
    )
    assert report["believed_peak_bytes"] == expected["peak_if_ids_are_believed"]
    assert abs(report["peak_bytes"] - expected["true_peak_bytes"]) <= 64
    check_plan(report)

    out = fixed(reused)
    assert without_storage_ids(out.read_bytes()) == without_storage_ids(text_of(reused))
    parts, large = defaultdict(set), defaultdict(set)
    for truth, ours in zip(mentions(nodes_of(exact)), slots_of(out), strict=True):
        parts[truth.slot].add(ours)
        if truth.bytes > 8:
            large[ours].add(truth.slot)
    assert {len(each) for each in parts.values()} == {1}, "a storage is split"
    assert {len(each) for each in large.values()} == {1}, "storages stay merged"

    report = stats(gmm, exact)
    assert report["storages"] == report["ids_in_file"] == expected["true_storages"]
    assert report["peak_bytes"] == expected["true_peak_bytes"]
    assert fixed(exact).read_bytes() == text_of(exact)


@pytest.mark.parametrize("folder", ["odd", "public"])
def test_other_real_traces_are_read_and_repaired_for_good(gmm, fixed, data, folder):
    paths = sorted((data / "traces" / folder).iterdir())
    assert len(paths) >= 3
    for path in paths:
        report, out = stats(gmm, path), fixed(path)
        damaged = path.name.startswith(("bad_name", "truncated"))
        assert len(report["warnings"]) == damaged, path
        ids = {each["id"] for each in nodes_of(out)}
        assert len(ids) >= report["nodes"] and 1 in ids
        assert len(set(slots_of(out))) == report["storages"] > 0
        check_plan(report)
        if damaged:
            continue
        assert without_storage_ids(out.read_bytes()) == without_storage_ids(text_of(path))
        if path.name.startswith("sparse"):
            assert report["storages"] == report["ids_in_file"]
        else:
            labels, peak = repair(nodes_of(path))
            assert same_groups(labels, slots_of(out)) and peak == report["peak_bytes"], path


def test_resnet_is_planned_within_3_percent_of_its_peak(gmm, data):
    report = stats(gmm, data / RESNET)
    gpu = report["devices"][0]
    assert (gpu["device"], gpu["storages"], gpu["peak_bytes"] >> 20) == ("cuda:1", 2126, 2934)
    assert report["peak_bytes"] <= report["planned_bytes"] <= 1.03 * report["peak_bytes"]


@pytest.mark.parametrize("seed", range(12))
def test_random_trees_agree_with_the_reference(gmm, fixed, made, seed):
    rng = random.Random(seed)

    def some():
        picks = range(rng.randrange(3))
        devices = ["cpu", "cuda:0"]
        return [
            tensor(rng.randint(1, 9), [rng.randint(1, 900)], device=rng.choice(devices))
            for _ in picks
        ]

    nodes, stack = [], [1]
    for number in range(2, 300):
        del stack[rng.randint(1, len(stack) + 1) :]
        nodes.append(node(number, some(), some(), stack[-1], schema=rng.choice(["", "f", "f"])))
        stack.append(number)
    rng.shuffle(nodes)
    labels, peak = repair(nodes)
    path = made(*nodes)
    report = stats(gmm, path)
    assert report["peak_bytes"] == peak and report["storages"] > report["ids_in_file"]
    assert same_groups(labels, [storage for storage, _ in slots_of(fixed(path))])
    check_plan(report)


def test_a_second_thread_runs_between_the_steps_of_the_first(gmm, made):
    small, large = tensor(50), tensor(50, [1000])
    threads = [node(2, schema=""), node(4, schema="")]
    forward = [node(3, [], [small], 2, "first"), node(6, [], [large], 2, "second")]
    backward = [node(5, [small], [], 4, "first'"), node(7, [large], [], 4, "second'")]
    plan = stats(gmm, made(*threads, *forward, *backward))["plan"]
    assert [(s["made_by"], s["last_used_by"], s["bytes"]) for s in plan] == [
        ("first", "first'", 16),
        ("second", "second'", 4000),
    ]


def test_what_another_thread_does_meanwhile_is_not_inside_an_operator(gmm, made):
    nodes = [
        node(2, [], [tensor(50)], name="old"),
        node(3, [], [tensor(50)], name="new"),
        node(4, [tensor(50)], name="meanwhile"),
        node(5, parent=3),
    ]
    plan = stats(gmm, made(*nodes))["plan"]
    assert [(s["made_by"], s["last_used_by"]) for s in plan] == [
        ("old", "meanwhile"),
        ("new", "new"),
    ]


@pytest.mark.parametrize(
    ("argument", "sizes"),
    [
        (tensor(5, [1000, 6], [0, 1]), [24]),
        (tensor(5, [3, 3], [6, 2], offset=6), [92]),
        (tensor(5, []), [4]),
        (tensor(5, [2**53 + 1], itemsize=1), [2**53 + 1]),
        (tensor(5, [0, 3]), []),
        (tensor(0), []),
        (tensor(5, device="meta"), []),
        (group(scalar(1), group(tensor(5), tensor(6, []))), [16, 4]),
        (group(tensor(5), group(*map(scalar, [1, 2, 0, 4, 4, "cpu"]), kind="Tuple")), [16]),
        (scalar('[1,2,0,4,4,"cpu"] Tensor(', "String"), []),
    ],
)
def test_a_storage_is_as_large_as_its_tensors_reach(gmm, made, argument, sizes):
    assert [s["bytes"] for s in stats(gmm, made(node(2, [argument])))["plan"]] == sizes


def test_flat_nodes_have_no_strides_and_stats_says_so(gmm, made):
    nodes = [node(2, [], [tensor(5, offset=2)]), node(3, [], [tensor(5)])]
    assert b"strides" not in gmm("trace", "stats", made(*nodes)).stdout
    path = made(*map(flat, nodes), schema="1.0.1")
    assert [s["bytes"] for s in stats(gmm, path)["plan"]] == [24, 16]
    assert b"strides, which this trace lacks" in gmm("trace", "stats", path).stdout


def test_a_sparse_tensors_values_stay_one_storage(gmm, made):
    def storages(returns):
        nodes = [node(i, [tensor(0)], [tensor(9)], schema=f"f() -> {returns}") for i in (2, 3)]
        return stats(gmm, made(*nodes))["storages"]

    assert (storages("Tensor(a)"), storages("Tensor")) == (1, 2)


def test_new_ids_are_exact_and_new_and_reach_empty_views(fixed, made):
    big = 2**63 + 1

    def nodes(second):
        return [
            node(2, [scalar(2**63 - 1)], [tensor(big)]),
            node(3, [], [tensor(second)]),
            node(4, [tensor(second)], [tensor(second, [0])]),
        ]

    assert fixed(made(*nodes(big))).read_bytes() == document(nodes(big + 1))


def test_ids_that_would_wrap_are_refused(gmm, made):
    path = made(*(node(i, [], [tensor(2**64 - 1)]) for i in (2, 3)))
    assert b"line 3, column 1" in gmm("trace", "stats", path, status=1).stderr


def recording(calls):
    for number, (call, inputs, outputs) in enumerate(calls, 2):
        yield node(number, inputs, outputs, name=f"gmm::{call}", schema=f"gmm::{call}(...) -> ...")


def test_gmms_own_traces_keep_their_storages_and_lifetimes(gmm, fixed, made):
    a, b, c = (tensor(2**40 + i, [100 * i], itemsize=1) for i in (1, 2, 3))
    calls = [
        ("alloc", [], [a]),
        ("alloc", [], [b]),
        ("fill", [], [a]),
        ("copy", [a], [b]),
        ("free", [a], []),
        ("alloc", [], [c]),
        ("free", [c], []),
    ]
    path = made(*recording(calls))
    report = stats(gmm, path)
    lives = [(s["bytes"], s["first"], s["last"]) for s in report["plan"]]
    assert lives == [(100, 0, 5), (200, 1, 7), (300, 6, 7)]
    assert (report["peak_bytes"], report["cannot_see"]) == (500, [])
    assert (report["resident_peak_bytes"], report["resident_peak_phase"]) == (500, None)
    assert fixed(path).read_bytes() == path.read_bytes()


def test_adoptions_that_outlast_a_recording_are_live_together(gmm, made):
    report = stats(gmm, made(*recording(("adopt", [], [tensor(i)]) for i in (1, 2, 3))))
    assert (report["peak_bytes"], report["cannot_see"]) == (48, [])


@pytest.mark.parametrize("name", ["gmm::alloc", "gmm::adopt", "gmm::free"])
@pytest.mark.parametrize("schema", ["", "{}(Tensor x) -> ()"])
def test_a_name_alone_does_not_make_a_recording(gmm, made, name, schema):
    steps = [node(i, [], [tensor(9)]) for i in (3, 4)]
    report = stats(gmm, made(node(2, name=name, schema=schema.format(name)), *steps))
    assert report["storages"] == 2 and report["cannot_see"]


def test_stats_shows_each_device_and_names_stay_text(gmm, made):
    name = "\x1b[2J\U0001f600é"
    gpu = [tensor(i, [256 * i], device="cuda:0") for i in range(1, 8)]
    path = made(node(2, [tensor(1)], gpu, name=name))
    path.write_bytes(path.read_bytes().replace("\U0001f600".encode(), rb"\ud83d\ude00"))
    assert stats(gmm, path)["live_at_peak"][0]["made_by"] == name

    text = gmm("trace", "stats", path).stdout.decode()
    rows = [" ".join(line.split()) for line in text.splitlines()]
    table = rows.index("ids in file storages live peak planned peak by the ids device") + 1
    assert rows[table : table + 3] == [
        "1 1 16 B 16 B 16 B cpu",
        "7 7 28.0 KiB 28.0 KiB 28.0 KiB cuda:0",
        "8 8 28.0 KiB 28.0 KiB 28.0 KiB in all",
    ]
    assert "3.0 KiB in 2 more, which --all lists" in rows and "the repair cannot see:" in rows
    assert "\x1b" not in text and "made by \\x1b[2J\U0001f600é" in text
    assert b"1.0 KiB  id" in gmm("trace", "stats", "--all", path).stdout


def test_fix_makes_no_plan(gmm, fixed, made):
    path = made(node(2, [tensor(i, [2**59]) for i in (1, 2, 3)]))
    assert b"no address space is that large" in gmm("trace", "stats", path, status=1).stderr
    assert fixed(path).read_bytes() == path.read_bytes()


def test_a_deep_tree_needs_no_deep_stack(gmm, made):
    path = made(*(node(i, [], [tensor(5)], i - 1) for i in range(2, 50000)))
    assert stats(gmm, path)["storages"] == 1
