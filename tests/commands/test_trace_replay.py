# SPDX-License-Identifier: GPL-2.0
"""gmm trace replay."""

import json
import subprocess

import pytest
from lifetimes import write_trace
from programs import TOP, runner

MIB = 1 << 20


def replay(device, path, *args, status=0):
    return runner("bin/gmm", device)("trace", "replay", path, *args, status=status)


def test_each_device_has_a_pool_that_reuses_what_is_freed(device, tmp_path):
    storages = [(2 * i, 2 * i + 1, 40 * MIB - 3, "cuda:0") for i in range(4)]
    storages += [(0, 9, 6 * MIB, "cuda:1"), (1, 5, 6 * MIB, "cuda:1"), (0, 9, 1, "cpu")]
    path = write_trace(tmp_path / "t.json", storages)
    report = json.loads(replay(device, path, "--json").stdout)

    keys = ("storages", "peak_bytes", "peak_reserved_bytes")
    assert {row["device"]: [row[key] for key in keys] for row in report["devices"]} == {
        "cuda:0": [4, 40 * MIB - 3, 40 * MIB],
        "cuda:1": [2, 12 * MIB, 12 * MIB],
        "cpu": [1, 1, 2 * MIB],
    }
    assert [report[key] for key in keys] == [7, 52 * MIB - 2, 54 * MIB]
    assert report["fragmentation"] == pytest.approx(1 - 52 / 54, abs=1e-6)
    assert report["stamped_bytes"] == sum(size for _, _, size, _ in storages)
    assert 0 < report["pool_seconds"] < report["seconds"]
    assert report["device"].startswith(device)
    assert b"storage, not its operators" in replay(device, path).stdout

    quick = json.loads(replay(device, path, "--no-verify", "--json").stdout)
    assert [quick[key] for key in keys] == [report[key] for key in keys]
    assert quick["stamped_bytes"] == 0
    assert b"overlaps were not looked for" in replay(device, path, "--no-verify").stdout


def test_an_overlap_is_caught(device, tmp_path, monkeypatch):
    path = write_trace(tmp_path / "t.json", [(0, 3, 40 * MIB, "cuda:0"), (1, 2, 256, "cuda:0")])
    source, shim = TOP / "tests/commands/overlapping_pool.c", tmp_path / "shim.so"
    flags = ["-shared", "-fPIC", f"-I{TOP}/libgmm/include"]
    subprocess.run(["cc", *flags, "-o", shim, source, "-ldl"], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(shim))
    monkeypatch.setenv("ASAN_OPTIONS", "verify_asan_link_order=0")
    done = replay(device, path, status=1)
    assert f"overlap: 1 has the stamp of 2 at byte {20 * MIB}".encode() in done.stderr
    assert not done.stdout


def test_what_cannot_be_replayed_is_an_error(tmp_path):
    path = write_trace(tmp_path / "t.json", [(0, 1, 1 << 50, "cpu")])
    assert b"storage 1, at moment 0: cannot allocate" in replay("host", path, status=1).stderr
    assert b"tpu" in replay("host", path, "--device=tpu", status=2).stderr


def test_a_trace_without_storage(tmp_path):
    report = json.loads(replay("host", write_trace(tmp_path / "t.json", []), "--json").stdout)
    assert (report["storages"], report["fragmentation"], report["devices"]) == (0, 0, [])


def test_the_pool_reserves_within_a_twentieth_of_resnets_peak(device, data):
    path = data / "traces/public/et_resnet_2gpu.json.gz"
    report = json.loads(replay(device, path, "--no-verify", "--json").stdout)
    assert report["peak_bytes"] >> 20 == 2934
    assert report["peak_bytes"] <= report["peak_reserved_bytes"] <= 1.05 * report["peak_bytes"]
