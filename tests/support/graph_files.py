# SPDX-License-Identifier: GPL-2.0
"""Writes graph files from their description in Documentation/formats.rst, without libgmm."""

import json
import math
import struct

import reference


def layout(dtype, *shape, strides=None):
    dense = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
    return {"dtype": dtype, "shape": list(shape), "strides": strides or dense}


def binding(name, role, layout, place="device"):
    return {"name": name, "role": role, "place": place, "layout": layout}


def node(op, after, *operands, **more):
    return {"op": op, "after": after, "operands": [list(each) for each in operands], **more}


def graph(layouts, bindings, nodes, scratch_peak=0):
    return {"layouts": layouts, "bindings": bindings, "scratch_peak": scratch_peak, "nodes": nodes}


def shift():
    """Each launch moves "history" up by one, appends x[0], and sets y to w as F16 and then -1."""
    return graph(
        [layout("F32", 4), layout("F32", 3), layout("F32", 1), layout("F16", 5)]
        + [layout("F16", 4), layout("F16", 1), layout("U8", 256)],
        [
            binding("x", "input", 2, "host"),
            binding("w", "weight", 0),
            binding("history", "state", 0),
            binding("y", "output", 3),
            binding("gmm.scratch.device", "scratch", 6),
        ],
        [
            node("copy", [], (4, 0, 1), (2, 4, 1)),
            node("copy", [0], (2, 0, 1), (4, 0, 1)),
            node("copy", [0], (2, 12, 2), (0, 0, 2)),
            node("cast", [], (3, 0, 4), (1, 0, 0), args="00000000"),
            node("fill", [1, 3], (3, 8, 5), args=struct.pack("<e", -1).hex()),
        ],
        scratch_peak=12,
    )


def constant(name="y", value=7):
    put = node("put", [], (0, 0, 0), args=struct.pack("<i", value).hex())
    return graph([layout("I32")], [binding(name, "output", 0, "host")], [put])


def write(path, graphs, kernels=(), arch="host", model="by hand", **tensors):
    """`graphs` is by name. Any other tensor may be given as bytes, or as None to leave it out."""
    manifest = {"device": {"arch": arch, "model": model}, "kernels": kernels, "graphs": [*graphs]}
    parts = {"manifest": manifest} | {f"graph.{i}": g for i, g in enumerate(graphs.values())}
    blobs = {name: json.dumps(part).encode() for name, part in parts.items()} | tensors
    entries = {name: ("U8", [len(b)], b) for name, b in blobs.items() if b is not None}
    return reference.write(path, entries, {"gmm.format": "1", "gmm.kind": "graph"})
