# SPDX-License-Identifier: GPL-2.0
"""The package over gmm.ko. "scripts/test guest-python" runs this in a guest, and it prints TAP.

An emulator is slow, so this needs NumPy alone: no PyTorch and no pytest.
"""

import ctypes
import mmap
import os
import resource
import sys
import tempfile
import traceback

import libgmm.numpy as gn
import numpy as np
from libgmm._abi import gmm_check
from sparse import resident, zeroes

import libgmm

MIB = 1 << 20
libc = ctypes.CDLL(None)
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
MAP_FIXED = 0x10


def pinned():
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith("VmPin"))


def is_alive(tensor):
    try:
        gmm_check(tensor.storage.handle, tensor.storage.id)
    except libgmm.StaleError:
        return False
    return True


def drop_beside_live_tensors(size, pins):
    zeroes("large", [size] * (300 * MIB // size))
    tensors = list(libgmm.load_tensors("large", libgmm.Context(module=True)).values())
    assert (pinned() > 256 * MIB) == pins
    kept = [tensors[0], tensors[-1]]
    for tensor in kept:
        tensor.storage.buffer()[-1] = 7
    before = resident()

    del tensors[len(tensors) // 2]
    assert all(map(is_alive, tensors))
    del tensors
    assert all(is_alive(tensor) and tensor.storage.buffer()[-1] == 7 for tensor in kept)
    assert before - resident() > 230 * MIB and pinned() < 16 * MIB

    gn.save_file({"w": np.from_dlpack(kept[1])}, "kept")
    assert gn.load_file("kept")["w"].sum() == 7

    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED
    libc.mmap(kept[0].address, mmap.PAGESIZE, mmap.PROT_READ, flags, -1, 0)
    assert not is_alive(kept[0])


def test_dropping_large_tensors_frees_their_pages_and_leaves_their_neighbours_ids():
    drop_beside_live_tensors(20 * MIB, pins=True)


def test_dropping_small_tensors_does_too():
    drop_beside_live_tensors(MIB + 256, pins=True)


def test_so_it_is_for_a_user_who_may_not_pin():
    os.chmod(".", 0o777)
    os.chmod("/dev/gmm", 0o444)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
    os.setuid(65534)
    drop_beside_live_tensors(20 * MIB, pins=False)


def test_saves_and_loads_give_the_arrays_back():
    assert libgmm.default_context().module_abi
    w = np.arange(MIB, dtype="f").reshape(1024, -1)
    expected = w.copy()
    gn.save_file({"w": w, "t": w.T}, "model")
    saving = libgmm.save_async({"step": 3, "w": w}, "state")
    w.fill(0)
    saving.result()
    for loaded in (gn.load_file("model"), gn.load_file("model", shared="require")):
        assert np.array_equal(loaded["w"], expected) and np.array_equal(loaded["t"], expected.T)
    state = libgmm.load("state")
    assert state["step"] == 3 and np.array_equal(state["w"], expected)


def test_a_forked_child_leaves_its_parents_tensors_alone():
    gn.save_file({"w": np.arange(4096)}, "model")
    path, tensor = os.path.abspath("model"), libgmm.load_tensors("model")["w"]

    def child():
        tensor.storage.buffer()[0] = 9
        assert gn.load_file(path)["w"][5] == 5

    assert passes(child)
    assert is_alive(tensor) and np.array_equal(np.from_dlpack(tensor), np.arange(4096))


def passes(test):
    """Runs a test in a process and a directory of its own."""
    with tempfile.TemporaryDirectory() as directory:
        if pid := os.fork():
            return os.waitpid(pid, 0)[1] == 0
        try:
            os.chdir(directory)
            os.environ["GMM_SHARED_DIR"] = f"{directory}/shared-cache"
            test()
        except BaseException:
            print("# " + traceback.format_exc().rstrip().replace("\n", "\n# "), flush=True)
            os._exit(1)
        os._exit(0)


if __name__ == "__main__":
    results = []
    for name, test in [each for each in globals().items() if each[0].startswith("test_")]:
        results.append(passes(test))
        print("ok" if results[-1] else "not ok", len(results), name, flush=True)
    sys.exit(not all(results))
