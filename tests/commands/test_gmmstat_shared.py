# SPDX-License-Identifier: GPL-2.0
"""gmmstat on the shared cache. To /proc, a process that maps an entry has it attached."""

import json
import mmap
import os
import struct
import subprocess
import sys

import pytest
import reference
from programs import runner

HOLD = """import mmap, sys
file = open(sys.argv[1]); held = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
print(flush=True); sys.stdin.read()"""


def gmmstat(*args):
    return runner("bin/gmmstat", "host")(*args).stdout.decode()


@pytest.fixture
def model(tmp_path):
    return reference.write(tmp_path / 'm\x1b".safetensors', {"w": ("F32", [4096], bytes(16384))})


@pytest.fixture
def entry(tmp_path, model, monkeypatch):
    monkeypatch.setenv("GMM_SHARED_DIR", str(tmp_path / "cache"))
    runner("bin/gmm", "host")("cache", "add", model, "--dtype=f16")
    [path] = (tmp_path / "cache").iterdir()
    return path


def attach(entry):
    with entry.open() as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


def listed(entry, *args):
    entries = json.loads(gmmstat("--json", *args))["shared_entries"]
    return [each for each in entries if each["path"] == str(entry)]


def test_an_entry_is_listed_without_counting_as_a_use(entry, model):
    os.utime(entry, (1, 1))
    assert listed(entry) == [
        {
            "bytes": entry.stat().st_size,
            "evicted": False,
            "uid": os.getuid(),
            "path": str(entry),
            "source": str(model).replace("\x1b", r"\x1b"),
            "dtype": "F16",
            "device": None,
            "attached": [],
        }
    ]
    assert entry.stat().st_atime == 1


def test_each_attached_process_is_named_once_wherever_the_cache_is(entry, monkeypatch):
    monkeypatch.delenv("GMM_SHARED_DIR")
    assert listed(entry) == []
    command = [sys.executable, "-c", HOLD, entry]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with attach(entry), attach(entry):
            [found] = listed(entry)
            table, metrics = gmmstat(), gmmstat("--prometheus")
        assert len(listed(entry, f"--pid={other.pid}")) == 1
    assert [each["pid"] for each in found["attached"]] == sorted([os.getpid(), other.pid])
    assert f"attached by {other.pid}, python" in table and "\x1b" not in table + metrics
    assert max(map(len, table.splitlines())) <= 80
    values = [line.split()[-1] for line in metrics.splitlines() if str(entry) in line]
    assert values == [str(entry.stat().st_size), "2"]


def test_an_evicted_entry_is_listed_while_it_holds_memory(entry):
    size = entry.stat().st_size
    with attach(entry):
        entry.unlink()
        [found] = listed(entry)
        assert "(evicted)" in gmmstat()
    assert (found["evicted"], found["bytes"], len(found["attached"])) == (True, size, 1)
    assert listed(entry) == []


@pytest.mark.parametrize("offset", [0, 16, 24, 40, 48])
@pytest.mark.parametrize("value", [2**64 - 1, 2**61, 10**6])
def test_a_damaged_entry_has_no_source(entry, offset, value):
    entry.chmod(0o600)
    with entry.open("r+b") as file:
        os.pwrite(file.fileno(), struct.pack("=Q", value), offset)
    assert [each["source"] for each in listed(entry)] == [None]


def test_a_fifo_with_an_entrys_name_is_not_opened(entry):
    entry.unlink()
    os.mkfifo(entry)
    assert listed(entry) == []
