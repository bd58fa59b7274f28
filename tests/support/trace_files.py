# SPDX-License-Identifier: GPL-2.0
"""Execution traces laid out as PyTorch does it, and the repair rule stated a second way."""

import gzip
import json
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass


def tensor(storage, shape=(4,), strides=None, offset=0, device="cpu", itemsize=4):
    """A value, its shape, its type and its strides."""
    strides = strides or [math.prod(shape[i + 1 :]) for i in range(len(shape))]
    value = [7, storage, offset, math.prod(shape), itemsize, device]
    return value, list(shape), "Tensor(float)", list(strides)


def scalar(value, kind="Int"):
    return value, [], kind, []


def group(*items, kind="GenericList"):
    values, shapes, types, strides = ([item[i] for item in items] for i in range(4))
    return values, shapes, f"{kind}[{','.join(types)}]", strides


def node(number, inputs=(), outputs=(), parent=1, name="aten::op", schema="op() -> Tensor"):
    def side(items):
        keys = "values", "shapes", "types", "strides"
        return {key: [item[i] for item in items] for i, key in enumerate(keys)}

    return {
        "id": number,
        "name": name,
        "ctrl_deps": parent,
        "inputs": side(inputs),
        "outputs": side(outputs),
        "attrs": [{"name": "op_schema", "type": "string", "value": schema}],
    }


def flat(nested):
    """The node in schema 1.0.1."""
    out = {"name": nested["name"], "id": nested["id"], "parent": nested["ctrl_deps"]}
    out["op_schema"] = nested["attrs"][0]["value"]
    for side in "input", "output":
        arrays = nested[f"{side}s"]
        out[f"{side}s"] = arrays["values"]
        out |= {f"{side}_{key}": arrays[key] for key in ("shapes", "types")}
    return out


def document(nodes, schema="1.1.1-chakra.0.0.4"):
    """Node i is on line i + 2."""
    body = ",\n".join(json.dumps(each, ensure_ascii=False) for each in nodes)
    return f'{{"schema": "{schema}", "nodes": [\n{body}\n], "finish_ts": 12}}\n'.encode()


def text_of(path):
    data = path.read_bytes()
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


def without_storage_ids(text):
    return re.sub(rb'(\[\d+, ?)\d+((?:, ?\d+){3}, ?"[\w:]*"\])', rb"\1\2", text)


@dataclass
class Mention:
    node: int
    output: bool
    slot: tuple
    bytes: int


def tensors_in(values, shapes, strides):
    for i, (value, shape) in enumerate(zip(values, shapes, strict=False)):
        steps = strides[i] if strides and i < len(strides) else None
        if not isinstance(value, list):
            continue
        if [type(each) for each in value] != [int] * 5 + [str]:
            yield from tensors_in(value, shape, steps)
            continue
        _, storage, offset, reach, itemsize, device = value
        if storage and reach and device != "meta":
            if steps is not None:
                reach = 1 + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
            yield (storage, device), (offset + reach) * itemsize


def mentions(nodes):
    """In the file's order."""
    found = []
    for each in nodes:
        for name in "input", "output":
            side = each[f"{name}s"]
            if isinstance(side, list):
                side = {"values": side, "shapes": each[f"{name}_shapes"]}
            for slot, size in tensors_in(side["values"], side["shapes"], side.get("strides")):
                found.append(Mention(each["id"], name == "output", slot, size))
    return found


def schema_of(each):
    attrs = {attr["name"]: attr["value"] for attr in each.get("attrs", [])}
    return (attrs or each)["op_schema"]


def repair(nodes):
    """A label for each mention, equal within a storage; and the peak."""
    found = mentions(nodes)
    by_id = {each["id"]: each for each in nodes}
    family = defaultdict(set)
    for number in by_id:
        above = number
        while above in by_id and number not in family[above]:
            family[above].add(number)
            above = by_id[above].get("ctrl_deps", by_id[above].get("parent"))
    ends = {number: max(members) for number, members in family.items()}

    def when(m):
        return (ends[m.node], 1, -m.node) if m.output else (m.node, 0, 0)

    given = {(m.node, m.slot) for m in found if not m.output}
    seen, births = defaultdict(list), defaultdict(set)
    for m in sorted(found, key=when):
        seen[m.slot].append(m)
        if m.output and schema_of(by_id[m.node]) and (m.node, m.slot) not in given:
            inside = {when(other) for other in seen[m.slot] if other.node in family[m.node]}
            if not inside & births[m.slot]:
                births[m.slot].add(min(inside))
    labels = [(m.slot, sum(birth <= when(m) for birth in births[m.slot])) for m in found]

    lives, changes = defaultdict(list), Counter()
    for label, m in zip(labels, found, strict=True):
        lives[label].append(m)
    for life in lives.values():
        changes[min(map(when, life)), 0] += max(m.bytes for m in life)
        changes[max(map(when, life)), 1] -= max(m.bytes for m in life)
    live = peak = 0
    for time in sorted(changes):
        live += changes[time]
        peak = max(peak, live)
    return labels, peak


def same_groups(left, right):
    return len(set(left)) == len(set(right)) == len(set(zip(left, right, strict=True)))
