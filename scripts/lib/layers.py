# SPDX-License-Identifier: MIT
"""Checks the library's structure: layers.py OBJECTS, the directory that libgmm/ was compiled into.

Documentation/design.rst gives the rules.
"""

import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

LIBRARY = Path("libgmm")

# A directory may use only those before it.
LAYERS = [
    *("include", "core", "json", "track", "rcache", "device"),
    *("context", "pool", "storage", "adopt", "stream", "alloc", "tensor"),
    *("io", "checkpoint", "load", "save", "shared", "sleep"),
    *("graph", "trace", "init"),
]

# Directories that use the public API alone.
CLIENTS = ["examples", "python", "shims"]

# The benchmarks' bare loops link the library's build of XXH3, so that only the rest differs.
ALLOWED_INCLUDES = {(Path("tools/bench/io_bare.c"), "core/checksum.h")}
# The shim of "gmm watch" cannot link the library, and has its own copy of these.
BORROWED = {Path("libgmm/shims/watch"): ("core", "track")}

# What only one directory of the library may mention.
RESERVED = {
    r'#include <cuda|"libcuda': "libgmm/device/cuda",
    r'"/dev/gmm"|\bGMM_IOC_': "libgmm/track",
}


def layer_of(path: Path) -> str | None:
    return path.parts[1] if path.is_relative_to(LIBRARY) and path.parts[1] in LAYERS else None


def is_upward(user: str, used: str) -> bool:
    return LAYERS.index(used) > LAYERS.index(user)


def check_line(path: Path, line: str) -> Iterator[str]:
    layer = layer_of(path)
    if include := re.match(r'\s*#\s*include\s*["<](.*)[">]', line):
        used = include[1].split("/")[0]
        if used == "..":
            yield "includes by a relative path"
        elif used in BORROWED.get(path.parent, ()):
            pass
        elif used in LAYERS and not layer and (path, include[1]) not in ALLOWED_INCLUDES:
            yield f"includes {used}/, and is a client of the public API only"
        elif used in LAYERS and layer and is_upward(layer, used):
            yield f"{layer}/ may not include {used}/"
    for pattern, owner in RESERVED.items():
        if layer and re.search(pattern, line) and not path.is_relative_to(owner):
            yield f"this belongs in {owner}/"


def check_sources(sources: list[Path]) -> Iterator[str]:
    tags: dict[str, str] = {}
    for path in sources:
        if path.is_relative_to(LIBRARY) and path.parts[1] not in LAYERS + CLIENTS:
            yield f"{path}: its directory is not in LAYERS"
        for number, line in enumerate(path.read_text().splitlines(), 1):
            where = f"{path}:{number}"
            yield from (f"{where}: {problem}" for problem in check_line(path, line))
            for tag in re.findall(r"\b(?:struct|union|enum) (\w+) \{", line):
                if layer_of(path) and tags.setdefault(tag, where) != where:
                    yield f"{where}: the tag {tag} is also defined at {tags[tag]}"


def prefixes(sources: list[Path]) -> dict[Path, set[str]]:
    """For each directory: its name, its parents', and those of headers that no other one has."""
    owners = defaultdict(set)
    for path in sources:
        if path.suffix == ".h" and layer_of(path) not in (None, "include"):
            owners[path.stem].add(path.parent)
    directories = {path.parent for path in sources if layer_of(path)}
    return {
        directory: set(directory.parts[1:])
        | {stem for stem, found in owners.items() if found == {directory} and stem not in LAYERS}
        for directory in directories
    }


def symbols(path: Path, which: str) -> list[str]:
    command = ["nm", "--extern-only", "--format=just-symbols", which, str(path)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()


def check_objects(sources: list[Path], top: Path) -> Iterator[str]:
    """A prototype in a low directory can hide an upward call from the check of includes."""
    objects = {path: top / path.with_suffix(".o") for path in sources if path.suffix == ".c"}
    objects = {path: built for path, built in objects.items() if layer_of(path) and built.exists()}
    if not objects:
        yield f"{top}: has no objects of the library"
    exported = re.findall(r"(\w+);", (LIBRARY / "libgmm.map").read_text())
    allowed = prefixes(sources)
    defined: dict[str, Path] = {}
    for path, built in objects.items():
        for name in symbols(built, "--defined-only"):
            defined[name] = path
            own = allowed[path.parent]
            if name not in exported and not any(f"{name}_".startswith(f"{p}_") for p in own):
                yield f"{path}: {name} is not static, and starts with none of {sorted(own)}"
    for path, built in objects.items():
        for name in symbols(built, "--undefined-only"):
            if name in defined and is_upward(path.parts[1], defined[name].parts[1]):
                yield f"{path}: uses {name} of {defined[name]}, which is in a later directory"


def main() -> int:
    sources = [path for top in (LIBRARY, Path("tools")) for path in sorted(top.rglob("*.[ch]"))]
    problems = [*check_sources(sources), *check_objects(sources, Path(sys.argv[1]))]
    for problem in problems:
        print(problem)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
