# SPDX-License-Identifier: GPL-2.0
"""usage: recorder_client.py IMAGE

Loads IMAGE through NVIDIA's cuda-bindings, which find the driver's calls with cuGetProcAddress,
and checks that the preloaded recorder has it.
"""

import ctypes
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "double/cuda_bindings"))
from bindings_client import cu, start  # noqa: E402


def recorded(function=0, kernel=0):
    image, size = ctypes.c_void_p(), ctypes.c_size_t()
    handles = (ctypes.c_void_p(int(handle)) for handle in (function, kernel))
    err = ctypes.CDLL(None).gmm_recorder_find_v1(*handles, ctypes.byref(image), ctypes.byref(size))
    return None if err else ctypes.string_at(image, size.value)


cu.Init(0)
start()
path, image = sys.argv[1].encode(), Path(sys.argv[1]).read_bytes()
for module in (
    cu.ModuleLoad(path),
    cu.ModuleLoadData(image),
    cu.ModuleLoadDataEx(image, 0, None, None),
    cu.ModuleLoadFatBinary(image),
):
    assert recorded(cu.ModuleGetFunction(module, b"sample")) == image
for library in (
    cu.LibraryLoadData(image, None, None, 0, None, None, 0),
    cu.LibraryLoadFromFile(path, None, None, 0, None, None, 0),
):
    kernel = cu.LibraryGetKernel(library, b"sample")
    assert recorded(kernel=kernel) == recorded(cu.KernelGetFunction(kernel)) == image
    cu.LibraryLoadData(recorded(kernel=kernel), None, None, 0, None, None, 0)
