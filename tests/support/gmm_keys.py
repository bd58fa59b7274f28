# SPDX-License-Identifier: GPL-2.0
"""Writes the gmm.* keys of a header from Documentation/formats.rst, without libgmm."""

import json
import struct

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

CHUNK = 256 << 10
TENSORS = {
    "long": ("U8", [CHUNK + 5], bytes(range(256)) * 1024 + b"tail!"),
    "empty": ("F32", [0, 3], b""),
    "grid": ("U16", [2, 3], struct.pack("<6H", *range(6))),
}


def keys(tensors, **views):
    digest, sums = 0, ""
    for name, (dtype, shape, data) in tensors.items():
        parts = [name.encode(), dtype.encode(), *(struct.pack("<Q", size) for size in shape)]
        for part in parts if data else []:
            digest = xxh3_64_intdigest(part, digest)
        sums += "".join(xxh3_64_hexdigest(data[at:][:CHUNK]) for at in range(0, len(data), CHUNK))
    text = json.dumps(views) if views else ""
    return {
        "gmm.layout": f"{digest:016x}",
        "gmm.checksums": sums,
        "gmm.views_checksum": xxh3_64_hexdigest(text.encode()),
    } | ({"gmm.views": text} if views else {})


def view(**changes):
    return {"of": "grid", "offset": 1, "shape": [2, 2], "strides": [1, 3]} | changes
