# SPDX-License-Identifier: GPL-2.0
"""libgmm/examples/cublas. On the double, tests/double/cublas stands in for its engine."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from cublas_example import cublas, whole_run
from programs import BUILD
from safetensors.numpy import load_file, save_file


def outputs(path):
    head, *values = path.read_text().splitlines()
    assert len(values) == 2 * 41 * 256
    return head.split()[0] == "1", values


def test_a_new_process_loads_the_graphs_and_is_timed():
    folder, said = whole_run()
    assert "give the same 20992 outputs" in said
    capture, load = map(float, re.findall(r"([\d.]+) ms", said))
    ratio, verdict = re.search(r"ratio ([\d.]+), target 0.1: (\w+)", said).groups()
    assert float(ratio) == pytest.approx(load / capture, abs=0.01)
    assert verdict == ("met" if float(ratio) <= 0.1 else "MISSED")
    assert outputs(folder / "load.txt") == (True, outputs(folder / "save.txt")[1])
    assert (folder / "graphs.gmm").stat().st_size < (
        folder / "model.safetensors"
    ).stat().st_size / 4


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(whole_run()[0], tmp_path / "copy")


@pytest.mark.parametrize(
    "setting, reason",
    [
        ("no_fixed_address", "its arena"),
        ("model=Another", "another GPU model"),
        ("driver=12080", "another driver"),
    ],
)
def test_a_refused_load_captures_instead(copy, setting, reason):
    said = cublas(copy, "load", CUDA_DOUBLE=setting).stderr
    assert reason in said and "capturing instead" in said
    assert outputs(copy / "load.txt") == (False, outputs(copy / "save.txt")[1])


def test_other_weights_fail_the_files_test(copy):
    weights = load_file(copy / "model.safetensors")
    save_file(weights | {"layers.5.bias": np.zeros(256, "f4")}, copy / "model.safetensors")
    assert 'output "y" differs' in cublas(copy, "load", status=1).stderr


def test_a_save_needs_the_recorder(copy):
    before = (copy / "graphs.gmm").read_bytes()
    assert "libgmm_record.so" in cublas(copy, "save", status=1).stderr
    assert (copy / "graphs.gmm").read_bytes() == before


def test_a_comparison_does_not_pass_on_a_fallback(tmp_path):
    done = cublas(tmp_path, status=1, CUDA_DOUBLE="no_fixed_address")
    assert "were not loaded" in done.stderr and "ratio" not in done.stdout


def test_the_real_one_is_linked_and_explains_itself():
    if not (BUILD / "examples/cublas").exists():
        pytest.skip("it needs nvcc and cuBLAS")
    done = subprocess.run([BUILD / "examples/cublas", "a", "b"], capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.startswith("Usage: cublas FOLDER")
