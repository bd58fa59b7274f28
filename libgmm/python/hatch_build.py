# SPDX-License-Identifier: MIT
"""Builds the library and the commands for a wheel, and bundles the libraries that they need.

make reads NVCC, CC and CFLAGS from the environment as usual.
"""

import os
import platform
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARIES = ["libgmm.so.1", "libgmm_python.so"]
# Each is left out where make has no rule for it, as without the CUDA toolkit.
SHIMS = ["libgmm_record.so", "libgmm_torch.so", "libgmm_watch.so"]
COMMANDS = ["gmm", "gmmstat"]
# The others are the C library's and the compiler's, which a manylinux wheel takes from the system.
BUNDLED = re.compile(
    r"^\s*(lib(?:bz2|dw|elf|jansson|lzma|minizip|nl-3|nl-genl-3|uring|xxhash|z|zstd)\.so\S*)"
    r" => (/.*) \(0x",
    re.MULTILINE,
)

# Where distributions keep each licence. xxHash is compiled in from its header.
LICENCES = {
    "bzip2": ["doc/libbz2-1.0/copyright", "licenses/bzip2*/LICENSE"],
    "elfutils": ["doc/libdw1*/copyright", "licenses/elfutils*/COPYING-LGPLV3"],
    "jansson": ["doc/libjansson4/copyright", "licenses/*jansson*/LICENSE", "doc/jansson/LICENSE"],
    "libnl": ["doc/libnl-3-200/copyright", "licenses/libnl*/COPYING"],
    "liburing": ["doc/liburing2/copyright", "licenses/liburing*/*", "doc/liburing/LICENSE"],
    "minizip": ["doc/libminizip1/copyright", "licenses/minizip*/LICENSE*"],
    "xxhash": ["doc/libxxhash-dev/copyright", "licenses/*xxhash*/LICENSE*"],
    "xz": ["doc/liblzma5/copyright", "licenses/xz*/COPYING"],
    "zlib": ["doc/zlib1g/copyright", "licenses/zlib*/LICENSE*", "licenses/zlib/README"],
    "zstd": ["doc/libzstd1/copyright", "licenses/*zstd*/LICENSE"],
}
# Debian's files refer to the text of a common licence, which has to come with them.
COMMON_LICENCE = re.compile(r"/usr/share/common-licenses/([\w.-]*\w)")


def make(top: str, build: Path) -> list[Path]:
    if not shutil.which("make"):
        raise SystemExit("libgmm: there is no make; install it and a C compiler")
    command = ["make", "-s", "-C", top, f"O={build}"]
    # One layer of quoting each for make and for the shell.
    command.append(f"LDFLAGS={os.environ.get('LDFLAGS', '')} -s -Wl,-rpath,\\$$ORIGIN")
    files = [build / "lib" / name for name in LIBRARIES]
    files += [build / "bin" / name for name in COMMANDS]
    for shim in (build / "lib" / name for name in SHIMS):
        if subprocess.run([*command, "-n", shim], capture_output=True).returncode == 0:
            files.append(shim)
    if subprocess.run([*command, f"-j{len(os.sched_getaffinity(0))}", *files]).returncode:
        raise SystemExit(
            "libgmm: the build has failed. It needs a C compiler and the headers of jansson, "
            "libcurl, libdw, libnl, liburing, minizip, xxHash and zlib (on Debian: gcc pkgconf "
            "libcurl4-openssl-dev libdw-dev libjansson-dev libminizip-dev libnl-genl-3-dev "
            "liburing-dev libxxhash-dev zlib1g-dev)"
        )
    return files


def private_name(soname: str) -> str:
    return soname.replace("lib", "libgmm-", 1)


def bundle(files: list[Path], lib: Path) -> None:
    """Copies the files, and renames their dependencies: a process loads each soname once."""
    if not shutil.which("patchelf"):
        raise SystemExit("libgmm: there is no patchelf; install it")
    needed = dict(BUNDLED.findall(subprocess.check_output(["ldd", *files], text=True)))
    copies = [shutil.copy(file, lib) for file in files]
    for name, source in needed.items():
        renamed = private_name(name)
        copies.append(shutil.copy(source, lib / renamed))
        subprocess.check_call(["patchelf", "--set-soname", renamed, copies[-1]])
        # minizip needs zlib.
        subprocess.check_call(["patchelf", "--set-rpath", "$ORIGIN", copies[-1]])
    for name in needed:
        subprocess.check_call(["patchelf", "--replace-needed", name, private_name(name), *copies])
    # Unlike a RUNPATH, an RPATH comes before LD_LIBRARY_PATH, which may have another libgmm.
    for name in COMMANDS:
        subprocess.check_call(["patchelf", "--force-rpath", "--set-rpath", "$ORIGIN", lib / name])


def platform_tag() -> str:
    system = sysconfig.get_platform().replace("-", "_")
    libc, version = platform.libc_ver()
    if libc != "glibc":
        return system
    return system.replace("linux", "_".join(["manylinux", *version.split(".")[:2]]), 1)


class Hook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.build_dir = tempfile.TemporaryDirectory(prefix="libgmm-")
        build = Path(self.build_dir.name)
        editable = version == "editable"
        lib = Path(self.root, "libgmm/python/libgmm/lib") if editable else build / "bundle"
        shutil.rmtree(lib, ignore_errors=True)
        lib.mkdir()

        bundle(make(self.root, build), lib)
        if not editable:
            build_data["force_include"][str(lib)] = "libgmm/lib"
            self.add_licences(build_data["extra_metadata"], lib)
        build_data.update(pure_python=False, tag=f"py3-none-{platform_tag()}")

    def add_licences(self, metadata: dict[str, str], lib: Path) -> None:
        for name, patterns in LICENCES.items():
            if name == "zstd" and not any(lib.glob("*-zstd.*")):
                continue  # only some builds of elfutils need it
            found = [file for pattern in patterns for file in Path("/usr/share").glob(pattern)]
            if found:
                metadata[str(found[0])] = f"licenses/{name}"
                for common in COMMON_LICENCE.finditer(found[0].read_text(errors="replace")):
                    if os.path.exists(common[0]):
                        metadata[common[0]] = f"licenses/common/{common[1]}"
            else:
                self.app.display_warning(
                    f"{name}'s licence was not found: do not distribute the wheel"
                )

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.build_dir.cleanup()
