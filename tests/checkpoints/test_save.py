# SPDX-License-Identifier: GPL-2.0
"""What gmm saves, as the reference reads it and as Documentation/formats.rst describes it."""

import ctypes
import json
import struct

import numpy as np
import pytest
import reference
import safetensors
from programs import runner

KEEP_VIEWS = 4
TIES_ONCE = 8
CHUNK = 256 << 10
BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "I16 U16 F16 BF16",
    32: "I32 U32 F32",
    64: "C64 F64 I64 U64",
}

rng = np.random.default_rng(0)
W = rng.random((301, 523), np.float32)
SOURCE = {
    "w": ("F32", list(W.shape), W.tobytes()),
    "empty": ("F64", [0, 3], b""),
    "scalar": ("I16", [], b"\1\2"),
    "": ("U8", [CHUNK], rng.bytes(CHUNK)),
    'q"\\\n\x1fé😀': ("U8", [1], b"x"),
    **{
        dtype: (dtype, [3, 4], rng.bytes(12 * bits // 8))
        for bits, dtypes in BITS.items()
        for dtype in dtypes.split()
    },
}
DENSE_VIEWS = {
    "w.tied": SOURCE["w"],
    "w.turned": ("F32", list(W.T.shape), W.T.tobytes()),
    "w.head": ("F32", [2, W.shape[1]], W[:2].tobytes()),
}


@pytest.fixture
def resave(device, tmp_path):
    def resave(shard_size=0, flags=0):
        source = reference.write(tmp_path / "in", SOURCE)
        runner("tests/checkpoints/resave", device)(
            source, tmp_path / "out", str(shard_size), str(flags)
        )
        return tmp_path / "out"

    return resave


def metadata(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()


def xxh3(data, seed=0):
    function = ctypes.CDLL("libxxhash.so.0").XXH3_64bits_withSeed
    function.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_uint64]
    function.restype = ctypes.c_uint64
    return function(data, len(data), seed)


def header_checksum(path):
    raw = path.read_bytes()
    return xxh3(raw[8 : 8 + struct.unpack_from("<Q", raw)[0]].rstrip(b" ")[:-65])


def check_layout_and_checksums(path):
    raw, tensors = path.read_bytes(), reference.read(path)
    start = 8 + struct.unpack_from("<Q", raw)[0]
    header = json.loads(raw[8:start])
    layout, sums = 0, ""
    for name in sorted(tensors, key=lambda name: header[name]["data_offsets"]):
        dtype, shape, data = tensors[name]
        if not data:
            continue
        width = max(1, len(data) // int(np.prod(shape)))
        assert (start + header[name]["data_offsets"][0]) % width == 0
        for part in name.encode(), dtype.encode(), *(struct.pack("<Q", n) for n in shape):
            layout = xxh3(part, layout)
        sums += "".join(f"{xxh3(data[at : at + CHUNK]):016x}" for at in range(0, len(data), CHUNK))
    assert metadata(path)["gmm.layout"] == f"{layout:016x}"
    assert metadata(path)["gmm.checksums"] == sums
    views = metadata(path).get("gmm.views", "").encode()
    assert metadata(path)["gmm.views_checksum"] == f"{xxh3(views):016x}"
    text = raw[8:start].rstrip(b" ")
    assert text[-65:] == f"{header_checksum(path):064b}}}".translate({48: " ", 49: "\t"}).encode()


def test_the_reference_reads_one_file(resave):
    path = resave()
    assert reference.read(path) == SOURCE | DENSE_VIEWS
    assert "w.tied" not in metadata(path) and metadata(path)["format"] == "pt"
    assert json.loads(metadata(path)["gmm.copies"]) == {"w.tied": "w"}
    check_layout_and_checksums(path)


def test_the_reference_reads_shards(resave):
    folder = resave(shard_size=300_000)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shards, tensors = sorted(folder.glob("*.safetensors")), {}
    assert len(shards) > 2
    for path in shards:
        assert metadata(path)["format"] == "pt"
        assert "w.tied" not in metadata(path)
        check_layout_and_checksums(path)
        for name, tensor in reference.read(path).items():
            assert index["weight_map"].pop(name) == path.name
            tensors[name] = tensor
    assert tensors == SOURCE | DENSE_VIEWS
    total = sum(len(data) for _, _, data in tensors.values())
    assert index == {"metadata": {"total_size": total}, "weight_map": {}}
    assert {metadata(path)["gmm.shard_count"] for path in shards} == {str(len(shards))}
    sums = "".join(f"{header_checksum(path):016x}" for path in shards[:-1])
    assert metadata(shards[-1])["gmm.shard_checksums"] == sums


def test_the_index_records_a_tie_that_is_stored_once(resave):
    folder = resave(shard_size=300_000, flags=TIES_ONCE)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert index["metadata"]["w.tied"] == "w" and "w.tied" not in index["weight_map"]


def test_kept_views_are_described_and_only_ties_recorded(resave):
    path = resave(flags=KEEP_VIEWS)
    assert reference.read(path) == SOURCE
    assert json.loads(metadata(path)["gmm.views"]) == {
        name: {"of": "w", "offset": 0, "shape": shape, "strides": strides}
        for name, shape, strides in [
            ("w.tied", [301, 523], [523, 1]),
            ("w.turned", [523, 301], [1, 523]),
            ("w.head", [2, 523], [523, 1]),
        ]
    }
    assert json.loads(metadata(path)["gmm.base_shapes"]) == {"w": [301, 523]}
    assert {key for key in metadata(path) if not key.startswith("gmm.")} == {"w.tied", "format"}
