# SPDX-License-Identifier: MIT
"""Saves a PyTorch model's CUDA graphs, loads them in a new process, and times that.

Generates a model in FOLDER, runs each step in a process of its own, and compares them:

  save     capture graphs and save them; needs LD_PRELOAD=$(python -m libgmm.recorder)
  capture  only capture them, with PyTorch alone
  load     load them, or capture them if the file is incompatible
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from libgmm.torch import cudagraphs, load_file, save_file

import libgmm
from libgmm import recorder

WIDTH, LAYERS, BATCHES, ROUNDS = 256, 12, (1, 8, 32), 2
TARGET = 0.1
# The CPU adds in another order.
TOLERANCE = 1e-3
SKIPPED = 4

Tensors = dict[str, torch.Tensor]
# For each batch size, what runs one step.
Steps = dict[int, Callable[[torch.Tensor], torch.Tensor]]


def noise(seed: int, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_weights() -> Tensors:
    weights = {}
    for i in range(LAYERS):
        weights[f"layers.{i}.up"] = noise(3 * i, 4 * WIDTH, WIDTH) / WIDTH**0.5
        weights[f"layers.{i}.bias"] = noise(3 * i + 1, 4 * WIDTH)
        weights[f"layers.{i}.down"] = noise(3 * i + 2, WIDTH, 4 * WIDTH) / WIDTH
    return weights


def first_state(device: str) -> torch.Tensor:
    return torch.full((max(BATCHES), WIDTH), 0.25, device=device)


def model(weights: Tensors, state: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """A transformer's feed-forward blocks. Each row of a step carries over into the next."""
    functional = torch.nn.functional
    for i in range(LAYERS):
        up, bias, down = (weights[f"layers.{i}.{part}"] for part in ("up", "bias", "down"))
        wide = functional.linear(functional.layer_norm(x, (WIDTH,)), up, bias)
        x = x + functional.linear(functional.gelu(wide), down)
    rows = state[: len(x)]
    y = x + rows
    rows.copy_(y / 2)
    return y


def run_round(steps: Steps, number: int) -> Tensors:
    return {
        f"round{number}.batch{batch}": steps[batch](noise(1000 * batch + number, batch, WIDTH))
        for batch in BATCHES
    }


def expected_outputs(weights: Tensors) -> Tensors:
    state = first_state("cpu")
    steps: Steps = dict.fromkeys(BATCHES, lambda x: model(weights, state, x))
    return {name: y for n in range(ROUNDS) for name, y in run_round(steps, n).items()}


def step_of(
    launch: Callable[[], object], x: torch.Tensor, y: torch.Tensor
) -> Callable[[torch.Tensor], torch.Tensor]:
    def step(given: torch.Tensor) -> torch.Tensor:
        x.copy_(given)
        launch()
        # The graphs share a pool, so the next launch of any of them may overwrite it.
        return y.to("cpu", copy=True)

    return step


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    x: torch.Tensor
    y: torch.Tensor


def state_and_inputs() -> tuple[torch.Tensor, list[torch.Tensor]]:
    return first_state("cuda"), [noise(batch, batch, WIDTH).to("cuda") for batch in BATCHES]


def warm_up(weights: Tensors, inputs: list[torch.Tensor], stream: torch.cuda.Stream) -> None:
    """cuBLAS gets a workspace for `stream` from the pool in use."""
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for x in inputs:
            model(weights, first_state("cuda"), x)
    torch.cuda.synchronize()


def capture_one(
    weights: Tensors,
    state: torch.Tensor,
    x: torch.Tensor,
    stream: torch.cuda.Stream,
    pool: Any,
    keep_graph: bool = False,
) -> Captured:
    graph = torch.cuda.CUDAGraph(keep_graph=keep_graph)
    with torch.cuda.graph(graph, pool=pool, stream=stream):
        y = model(weights, state, x)
    return Captured(graph, x, y)


def start_by_capture(directory: Path) -> tuple[Steps, object]:
    """Like the other start functions, also returns the tensors that its graphs need alive."""
    weights, stream = load_file(directory / "model.safetensors", "cuda"), torch.cuda.Stream()
    state, inputs = state_and_inputs()
    warm_up(weights, inputs, stream)
    pool = torch.cuda.graph_pool_handle()
    captures = [capture_one(weights, state, x, stream, pool) for x in inputs]
    return {len(x): step_of(graph.replay, x, y) for graph, x, y in captures}, (weights, state)


def start_and_save(directory: Path) -> tuple[Steps, object]:
    arena, stream = cudagraphs.Arena(), torch.cuda.Stream()
    weights = arena.load_file(directory / "model.safetensors")
    with torch.cuda.use_mem_pool(arena.static):
        state, inputs = state_and_inputs()
    # This model's warm-up leaves nothing that a graph reads, so the file need not keep it.
    with torch.cuda.use_mem_pool(arena.workspace):
        warm_up(weights, inputs, stream)

    graphs, steps = {}, {}
    for given in inputs:
        captured, x, y = capture_one(
            weights, state, given, stream, arena.workspace.id, keep_graph=True
        )
        graph = graphs[f"batch{len(x)}"] = cudagraphs.import_graph(
            captured,
            inputs={"x": x},
            outputs={"y": y},
            weights=weights,
            state={"state": state},
            arena=arena,
        )
        steps[len(x)] = step_of(graph.launch, x, y)
    cudagraphs.save(graphs, directory / "graphs.gmm")
    return steps, (weights, state)


def start_by_load(directory: Path) -> tuple[Steps, object]:
    graphs, steps = cudagraphs.load(directory / "graphs.gmm", directory / "model.safetensors"), {}
    for batch in BATCHES:
        graph = graphs[f"batch{batch}"]
        x = graph.slot("x")
        graph.bind({"x": x})
        steps[batch] = step_of(graph.launch, x, graph.slot("y"))
    return steps, None


STARTS = {"save": start_and_save, "capture": start_by_capture, "load": start_by_load}


def run_step(directory: Path, step: str) -> None:
    torch.cuda.synchronize()
    libgmm.default_context("cuda")
    begin, how = time.perf_counter(), step
    try:
        steps, _needs = STARTS[step](directory)
    except (cudagraphs.AddressError, cudagraphs.DeviceError) as refusal:
        if step != "load":
            raise
        print(f"{refusal}\ncapturing instead", file=sys.stderr)
        (steps, _needs), how = start_by_capture(directory), "capture"
    outputs = run_round(steps, 0)
    seconds = time.perf_counter() - begin
    for number in range(1, ROUNDS):
        outputs |= run_round(steps, number)
    save_file(outputs, directory / f"{step}.safetensors", {"how": how, "seconds": str(seconds)})


def spawn_step(directory: Path, step: str) -> None:
    env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    if step == "save":
        env["LD_PRELOAD"] = str(recorder.path())
    if subprocess.run([sys.executable, __file__, "--", directory, step], env=env).returncode:
        sys.exit(f"step {step!r} has failed")


def compare(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    weights = make_weights()
    save_file(weights, directory / "model.safetensors")
    expected, outputs, seconds = expected_outputs(weights), {}, {}

    # The first also brings the libraries into the page cache, for both of the others.
    for step in STARTS:
        spawn_step(directory, step)
        outputs[step] = load_file(directory / f"{step}.safetensors")
        with libgmm.safe_open(directory / f"{step}.safetensors", "pt") as file:
            notes = file.metadata() or {}
        if notes["how"] != step:
            sys.exit("the graphs were not loaded, so there is nothing to compare")
        seconds[step] = float(notes["seconds"])
        for name, y in expected.items():
            if not torch.allclose(outputs[step][name], y, rtol=0, atol=TOLERANCE):
                sys.exit(f"step {step!r}: {name} is not what the CPU gets")
    if not all(torch.equal(y, outputs["load"][name]) for name, y in outputs["save"].items()):
        sys.exit("the loaded graphs and the saved ones give different outputs")

    ratio = seconds["load"] / seconds["capture"]
    print("The loaded graphs give the same outputs as the saved ones.")
    print("From an open device, with the weights, until each graph has run once:")
    print(f"  warm-up and capture {seconds['capture'] * 1e3:9.1f} ms")
    print(f"  load and test       {seconds['load'] * 1e3:9.1f} ms")
    print(f"  ratio {ratio:.3f}, target {TARGET}: {'met' if ratio <= TARGET else 'MISSED'}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path, metavar="FOLDER")
    parser.add_argument("step", nargs="?", choices=STARTS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        print(f"PyTorch {torch.__version__} cannot use CUDA", file=sys.stderr)
        return SKIPPED
    # An environment may turn TF32 on, whose rounding can exceed the tolerance.
    torch.set_float32_matmul_precision("highest")
    try:
        if args.step:
            run_step(args.directory, args.step)
        else:
            compare(args.directory)
    except OSError as failure:
        sys.exit(str(failure))
    return 0


if __name__ == "__main__":
    sys.exit(main())
