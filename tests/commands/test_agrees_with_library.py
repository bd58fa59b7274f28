# SPDX-License-Identifier: GPL-2.0
"""gmm uses only the public API, so it repeats a few of the library's rules. They must agree."""

import ctypes
import json
import os
import re
import subprocess
import sys

import pytest
import reference
from programs import TOP

# Not GMM_BUILD: Python cannot load a library that was built with ASan.
LIBRARY = TOP / "build/lib/libgmm.so"
TENSORS = {f"t{i}": ("F32", [256], bytes(1024)) for i in range(3)}
PACKAGE_CASTS = """
import sys, libgmm
for name in sys.argv[2:]:
    try:
        libgmm.load_tensors(sys.argv[1], dtype=name)
    except ValueError as error:
        assert str(error) == f"gmm does not cast to {name}", error
    else:
        print(name)
"""


def library_casts(path):
    """Maps the name of every dtype to whether the library casts the file's F32 tensors to it."""
    library, checkpoint = ctypes.CDLL(LIBRARY), ctypes.c_void_p()
    library.gmm_dtype_name.restype = ctypes.c_char_p
    assert library.gmm_checkpoint_open(bytes(path), ctypes.byref(checkpoint)) == 0
    zero, count, out = ctypes.c_uint64(0), ctypes.c_size_t(8), ctypes.create_string_buffer(64)
    casts = {
        name.decode(): not library.gmm_checkpoint_read_cast(
            checkpoint, zero, zero, out, count, dtype, 0
        )
        for dtype in range(256)
        if (name := library.gmm_dtype_name(dtype))
    }
    library.gmm_checkpoint_close(checkpoint)
    return casts


def test_the_command_its_help_and_the_package_offer_the_librarys_casts(gmm, tmp_path):
    path = reference.write(tmp_path / "a", TENSORS)
    casts = library_casts(path)
    offered = {name for name in casts if casts[name]}
    assert "BF16" in offered and "I8" in casts.keys() - offered

    for name in casts:
        gmm("load", path, "--dtype", name, status=0 if name in offered else 2)
    listed = re.search(r"--dtype T .* to (.*)", gmm("load", "--help").stdout.decode())[1]
    assert set(re.split(", | or ", listed)) == {name.lower() for name in offered}

    package = {"PYTHONPATH": TOP / "libgmm/python", "GMM_LIBRARY": LIBRARY, "GMM_DEVICE": "host"}
    command = [sys.executable, "-B", "-c", PACKAGE_CASTS, path, *casts]
    names = subprocess.check_output(command, env=os.environ | package, text=True)
    assert set(names.split()) == offered


@pytest.fixture(params=["1G", "1K"], ids=["one file", "shards"])
def saved(request, gmm, tmp_path):
    """A directory whose files the library has named, and the option that it was written with."""
    option = f"--shard-size={request.param}"
    gmm("convert", reference.write(tmp_path / "a", TENSORS), tmp_path / "saved", option)
    return tmp_path / "saved", option


def test_convert_recognises_every_file_that_the_library_writes(gmm, saved, tmp_path):
    directory, _ = saved
    names = os.listdir(directory)
    # Shards that are left beside a single file are stale copies of the weights.
    source = tmp_path / "source"
    gmm("convert", tmp_path / "a", source, "--shard-size=1G")
    for name in set(names) - set(os.listdir(source)):
        if not name.endswith(".json"):
            (source / name).write_bytes((directory / name).read_bytes())
    for each in directory, source:
        report = json.loads(gmm("convert", each, tmp_path / "out", "--json").stdout)
        assert (report["tensors"], report["copied"]) == (len(TENSORS), [])


def test_other_stems_get_the_librarys_names_and_metadata(gmm, saved, tmp_path):
    directory, option = saved
    stem, out = "diffusion_pytorch_model", tmp_path / "out"
    gmm("convert", reference.write(tmp_path / f"{stem}.safetensors", TENSORS), out, option)
    assert {path.name: path.read_bytes() for path in out.glob("*.safetensors")} == {
        path.name.replace("model", stem): path.read_bytes()
        for path in directory.glob("*.safetensors")
    }
    assert {path.name: json.loads(path.read_text()) for path in out.glob("*.json")} == {
        path.name.replace("model", stem): json.loads(path.read_text().replace("model", stem))
        for path in directory.glob("*.json")
    }


def test_convert_carries_over_no_metadata_that_the_library_generates(gmm, saved, tmp_path):
    directory, _ = saved
    gmm("convert", tmp_path / "a", tmp_path / "direct.safetensors")
    gmm("convert", directory, tmp_path / "again.safetensors")
    again = (tmp_path / "again.safetensors").read_bytes()
    assert again == (tmp_path / "direct.safetensors").read_bytes()
