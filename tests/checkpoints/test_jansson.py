# SPDX-License-Identifier: GPL-2.0
"""The library shares jansson with a program that has given it an allocator."""

import subprocess
import sys

import trace_files as traces
from programs import TOP

# Python cannot load a library that was built with ASan.
LIBRARY = TOP / "build/lib/libgmm.so.1"
KEPT = TOP / "tests/formats/1.0"
PROGRAM = """
import sys
from ctypes import CDLL, CFUNCTYPE, byref, c_size_t, c_void_p, cast, create_string_buffer, addressof

blocks, made = {}, []

@CFUNCTYPE(c_void_p, c_size_t)
def allocate(size):
    block = create_string_buffer(size + 16)
    blocks[addressof(block) + 16] = block
    made.append(size)
    return addressof(block) + 16

@CFUNCTYPE(None, c_void_p)
def release(address):
    del blocks[address]

jansson = CDLL("libjansson.so.4")
jansson.json_set_alloc_funcs(allocate, release)
lib, gmm, out = CDLL(sys.argv[1]), c_void_p(), c_void_p()
shards, trace, saved = (path.encode() for path in sys.argv[2:])

assert not lib.gmm_open(None, byref(gmm)) and not lib.gmm_load(gmm, shards, None, byref(out))
assert not lib.gmm_save(gmm, saved, out, None)
lib.gmm_close(gmm)
assert not lib.gmm_trace_open(trace, None, byref(out)) and lib.gmm_trace_warning(out, c_size_t(0))
lib.gmm_trace_close(out)

jansson.json_get_alloc_funcs(byref(out), None)
assert out.value == cast(allocate, c_void_p).value and made and not blocks
"""


def test_the_allocator_stays_and_gets_back_what_it_gave(tmp_path):
    trace = tmp_path / "trace"
    trace.write_bytes(traces.document([traces.node(2, name='a "b"')]).replace(b"\\", b""))
    command = [sys.executable, "-c", PROGRAM, LIBRARY, KEPT / "shards", trace, tmp_path / "saved"]
    done = subprocess.run(command, env={"GMM_DEVICE": "host"}, capture_output=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, b"")
