# SPDX-License-Identifier: GPL-2.0
"""Writes distributed checkpoints with any sharding, in one process, as many ranks would."""

import itertools
import types

import torch
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint import planner as pl


def grid(shape, *counts):
    """Returns the offsets and sizes of a mesh's shards, like DTensor's: the last may be empty."""
    sides = []
    for size, count in itertools.zip_longest(shape, counts, fillvalue=1):
        each = -(-size // count)
        starts = [min(at * each, size) for at in range(count)]
        sides.append(list(dict.fromkeys((start, min(each, size - start)) for start in starts)))
    return [([a for a, _ in box], [n for _, n in box]) for box in itertools.product(*sides)]


def cut(tensor, offsets, sizes):
    return tensor[tuple(slice(at, at + n) for at, n in zip(offsets, sizes, strict=True))]


def save_tiled(writer, tensors, boxes):
    """Rank N saves box N of each tensor. A tensor that `boxes` does not name is one box."""
    ranks, items = {}, {}
    for name, tensor in tensors.items():
        properties, chunks = md.TensorProperties(tensor.dtype), []
        for rank, (offsets, sizes) in enumerate(boxes.get(name, grid(tensor.shape))):
            chunks.append(md.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
            data = pl.TensorWriteData(chunks[-1], properties, tensor.shape)
            index = md.MetadataIndex(name, offsets, rank)
            item = pl.WriteItem(index, pl.WriteItemType.SHARD, tensor_data=data)
            ranks.setdefault(rank, []).append(item)
        items[name] = md.TensorStorageMetadata(properties, tensor.shape, chunks)

    def resolve_data(item):
        chunk = item.tensor_data.chunk
        return cut(tensors[item.index.fqn], chunk.offsets, chunk.sizes)

    planner, results = types.SimpleNamespace(resolve_data=resolve_data), []
    plans = [writer.prepare_local_plan(pl.SavePlan(each)) for each in ranks.values()]
    for rank, plan in enumerate(writer.prepare_global_plan(plans)):
        writer.set_up_storage_writer(not rank, rank=rank)
        results.append(writer.write_data(plan, planner).wait())
    writer.finish(md.Metadata(items, {name: (name,) for name in tensors}), results)


def bytes_read(work):
    def total():
        with open("/proc/self/io") as counters:
            return int(counters.read().split()[1])

    work()  # for whatever it imports
    before = total()
    work()
    return total() - before


def flip(path, offset):
    """Flips a bit. A negative offset counts from the end."""
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
