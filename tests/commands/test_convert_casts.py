# SPDX-License-Identifier: GPL-2.0
"""What --dtype refuses, clamps and leaves alone."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
import reference
from gmm_keys import keys
from reference import FLOATS

NARROWING = [
    (source, to)
    for source in FLOATS
    for to in FLOATS
    if float(ml_dtypes.finfo(FLOATS[to]).max) < float(ml_dtypes.finfo(FLOATS[source]).max)
]
# Not a power of two, so that each narrower dtype changes it.
ODD = 1.2345e-4


def tensor(values, dtype="F32"):
    array = np.array(values, FLOATS[dtype])
    return dtype, list(array.shape), array.tobytes()


def packed(dtype, width):
    return dtype, [2, 2], bytes(range(4 * width))


def values(path, name):
    dtype, _, data = reference.read(path)[name]
    return np.frombuffer(data, FLOATS[dtype]).astype(np.float64)


@pytest.mark.parametrize(("source", "to"), NARROWING)
def test_overflow_is_refused_or_saturates(gmm, tmp_path, source, to):
    huge, largest = (float(ml_dtypes.finfo(FLOATS[each]).max) for each in (source, to))
    out = tmp_path / "b"
    # In a vector, in the tail after the last, and in a later chunk.
    for size, at, sign in (40, 3, 1), (41, 40, -1), (2_100_001, 2_100_000, 1):
        data = np.ones(size)
        data[at] = sign * huge
        path = reference.write(tmp_path / "a", {"w": tensor(data, source)})
        message = gmm("convert", path, out, "--dtype", to, status=1).stderr
        assert b'"w" holds' in message and b"--saturate" in message
        assert os.listdir(tmp_path) == ["a"]
        gmm("convert", path, out, "--dtype", to, "--saturate")
        data[at] = sign * largest
        assert np.array_equal(values(out, "w"), data)
        out.unlink()


@pytest.mark.parametrize(
    ("to", "fits", "overflows"), [("F16", 65519, 65520), ("F8_E4M3", 464, 465)]
)
def test_what_rounds_to_the_largest_value_fits(gmm, tmp_path, to, fits, overflows):
    for value, status in (overflows, 1), (fits, 0):
        path = reference.write(tmp_path / "a", {"w": tensor([value, -value])})
        gmm("convert", path, tmp_path / "b", "--dtype", to, status=status)
    assert values(tmp_path / "b", "w")[0] == float(ml_dtypes.finfo(FLOATS[to]).max)


def test_infinity_and_nan_are_carried_over_where_they_exist(gmm, tmp_path):
    data, out = [np.nan, -np.inf, np.inf, 1], tmp_path / "b"
    path = reference.write(tmp_path / "a", {"w": tensor(data)})
    for options in [], ["--saturate"]:
        gmm("convert", path, out, "--dtype=f16", *options)
        np.testing.assert_equal(values(out, "w"), data)
    assert b"-inf" in gmm("convert", path, out, "--dtype=f8_e4m3", status=1).stderr
    gmm("convert", path, out, "--dtype=f8_e4m3", "--saturate")
    np.testing.assert_equal(values(out, "w"), [np.nan, -448, 448, 1])


@pytest.mark.parametrize("command", [["load"], ["load", "--cache"], ["cache", "add"]])
def test_loads_refuse_overflow_too(gmm, tmp_path, command):
    path = reference.write(tmp_path / "a", {"w": tensor([1e5])})
    args = *command, path, "--dtype=f16", *[f"--folder={tmp_path}/cache"] * (len(command) - 1)
    for _ in range(2):
        assert b"overflows F16" in gmm(*args, status=1).stderr
        gmm(*args, "--saturate")


FP8, SCALE, HALVES = tensor([[416, 1]], "F8_E4M3"), tensor([[ODD]]), tensor([[ODD, 3]], "F16")
EXEMPT = {
    "fp8": {"l.weight": FP8, "l.weight_scale_inv": SCALE, "l.input_scale": SCALE},
    "kv cache": {"attn.k_scale": SCALE, "attn.v_scale": SCALE},
    "experts": {"e.down_proj": FP8, "e.down_proj_scale_inv": SCALE},
    "comfyui": {"l.weight": FP8, "l.scale_weight": SCALE},
    "plain scale": {"l.weight": FP8, "l.scale": SCALE},
    "no modules": {"w": FP8, "w_scale": SCALE},
    "int8": {"l.weight": packed("I8", 1), "l.SCB": SCALE},
    "gptq": {"l.qweight": packed("I32", 4), "l.qzeros": packed("I32", 4), "l.scales": HALVES},
    "mlx": {"l.weight": packed("U32", 4), "l.scales": HALVES, "l.biases": HALVES},
    "nf4 as floats": {"l.weight": HALVES, "l.weight.absmax": SCALE, "l.weight.quant_map": SCALE},
    "nvfp4": {"l.weight_packed": packed("U8", 1), "l.weight_scale": FP8},
    "quanto": {"l.weight._data": FP8, "l.weight._scale": SCALE},
    "aqlm": {"l.codes": packed("I16", 2), "l.codebooks": HALVES, "l.scales": HALVES},
    "adam": {"l.weight.exp_avg": SCALE, "exp_avg_sq.l.weight": SCALE, "step": tensor(70001)},
    "numbered": {"state.0.sum": SCALE, "opt.state.12.mu": SCALE},
    "nested": {"optimizer.master.l.weight": SCALE, "opt_state/0/mu/kernel": SCALE},
}
ORDINARY = [
    "l.bias",
    "embed.weight",
    "logit_scale",
    "block.layer_scale",
    "q_norm.scale",
    "scale_shift_table",
    "opt.layers.0.weight",
    "hidden_state.0.weight",
    "time_step.weight",
]


@pytest.mark.parametrize("kind", EXEMPT)
def test_scales_packed_weights_and_optimiser_state_stay(gmm, tmp_path, kind):
    path = reference.write(tmp_path / "a", EXEMPT[kind] | dict.fromkeys(ORDINARY, SCALE))
    assert b"not cast" in gmm("convert", path, tmp_path / "b", "--dtype=bf16").stderr
    want = EXEMPT[kind] | dict.fromkeys(ORDINARY, tensor([[ODD]], "BF16"))
    assert reference.read(tmp_path / "b") == want
    loaded = json.loads(gmm("load", path, "--dtype=bf16", "--json").stdout)
    assert loaded["bytes"] == sum(len(data) for _, _, data in want.values())


def model(folder, tensors, **config):
    folder.mkdir()
    reference.write(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps({"dtype": "float32"} | config))
    return folder


def configured_dtype(folder):
    return json.loads((folder / "config.json").read_text())["dtype"]


def test_a_quantised_model_keeps_its_configuration_or_is_refused(gmm, tmp_path):
    out, plain, config = tmp_path / "out", {"embed.weight": SCALE}, {"quant_method": "x"}
    known = model(tmp_path / "known", EXEMPT["fp8"] | plain, quantization_config=config)
    unknown = model(tmp_path / "unknown", {"l.alpha": SCALE} | plain, quantization_config=config)
    assert b"16 bits" in gmm("convert", known, out, "--dtype=f8_e5m2", status=1).stderr
    assert b"--keep" in gmm("convert", unknown, out, "--dtype=bf16", status=1).stderr
    assert not out.exists()
    for args in [known], [unknown, "--keep=*.alpha"]:
        gmm("convert", *args, out, "--dtype=bf16")
        assert reference.read(out / "model.safetensors")["embed.weight"][0] == "BF16"
        assert configured_dtype(out) == "float32"

    gmm("convert", model(tmp_path / "no", plain, quantization_config=None), out, "--dtype=bf16")
    assert configured_dtype(out) == "bfloat16"


def test_keep(gmm, tmp_path):
    tensors = {"a.norm.weight": SCALE, "b[0]": SCALE, "big": tensor([1e5]), "c": tensor([3])}
    source, out = model(tmp_path / "m", tensors), tmp_path / "out"
    options = "--keep", "*norm*", "--keep=b[0]", "--keep=big"
    done = gmm("convert", source, out, "--dtype=f16", *options, "--keep=norm", status=1)
    assert b"norm matches no tensor" in done.stderr and not out.exists()

    # A loader that took float16 from the configuration would make "big" infinite.
    for to, configured in ("BF16", "bfloat16"), ("F16", "float32"):
        gmm("convert", source, out, "--dtype", to, *options)
        assert reference.read(out / "model.safetensors") == tensors | {"c": tensor([3], to)}
        assert configured_dtype(out) == configured


def test_keep_covers_a_tie_by_any_of_its_names(gmm, tmp_path):
    tensors = {"a": tensor([ODD]), "b": tensor([3])}
    tie = {"of": "a", "offset": 0, "shape": [1], "strides": [1]}
    path = reference.write(tmp_path / "a", tensors, keys(tensors, head=tie))
    gmm("convert", path, tmp_path / "b", "--dtype=bf16", "--keep=head")
    listed = json.loads(gmm("ls", tmp_path / "b", "--json").stdout)["tensors"]
    assert {t["name"]: t["dtype"] for t in listed} == {"a": "F32", "head": "F32", "b": "BF16"}
