# SPDX-License-Identifier: GPL-2.0
"""What libgmm/examples/torch_graphs.py does without a GPU: its model, fallback and comparison."""

import importlib.util

import pytest
import torch
from conftest import TOP
from libgmm.torch import cudagraphs, load_file
from torch.utils._python_dispatch import TorchDispatchMode

PATH = TOP / "libgmm/examples/torch_graphs.py"


@pytest.fixture
def example(monkeypatch):
    """With every step in this process, and every start on the CPU."""
    spec = importlib.util.spec_from_file_location("torch_graphs", PATH)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(module.libgmm, "default_context", lambda device: None)
    module.spawn_step, module.start_by_capture = module.run_step, start_on_cpu(module)
    module.STARTS = dict.fromkeys(module.STARTS, module.start_by_capture)
    return module


def start_on_cpu(example, error=0.0):
    def start(folder):
        weights, state = load_file(folder / "model.safetensors"), example.first_state("cpu")

        def step(batch):
            x, y = torch.empty(2, batch, example.WIDTH)
            return example.step_of(lambda: y.copy_(example.model(weights, state, x) + error), x, y)

        return {batch: step(batch) for batch in example.BATCHES}, None

    return start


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


def test_the_model_gives_no_elementwise_kernel_strides(example):
    """PyTorch leaves most of such a kernel's arguments unset, which could stop the save."""
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if torch.Tag.pointwise in func.tags or func is torch.ops.aten.copy_.default:
                seen.append({(a.shape, a.is_contiguous()) for a in args if torch.is_tensor(a)})
            return func(*args, **kwargs or {})

    weights, state, x = example.make_weights(), example.first_state("cpu"), torch.ones(8, 256)
    with Watch():
        example.model(weights, state, x)
    assert {frozenset(each) for each in seen} == {
        frozenset({((8, width), True)}) for width in (256, 1024)
    }


@pytest.mark.parametrize(
    "load, verdict", [(1, "0.050, target 0.1: met"), (3, "0.150, target 0.1: MISSED")]
)
def test_the_true_ratio_is_printed(example, tmp_path, capsys, load, verdict):
    example.time = type("Clock", (), {"perf_counter": iter([0, 99, 0, 20, 0, load]).__next__})
    example.compare(tmp_path / "new")
    assert capsys.readouterr().out.endswith(f"ratio {verdict}\n")


@pytest.mark.parametrize("error, cause", [(1e-5, "other outputs than"), (0.1, "what the CPU gets")])
def test_a_difference_fails(example, tmp_path, error, cause):
    example.STARTS["load"] = start_on_cpu(example, error)
    with pytest.raises(SystemExit, match=cause):
        example.compare(tmp_path)


@pytest.mark.parametrize("refusal", [cudagraphs.AddressError, cudagraphs.DeviceError])
def test_a_refused_load_captures_instead_and_is_no_pass(example, tmp_path, capsys, refusal):
    def refuse(folder):
        raise refusal(1, "the reason")

    example.STARTS["load"] = refuse
    with pytest.raises(SystemExit, match="were not loaded"):
        example.compare(tmp_path)
    assert capsys.readouterr().err == "the reason\ncapturing instead\n"
    assert len(load_file(tmp_path / "load.safetensors")) == 6


def test_without_a_gpu_it_says_so_and_does_not_pass(python):
    script = f"import runpy; runpy.run_path({str(PATH)!r}, run_name='__main__')"
    assert "cannot use CUDA" in python(script, "folder", status=4, CUDA_VISIBLE_DEVICES="").stderr
