# SPDX-License-Identifier: GPL-2.0
"""The files that the examples name. Element i of each tensor is i."""

import json
import math
from array import array

MODEL = {
    "proj.weight": [2, 4096],
    "norm.weight": [1024],
    "lm_head.weight": [8, 4],
    "up.weight": [8, 4],
    "down.weight": [4, 8],
}
GPT2 = {"model_type": "gpt2", "n_layer": 1, "n_head": 1, "n_embd": 32, "n_positions": 64}
GPT2_AFFINE = {
    "h.0.ln_1": [32],
    "h.0.attn.c_attn": [32, 96],
    "h.0.attn.c_proj": [32, 32],
    "h.0.ln_2": [32],
    "h.0.mlp.c_fc": [32, 128],
    "h.0.mlp.c_proj": [128, 32],
    "ln_f": [32],
}


def write_tensors(path, shapes):
    header, data = {}, b""
    for name, shape in shapes.items():
        start, data = len(data), data + array("f", range(math.prod(shape))).tobytes()
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_files(directory):
    write_tensors(directory / "model.safetensors", MODEL)
    write_tensors(directory / "model/model.safetensors", MODEL)
    write_tensors(directory / "input.safetensors", {"x": [1024]})
    write_tensors(directory / "step.safetensors", {"x": [1024], "y": [1024]})


def write_gpt2(directory):
    shapes = {"wte.weight": [16000, 32], "wpe.weight": [64, 32]}
    for name, shape in GPT2_AFFINE.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    write_tensors(directory / "model.safetensors", shapes)
    config = GPT2 | {"vocab_size": 16000, "layer_norm_epsilon": 1e-5}
    (directory / "config.json").write_text(json.dumps(config))
