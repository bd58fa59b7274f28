# SPDX-License-Identifier: GPL-2.0
"""Ranks that share the reading. Three gloo ranks run group_ranks.py, which checks the tensors."""

import json
import os
import random
import subprocess
import sys

import group_ranks
import pytest
import torch
from group_ranks import DIMS, RANKS
from libgmm._checkpoint import Entry
from libgmm._dtypes import DType
from libgmm._loading import Part
from libgmm.torch import save_file
from libgmm.torch._group_plan import Source, plan_rounds
from libgmm.torch.distributed import load_slices
from samples import assert_same, damage

import libgmm


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, model = tmp_path_factory.mktemp("group"), group_ranks.model()

    def save(name, tensors=model, **options):
        save_file(tensors, directory / name, keep_views=True, durable=False, **options)

    save("good")
    save("shards", shard_size="8MB")
    save("damaged")
    damage(directory / "damaged", -3_000_000)
    save("plain", checksums=False)
    save("negated", model | {"columns": -model["columns"]}, checksums=False)
    model["columns"][0, 0] += 1
    save("edited")
    return directory


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def reports(directory, request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU and a PyTorch that is built for CUDA")
    (directory / "store").unlink(missing_ok=True)
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    jobs = [
        subprocess.Popen(
            [sys.executable, group_ranks.__file__, str(rank), directory, request.param], env=env
        )
        for rank in range(RANKS)
    ]
    try:
        assert [job.wait(400) for job in jobs] == [0] * RANKS
    finally:
        for job in jobs:
            job.kill()
    return [json.loads((directory / f"report{rank}").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("case", ["whole", "stream", "shards", "load_slices", "cast", "pair"])
def test_each_byte_is_read_once_for_the_group(directory, reports, case):
    size = (directory / "good").stat().st_size
    read = [report[case] for report in reports if case in report]
    assert 0.99 * size < sum(read) < 1.02 * size
    assert min(read) > 0.4 * size / len(read)


def test_rows_that_no_rank_wants_are_not_read(reports):
    assert 1 << 20 <= sum(report["some"] for report in reports) < 1.1 * (1 << 20)


def test_without_a_group_a_rank_loads_alone(reports):
    assert ["alone" in report for report in reports] == [True, False, False]


@pytest.mark.parametrize(
    "case, words",
    [
        ("damaged", ["FormatError", "checksum"]),
        ("damaged slices", ["FormatError", "checksum"]),
        ("missing", ["NotFoundError", "missing"]),
        ("other checksums", ["ranks 0 and 2", "different checkpoints", "edited"]),
        ("other data", ["different checkpoints", "negated"]),
        ("names", ["different names"]),
        ("dtypes", ["different dtypes"]),
        ("budgets", ["different budgets"]),
        ("dims", ["different dims"]),
        ("bad index", ["IndexError", "'few'"]),
        ("bad device", ["abacus"]),
        ("callback", ["ZeroDivisionError"]),
    ],
)
def test_a_failure_raises_on_every_rank(reports, case, words):
    for report in reports:
        assert all(word in report[case] for word in words), report[case]


def test_a_rank_that_stops_early_hangs_none(reports):
    for report in reports[:2]:
        assert "rank 2 of the group failed: it stopped" in report["one abandons"]
    assert {report["all abandon"] for report in reports} == {"no error"}


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_has_every_row_once_in_bounded_shares(seed):
    pick, limit = random.Random(seed), 4 << 20
    ranks, sources = pick.choice([1, 2, 3, 8]), []
    for name in range(30):
        shape = pick.choice([0, 1, 5, 300, 4099]), pick.choice([1, 576, 50257, 4096])
        shape = (2, 3 << 20) if pick.random() < 0.1 else shape
        entry = Entry(name, DType.BF16, shape, 2 * shape[0] * shape[1], True, name, 0, None, True)
        sources.append(Source(entry, pick.choice([DType.BF16, DType.F32]), [[Part(name)]] * ranks))
    rows, begun, completed = dict.fromkeys(sources, 0), [], []
    for round in plan_rounds(sources, ranks, limit):
        pieces = [piece for share in round.shares for piece in share]
        if round.broadcaster is None:
            assert all(sum(piece.nbytes for piece in share) <= limit for share in round.shares)
        else:
            assert [piece.stop - piece.start for piece in pieces] == [1]
        begun += round.begins
        for piece in sorted(pieces, key=lambda piece: piece.start):
            assert piece.source in begun and piece.source not in completed
            assert piece.start == rows[piece.source]
            rows[piece.source] = piece.stop
        completed += round.completes
    assert completed == sources and all(rows[each] == each.rows for each in sources)


@pytest.mark.parametrize("rank", range(RANKS))
def test_a_rank_and_a_size_need_no_process_group(directory, device, rank):
    got = load_slices(directory / "good", DIMS, device, rank=rank, world_size=RANKS)
    assert_same(got, group_ranks.sliced(group_ranks.model(), rank))


@pytest.mark.parametrize(
    "arguments, kind, message",
    [
        ({}, ValueError, "not initialised"),
        ({"rank": 0}, ValueError, "together"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank is 2"),
        ({"rank": 0, "world_size": 2, "dims": {"typo": 0}}, libgmm.Error, "'typo'"),
        ({"rank": 0, "world_size": 2, "dims": {"few": 2}}, ValueError, "no dimension 2"),
    ],
)
def test_bad_arguments_of_load_slices(directory, arguments, kind, message):
    with pytest.raises(kind, match=message):
        load_slices(directory / "good", **{"dims": DIMS} | arguments)
