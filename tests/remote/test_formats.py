# SPDX-License-Identifier: GPL-2.0
"""Every kind of checkpoint gives from a URL what it gives from a disk."""

import shutil

import pytest
from libgmm.numpy import load_file
from programs import TOP, data  # noqa: F401
from sample import check
from servers import Server


@pytest.mark.parametrize("name", ["burn_mixed_types.pt", "burn_legacy_with_offsets.pt"])
def test_a_file_of_torch_save(data, gmm, tmp_path, name):  # noqa: F811
    with Server(data / "torch") as server:
        gmm("convert", f"{server.url}/{name}", tmp_path / "remote")
    gmm("convert", data / "torch" / name, tmp_path / "local")
    assert (tmp_path / "remote").read_bytes() == (tmp_path / "local").read_bytes()
    assert len(server.requests) <= 2


def test_a_distributed_checkpoint_and_its_entry(tmp_path):
    kept = min(TOP.glob("tests/formats/**/manifest.safetensors")).parent
    directory = shutil.copytree(kept, tmp_path / "copy")
    expected = load_file(directory)
    assert expected
    with Server(directory) as server:
        check(load_file(server.url), expected)
        for source in server.url, server.url, directory, directory:
            check(load_file(source, shared="require"), expected)
        min(directory.glob("tensors-*")).unlink()
        for source in server.url, directory:
            with pytest.raises(FileNotFoundError):
                load_file(source, shared="require")
