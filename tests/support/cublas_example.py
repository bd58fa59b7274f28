# SPDX-License-Identifier: GPL-2.0
"""Runs libgmm/examples/cublas on the double, with tests/double/cublas as its engine."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from programs import BUILD

PROGRAM = BUILD / "tests/double/cublas/cublas"


def cublas(*args, status=0, **env):
    if not PROGRAM.exists():
        pytest.skip("the CUDA double needs the CUDA toolkit")
    env = os.environ | {"ASAN_OPTIONS": "verify_asan_link_order=0"} | env
    done = subprocess.run([PROGRAM, *args], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == status and "Sanitizer" not in done.stderr, done.stderr
    return done


@functools.cache
def _run_once():
    folder = tempfile.TemporaryDirectory(prefix="a folder ")
    return folder, cublas(folder.name).stdout


def whole_run():
    """Returns the directory of one run, which is only to be read, and the run's output."""
    folder, said = _run_once()
    return Path(folder.name), said
