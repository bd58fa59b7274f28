# SPDX-License-Identifier: GPL-2.0
"""Tests of the libgmm package, from the tree, under a Python that has PyTorch:

    $(transformers_env)/bin/python -m pytest tests/python_package

The cases that are marked "cuda" need a GPU, or scripts/on-double.
GMM_BUILD names the build directory. Child processes inherit the package and the library.
"""

import ctypes
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

TOP = Path(__file__).resolve().parents[2]
BUILD = TOP / os.environ.get("GMM_BUILD", "build")

os.environ["GMM_LIBRARY"] = str(BUILD / "lib/libgmm.so")
os.environ["PYTHONPATH"] = str(TOP / "libgmm/python")
sys.path.insert(0, os.environ["PYTHONPATH"])


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU and a PyTorch that is built for CUDA")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def double_settings():
    """The words of CUDA_DOUBLE, or None if the driver is not the test double."""
    if hasattr(ctypes.CDLL("libcuda.so.1"), "cuda_double_stats"):
        return os.environ.get("CUDA_DOUBLE", "").split(",")
    return None


@pytest.fixture
def double():
    """Returns the environment for a child that has more settings of the double."""
    if (settings := double_settings()) is None:
        pytest.skip("needs the test double; see scripts/on-double")
    return lambda *more: {"CUDA_DOUBLE": ",".join([*settings, *more])}


@pytest.fixture
def recorder():
    """The environment for a child that saves imported graphs."""
    return {"LD_PRELOAD": str(BUILD / "lib/libgmm_record.so")}


@pytest.fixture
def fixed_addresses():
    if "no_fixed_address" in (double_settings() or ()):
        pytest.skip("this driver cannot reserve an arena at a fixed address")


@pytest.fixture
def second_gpu():
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return torch.device("cuda:1")


@pytest.fixture(autouse=True)
def private_shared_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GMM_SHARED_DIR", str(tmp_path / "shared-cache"))


@pytest.fixture
def python(tmp_path):
    """Runs a script in a new interpreter, in tmp_path, and returns the finished process."""

    def run(script, *args, status=0, **env):
        command = [sys.executable, "-c", textwrap.dedent(script), *map(str, args)]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture
def data():
    directory = TOP / os.environ.get("GMM_TEST_DATA", "../shared/data")
    if not directory.is_dir():
        pytest.skip("set GMM_TEST_DATA to the directory of other programs' files")
    return directory
