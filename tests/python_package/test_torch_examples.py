# SPDX-License-Identifier: GPL-2.0
"""The PyTorch examples in libgmm/examples."""

import importlib.util
import re
import subprocess
import sys

import pytest
import torch
from conftest import TOP
from libgmm.torch import load_file, save_file

GRAPHS, DECODE, SWITCH = (
    TOP / f"libgmm/examples/{name}.py" for name in ("torch_graphs", "decode", "switch")
)


def run(*command, status=0):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture
def example():
    spec = importlib.util.spec_from_file_location("torch_graphs", GRAPHS)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_the_model_is_pytorchs_own_blocks_and_carries_its_state(example):
    weights, width = example.make_weights(), example.WIDTH
    state, x = example.first_state("cpu"), example.noise(0, 8, width)
    first, second = (example.model(weights, state, x) for _ in range(2))
    up, down = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width, bias=False)
    block = torch.nn.Sequential(torch.nn.LayerNorm(width), up, torch.nn.GELU(), down)
    for i in range(example.LAYERS):
        parts = (weights[f"layers.{i}.{part}"] for part in ("up", "bias", "down"))
        up.weight.data, up.bias.data, down.weight.data = parts
        x = x + block(x)
    torch.testing.assert_close(first, x + 0.25)
    torch.testing.assert_close(second, x + first / 2)


def with_results(example, directory, error=0.0, how="load", seconds=1):
    """Lets compare() judge made-up results of the step "load"."""

    def write_results(directory, step):
        outputs = example.expected_outputs(load_file(directory / "model.safetensors"))
        notes = {"how": step, "seconds": "20"}
        if step == "load":
            outputs = {name: y + error for name, y in outputs.items()}
            notes = {"how": how, "seconds": str(seconds)}
        save_file(outputs, directory / f"{step}.safetensors", notes)

    example.spawn_step = write_results
    example.compare(directory)


@pytest.mark.parametrize(
    "seconds, verdict", [(1, "0.050, target 0.1: met"), (3, "0.150, target 0.1: MISSED")]
)
def test_the_true_ratio_is_printed(example, tmp_path, capsys, seconds, verdict):
    with_results(example, tmp_path, seconds=seconds)
    assert capsys.readouterr().out.endswith(f"ratio {verdict}\n")


@pytest.mark.parametrize(
    "results, cause",
    [
        ({"error": 1e-5}, "give different outputs"),
        ({"error": 0.1}, "what the CPU gets"),
        ({"how": "capture"}, "were not loaded"),
    ],
)
def test_a_difference_fails(example, tmp_path, results, cause):
    with pytest.raises(SystemExit, match=cause):
        with_results(example, tmp_path, **results)


@pytest.mark.parametrize("path", [GRAPHS, DECODE, SWITCH], ids=lambda path: path.stem)
def test_without_a_gpu_it_says_so_and_does_not_pass(python, path):
    script = f"""
        import runpy, sys
        sys.path.insert(0, {str(path.parent)!r})
        runpy.run_path({str(path)!r}, run_name='__main__')
    """
    no_gpu = {"CUDA_VISIBLE_DEVICES": "", "CUDA_DOUBLE": "devices=0"}
    assert "cannot use CUDA" in python(script, "directory", status=4, **no_gpu).stderr


@pytest.mark.cuda
@pytest.mark.usefixtures("fixed_addresses", "double")  # gpu-check runs it for itself
def test_saved_graphs_are_loaded_or_else_captured_again(tmp_path, monkeypatch):
    assert "give the same outputs" in run(GRAPHS, tmp_path).stdout
    monkeypatch.setenv("CUDA_DOUBLE", "model=Another")
    assert run(GRAPHS, tmp_path, "load").stderr.endswith("capturing instead\n")


def check_decode(output):
    eager, loaded = re.findall(r"^(?:Eager|Loaded in a new process): (.*)", output, re.M)
    assert eager == loaded and len(set(eager.split()[6:])) > 2
    freed = re.search(r"Freed (\S+)\. ", output)[1]
    assert f'refused: cannot launch the graph: binding "{freed}" is dead' in output
    return eager


@pytest.mark.cuda
@pytest.mark.usefixtures("fixed_addresses", "double")
def test_a_decode_step_made_from_a_config(tmp_path):
    check_decode(run(DECODE, tmp_path, "--model", "random").stdout)
