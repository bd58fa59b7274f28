# SPDX-License-Identifier: MIT
"""Captures a transformers model's decode step, saves it, and generates from it in a new process.

Runs each step in a process of its own, in FOLDER:

  save   load the weights to the GPU, generate eagerly, capture the step and save it; then free a
         weight and see the launch refused. Needs LD_PRELOAD=$(python -m libgmm.recorder)
  load   generate from the saved graph, without transformers, and compare the tokens
"""

import argparse
import inspect
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from libgmm.torch import cudagraphs, save_model

import libgmm
from libgmm import recorder

PROMPT, NEW_TOKENS = [464, 3139, 286, 262, 995, 318], 12
SKIPPED = 4


def fetch_model(name: str, directory: Path, seed: int = 0) -> Path:
    """Returns the directory that has config.json and the weights."""
    import transformers
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name).absolute()
    if name != "random":
        return Path(snapshot_download(name, allow_patterns=["config.json", "model*.safetensors*"]))
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
    )
    torch.manual_seed(seed)
    config.save_pretrained(directory / "model")
    save_model(transformers.LlamaForCausalLM(config), directory / "model/model.safetensors")
    return directory.absolute() / "model"


def generate(step: Callable[[], object], token: torch.Tensor, logits: torch.Tensor) -> list[int]:
    """Greedy decoding. The prompt goes through the same step, one token at a time."""
    tokens = [*PROMPT]
    for position in range(len(PROMPT) + NEW_TOKENS - 1):
        token.fill_(tokens[position])
        step()
        if position + 1 == len(tokens):
            tokens.append(int(logits.argmax()))
    return tokens


def generate_eagerly(model: Any) -> list[int]:
    tokens = [*PROMPT]
    for _ in range(NEW_TOKENS):
        logits = model(torch.tensor([tokens], device="cuda"), use_cache=False).logits
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


def build_model(source: Path, weights: dict[str, torch.Tensor]) -> Any:
    """Returns a model whose parameters are `weights`. Its own buffers are still on the CPU."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie_weights()
    for name, parameter in model.named_parameters():
        if not parameter.is_cuda:
            sys.exit(f"{source} lacks {name}, or has it under another name")
    return model


def load_weights(source: Path, arena: cudagraphs.Arena) -> tuple[Any, dict[str, torch.Tensor]]:
    """Returns the model on the GPU, and the checkpoint's tensors, which are its parameters."""
    weights = arena.load_file(source)
    model = build_model(source, weights)
    with torch.cuda.use_mem_pool(arena.static):
        return model.to("cuda"), weights


def capture_step(
    model: Any, arena: cudagraphs.Arena
) -> tuple[torch.cuda.CUDAGraph, torch.Tensor, torch.Tensor, Any]:
    """Returns the graph of one step, its token, its logits and its KV cache."""
    import transformers

    stream = torch.cuda.Stream()
    cache = transformers.StaticCache(model.config, max_cache_len=len(PROMPT) + NEW_TOKENS)
    # Later releases of transformers have renamed this argument.
    renamed = "cache" in inspect.signature(model.forward).parameters
    with_cache = {"cache" if renamed else "past_key_values": cache}
    # On the capture's stream, so that cuBLAS's workspace for it is in the arena too.
    with torch.cuda.use_mem_pool(arena.static), torch.cuda.stream(stream):
        token = torch.zeros(1, 1, dtype=torch.long, device="cuda")
        model(token, **with_cache)
        cache.reset()
    captured = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(captured, pool=arena.workspace.id, stream=stream):
        logits = model(token, **with_cache).logits
    return captured, token, logits, cache


def free_a_weight(
    model: Any, weights: dict[str, torch.Tensor], pool: torch.cuda.MemPool
) -> tuple[str, list[torch.Tensor]]:
    """Returns its name and new tensors, the last of which has its address."""
    name = next(name for name, weight in model.named_parameters() if weight.ndim == 1)
    address, shape, dtype = weights[name].data_ptr(), weights[name].shape, weights[name].dtype
    module, _, attribute = name.rpartition(".")
    delattr(model.get_submodule(module), attribute)
    del weights[name]
    others: list[torch.Tensor] = []
    with torch.cuda.use_mem_pool(pool):
        while not others or others[-1].data_ptr() != address:
            if len(others) == 10000:
                sys.exit(f"PyTorch has not reused the address of {name}")
            others.append(torch.empty(shape, dtype=dtype, device="cuda"))
    print(f"Freed {name}. Its address, {address:#x}, is another tensor's now.")
    return name, others


@torch.no_grad()  # type: ignore[untyped-decorator, unused-ignore]
def save(directory: Path, name: str) -> None:
    source, arena = fetch_model(name, directory), cudagraphs.Arena()
    model, weights = load_weights(source, arena)
    expected = generate_eagerly(model)
    print("Eager:", *expected)

    begin = time.perf_counter()
    captured, token, logits, _cache = capture_step(model, arena)
    seconds = time.perf_counter() - begin

    # The cache needs no name: the file keeps all of arena.static but the weights and the input.
    graph = cudagraphs.import_graph(
        captured, inputs={"token": token}, outputs={"logits": logits}, weights=weights, arena=arena
    )
    cudagraphs.save({"decode": graph}, directory / "decode.gmm")
    notes = {"weights": str(source), "tokens": expected, "seconds": seconds}
    (directory / "decode.json").write_text(json.dumps(notes))
    if generate(graph.launch, token, logits) != expected:
        sys.exit("the imported graph generates other tokens")

    freed, _others = free_a_weight(model, weights, arena.static)
    try:
        graph.launch()
    except libgmm.StaleError as refusal:
        print(f"The launch is refused: {refusal}")
        if f'"{freed}"' not in str(refusal):
            sys.exit("the refusal does not name the weight")
    else:
        sys.exit("the graph was launched on a freed weight")


def load(directory: Path) -> None:
    notes = json.loads((directory / "decode.json").read_text())
    torch.cuda.synchronize()
    begin = time.perf_counter()
    graph = cudagraphs.load(directory / "decode.gmm", notes["weights"])["decode"]
    seconds = time.perf_counter() - begin
    graph.bind({"token": graph.slot("token")})
    tokens = generate(graph.launch, graph.slot("token"), graph.slot("logits"))
    print("Loaded in a new process:", *tokens)
    if tokens != notes["tokens"]:
        sys.exit("the loaded graph generates other tokens")
    print(f"  warm-up and capture, without the weights {notes['seconds'] * 1e3:9.1f} ms")
    print(f"  load and test, with the weights          {seconds * 1e3:9.1f} ms")


def spawn(directory: Path, step: str, model: str) -> None:
    env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    if step == "save":
        env["LD_PRELOAD"] = str(recorder.path())
    command = [sys.executable, __file__, f"--model={model}", "--", str(directory), step]
    if subprocess.run(command, env=env).returncode:
        sys.exit(f"step {step!r} has failed")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path, metavar="FOLDER")
    parser.add_argument("step", nargs="?", choices=("save", "load"))
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        help='a name on Hugging Face, a directory, or "random" for a small, untrained Llama',
    )
    args = parser.parse_args()
    if not torch.cuda.is_available():
        print(f"PyTorch {torch.__version__} cannot use CUDA", file=sys.stderr)
        return SKIPPED
    # An environment may turn TF32 on, whose rounding can change a token.
    torch.set_float32_matmul_precision("highest")
    try:
        args.directory.mkdir(parents=True, exist_ok=True)
        if args.step == "save":
            save(args.directory, args.model)
        elif args.step == "load":
            load(args.directory)
        else:
            spawn(args.directory, "save", args.model)
            spawn(args.directory, "load", args.model)
    except OSError as failure:
        sys.exit(str(failure))
    return 0


if __name__ == "__main__":
    sys.exit(main())
