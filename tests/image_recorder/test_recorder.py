# SPDX-License-Identifier: GPL-2.0
"""The image recorder, preloaded into clients of the double and of a driver that takes anything."""

import functools
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from programs import BUILD, TOP

# Python cannot load a library that was built with ASan.
PLAIN = TOP / "build"
RECORDER = "lib/libgmm_record.so"
DOUBLE, LENIENT = "tests/double", "tests/image_recorder"

BOTH = "-fatbin -gencode arch=compute_90,code=[sm_90,compute_90]"
IMAGES = {
    "sample.ptx": "-ptx -arch=sm_90",
    "sample.cubin": "-cubin -arch=sm_90",
    "relocatable.cubin": "-cubin -arch=sm_90 -rdc=true",
    "blackwell.cubin": "-cubin -arch=sm_100 -lineinfo",
    "sample.fatbin": f"{BOTH} -Xfatbin -compress=false",
    "compressed.fatbin": f"{BOTH} -Xfatbin -compress-all",
}
SYMBOLS = ["linked", "dlsym", "default", "next"]
LOOKUPS = ["lookup", "linked_lookup", "old_lookup", "lookup_of_lookup", "lookup_of_old_lookup"]

pytestmark = pytest.mark.skipif(not (BUILD / DOUBLE).exists(), reason="it needs the CUDA toolkit")
slow = pytest.mark.skipif(not os.environ.get("GMM_TEST_ALL"), reason="scripts/test --all runs it")


@pytest.fixture(scope="module")
def nvcc():
    return subprocess.check_output(["make", "-s", "print-nvcc"], cwd=TOP, text=True).strip()


@pytest.fixture(scope="module")
def image(nvcc, tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")

    @functools.cache
    def build(name):
        if "sm_100" in IMAGES[name] and b"sm_100" not in subprocess.check_output([nvcc, "-h"]):
            pytest.skip("this nvcc is older than sm_100")
        command = [nvcc, *IMAGES[name].split(), "-o", folder / name, TOP / LENIENT / "sample.cu"]
        subprocess.run(command, check=True)
        return folder / name

    return build


def run(command, driver, build=BUILD, **env):
    env = {
        "LD_PRELOAD": str(build / RECORDER),
        "LD_LIBRARY_PATH": str(build / driver),
        "ASAN_OPTIONS": "verify_asan_link_order=0",
        "CUDA_DOUBLE": "",
    } | env
    done = subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def play(scene, route, file, driver, **env):
    run([BUILD / LENIENT / "client", scene, route, file], driver, **env)


def python(code, driver=LENIENT):
    return run([sys.executable, "-c", f"from ctypes import *\n{code}"], driver, PLAIN)


@pytest.mark.parametrize("route", SYMBOLS + LOOKUPS)
@pytest.mark.parametrize("name", ["sample.cubin", "sample.fatbin"])
def test_a_load_is_seen_however_its_call_was_found(image, name, route):
    play("loads", route, image(name), DOUBLE)


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_has_the_size_of_its_file(image, name):
    play("loads", "dlsym", image(name), LENIENT)


@pytest.mark.parametrize("scene", ["wrapper", "failures", "reset", "threads"])
def test_on_the_double(image, scene):
    play(scene, "lookup", image("sample.fatbin"), DOUBLE)


@pytest.mark.parametrize("scene", ["options", "globals", "unloads", "new_version"])
@pytest.mark.parametrize("name", ["sample.ptx", "sample.cubin"])
def test_on_the_lenient_driver(image, name, scene):
    play(scene, "dlsym", image(name), LENIENT)


def test_a_child_that_was_forked_during_a_search_can_unload(image):
    play("fork_in_search", "dlsym", image("sample.ptx"), LENIENT)


def test_a_call_of_unknown_shape_is_left_alone_and_nothing_is_trusted(image):
    play("new_version", "dlsym", image("sample.ptx"), LENIENT, LENIENT_NEW_ABI="1")


@pytest.mark.parametrize("name", ["sample.cubin", "sample.fatbin"])
def test_cuda_bindings(image, name):
    pytest.importorskip("cuda.bindings", reason="it needs NVIDIA's cuda-bindings")
    client = Path(__file__).with_name("recorder_client.py")
    run([sys.executable, "-B", client, image(name)], DOUBLE, PLAIN)


def test_without_a_driver_its_names_are_still_missing():
    code = """
libc = CDLL(None)
libc.dlsym.restype = c_void_p
print(hasattr(libc, "cuModuleLoadData"), libc.dlsym(None, b"cuGetProcAddress_v2"))
print(libc.gmm_recorder_find_v1(c_void_p(1), None, None, None))
print("libcuda" in open("/proc/self/maps").read())
"""
    assert python(code).split() == ["False", "None", "-2", "False"]


def test_a_plugin_keeps_its_own_scope_and_its_own_driver():
    code = """
print(CDLL("libcuda.so.1", RTLD_LOCAL).lenient_finds_itself())
module = c_void_p()
print(CDLL(None).cuModuleLoadData(byref(module), b".version"), module.value)
"""
    assert python(code).split() == ["1", "0", "1"]


def test_it_links_only_the_c_library():
    listing = subprocess.check_output(["readelf", "-d", PLAIN / RECORDER], text=True)
    needed = {line.split("[")[1].split(".")[0] for line in listing.splitlines() if "NEEDED" in line}
    assert "libc" in needed and needed <= {"libc", "libdl", "libpthread", "ld-linux-aarch64"}


@pytest.mark.parametrize("first", [False, True])
def test_the_plain_recorder_works_beside_asan(image, first):
    listing = subprocess.check_output(["ldd", BUILD / LENIENT / "client"], text=True)
    asan = [line.split()[2] for line in listing.splitlines() if "libasan" in line]
    if not asan:
        pytest.skip("GMM_BUILD was not built with ASan's shared runtime")
    preload = [*asan * first, str(PLAIN / RECORDER)]
    play("loads", "lookup", image("sample.fatbin"), DOUBLE, LD_PRELOAD=":".join(preload))


@slow
@pytest.mark.skipif(platform.machine() == "aarch64", reason="the other tests have run on arm64")
def test_arm64(image, tmp_path):
    if not shutil.which("qemu-aarch64") or not shutil.which("aarch64-linux-gnu-gcc"):
        pytest.skip("it needs qemu-user and gcc-aarch64-linux-gnu")
    make = ["make", "-s", f"O={tmp_path}", "CC=aarch64-linux-gnu-gcc", "recorder-tests"]
    subprocess.run(make, cwd=TOP, check=True)
    qemu = [
        "qemu-aarch64",
        "-L",
        "/usr/aarch64-linux-gnu",
        "-E",
        f"LD_PRELOAD={tmp_path / RECORDER}",
    ]
    for route in SYMBOLS:
        command = [*qemu, tmp_path / LENIENT / "client", "loads", route, image("sample.cubin")]
        run(command, LENIENT, tmp_path, LD_PRELOAD="")
