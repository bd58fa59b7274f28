# SPDX-License-Identifier: MIT
"""Serves two transformers models in turn on a GPU that has room for one, and shares weights.

Each model has an arena, and a decode step that is captured once. One sleeps while the other serves.
Then this process keeps the first model's weights on the GPU, while a worker attaches to them, is
killed and starts again. FOLDER is only for models that are made from a config.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import decode
import torch
from libgmm.torch import cudagraphs, load_file, memory

import libgmm

MIB = 1 << 20
MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
ROUNDS = 3


class Engine:
    def __init__(self, name: str, source: Path) -> None:
        self.name, self.arena = name, cudagraphs.Arena()
        self.model, self.weights = decode.load_weights(source, self.arena)
        captured, self.token, self.logits, self.cache = decode.capture_step(self.model, self.arena)
        self.graph = cudagraphs.import_graph(
            captured,
            inputs={"token": self.token},
            outputs={"logits": self.logits},
            weights=self.weights,
            arena=self.arena,
        )

    def generate(self) -> list[int]:
        self.cache.reset()
        return decode.generate(self.graph.launch, self.token, self.logits)


def show_refusals(awake: Engine, asleep: Engine) -> None:
    try:
        asleep.graph.launch()
        sys.exit("a sleeping graph was launched")
    except libgmm.StaleError as refusal:
        print(f"{asleep.name} cannot run: {refusal}")
    try:
        asleep.arena.wake()
        sys.exit("both models are awake, beyond the limit")
    except MemoryError as refusal:
        print(f"It does not fit beside {awake.name}: {refusal}")


def serve_in_turn(names: list[str], sources: list[Path]) -> None:
    engines, expected, sizes = [], [], []
    for name, source in zip(names, sources, strict=True):
        engines.append(engine := Engine(name, source))
        expected.append(engine.generate())
        sizes.append(engine.arena.info.mapped)
        engine.arena.sleep()
        print(f"{name} takes {sizes[-1] // MIB} MiB, and generates", *expected[-1])
    memory.set_limit(max(sizes))

    for turn in range(2 * ROUNDS):
        engine = engines[turn % 2]
        engine.arena.wake()
        if engine.generate() != expected[turn % 2]:
            sys.exit(f"the tokens of {engine.name} have changed")
        if not turn:
            show_refusals(*engines)
        engine.arena.sleep()
        print(f"{engine.name}: the same tokens; its sleep copied {engine.arena.info.copied} bytes")
    memory.set_limit(0)


def bytes_read() -> int:
    """By this process so far, from any file."""
    return int(Path("/proc/self/io").read_text().split()[1])


def work(source: Path) -> None:
    """Reports its tokens, and stays until it is killed or its parent has gone."""
    torch.cuda.synchronize()
    before = bytes_read()
    weights = load_file(source, "cuda", shared="device")
    read = bytes_read() - before
    tokens = decode.generate_eagerly(decode.build_model(source, weights).to("cuda"))
    print(json.dumps({"read": read, "tokens": tokens}), flush=True)
    sys.stdin.read()


def restart_a_worker(source: Path) -> None:
    weights = load_file(source, "cuda", shared="device")
    expected = decode.generate_eagerly(decode.build_model(source, weights).to("cuda"))
    size = sum(weight.nbytes for weight in weights.values())
    command = [sys.executable, __file__, "--worker", "--", str(source)]
    for start in ("started", "restarted"):
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
            line = worker.stdout.readline() if worker.stdout else b""
            worker.kill()
        if not line or (report := json.loads(line))["tokens"] != expected:
            sys.exit("the worker has failed, or generates other tokens")
        print(f"A worker {start}, read {report['read']} bytes for {size} of weights, was killed")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path, metavar="FOLDER")
    parser.add_argument("--models", nargs=2, default=MODELS, help="as decode.py's --model")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        print(f"PyTorch {torch.__version__} cannot use CUDA", file=sys.stderr)
        return decode.SKIPPED
    torch.set_float32_matmul_precision("highest")
    torch.set_grad_enabled(False)
    try:
        if args.worker:
            work(args.directory)
            return 0
        sources = [
            decode.fetch_model(name, args.directory / str(seed), seed)
            for seed, name in enumerate(args.models)
        ]
        serve_in_turn(args.models, sources)
        restart_a_worker(sources[0])
    except OSError as failure:
        sys.exit(str(failure))
    return 0


if __name__ == "__main__":
    sys.exit(main())
