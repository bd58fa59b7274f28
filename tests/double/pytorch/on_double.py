# SPDX-License-Identifier: GPL-2.0
"""Puts PyTorch's CUDA build on the double. The python of scripts/on-double imports it at start.

Neither LD_LIBRARY_PATH nor LD_PRELOAD would do: PyTorch's libraries have an RPATH, and programs
choose their children's LD_PRELOAD.
"""

import ctypes
import os
import sys
from importlib.machinery import PathFinder

OPERATORS = os.path.join(sys.prefix, "operators.so")
RUNTIME = os.path.join(sys.prefix, "../../cudart/libcudart.so.13")


def redirect_runtime():
    """PyTorch also opens NVIDIA's runtime by its path, and other packages would then find that."""
    original = ctypes.CDLL.__init__

    def init(self, name, *args, **kwargs):
        if name and os.path.basename(os.fsdecode(name)).startswith("libcudart.so"):
            name = RUNTIME
        original(self, name, *args, **kwargs)

    ctypes.CDLL.__init__ = init


def replace_operators(torch):
    empty_kernels = "empty_kernels" in os.environ.get("CUDA_DOUBLE", "").split(",")
    ctypes.CDLL(OPERATORS, ctypes.RTLD_GLOBAL).torch_operators_install(empty_kernels)
    # These have no code for the CPU, and cuDNN needs the driver's private tables.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    if not empty_kernels:
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)


class TorchFinder:
    """Calls replace_operators() at the end of `import torch`."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec:
            execute = spec.loader.exec_module

            def exec_module(module):
                execute(module)
                replace_operators(module)

            spec.loader.exec_module = exec_module
        return spec


# The double resolves faults in device memory only on the thread that runs the kernel.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
# It has no IPC.
os.environ["TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC"] = "0"
ctypes.CDLL(RUNTIME, ctypes.RTLD_GLOBAL)
redirect_runtime()
sys.meta_path.insert(0, TorchFinder)
