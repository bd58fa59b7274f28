# SPDX-License-Identifier: MIT
"""Checks the layering: who may include what, and who may call the driver and the module."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A folder of libgmm/ may include only those before it.
LAYERS = ["include", "core", "track", "device", "storage", "tensor", "file", "graph", "trace"]

# What only one folder of the library may mention.
RESERVED = {
    r'#include <cuda|"libcuda': "libgmm/device/cuda",
    r'"/dev/gmm"|\bGMM_IOC_': "libgmm/track",
}


def layer_of(path: Path) -> str | None:
    return path.parts[1] if path.parts[0] == "libgmm" and path.parts[1] in LAYERS else None


def check_line(path: Path, line: str) -> Iterator[str]:
    layer = layer_of(path)
    if include := re.match(r'\s*#\s*include\s*["<](.*)[">]', line):
        folder = include[1].split("/")[0]
        if folder == "..":
            yield "includes by a relative path"
        elif folder in LAYERS and not layer:
            yield f"includes {folder}/, and is a client of the public API only"
        elif folder in LAYERS and layer and LAYERS.index(folder) > LAYERS.index(layer):
            yield f"{layer}/ may not include {folder}/"
    for pattern, owner in RESERVED.items():
        if layer and re.search(pattern, line) and not path.is_relative_to(owner):
            yield f"this belongs in {owner}/"


def main() -> int:
    problems = [
        f"{path}:{number}: {problem}"
        for top in ("libgmm", "tools")
        for path in sorted(Path(top).rglob("*.[ch]"))
        for number, line in enumerate(path.read_text().splitlines(), 1)
        for problem in check_line(path, line)
    ]
    for problem in problems:
        print(problem)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
