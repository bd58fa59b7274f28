# SPDX-License-Identifier: GPL-2.0
"""gmm ls, and gmm cat of the tensors that it lists."""

import json
import struct

import reference
from sample_model import HOSTILE


def check_against(gmm, path, want):
    listed = json.loads(gmm("ls", path, "--json").stdout)["tensors"]
    assert {t["name"]: (t["dtype"], t["shape"], t["bytes"]) for t in listed} == {
        name: (dtype, shape, len(data)) for name, (dtype, shape, data) in want.items()
    }
    for name, (_, _, data) in want.items():
        assert gmm("cat", path, name).stdout == data


def test_ls_and_cat_agree_with_the_reference(gmm, model):
    check_against(gmm, model, reference.read(model))
    assert json.loads(gmm("ls", "--json", model).stdout)["metadata"] == {"k": "v\0w"}


def test_files_from_other_writers(gmm, data):
    paths = sorted((data / "safetensors").rglob("*.safetensors"))
    assert paths
    for path in paths:
        check_against(gmm, path, reference.read(path))
        assert json.loads(gmm("verify", path, "--json").stdout)["verified"] == 0


def test_shards_from_another_writer(gmm, data):
    folder = data / "safetensors/sharded"
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    want = {name: reference.read(folder / file)[name] for name, file in files.items()}
    check_against(gmm, folder, want)


def test_a_file_from_torch_save(gmm, data):
    path = data / "safetensors/candle_fortran_3d.pth"
    want = {"tensor_fortran": ("I64", [2, 3, 4], struct.pack("<24q", *range(1, 25)))}
    check_against(gmm, path, want)


def test_ls_cuts_long_metadata_and_hides_its_own(gmm, tmp_path):
    pairs = {HOSTILE: HOSTILE, "long": "x" * 2048, "gmm.format": "1"}
    path = reference.write(tmp_path / "a", {}, pairs)
    table = gmm("ls", path).stdout
    assert b"x... (2.0 KiB)\n" in table and b"gmm." not in table and b"\x1b" not in table
    table = gmm("ls", path, "--all").stdout
    assert b"x" * 2048 in table and b"gmm.format: 1\n" in table and b"\x1b" not in table
    assert json.loads(gmm("ls", path, "--all", "--json").stdout)["metadata"] == pairs
