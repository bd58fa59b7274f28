# SPDX-License-Identifier: GPL-2.0
"""Slow, failing and killed saves, for the tests of the trainers."""

import fcntl
import os
import resource
import signal
import sys
import tempfile
import threading
from contextlib import contextmanager

import torch

import libgmm

_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.symlink"}
_watchers = []
_lock = threading.RLock()


def _audit(event, arguments):
    if _watchers and event in _CHANGES:
        with _lock:
            for watcher in _watchers:
                watcher()


sys.addaudithook(_audit)


@contextmanager
def at_every_change(look):
    """Yields what `look` returns before each rename or removal: what a kill would leave."""
    seen = []
    _watchers.append(lambda: seen.append(look()))
    try:
        yield seen
    finally:
        _watchers.pop()


@contextmanager
def saves_held():
    """Holds back every asynchronous save, behind one whose directory is locked."""
    with tempfile.TemporaryDirectory() as directory:
        descriptor = os.open(directory, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        first = libgmm.save_async(None, directory)
        try:
            yield lambda: fcntl.flock(descriptor, fcntl.LOCK_UN)
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)
            first.result()


@contextmanager
def file_size_limit():
    """Yields a function after which no file can grow beyond the given size."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def run_until_killed(function):
    if not (pid := os.fork()):
        try:
            function()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)
