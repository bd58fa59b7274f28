# SPDX-License-Identifier: GPL-2.0
"""gmm watch as a wrapper of any command. tests/watch has the cases that involve stale pages."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path
from subprocess import PIPE

import pytest
from programs import TOP, runner

# A sanitized shim cannot be preloaded into a program that is not.
BUILD = TOP / "build"
CLIENT = BUILD / "tests/watch/linked"
WATCH = [BUILD / "bin/gmm", "watch"]
ENV = dict(os.environ, LD_LIBRARY_PATH=str(BUILD / "tests/double"))
gmm = runner("bin/gmm", "cuda", BUILD)
gmmstat = runner("bin/gmmstat", "host")
pytestmark = pytest.mark.skipif(not CLIENT.exists(), reason="needs the CUDA toolkit")


def test_the_commands_streams_arguments_and_status_are_its_own():
    script = 'cat; printf "%s|" "$@"; echo err >&2; exit 7'
    command = [*WATCH, "sh", "-c", script, "sh", "--json", "--help", "a b", ""]
    done = subprocess.run(command, input=b"in ", capture_output=True)
    assert (done.returncode, done.stdout) == (7, b"in --json|--help|a b||")
    assert done.stderr.startswith(b"err\ngmm watch: no process was seen to pin")


def test_the_command_inherits_no_descriptor_or_blocked_signal():
    command = ["sh", "-c", "ls /proc/$$/fd; grep SigBlk /proc/self/status"]
    assert gmm("watch", "--", *command).stdout == subprocess.check_output(command)


def test_the_users_preload_is_kept(monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", "libm.so.6")
    maps = subprocess.check_output([*WATCH, "cat", "/proc/self/maps"])
    assert b"/libm.so" in maps and b"/libgmm_watch.so" in maps


def test_a_signal_is_passed_on_and_ends_both():
    with subprocess.Popen(
        [*WATCH, CLIENT, "hold"], stdin=PIPE, stdout=PIPE, stderr=PIPE, env=ENV
    ) as run:
        assert run.stdout.readline()
        run.terminate()
        assert run.wait(60) == -signal.SIGTERM
        assert b"1.0 MiB in 1 range" in run.stderr.read()


@pytest.mark.parametrize(("command", "status"), [("no-such-program", 127), ("/", 126)])
def test_a_command_that_cannot_run(command, status):
    assert f"cannot run {command}: " in gmm("watch", command, status=status).stderr.decode()


def test_a_report_file_leaves_the_output_alone(tmp_path):
    done = gmm("watch", "--json", "--report", tmp_path / "r", "sh", "-c", f"echo hi; {CLIENT} leak")
    assert (done.stdout, done.stderr) == (b"hi\n", b"")
    assert json.loads((tmp_path / "r").read_text())["peak_pinned_bytes"] == 2 << 20


def test_the_command_does_not_run_if_the_report_cannot_be_written(tmp_path):
    done = gmm("watch", "--report", tmp_path / "no/r", "touch", tmp_path / "ran", status=1)
    assert b"cannot create" in done.stderr and not (tmp_path / "ran").exists()


def test_a_programs_name_stays_text(tmp_path):
    program = tmp_path / os.fsdecode(b"a\x1b[2J\n\xff")
    subprocess.run(["strip", "-o", program, CLIENT], check=True)
    text = gmm("watch", program, "leak").stderr
    assert rb" in a\x1b[2J\x0a\xff+0x" in text and b"\x1b" not in text
    assert json.loads(gmm("watch", "--json", program, "leak").stdout)["pins"] == 2


def test_an_installation_whose_path_has_a_space(tmp_path):
    for name in "bin/gmm", "lib/libgmm.so.1", "lib/libgmm_watch.so":
        (tmp_path / "a b" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(BUILD / name, tmp_path / "a b" / name)
    moved = runner(tmp_path / "a b/bin/gmm", "cuda", BUILD)
    assert json.loads(moved("watch", "--json", CLIENT, "leak").stdout)["pins"] == 2


def test_gmmstat_names_the_owner_of_cudas_pins():
    with subprocess.Popen([*WATCH, CLIENT, "hold"], stdin=PIPE, stdout=PIPE, env=ENV) as run:
        pid = int(run.stdout.readline())
        sample = json.loads(gmmstat("--json").stdout)
        table = gmmstat(f"--pid={pid}").stdout.decode()
        metrics = gmmstat(f"--pid={pid}", "--prometheus").stdout.decode().splitlines()
        status = Path(f"/proc/{pid}/status").read_text()
    # The double's pin shows in VmPin, unless this machine refuses it io_uring's buffers.
    vm_pin = {"0": "0", "1024": "1.0M"}[status.partition("VmPin:")[2].split()[0]]
    [owner] = [each for each in sample["other_pins"] if each["pid"] == pid]
    assert (owner["name"], owner["cuda_pinned_bytes"]) == ("linked", 1 << 20)
    assert table.splitlines()[-1].split() == [str(pid), str(os.getuid()), "1.0M", vm_pin, "linked"]
    assert [m.split()[-1] for m in metrics if m.startswith("gmm_cuda_pinned_bytes")] == ["1048576"]
