# SPDX-License-Identifier: GPL-2.0
"""gmm cache and gmm load --cache. tests/lib/shared_test.c has the cache's own rules."""

import fcntl
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import reference
from programs import BUILD, runner


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GMM_SHARED_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("GMM_SHARED_BUDGET", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    return reference.write_zeroes(tmp_path / "model.safetensors", 1 << 20)


def ask(gmm, *args):
    return json.loads(gmm(*args, "--json").stdout)


def test_add_ls_prune_rm(gmm, model, cache):
    assert ask(gmm, "cache", "ls") == {"entries": [], "bytes": 0}
    added = ask(gmm, "cache", "add", model)
    assert added == {"added": True, "tensors": 1, "bytes": next(cache.iterdir()).stat().st_size}
    assert b"already cached" in gmm("cache", "add", model.parent).stdout
    cast = ask(gmm, "cache", "add", model, "--dtype", "bf16")["bytes"]
    assert added["bytes"] - cast == 3 << 18

    listed = ask(gmm, "cache", "ls")
    assert listed["bytes"] == added["bytes"] + cast
    assert listed["entries"][1] == {
        "source": str(model.resolve()),
        "dtype": "BF16",
        "tensors": 1,
        "bytes": cast,
        "last_used": pytest.approx(time.time(), abs=60),
        "attached": False,
        "stale": False,
    }
    assert ask(gmm, "cache", "prune")["entries"] == []
    assert ask(gmm, "cache", "prune", "--budget", "1M")["entries"] == listed["entries"][:1]

    model.touch()
    assert b" stale " in gmm("cache", "ls").stdout
    assert b"evicted 1 entry" in gmm("cache", "rm", model).stdout
    assert b"no entry" in gmm("cache", "rm", model, status=1).stderr
    assert not os.listdir(cache)


def test_load_says_what_the_cache_did(model, device):
    gmm = runner("bin/gmm", device)
    done = gmm("load", model, "--cache", "--budget", "1K", "--json")
    assert json.loads(done.stdout)["cache"] == "bypassed"
    assert json.loads(done.stdout)["reason"].encode() in done.stderr
    assert b"the budget is 1000" in done.stderr
    assert [ask(gmm, "load", model, "--cache")["cache"] for _ in "12"] == ["added", "hit"]


def test_add_fails_where_a_load_would_go_on(gmm, model, tmp_path):
    assert b"the budget" in gmm("cache", "add", model, "--budget=1K", status=1).stderr
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o755)
    done = gmm("cache", "add", model, "--folder", tmp_path / "open", status=1)
    assert b"open to others" in done.stderr


def test_a_source_of_any_name_stays_text(gmm, model):
    gmm("cache", "add", model.rename(model.parent / os.fsdecode(b"\x1b[2J\xff")))
    assert b"/\\x1b[2J\\xff\n" in gmm("cache", "ls").stdout
    assert ask(gmm, "cache", "rm", "--all")["entries"][0]["source"].endswith("/\\x1b[2J\\xff")


def test_files_from_other_writers(gmm, data, cache):
    """A tensor's bytes are in the entry unchanged."""
    folder = data / "safetensors"
    for path in [*folder.glob("*.safetensors"), folder / "sharded"]:
        files = path.glob("*.safetensors") if path.is_dir() else [path]
        want = [tensor[2] for file in files for tensor in reference.read(file).values()]
        assert ask(gmm, "cache", "add", path)["tensors"] == len(want)
        (entry,) = cache.iterdir()
        held = entry.read_bytes()
        assert all(tensor in held for tensor in want)
        gmm("cache", "rm", path)


def test_an_interruption_leaves_no_temporary_file(tmp_path, cache):
    source = reference.write_zeroes(tmp_path / "a", 8 << 30)
    command = [BUILD / "bin/gmm", "cache", "add", source, "--dtype=f8_e4m3", "--budget=2G"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as child:
        while child.poll() is None and not list(cache.glob("*.draft")):
            time.sleep(0.002)
        child.terminate()
        assert b"cancelled" in child.stderr.read()
    assert child.returncode == -signal.SIGTERM
    assert not os.listdir(cache)


@pytest.mark.parametrize("verb", ["cache add", "convert"])
def test_a_wait_for_a_lock_ends_on_sigterm(model, cache, verb):
    cache.mkdir(0o700)
    holder = os.open(cache, os.O_RDONLY)
    fcntl.flock(holder, fcntl.LOCK_EX)
    command = [BUILD / "bin/gmm", *verb.split(), model, *[cache] * (verb == "convert")]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as child:
        while child.poll() is None and not (has_open(child, cache) and is_asleep(child)):
            time.sleep(0.01)
        child.terminate()
        assert b"cancelled" in child.stderr.read()
    os.close(holder)
    assert child.returncode == -signal.SIGTERM and not os.listdir(cache)


def has_open(child, path):
    return any(os.path.realpath(fd) == str(path) for fd in Path(f"/proc/{child.pid}/fd").iterdir())


def is_asleep(child):
    """Three times in a row, since a command also sleeps briefly for its own threads."""
    stat = Path(f"/proc/{child.pid}/stat")
    return all(time.sleep(0.1) or stat.read_text().rpartition(")")[2][1] == "S" for _ in range(3))


def test_a_wait_that_cannot_be_cancelled_ends_on_sigterm(model, cache):
    """Its message goes to a full pipe that nobody reads."""
    cache.mkdir(0o755)
    cache.chmod(0o755)
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    with subprocess.Popen([BUILD / "bin/gmm", "cache", "add", model], stderr=writer) as child:
        try:
            while not is_asleep(child):
                pass
            child.terminate()
            assert child.wait(60) == -signal.SIGTERM
        finally:
            child.kill()
    os.close(reader)
    os.close(writer)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_add_holds_a_device_entry_until_it_is_stopped(gmm, model, device, ending):
    command = [BUILD / "bin/gmm", "cache", "add", "--device", device, model, "--json"]
    env = os.environ | {"LD_LIBRARY_PATH": str(BUILD / "tests/double")}
    gmmstat = runner("bin/gmmstat", "host")
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.read(1) == b"{"
            (entry,) = ask(gmm, "cache", "ls")["entries"]
            assert entry["holders"] == [holder.pid] and entry["device"].startswith("GPU-")
            assert (
                f"{entry['device']}, held by {holder.pid}\n" in gmm("cache", "ls").stdout.decode()
            )
            (seen,) = (e for e in ask(gmmstat)["shared_entries"] if e["source"] == entry["source"])
            assert (seen["device"], seen["bytes"]) == (entry["device"], entry["bytes"])
            assert [each["pid"] for each in seen["attached"]] == [holder.pid]
        finally:
            holder.send_signal(ending)
    assert holder.returncode == (0 if ending == signal.SIGTERM else -ending)
    assert entry["source"] not in [e["source"] for e in ask(gmmstat)["shared_entries"]]
    assert ask(gmm, "cache", "ls")["entries"] == []
