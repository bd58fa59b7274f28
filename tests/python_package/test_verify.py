# SPDX-License-Identifier: GPL-2.0
"""libgmm.verify()."""

import pytest
import torch
from libgmm.torch import save_file
from samples import damage

import libgmm


@pytest.mark.parametrize("checksums", [True, False])
def test_it_tells_whether_there_were_checksums(tmp_path, checksums):
    a = torch.ones(3)
    save_file({"a": a, "tie": a, "none": torch.ones(0)}, tmp_path / "w", checksums=checksums)
    assert libgmm.verify(tmp_path / "w") is checksums


def test_damage_in_any_shard_raises_without_a_framework(tmp_path, python):
    save_file({"a": torch.ones(99), "b": torch.ones(99)}, tmp_path / "w", shard_size=400)
    damage(max((tmp_path / "w").glob("*.safetensors")))
    script = "import sys; sys.modules.update(torch=None, numpy=None); import libgmm as g; g.verify('w')"
    said = python(script, status=1).stderr
    assert "FormatError" in said and '"b"' in said and "checksum" in said


def test_a_truncated_file_raises_without_checksums(tmp_path):
    save_file({"a": torch.ones(99)}, path := tmp_path / "w", checksums=False)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(libgmm.FormatError):
        libgmm.verify(path)
