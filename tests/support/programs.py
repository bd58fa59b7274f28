# SPDX-License-Identifier: GPL-2.0
"""Runs the built programs as a user would. GMM_BUILD names the build directory.

The conftest.py of a directory imports the fixtures that its tests use.
"""

import os
import subprocess
from pathlib import Path

import pytest

TOP = Path(__file__).resolve().parents[2]
BUILD = TOP / os.environ.get("GMM_BUILD", "build")


def runner(program, device, build=BUILD):
    env = dict(os.environ, GMM_DEVICE=device)
    if device == "cuda":
        env["LD_LIBRARY_PATH"] = str(build / "tests/double")

    def run(*args, status=0, stdout=subprocess.PIPE):
        command = [build / program, *args]
        done = subprocess.run(command, env=env, stdout=stdout, stderr=subprocess.PIPE, timeout=600)
        assert done.returncode == status, done.stderr
        # A sanitizer's report has exit status 1 too.
        assert b"Sanitizer" not in done.stderr and b"runtime error" not in done.stderr
        return done

    return run


@pytest.fixture(params=["host", "cuda"])
def device(request):
    if request.param == "cuda" and not (BUILD / "tests/double/libcuda.so.1").exists():
        pytest.skip("the CUDA double needs the CUDA toolkit")
    return request.param


@pytest.fixture
def gmm():
    return runner("bin/gmm", "host")


@pytest.fixture
def demo(device):
    return runner("examples/demo", device)


@pytest.fixture
def data():
    folder = TOP / os.environ.get("GMM_TEST_DATA", "../shared/data")
    if not folder.is_dir():
        pytest.skip("set GMM_TEST_DATA to the directory of other programs' files")
    return folder
