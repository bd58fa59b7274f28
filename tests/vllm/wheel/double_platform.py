# SPDX-License-Identifier: GPL-2.0
"""vLLM's CUDA platform on the test double, as a platform plug-in. See ../run."""

import os
import sys


def activate():
    return f"{__name__}.Platform"


def __getattr__(name):
    if name != "Platform":
        raise AttributeError(name)
    # The kernels refer to calls that the double lacks, and that nothing here makes.
    flags = sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_LAZY)
    try:
        from vllm.platforms.cuda import NonNvmlCudaPlatform
    finally:
        sys.setdlopenflags(flags)

    class Platform(NonNvmlCudaPlatform):
        dist_backend = "gloo"

    return Platform
