# SPDX-License-Identifier: GPL-2.0
"""The rules by which scripts/bench load and save run their contenders."""

import importlib
import os
import signal

import pytest
from programs import TOP


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(TOP / "tools/bench")
    monkeypatch.setattr("gc.freeze", lambda: None)
    return importlib.import_module("io_race")


def test_contenders_take_turns_each_in_a_new_process(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(bench.Model, "rehearsal", False)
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
    bench.race("Race", bench.Model(1, 1024), both)
    events, pids = zip(*(line.rsplit(" ", 1) for line in log.read_text().splitlines()), strict=True)
    later = ("a timed", "b timed") * (bench.MOST_ROUNDS - 1)
    assert events[1::2] == ("a checked", "b checked", *later)
    assert set(events[::2]) == {"prepared"}
    assert len(set(pids) - {str(os.getpid())}) == 2 * bench.MOST_ROUNDS
    assert [each.median for each in both] == [0.5, 0.5]


def test_a_peer_that_cannot_run_is_listed_with_its_reason(bench, tmp_path, capsys):
    works = {
        "missing": lambda turn: importlib.import_module("no_such_peer"),
        "killed": lambda turn: os.kill(os.getpid(), signal.SIGKILL),
        "program": bench.program(["sh", "-c", "echo the bytes are wrong >&2; exit 1"]),
        "sound": lambda turn: 0.25,
    }
    peers = [bench.Contender(name, work, tmp_path) for name, work in works.items()]
    bench.race("Race", bench.Model(1, 1024), peers)
    rows = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines()[2:])
    assert rows["missing"] == "skipped: ModuleNotFoundError: No module named 'no_such_peer'"
    assert rows["killed"] == "skipped: its process ended: Killed"
    assert rows["program"] == "skipped: RuntimeError: the bytes are wrong"
    assert rows["sound"].startswith("250.0 ms") and bench.fastest(peers) == 0.25


def test_a_failure_of_gmm_ends_the_run(bench, tmp_path):
    ours = bench.Contender("gmm", bench.program(["false"]), tmp_path, required=True)
    with pytest.raises(SystemExit, match="gmm: .*exit status 1"):
        bench.race("Race", bench.Model(1, 1024), [ours])


def test_a_target_whose_peers_all_failed_is_not_met(bench, tmp_path):
    peer = bench.Contender("fio", None, tmp_path, failure="there is no fio")
    ratio = importlib.import_module("report").Ratio("over fio's", bench.fastest([peer]) / 1, 0.9)
    assert not ratio.met and "not measured" in str(ratio)
