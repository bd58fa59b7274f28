# SPDX-License-Identifier: GPL-2.0
"""Writes traces whose storages have given lifetimes."""

import json


def side(tensors):
    return {
        "values": [[number, number, 0, size, 1, device] for number, size, device in tensors],
        "shapes": [[size] for _, size, _ in tensors],
        "types": ["Tensor(unsigned char)"] * len(tensors),
        "strides": [[1]] * len(tensors),
    }


def write_trace(path, storages, maker="aten::empty"):
    """Each storage is (born, dead, bytes, device), on a clock that only gives their order."""
    events = [
        (when, dies, (number, size, device))
        for number, (*life, size, device) in enumerate(storages, 1)
        for dies, when in enumerate(life)
    ]
    nodes = [
        {
            "id": number,
            "name": "aten::sum" if dies else maker,
            "ctrl_deps": 1,
            "inputs": side([tensor] if dies else []),
            "outputs": side([] if dies else [tensor]),
            "attrs": [{"name": "op_schema", "type": "string", "value": "op(...) -> Tensor"}],
        }
        for number, (_, dies, tensor) in enumerate(sorted(events), 2)
    ]
    path.write_text(json.dumps({"schema": "1.1.1-chakra.0.0.4", "nodes": nodes}))
    return path
