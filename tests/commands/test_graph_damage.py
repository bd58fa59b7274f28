# SPDX-License-Identifier: GPL-2.0
"""gmm graph show and gmm_graphs_load() agree about damaged graph files of both kinds."""

import copy
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import reference
from programs import BUILD, TOP

# Python cannot load a library that was built with a sanitizer.
PLAIN = TOP / "build"
FILES = {"graph": "graph-sm90.safetensors", "cuda-graph": "imported.safetensors"}
ABSENT = object()

# Prints the error of each file's load, or an empty line. Nothing is launched.
LOAD = """
import ctypes, struct, sys
lib = ctypes.CDLL(sys.argv[1])
lib.gmm_last_error.restype = ctypes.c_char_p
gmm, out = ctypes.c_void_p(), ctypes.c_void_p()
any_device = struct.pack("NPPIIP", struct.calcsize("NPPIIP"), 0, 0, 1, 0, 0)
assert not lib.gmm_open(None, ctypes.byref(gmm))
for path in sys.argv[2:]:
    failed = lib.gmm_graphs_load(gmm, path.encode(), any_device, ctypes.byref(out))
    print(lib.gmm_last_error().decode() if failed else "")
    if not failed:
        lib.gmm_graphs_release(out)
"""

# What only a load can find: what the driver refuses, and damage to an image or to saved memory.
NEEDS_A_DEVICE = re.compile(
    r"\(CUDA_ERROR_\w+\)$|an attribute that needs a newer libgmm|an arena's base must be"
    r"|no entry point of that name|takes different arguments|is not registered in this context"
    r'|"(image|memory)\.\d+" does not match its checksum'
)

pytestmark = [
    pytest.mark.parametrize("device", ["cuda"], indirect=True),
    pytest.mark.parametrize("kind", FILES),
]


def replacements(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [ABSENT, not value, 0]
    if isinstance(value, int):
        return [ABSENT, -1, value + 1, value + 4096, 1 << 62]
    if isinstance(value, str):
        return [ABSENT, value + "0", *{"input": ["scratch"], "output": ["weight"]}.get(value, [])]
    if isinstance(value, list):
        return [ABSENT, {}, value + value[:1]]
    return [ABSENT, []]


def edits(value: Any) -> Iterator[Any]:
    """Yields copies of some JSON, each with one part replaced or removed."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for new in [*replacements(value[key]), *edits(value[key])]:
                edited = copy.copy(value)
                edited[key] = new
                if new is ABSENT:
                    del edited[key]
                yield edited


def compare(paths: list[Path]) -> int:
    """Checks that both give the same verdict in the same words. Returns how many are refused."""
    env = os.environ | {"GMM_DEVICE": "cuda", "LD_LIBRARY_PATH": str(PLAIN / "tests/double")}
    command = [sys.executable, "-c", LOAD, PLAIN / "lib/libgmm.so", *paths]
    errors = subprocess.check_output(command, env=env, text=True).splitlines()
    refused, disagreements = 0, []
    for path, error in zip(paths, errors, strict=True):
        command = [BUILD / "bin/gmm", "graph", "show", path]
        show = subprocess.run(command, capture_output=True, text=True)
        if error and not show.returncode and NEEDS_A_DEVICE.search(error):
            continue
        refused += show.returncode
        if (show.returncode, show.stderr) != ((1, f"gmm: {error}\n") if error else (0, "")):
            disagreements.append(f"load: {error!r}, show: {show.stderr!r}")
    assert not disagreements, "\n".join(disagreements)
    return refused


def original(kind: str) -> Path:
    return TOP / "tests/formats/1.0" / FILES[kind]


def rewritten(path: Path, kind: str, blobs: dict[str, bytes]) -> Path:
    """Writes no checksums, so that the damage reaches the parser."""
    tensors = {name: ("U8", [len(data)], data) for name, data in blobs.items()}
    return reference.write(path, tensors, {"gmm.kind": kind})


def blobs_of(kind: str) -> dict[str, bytes]:
    return {name: tensor[2] for name, tensor in reference.read(original(kind)).items()}


def test_the_undamaged_file(tmp_path: Path, device: str, kind: str) -> None:
    assert compare([original(kind), rewritten(tmp_path / "g", kind, blobs_of(kind))]) == 0


@pytest.mark.parametrize("name", ["manifest", "graph.0"])
def test_each_value_of_the_json(tmp_path: Path, device: str, kind: str, name: str) -> None:
    blobs = blobs_of(kind)
    paths = [
        rewritten(tmp_path / str(i), kind, blobs | {name: json.dumps(edited).encode()})
        for i, edited in enumerate(edits(json.loads(blobs[name])))
    ]
    assert compare(paths) > len(paths) / 2


def test_each_blob_missing_or_short(tmp_path: Path, device: str, kind: str) -> None:
    blobs = blobs_of(kind)
    needed = [name for name in blobs if not name.startswith("test.")]
    damaged = [{k: v for k, v in blobs.items() if k != name} for name in needed]
    damaged += [blobs | {n: blobs[n][:-1]} for n in needed if not n.startswith("image.")]
    paths = [rewritten(tmp_path / str(i), kind, each) for i, each in enumerate(damaged)]
    assert compare(paths) == len(paths)


def test_flipped_bits_in_the_header_and_the_json(tmp_path: Path, device: str, kind: str) -> None:
    data, blobs = original(kind).read_bytes(), blobs_of(kind)
    offsets = [*range(0, 8 + int.from_bytes(data[:8], "little"), 17)]
    for text in blobs["manifest"], blobs["graph.0"]:
        offsets += range(data.index(text), data.index(text) + len(text), 61)
    for at in offsets:
        (tmp_path / str(at)).write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    assert compare([tmp_path / str(at) for at in offsets]) > len(offsets) * 0.9
