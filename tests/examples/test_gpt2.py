# SPDX-License-Identifier: GPL-2.0
"""The GPT-2 example: small random models against numpy, and a real one against transformers."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import hf_hub_download
from programs import TOP, runner

CONFIG = {
    "model_type": "gpt2",
    "n_layer": 2,
    "n_head": 2,
    "n_embd": 128,
    "n_inner": None,
    "n_positions": 40,
    "vocab_size": 1001,
    "layer_norm_epsilon": 1e-5,
}
PROMPT = [0, 17, 1000, 17, 5]
EXAMPLE = "examples/gpt2"


def random_weights(config, seed):
    rng = np.random.default_rng(seed)
    width = config["n_embd"]
    inner = config["n_inner"] or 4 * width
    weights = {
        "wte.weight": rng.normal(0, 0.3, (config["vocab_size"], width)),
        "wpe.weight": rng.normal(0, 1, (config["n_positions"], width)),
    }

    def affine(name, *shape):
        mean, deviation = (1, 0.3) if len(shape) == 1 else (0, 1.5 / shape[0] ** 0.5)
        weights[f"{name}.weight"] = rng.normal(mean, deviation, shape)
        weights[f"{name}.bias"] = rng.normal(0, 0.1, shape[-1])

    for layer in range(config["n_layer"]):
        weights[f"h.{layer}.attn.bias"] = np.tri(config["n_positions"])[None, None]
        affine(f"h.{layer}.ln_1", width)
        affine(f"h.{layer}.attn.c_attn", width, 3 * width)
        affine(f"h.{layer}.attn.c_proj", width, width)
        affine(f"h.{layer}.ln_2", width)
        affine(f"h.{layer}.mlp.c_fc", width, inner)
        affine(f"h.{layer}.mlp.c_proj", inner, width)
    affine("ln_f", width)
    return weights


class Model:
    """Writes a random GPT-2 to a directory, and decodes with it in float64, without a cache."""

    def __init__(self, folder, seed=0, prefix="", dtype=np.float32, **settings):
        self.folder, self.prefix, self.config = folder, prefix, CONFIG | settings
        self.weights = {k: v.astype(dtype) for k, v in random_weights(self.config, seed).items()}
        folder.mkdir()
        self.save()

    def save(self):
        (self.folder / "config.json").write_text(json.dumps(self.config))
        named = {self.prefix + name: array for name, array in self.weights.items()}
        safetensors.numpy.save_file(named, self.folder / "model.safetensors")

    def logits(self, tokens):
        w = {name: array.astype(np.float64) for name, array in self.weights.items()}
        count, epsilon = len(tokens), self.config["layer_norm_epsilon"]

        def norm(x, name):
            x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
            return x * w[f"{name}.weight"] + w[f"{name}.bias"]

        def linear(x, name):
            return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

        x = w["wte.weight"][tokens] + w["wpe.weight"][:count]
        for layer in range(self.config["n_layer"]):
            qkv = linear(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
            q, k, v = qkv.reshape(count, 3, self.config["n_head"], -1).transpose(1, 2, 0, 3)
            scores = np.exp(q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1])) * np.tri(count)
            mixed = scores / scores.sum(-1, keepdims=True) @ v
            x = x + linear(mixed.swapaxes(0, 1).reshape(count, -1), f"h.{layer}.attn.c_proj")
            h = linear(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
            h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
            x = x + linear(h, f"h.{layer}.mlp.c_proj")
        return w["wte.weight"] @ norm(x[-1], "ln_f")

    def decode(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            logits = self.logits(tokens)
            second, first = np.sort(logits)[-2:]
            assert first - second > 1e-3, "rounding could decide this token; take another seed"
            tokens.append(int(logits.argmax()))
        return tokens[len(prompt) :]


@pytest.fixture
def gpt2(device):
    return runner(EXAMPLE, device)


@pytest.fixture
def on_host():
    return runner(EXAMPLE, "host")


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path / "model")


@pytest.fixture
def graph(tmp_path):
    return tmp_path / "step.graph"


def decode(gpt2, folder, prompt, expected, *options):
    """Checks the tokens, and returns what was said on stderr."""
    done = gpt2(folder, *options, "-n", str(len(expected)), *map(str, prompt))
    assert done.stdout.decode() == " ".join(map(str, expected)) + "\n"
    return done.stderr.decode()


def refusal(gpt2, *args, status=1):
    done = gpt2(*args, status=status)
    assert not done.stdout
    return done.stderr.decode()


def check_three_ways(gpt2, folder, graph, prompt, expected):
    """Eager, captured and reloaded. Returns the scratch's bytes and its live peak."""
    assert len(set(expected)) > 8, "a model that repeats itself proves little"
    assert decode(gpt2, folder, prompt, expected) == ""

    first = decode(gpt2, folder, prompt, expected, "--graph", graph).splitlines()
    saved = graph.stat()
    second = decode(gpt2, folder, prompt, expected, "--graph", graph).splitlines()
    assert first[0] == f"graph: captured, and saved to {graph}"
    assert second == [f"graph: loaded from {graph}", first[1]]
    assert (graph.stat().st_ino, graph.stat().st_mtime_ns) == (saved.st_ino, saved.st_mtime_ns)

    sizes = re.fullmatch(r"scratch: (\d+) bytes, for a live peak of (\d+)", first[1])
    packed, peak = map(int, sizes.groups())
    assert 0 < peak <= packed
    return packed, peak


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"prefix": "transformer.", "dtype": np.float16, "layer_norm_epsilon": 0.5},
        {"n_embd": 96, "n_head": 3, "n_inner": 160, "n_layer": 3},
    ],
    ids=["plain", "prefixed f16", "other sizes"],
)
def test_a_small_model_decodes_as_numpy_does(gpt2, tmp_path, graph, variant):
    model = Model(tmp_path / "model", **variant)
    check_three_ways(gpt2, model.folder, graph, PROMPT, model.decode(PROMPT, 32))


def test_a_vocabulary_smaller_than_the_shortlist(gpt2, tmp_path):
    model = Model(tmp_path / "model", vocab_size=50)
    decode(gpt2, model.folder, [49], model.decode([49], 20))


def test_a_graph_file_holds_neither_weights_nor_prompt(gpt2, model, tmp_path, graph):
    decode(gpt2, model.folder, PROMPT, model.decode(PROMPT, 1), "--graph", graph)
    other = Model(tmp_path / "other", seed=1)
    assert other.decode([3], 8) != model.decode([3], 8)
    assert "loaded" in decode(gpt2, other.folder, [3], other.decode([3], 8), "--graph", graph)


def test_every_position_can_be_used_and_no_more(gpt2, model, graph):
    most = CONFIG["n_positions"] - len(PROMPT) + 1
    decode(gpt2, model.folder, PROMPT, model.decode(PROMPT, most), "--graph", graph)
    for count, prompt in [(most + 1, PROMPT), (1, [1] * 41), (2**64 - 1, PROMPT), (10**30, [1])]:
        said = refusal(gpt2, model.folder, "-n", str(count), *map(str, prompt))
        assert "too many for n_positions, 40" in said


@pytest.mark.parametrize("token", [1001, 2**32, 10**30])
def test_a_token_out_of_range(on_host, model, token):
    assert "ids are 0 to 1000" in refusal(on_host, model.folder, "1", str(token))


@pytest.mark.parametrize(
    "change",
    [
        {"n_layer": 1},
        {"n_layer": 3},
        {"n_head": 4},
        {"layer_norm_epsilon": 1e-6},
        {"vocab_size": 1002},
        {"prefix": "transformer."},
    ],
    ids=str,
)
def test_the_graph_of_another_model(on_host, model, tmp_path, graph, change):
    on_host(model.folder, "--graph", graph, "-n", "1", "1")
    saved = graph.read_bytes()
    said = refusal(on_host, Model(tmp_path / "other", **change).folder, "--graph", graph, "1")
    assert str(graph) in said and "for this model" in said
    assert graph.read_bytes() == saved


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_the_graph_of_another_device(gpt2, on_host, model, graph):
    for maker, user in [(gpt2, on_host), (on_host, gpt2)]:
        maker(model.folder, "--graph", graph, "-n", "1", "1")
        said = refusal(user, model.folder, "--graph", graph, "1")
        assert str(graph) in said and "another device" in said
        graph.unlink()


def test_a_file_that_is_no_graph_is_left_alone(on_host, model):
    weights = model.folder / "model.safetensors"
    saved = weights.read_bytes()
    assert str(weights) in refusal(on_host, model.folder, "--graph", weights, "1")
    assert weights.read_bytes() == saved


def test_a_missing_or_misshapen_weight(on_host, model):
    name = "h.1.mlp.c_fc.weight"
    model.weights[name] = model.weights[name].T.copy()
    model.save()
    assert name in refusal(on_host, model.folder, "1")
    del model.weights[name]
    model.save()
    assert name in refusal(on_host, model.folder, "1")


@pytest.mark.parametrize(
    "key, value",
    [
        ("model_type", "bert"),
        ("activation_function", "relu"),
        ("scale_attn_weights", False),
        ("scale_attn_by_inverse_layer_idx", True),
        ("tie_word_embeddings", False),
        ("n_layer", "2"),
        ("n_head", 0),
        ("n_head", 8),
        ("n_inner", 100),
        ("n_embd", 2**32 + 128),
        ("layer_norm_epsilon", "small"),
    ],
)
def test_a_configuration_that_cannot_be_run(on_host, model, key, value):
    model.config[key] = value
    model.save()
    said = refusal(on_host, model.folder, "1")
    assert "config.json" in said and key in said


def test_missing_and_broken_files(on_host, model):
    (model.folder / "model.safetensors").unlink()
    assert "safetensors" in refusal(on_host, model.folder, "1")
    (model.folder / "config.json").write_text("{")
    assert "config.json" in refusal(on_host, model.folder, "1")
    (model.folder / "config.json").unlink()
    assert "No such file" in refusal(on_host, model.folder, "1")


def test_tokens_that_cannot_be_written(on_host, model):
    with open("/dev/full", "wb") as full:
        assert b"No space left" in on_host(model.folder, "1", status=1, stdout=full).stderr


@pytest.mark.parametrize(
    "args", ["", "m", "m one", "m 1.5", "m -- -1", "m -n 0 1", "m -n x 1", "m 1 --graph", "m -x 1"]
)
def test_bad_usage(on_host, args):
    assert "Usage:" in refusal(on_host, *args.split(), status=2)


def test_help(on_host):
    assert on_host("--help").stdout.startswith(b"Usage:")


@pytest.fixture(scope="module")
def distilgpt2():
    """Its directory, a prompt, and the 32 tokens that transformers puts after that."""
    if not os.environ.get("GMM_TEST_ALL"):
        pytest.skip("needs PyTorch; scripts/test --all runs it")
    env = os.environ.get("GMM_TEST_TRANSFORMERS")
    assert env, "GMM_TEST_TRANSFORMERS names no environment with transformers and PyTorch"

    for name in ("model.safetensors", "config.json", "vocab.json", "merges.txt"):
        folder = Path(hf_hub_download("distilbert/distilgpt2", name)).parent
    client = Path(__file__).with_name("gpt2_client.py")
    command = [Path(env, "bin/python"), "-B", client, folder, "32", "The old computer was"]
    return folder, *json.loads(subprocess.check_output(command, timeout=600))


def test_the_real_model_decodes_as_transformers_does(device, distilgpt2, graph):
    # A sanitizer would check every read of the weights, 10 GB in each run.
    gpt2 = runner(EXAMPLE, device, TOP / "build")
    folder, prompt, expected = distilgpt2
    assert len(expected) == 32
    packed, peak = check_three_ways(gpt2, folder, graph, prompt, expected)
    assert packed <= 1.05 * peak
