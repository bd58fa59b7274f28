# SPDX-License-Identifier: GPL-2.0
"""Runs in a guest. Reads the family with the ynl in argv[1], then prints gmmstat's metrics."""

import ctypes
import mmap
import os
import subprocess
import sys
import time

sys.path.insert(0, sys.argv[1])
from lib import YnlFamily  # noqa: E402

SIZE = 8192
PR_SET_NAME = 15

library = ctypes.CDLL("build/lib/libgmm.so.1")
gmm = ctypes.c_void_p()
assert library.gmm_open(None, ctypes.byref(gmm)) == 0
memory = mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE)
memory.write(bytes(SIZE))
address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
adoption = ctypes.c_void_p(address), ctypes.c_size_t(SIZE), None, ctypes.byref(ctypes.c_uint64())
assert library.gmm_adopt(gmm, *adoption) == 0


def expect(message, **attributes):
    wanted = {name.replace("_", "-"): value for name, value in attributes.items()}
    assert {name: message.get(name) for name in wanted} == wanted, message


family = YnlFamily("kmod/gmm.yaml", schema="")
pid = os.getpid()
expect(family.do("totals-get", {}), contexts=1, ranges=1, pinned_bytes=SIZE)
[process] = family.dump("context-get", {})
expect(process, pid=pid, uid=0, comm="python3", pinned_bytes=SIZE, stale_unmap=0)
[tracked] = family.dump("range-get", {"pid": pid})
expect(tracked, addr=address, length=SIZE, flags={"pinned"}, state="valid", label="")

ctypes.CDLL(None).prctl(PR_SET_NAME, b'a"\\\n\xff')
subprocess.run(["build/bin/gmmstat", "--prometheus"], check=True)

family.do("subscribe", {})
memory.close()
# A list up to Linux 6.12, and a queue.Queue in 7.0.
events = getattr(family.async_msg_queue, "queue", family.async_msg_queue)
deadline = time.monotonic() + 30
while not events and time.monotonic() < deadline:
    family.check_ntf()
[event] = events
assert event["name"] == "stale"
expect(event["msg"], pid=pid, addr=address, length=SIZE, cause="unmap")
