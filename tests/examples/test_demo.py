# SPDX-License-Identifier: GPL-2.0
"""The main job, with its files and results checked by other people's code."""

import os
from pathlib import Path

import numpy as np
import pytest
import reference
import safetensors.numpy

BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "I16 U16 F16 BF16",
    32: "I32 U32 F32",
    64: "C64 I64 U64",
}


def run_main_job(demo, model, folder):
    demo("capture", model, folder)
    said = demo("replay", folder).stdout.decode()
    assert "is dead" in said and "matches again" in said

    source = reference.read(model)
    assert reference.read(folder / "weights.safetensors") == source
    assert "manifest" in reference.read(folder / "graph.safetensors")
    eager = reference.read(folder / "eager.safetensors")
    assert len(eager) == len(source)
    for name, tensor in source.items():
        reference.check_demo_output(tensor, eager[f"output:{name}"])


def test_own_model(demo, tmp_path):
    demo("model", tmp_path / "model")
    run_main_job(demo, tmp_path / "model", tmp_path)


def test_file_from_the_reference_writer(demo, tmp_path):
    rng = np.random.default_rng(1)
    arrays = {
        "large": rng.standard_normal((1500, 1001), np.float32),
        "wide": rng.standard_normal(7).astype(np.float32).astype(np.float64),
        'né "x"\n': np.arange(6, dtype=np.int64).reshape(1, 2, 3),
        "scalar": np.array(-2.5, np.float16),
        "empty": np.zeros((0, 3), np.float32),
    }
    safetensors.numpy.save_file(arrays, tmp_path / "model")
    run_main_job(demo, tmp_path / "model", tmp_path)

    again = safetensors.numpy.load_file(tmp_path / "weights.safetensors")
    assert all(np.array_equal(again[name], array) for name, array in arrays.items())


def test_every_dtype_and_every_8_and_16_bit_value(demo, tmp_path):
    data = np.arange(1 << 16, dtype=np.uint16).tobytes() * 3
    tensors = {
        dtype: (dtype, [len(data) * 8 // bits], data)
        for bits, dtypes in BITS.items()
        for dtype in dtypes.split()
    }
    run_main_job(demo, reference.write(tmp_path / "model", tensors), tmp_path)


@pytest.mark.parametrize("name", ["burn_mnist", "flux_12dtypes", "mlx_lora", "swift_unpadded"])
def test_files_from_other_writers(demo, data, tmp_path, name):
    run_main_job(demo, data / f"safetensors/{name}.safetensors", tmp_path)


def test_an_input_named_like_an_output(demo, tmp_path):
    tensor = ("F32", [1], bytes(4))
    demo("capture", reference.write(tmp_path / "m", {"a": tensor, "output:a": tensor}), tmp_path)
    assert b"matches again" in demo("replay", tmp_path).stdout


def test_a_replay_that_differs_is_noticed(demo, tmp_path):
    demo("model", tmp_path / "model")
    demo("capture", tmp_path / "model", tmp_path)
    eager = bytearray((tmp_path / "eager.safetensors").read_bytes())
    eager[-1] ^= 1
    (tmp_path / "eager.safetensors").write_bytes(eager)
    assert b"differs" in demo("replay", tmp_path, status=1).stderr


if os.environ.get("GMM_TEST_ALL"):
    from huggingface_hub import hf_hub_download

    @pytest.mark.parametrize(
        "model", ["distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"]
    )
    def test_real_model(demo, tmp_path, model):
        run_main_job(demo, Path(hf_hub_download(model, "model.safetensors")), tmp_path)
