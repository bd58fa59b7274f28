# SPDX-License-Identifier: GPL-2.0
"""Tests of libgmm in other libraries. They have the fixtures of the package's own tests."""

import runpy
from pathlib import Path

import torch

_package = runpy.run_path(str(Path(__file__).parents[1] / "python_package/conftest.py"))
TOP, BUILD = _package["TOP"], _package["BUILD"]
python, private_shared_cache = _package["python"], _package["private_shared_cache"]

# OpenMP's threads do not survive a fork, and a sum's last bits depend on how many there are.
torch.set_num_threads(1)
