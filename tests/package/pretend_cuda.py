# SPDX-License-Identifier: GPL-2.0
"""As much of torch.cuda as libgmm.torch.cudagraphs uses, on the double.

A device tensor is a CPU tensor at a device address, which only the driver may touch. The graphs are
captured with driver calls, of the kernel `mix_state` in libgmm/examples/cublas.
"""

import contextlib
import ctypes
import types

import torch
from conftest import BUILD
from libgmm.torch import _allocator

import libgmm
from libgmm import _c as c

WIDTH = 4
context, driver = libgmm.default_context("cuda"), ctypes.CDLL("libcuda.so.1")


def cu(name, *args):
    assert getattr(driver, name)(*args) == 0, name


def made(name, *args):
    handle = c.pointer()
    cu(name, ctypes.byref(handle), *args)
    return handle


cu("cuCtxPushCurrent_v2", made("cuDevicePrimaryCtxRetain", 0))
stream = made("cuStreamCreate", 1)


def at(tensor):
    return c.u64(tensor.data_ptr())


def copy(dst, src):
    cu("cuMemcpyAsync", at(dst), at(src), c.size(src.nbytes), stream)
    cu("cuStreamSynchronize", stream)
    return dst


class Generator:
    offset = 0

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        self.offset = offset


generator = Generator()
libgmm._tensor.dlpack_device = lambda device: (libgmm._tensor.DL_CPU, 0)
torch.Tensor.is_pinned = lambda self: True
torch.Tensor.copy_ = copy
torch.Tensor.to = lambda self, *_, **__: copy(torch.empty_like(self), self)
torch.cuda.current_stream = lambda device: types.SimpleNamespace(cuda_stream=stream.value)
torch.cuda.synchronize = lambda device=None: cu("cuCtxSynchronize")
torch.cuda.device = lambda device: contextlib.nullcontext()
torch.cuda.default_generators = (generator,)


def tensor(allocator, *values):
    """A tensor with a segment of its own, asked for as PyTorch does. None is the driver."""
    if allocator is None:
        address = made("cuMemAlloc_v2", c.size(1024)).value
    else:
        alloc = _allocator._shim[f"gmm_torch_alloc_{allocator.slot}"]
        alloc.restype = c.pointer
        address = alloc(c.size(1024), 0, stream)
    floats = (ctypes.c_float * len(values)).from_address(address)
    return copy(torch.frombuffer(floats, dtype=torch.float32), torch.tensor(values).float())


def values(tensor):
    return tensor.to("cpu").tolist()


class CUDAGraph:
    """Sets y to x and then w, each plus the state; and the state to half of y's first row."""

    def __init__(self, x, w, state, hidden, y, draws=0):
        module = made("cuModuleLoad", bytes(BUILD / "obj/tests/cublas/kernels.fatbin"))
        function = made("cuModuleGetFunction", module, b"mix_state")
        args = at(y), at(state), at(hidden), c.integer(len(y) // WIDTH), c.integer(WIDTH)
        params = (c.pointer * len(args))(*map(ctypes.addressof, args))
        self.graph, self.draws = c.pointer(), draws

        cu("cuStreamBeginCapture_v2", stream, 0)
        for dst, src in (hidden, x), (hidden[len(x) :], w):
            cu("cuMemcpyDtoDAsync_v2", at(dst), at(src), c.size(src.nbytes), stream)
        cu("cuLaunchKernel", function, 1, 1, 1, WIDTH, 1, 1, 0, stream, params, None)
        cu("cuStreamEndCapture", stream, ctypes.byref(self.graph))

    def raw_cuda_graph(self):
        return self.graph.value

    def replay(self):
        generator.offset += self.draws
        cu("cuGraphLaunch", made("cuGraphInstantiateWithFlags", self.graph, c.u64(0)), stream)
