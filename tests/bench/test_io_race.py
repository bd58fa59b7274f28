# SPDX-License-Identifier: GPL-2.0
"""The rules by which scripts/bench engines, load and save run their contenders."""

import importlib
import os
import signal

import pytest
from programs import BUILD


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr("gc.freeze", lambda: None)
    return importlib.import_module("io_race")


def test_contenders_alternate_each_in_a_new_process(bench, tmp_path):
    log = tmp_path / "log"

    def note(*words):
        with log.open("a") as file:
            print(*words, os.getpid(), file=file)

    def contender(name):
        def work(turn):
            turn.ready()
            note(name, "checked" if turn.check else "timed")
            return 0.5

        return bench.Contender(name, work, log, before=lambda path: note("prepared"))

    both = [contender("a"), contender("b")]
    bench.race("Race", bench.Model(1, 1024), both, 0)
    events, pids = zip(*(line.rsplit(" ", 1) for line in log.read_text().splitlines()), strict=True)
    later = [f"{name} timed" for name in "baabbaabba"]
    assert events[1::2] == ("a checked", "b checked", *later)
    assert set(events[::2]) == {"prepared"}
    assert len(set(pids) - {str(os.getpid())}) == 2 * bench.LEAST_ROUNDS
    assert [each.median for each in both] == [0.5, 0.5]


def test_a_peer_that_cannot_run_is_listed_with_its_reason(bench, tmp_path, capsys):
    works = {
        "missing": lambda turn: importlib.import_module("no_such_peer"),
        "killed": lambda turn: os.kill(os.getpid(), signal.SIGKILL),
        "program": bench.program(["sh", "-c", "echo the bytes are wrong >&2; exit 1"]),
        "sound": lambda turn: 0.25,
    }
    peers = [bench.Contender(name, work, tmp_path) for name, work in works.items()]
    bench.race("Race", bench.Model(1, 1024), peers, 0)
    rows = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines()[3:])
    assert rows["missing"] == "skipped: ModuleNotFoundError: No module named 'no_such_peer'"
    assert rows["killed"] == "skipped: its process ended: Killed"
    assert rows["program"] == "skipped: RuntimeError: the bytes are wrong"
    assert rows["sound"].startswith("250 ms") and bench.fastest(peers) is peers[-1]


def test_a_failure_of_gmm_ends_the_run(bench, tmp_path):
    ours = bench.Contender("gmm", bench.program(["false"]), tmp_path, required=True)
    with pytest.raises(SystemExit, match="gmm: .*exit status 1"):
        bench.race("Race", bench.Model(1, 1024), [ours], 0)


def test_a_target_whose_peers_all_failed_is_not_met(bench, tmp_path):
    peer = bench.Contender("fio", None, tmp_path, failure="there is no fio")
    ours = bench.Contender("gmm", None, tmp_path, samples=[1] * 6)
    for limit in (bench.fastest([peer]), bench.slowest(ours, peer)):
        ratio = bench.ratio("over fio's", ours, limit, 0.9)
        assert not ratio.met and "not measured" in str(ratio)


def test_a_peer_that_fails_in_a_later_round_is_not_compared(bench, tmp_path):
    peer = bench.Contender("peer", lambda turn: 1 / turn.check, tmp_path)
    ours = bench.Contender("gmm", lambda turn: 0.5, tmp_path)
    bench.race("Race", bench.Model(1, 1024), [ours, peer], 0)
    assert "not measured" in str(bench.ratio("over the peer", ours, peer, 1))


@pytest.mark.parametrize("seconds, rounds", [(0, 6), (9.5, 8), (10, 10), (1000, 60)])
def test_rounds_come_in_pairs_while_the_time_lasts(bench, monkeypatch, seconds, rounds):
    done = []
    monkeypatch.setattr("time.monotonic", lambda: len(done))
    done.extend(bench.rounds(bench.Model(1, 1024), seconds))
    assert done == [*range(rounds)]


def test_options_fix_the_rounds_and_choose_the_tables(bench, monkeypatch):
    monkeypatch.setenv("GMM_BENCH_ROUNDS", "3")
    monkeypatch.setenv("GMM_BENCH_ONLY", "smol.*cold")
    assert [*bench.rounds(bench.Model(1, 1024), 1000)] == [0, 1, 2]
    assert bench.chosen("SmolLM2, rank, cold") and not bench.chosen("2 GiB, rank, cold")


@pytest.mark.parametrize(
    "mode", ["load", "load map", "load direct", "read keep hash", "read map hash"]
)
def test_the_native_loops_notice_a_wrong_byte(bench, tmp_path, mode):
    if not (BUILD / "bench/io").exists():
        pytest.skip('"make tests" builds the benchmarks')
    turn = bench.Turn(bench.Model(3, 300_001), tmp_path / "model", check=True)
    bench.native(BUILD, "save")(turn)
    assert bench.native(BUILD, *mode.split())(turn) > 0
    with turn.path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"oops")
    with pytest.raises(RuntimeError, match="checksum|the bytes are wrong"):
        bench.native(BUILD, *mode.split())(turn)
