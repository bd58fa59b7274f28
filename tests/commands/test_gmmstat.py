# SPDX-License-Identifier: GPL-2.0
"""gmmstat on counter pages that this process makes from the manual's description."""

import ctypes
import fcntl
import json
import mmap
import os
import re
import resource
import select
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from programs import BUILD, TOP, runner

GMMSTAT = BUILD / "bin/gmmstat"
MANUAL = (TOP / "Documentation/monitoring.rst").read_text()
KEYS = {key: int(word) for word, key in re.findall(r"^(\d+) +``(\w+)``", MANUAL, re.M)}
OWN = f"--pid={os.getpid()}"
gmmstat = runner("bin/gmmstat", "host")


def page(*lanes, device=b"host", words=32, **fields):
    header = {
        "magic": b"gmmcount",
        "version": 1,
        "header_size": 64,
        "nr_lanes": len(lanes),
        "lane_size": 8 * words,
        "pid": os.getpid(),
        "pid_ns": os.stat("/proc/self/ns/pid").st_ino,
    } | fields
    body = [0] * (words * len(lanes))
    for i, lane in enumerate(lanes):
        for key, value in lane.items():
            body[i * words + KEYS[key]] = value % 2**64
    return struct.pack(f"=8s4I2Q24s{len(body)}Q", *header.values(), device, *body)


@pytest.fixture
def keep():
    """Keeps a descriptor open until the test ends."""
    fds = []
    yield lambda fd: fds.append(fd) or fd
    for fd in fds:
        os.close(fd)


@pytest.fixture
def publish(keep):
    def publish(content, seals=fcntl.F_SEAL_SHRINK, size=None):
        fd = keep(os.memfd_create("gmm-counters", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC))
        os.write(fd, content)
        os.ftruncate(fd, size or len(content))
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
        return fd

    return publish


def sample(*args):
    return json.loads(gmmstat("--json", *args).stdout)


def own():
    return sample(OWN)["processes"][0]


def listed():
    return [process["pid"] for process in sample()["processes"]]


def test_each_word_of_a_page_is_the_documented_metric(publish):
    values = {key: 1000 - word for key, word in KEYS.items()}
    publish(page({key: value + 7 for key, value in values.items()}, dict.fromkeys(KEYS, -7)))
    assert own()["devices"] == [{"device": "host"} | values]
    metrics = gmmstat(OWN, "--prometheus").stdout.decode()
    for key, value in values.items():
        assert re.search(rf'^gmm_{key}(_total)?{{.*,device="host"}} {value}$', metrics, re.M)


def test_the_manual_names_every_key(publish):
    publish(page({}))
    whole = sample(OWN, "0.01", "1")
    assert [key for key in [*whole, *whole["processes"][0]] if f"``{key}``" not in MANUAL] == []


def test_devices_add_up_and_a_duplicate_descriptor_does_not(publish, keep):
    keep(os.dup(publish(page({"loaded_bytes": 1}, device=b"cuda:0"))))
    publish(page({"loaded_bytes": 10}, device=b"cuda:1"))
    publish(page({"loaded_bytes": 100}, device=b"cuda:1"))
    process = own()
    assert process["loaded_bytes"] == 111
    assert {d["device"]: d["loaded_bytes"] for d in process["devices"]} == {
        "cuda:0": 1,
        "cuda:1": 110,
    }


def test_two_copies_of_the_library_have_a_series_each(publish):
    """Their sum would fall when one ends, which Prometheus takes for a reset."""
    pages = {os.fstat(publish(page({"loaded_bytes": n}))).st_ino: n for n in (10, 100)}
    metrics = gmmstat(OWN, "--prometheus").stdout.decode()
    series = re.findall(r'^gmm_loaded_bytes_total{.*,page="(\d+)",.*} (\d+)$', metrics, re.M)
    assert {int(inode): int(value) for inode, value in series} == pages


@pytest.mark.parametrize("words", [1, 100])
def test_older_and_newer_pages_are_read(publish, words):
    publish(page({"host_reserved_bytes": 1}, {"host_reserved_bytes": 2}, words=words))
    assert (own()["host_reserved_bytes"], own()["host_used_bytes"]) == (3, 0)


@pytest.mark.parametrize(
    "fields",
    [
        {"magic": b"nonsense"},
        {"version": 2},
        {"header_size": 8},
        {"header_size": 2**32 - 8},
        {"nr_lanes": 2},
        {"nr_lanes": 2**29, "lane_size": 8},
        {"nr_lanes": 2**32 - 1, "lane_size": 0},
        {"lane_size": 9},
        {"device": b""},
        {"device": b"a" * 24},
        {"device": b'"\n\xff'},
        {"size": 10},
        {"size": 2**40},
    ],
    ids=str,
)
def test_a_damaged_page_is_counted_and_left_out(publish, fields):
    fields = dict(fields)
    size = fields.pop("size", None)
    publish(page({"saved_bytes": 1}, **fields), size=size)
    assert b"damaged" in gmmstat(OWN, status=1).stderr
    publish(page({"saved_bytes": 2}))
    assert sample(OWN)["bad_pages"] == 1
    assert own()["saved_bytes"] == 2


def test_a_page_that_could_shrink_is_not_mapped(publish):
    publish(page({}), seals=fcntl.F_SEAL_GROW)
    assert os.getpid() not in listed()


def test_a_fifo_of_the_same_name_is_not_opened(tmp_path):
    """To its link's reader, a detached mount's root is /."""
    script = """
        mount -t tmpfs tmpfs "$1" && cd "$1" && mkfifo memfd:gmm-counters || exit 4
        exec 3<>memfd:gmm-counters 4<memfd:gmm-counters 3>&-
        rm memfd:gmm-counters && cd / && umount -l "$1" && readlink /proc/$$/fd/4
        timeout 60 "$2" --pid $$ 2>&1; echo $?
    """
    command = ["unshare", "-rm", "sh", "-c", script, "sh", tmp_path, GMMSTAT]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"needs a mount namespace: {done.stderr.strip()}")
    link, message, status = done.stdout.splitlines()
    assert (link, status) == ("/memfd:gmm-counters (deleted)", "1")
    assert "does not use gmm" in message


@pytest.mark.parametrize("fields", [{"pid": 2**40}, {"pid_ns": 1}], ids=str)
def test_a_page_of_another_process_is_not_reported(publish, fields):
    publish(page({}, **fields))
    assert os.getpid() not in listed()


def test_a_child_with_the_descriptor_is_not_reported(publish):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[publish(page({}))]) as child:
        pids = listed()
        assert os.getpid() in pids and child.pid not in pids


def test_a_page_is_found_after_many_descriptors(publish, keep):
    for _ in range(min(600, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 100)):
        keep(os.dup(0))
    with mmap.mmap(publish(page({"saved_bytes": 5})), 0):
        assert own()["saved_bytes"] == 5


@pytest.fixture
def awkward_name():
    prctl, before = ctypes.CDLL(None).prctl, Path("/proc/self/comm").read_bytes()[:-1]
    prctl(15, b'"\\\n\x1b[2J\xff\xc3\xa9\x01\x01\x01\x01')
    yield '"\\\\x0a\\x1b[2J\\xff\xe9' + "\\x01" * 4
    prctl(15, before)


def test_extreme_values_and_names_stay_text_in_80_columns(publish, awkward_name):
    for device in b"cuda:0", b"cuda:1", b"cuda:2":
        publish(page(dict.fromkeys(KEYS, 2**63 - 1) | {"saved_bytes": -5}, device=device))
    process = own()
    assert process["name"] == awkward_name
    assert (process["loaded_bytes"], process["saved_bytes"]) == (2**63 - 1, 0)
    for args in [], [OWN], [OWN, "0.01", "1"], ["--help"]:
        lines = gmmstat(*args).stdout.decode().split("\n")
        assert all(line.isprintable() and len(line) <= 80 for line in lines), lines
    quoted = json.dumps(awkward_name, ensure_ascii=False)
    assert f",name={quoted}," in gmmstat(OWN, "--prometheus").stdout.decode()


@pytest.mark.parametrize(
    ("value", "text"),
    [(999, "999"), (1000, "1.0K"), (10200, "10K"), (1023999, "1.0M"), (3 << 29, "1.5G")],
)
def test_sizes_take_four_columns(publish, value, text):
    publish(page({"host_reserved_bytes": value}))
    assert f" 0/{text} " in gmmstat(OWN).stdout.decode()


def test_rates_are_the_growth_of_each_source(publish):
    fd = publish(page({"graph_launches": 10**6}))
    ending = publish(page({"graph_launches": 10**9}, device=b"cuda:0"))
    with subprocess.Popen([GMMSTAT, OWN, "--json", "0.2"], stdout=subprocess.PIPE) as run:
        samples = [json.loads(run.stdout.readline())]
        os.pwrite(fd, struct.pack("=Q", 10**6 + 5000), 64 + 8 * KEYS["graph_launches"])
        os.dup2(0, ending)
        while samples[-1]["total"]["graph_launches"] != 10**6 + 5000:
            samples.append(json.loads(run.stdout.readline()))
        run.stdout.close()
        assert run.wait(60) == 0
    assert samples[0]["total"]["rates"]["graph_launches"] == 0
    launches = sum(
        now["total"]["rates"]["graph_launches"] * (now["time"] - before["time"])
        for before, now in zip(samples, samples[1:], strict=False)
    )
    assert launches == pytest.approx(5000, rel=0.2)


def test_a_second_page_for_a_device_causes_no_spike(publish):
    """As when a second copy of the library opens a context, and closes it."""
    publish(page({"graph_launches": 10**9}))
    with subprocess.Popen([GMMSTAT, OWN, "--json", "0.05"], stdout=subprocess.PIPE) as run:
        totals = (json.loads(line)["total"] for line in run.stdout)
        seen = [next(totals)]
        second = publish(page({"host_reserved_bytes": 1}))
        while not seen[-1]["host_reserved_bytes"]:
            seen.append(next(totals))
        os.dup2(0, second)
        while seen[-1]["host_reserved_bytes"]:
            seen.append(next(totals))
        run.stdout.close()
    assert {total["rates"]["graph_launches"] for total in seen} == {0}


def test_rates_say_once_that_a_page_is_left_out(publish):
    publish(page({}, version=2))
    assert gmmstat("0.01", "3").stderr.count(b"left out as damaged") == 1


def test_the_heading_does_not_wait_for_the_first_interval():
    with subprocess.Popen([GMMSTAT, "3600"], stdout=subprocess.PIPE) as run:
        ready, _, _ = select.select([run.stdout], [], [], 30)
        run.kill()
        assert ready and b"PROCS" in run.stdout.read()


def test_count_is_the_number_of_samples():
    assert len(gmmstat("0.01", "3").stdout.splitlines()) == 2 + 3
    assert len(gmmstat("--json", "0.01", "3").stdout.splitlines()) == 3


def test_a_full_disk_is_a_failure():
    with open("/dev/full", "wb") as full:
        assert b"No space" in gmmstat("--prometheus", stdout=full, status=1).stderr


@pytest.mark.parametrize(
    "args",
    ["--frobnicate", "--pid 12x", "--pid -1", "stray", "0", "nan", "1 0", "1 1.5", "1 2 3"]
    + [
        "--events 1",
        "--prometheus 1",
        "--prometheus --json",
        "--prometheus --events",
        "--js",
        "--pi 1",
    ],
)
def test_bad_usage(args):
    assert b"Usage:" in gmmstat(*args.split(), status=2).stderr


def test_a_missing_process_is_distinguished_from_one_without_gmm():
    assert b"does not use gmm" in gmmstat(OWN, status=1).stderr
    for args in [], ["1"], ["--events"]:
        assert b"no process" in gmmstat("--pid", str(2**31 - 1), *args, status=1).stderr


@pytest.mark.parametrize("args", [[], ["0.01", "1"], ["--events"]], ids=str)
def test_a_thread_is_not_taken_for_its_process(publish, args):
    publish(page({}))
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        said = gmmstat("--pid", str(thread.native_id), *args, status=1).stderr
    finally:
        done.set()
    assert f"is a thread of process {os.getpid()}".encode() in said


def test_a_process_is_listed_after_its_first_thread_has_ended():
    script = """if True:
        import ctypes, fcntl, os, sys, threading
        fd = os.memfd_create("gmm-counters", os.MFD_ALLOW_SEALING)
        os.write(fd, os.read(0, 4096))
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        ctypes.CDLL(None).prctl(15, b"worker")
        threading.Thread(target=lambda: os._exit(len(os.read(0, 1)))).start()
        ctypes.CDLL(None).prctl(15, b"leader")
        ctypes.CDLL(None).pthread_exit(None)
    """
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as child:
        os.write(child.stdin.fileno(), page({"saved_bytes": 5}, pid=child.pid))
        while "zombie" not in Path(f"/proc/{child.pid}/status").read_text():
            time.sleep(0.01)
        assert child.pid in listed()
        [process] = sample(f"--pid={child.pid}")["processes"]
    assert (process["name"], process["saved_bytes"], process["vm_pin_bytes"]) == ("leader", 5, 0)


def complete(*words, word=None):
    script = """
        . "$1"; word=$2; shift 2; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        "$(complete -p gmmstat | cut -d' ' -f3)" "$1" "$word" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}"
    """
    file = TOP / "tools/gmmstat/completion.bash"
    word = words[-1] if word is None else word
    command = ["bash", "-c", script, "bash", file, word, GMMSTAT, *words]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def test_help_completion_and_man_page_have_the_same_options():
    options = set(re.findall(r"--[a-z]+", gmmstat("--help").stdout.decode()))
    manual = (TOP / "Documentation/man/gmmstat.rst").read_text()
    assert set(complete("")) == options == set(re.findall(r"--[a-z]+", manual))
    assert complete("--json", "--pr") == ["--prometheus"]


def test_completion_offers_the_processes_that_use_gmm(publish):
    pid = str(os.getpid())
    assert pid not in complete("--pid", "")
    publish(page({}))
    assert pid in complete("-p", "")
    assert pid in complete("--pid", "=", word="")
    assert pid in complete("--pid", "=", pid[:1])
