# SPDX-License-Identifier: GPL-2.0
"""What programs may rely on."""

import subprocess
from pathlib import Path

import libgmm.torch
import pytest
import torch
from public_api import check_surface, own_modules

import libgmm


def test_the_names_and_their_parameters():
    public = [name for name in own_modules() if "._" not in name]
    check_surface(Path(__file__).with_name("surface.txt"), public)


@pytest.mark.parametrize(
    "source, cause",
    [
        ('const char *gmm_version(void) { return "0.9.0"; }', "is release 0.9.0, and this package"),
        ("int other;", "undefined symbol: gmm_version"),
    ],
)
def test_another_library_is_refused(python, tmp_path, source, cause):
    other = tmp_path / "other.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", other], input=source, text=True)
    said = python("import libgmm", status=1, GMM_LIBRARY=str(other)).stderr
    assert "ImportError" in said and cause in said and "GMM_LIBRARY" in said


def test_any_framework_gets_a_cast_by_its_name(tmp_path):
    libgmm.torch.save_file({"w": torch.arange(3.0)}, tmp_path / "w")
    loaded = torch.from_dlpack(libgmm.load_tensors(tmp_path / "w", dtype="bf16")["w"])
    assert loaded.dtype == torch.bfloat16 and loaded.tolist() == [0, 1, 2]
    for wrong in "half", "i8", torch.half:
        with pytest.raises(ValueError, match="BF16|does not cast"):
            libgmm.load_tensors(tmp_path / "w", dtype=wrong)


def test_an_argument_of_the_wrong_kind_is_named(tmp_path):
    with pytest.raises(TypeError, match="context is 'cpu'"):
        libgmm.load_tensors(tmp_path / "w", "cpu")
    with pytest.raises(TypeError, match="module is 'x'"):
        libgmm.Context(module="x")
