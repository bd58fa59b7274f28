# SPDX-License-Identifier: GPL-2.0
"""Asynchronous saves that fail, and whose error is never retrieved."""

import os
import threading
from concurrent.futures import wait

import numpy as np
import pytest
from libgmm.numpy import save_file, save_file_async

from libgmm import _saving

ONES = {"a": np.ones(4)}


@pytest.mark.parametrize("save", [save_file, save_file_async])
def test_an_unobserved_failure_fails_the_next_save_once(tmp_path, save):
    failing = save_file_async(ONES, tmp_path / "nowhere/a")
    wait([failing])
    with pytest.raises(FileNotFoundError, match="earlier asynchronous save failed.*nowhere/a"):
        save(ONES, tmp_path / "b")
    assert not os.listdir(tmp_path)
    save_file(ONES, tmp_path / "b")
    assert isinstance(failing.exception(), FileNotFoundError)

    assert save_file_async(ONES, tmp_path / "nowhere/a").exception()
    save_file(ONES, tmp_path / "b")


def test_a_blocking_save_reports_the_one_that_it_waits_for(tmp_path):
    for _ in range(20):
        save_file_async(ONES, tmp_path / "nowhere/a")
        with pytest.raises(FileNotFoundError, match="earlier"):
            save_file(ONES, tmp_path / "nowhere/a")
        save_file(ONES, tmp_path / "b", durable=False)


def test_a_failure_that_the_library_reports_first_is_raised_once(tmp_path, monkeypatch):
    """The package recognises this case by the library's message, so the two must agree."""
    recognised, complete = threading.Event(), _saving.AsyncSave._complete

    def complete_late(*args):
        recognised.wait(10)
        complete(*args)

    def wait_for(saves):
        if saves:
            recognised.set()
        wait(saves)

    monkeypatch.setattr(_saving.AsyncSave, "_complete", complete_late)
    monkeypatch.setattr(_saving, "wait", wait_for)
    save_file_async(ONES, tmp_path / "nowhere/a")
    with pytest.raises(FileNotFoundError, match="nowhere/a"):
        save_file(ONES, tmp_path)
    assert recognised.is_set()
    save_file(ONES, tmp_path)


FAIL = "libgmm.save_async(1, 'nowhere/a')"
IN_CHILD = """
child = multiprocessing.get_context("fork").Process(target=lambda: {})
child.start(), child.join(), sys.exit(child.exitcode)
"""

# The save's thread presses Ctrl-C while the interpreter waits for it, and finishes only later.
INTERRUPTED = f"""
import signal, threading, time
wait = libgmm._saving._wait
def wait_late(*args):
    while threading.main_thread().is_alive():
        time.sleep(0.01)
    time.sleep(0.2)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(0.5)
    wait(*args)
signal.signal(signal.SIGINT, signal.default_int_handler)
libgmm._saving._wait = wait_late
{FAIL}
"""


@pytest.mark.parametrize(
    "code, status",
    [
        (FAIL, 1),
        (f"{FAIL}; sys.exit(3)", 3),
        (f"{FAIL}.exception()", 0),
        (f"atexit.register(lambda: {FAIL})", 1),
        (IN_CHILD.format(FAIL), 1),
        (IN_CHILD.format(f"{FAIL}.exception()"), 0),
        (INTERRUPTED, 1),
    ],
    ids=["unobserved", "own status", "observed", "at exit", "child", "observed in child", "Ctrl-C"],
)
def test_the_exit_status(python, tmp_path, code, status):
    start = "import atexit, multiprocessing, sys, libgmm\nlog = open('log', 'w')\nlog.write('x')\n"
    done = python(start + code, status=status)
    assert done.stderr.count("a save failed and was never waited for") == bool(status)
    assert (tmp_path / "log").read_text() == "x"
