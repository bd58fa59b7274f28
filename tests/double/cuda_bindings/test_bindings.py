# SPDX-License-Identifier: GPL-2.0
"""NVIDIA's cuda-bindings drives the double, with its own idea of names, versions and layouts."""

import functools
import os
import re
import subprocess
import sys

import pytest
from programs import TOP

# Not GMM_BUILD: Python cannot load a library that was built with ASan.
DOUBLE = TOP / "build/tests/double/libcuda.so.1"
IMAGE = TOP / "build/obj/tests/conformance/conformance_kernels.fatbin"
CLIENT = TOP / "tests/double/cuda_bindings/bindings_client.py"
SCENARIOS = re.findall(r"^def scenario_(\w+)", CLIENT.read_text(), re.M)

pytestmark = [
    pytest.mark.skipif(not os.environ.get("GMM_TEST_ALL"), reason="scripts/test --all runs it"),
    pytest.mark.skipif(not DOUBLE.exists(), reason="the CUDA double needs the CUDA toolkit"),
]


@functools.cache
def run(scenario):
    """In a process of its own, since the double aborts on misuse."""
    env = os.environ | {
        "LD_LIBRARY_PATH": str(DOUBLE.parent),
        "CUDA_DOUBLE": "devices=2,peer_access",
    }
    command = [sys.executable, "-B", CLIENT, scenario, IMAGE]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(scenario):
    assert run(scenario).returncode == 0, run(scenario).stderr


def test_every_entry_point_is_reached():
    from cuda.bindings import driver

    listing = subprocess.check_output(["nm", "-D", "--defined-only", DOUBLE], text=True)
    symbols = re.findall(r" T (cu[A-Z]\w+)", listing)
    # The bindings keep a suffix only where they offer two versions of a call.
    names = {name if hasattr(driver, name) else name.partition("_")[0] for name in symbols}
    names ^= {"cuGraphInstantiateWithFlags", "cuGraphInstantiate"}  # as cuda.h renames it
    assert names == {name for scenario in SCENARIOS for name in run(scenario).stdout.split()}
