# SPDX-License-Identifier: GPL-2.0
"""Each module refuses a PyTorch that it is not safe on."""

import pytest

REST = ["ids", "casts", "graphs", "cudagraphs", "memory", "distributed"]


@pytest.mark.parametrize(
    "version, refused",
    [
        ("2.7.1+cpu", ["", *REST]),
        ("2.8.0+cu128", REST),
        ("2.10.0", REST),
        ("2.11.0a0+git1234567", []),
    ],
)
def test_an_old_pytorch_is_refused_at_import(python, version, refused):
    done = python(f"""
        import importlib, torch, torch.distributed.checkpoint
        torch.__version__, begin = {version!r}, torch.cuda.CUDAGraph.capture_begin
        for name in {["", *REST]}:
            try:
                importlib.import_module(f"libgmm.torch.{{name}}".rstrip("."))
            except ImportError as error:
                assert "or later, and this is {version}" in str(error), error
                assert torch.cuda.CUDAGraph.capture_begin is begin
                print(name)
    """)
    assert done.stdout.splitlines() == refused
