# SPDX-License-Identifier: GPL-2.0
"""One of the gloo ranks of test_group_load.py: group_ranks.py RANK DIRECTORY DEVICE."""

import atexit
import contextlib
import datetime
import json
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from libgmm.torch import stream_tensors
from libgmm.torch.distributed import load_slices
from samples import assert_same, bytes_read

RANKS = 3
DIMS = {"rows": 0, "columns": 1, "experts": -1, "wide": 1, "few": 0, "tie": 1, "view": 0}


def model():
    generator = torch.Generator().manual_seed(0)
    shapes = {"rows": (2050, 576), "columns": (1536, 1024), "copied": (700_001,), "few": (2, 3)}
    shapes |= {
        "experts": (4, 64, 1000),
        "wide": (2, 1 << 20 | 1 << 16),
        "scalar": (),
        "none": (0, 2),
    }
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    tensors |= {f"small{i}": torch.arange(i + 1, dtype=torch.int8) for i in range(20)}
    return tensors | {"tie": tensors["rows"], "view": tensors["experts"][1:, 3]}


def index_of(tensor, dim, rank, ranks=RANKS):
    if dim is None:
        return ...
    each = -(-tensor.shape[dim] // ranks)
    return (slice(None),) * (dim % tensor.ndim) + (slice(rank * each, (rank + 1) * each),)


def sliced(tensors, rank, ranks=RANKS):
    return {n: t[index_of(t, DIMS.get(n), rank, ranks)] for n, t in tensors.items()}


@contextlib.contextmanager
def as_if_nccl():
    """Makes the group claim NCCL, and carries its CUDA tensors by gloo."""

    def through_host(collective):
        def call(output, *arguments):
            assert output.is_cuda
            copy = output.cpu()
            collective(copy, *(a.cpu() if torch.is_tensor(a) else a for a in arguments))
            output.copy_(copy)

        return call

    with mock.patch.multiple(
        dist,
        get_backend_config=lambda group: "cpu:gloo,cuda:nccl",
        all_to_all_single=through_host(dist.all_to_all_single),
        broadcast=through_host(dist.broadcast),
    ):
        yield


def hold_gil_until_exit():
    """A thread of gloo that still needs the GIL then gets it at shutdown, which aborts."""

    def spin():
        end = time.monotonic() + 0.6
        while time.monotonic() < end:
            pass

    sys.setswitchinterval(5)
    atexit._run_exitfuncs()
    atexit.register(spin)


def main(rank, directory, device):
    store, timeout = dist.FileStore(str(directory / "store"), RANKS), datetime.timedelta(seconds=90)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timeout)
    world, pair, whole, report = dist.group.WORLD, dist.new_group([1, 2]), model(), {}
    good, mine = directory / "good", sliced(whole, rank)
    slices = {name: index_of(whole[name], dim, rank) for name, dim in DIMS.items()}

    def stream(path=good, on=device, **more):
        return stream_tensors(path, on, **{"group": world, "budget": 1} | more)

    def loads(name, work, expected):
        before = bytes_read()
        got = dict(work())
        report[name] = bytes_read() - before
        assert_same(got, expected)
        assert all(tensor.device.type == device for tensor in got.values())
        return got

    def fails(name, work):
        try:
            list(work())
            report[name] = "no error"
        except Exception as failure:
            report[name] = f"{type(failure).__name__}: {failure}"
        total = torch.ones(1)
        dist.all_reduce(total)
        assert total == RANKS

    def on_last(ours, theirs):
        return ours if rank == RANKS - 1 else theirs

    def abandon(when):
        tensors = stream()
        next(tensors)
        if when:
            tensors.close()
        return tensors

    got = loads("first", stream, whole)
    assert got["tie"].data_ptr() == got["rows"].data_ptr()
    loads("whole", lambda: stream(budget=None), whole)
    loads("stream", lambda: stream(slices=slices), mine)
    loads("shards", lambda: stream(directory / "shards", slices=slices, backend="mmap"), mine)
    loads("load_slices", lambda: load_slices(good, DIMS, device, group=world), mine)
    halves = {n: t.half() if t.is_floating_point() else t for n, t in mine.items()}
    loads("cast", lambda: stream(slices=slices, dtype=torch.half), halves)
    box = (slice(rank * 64, 256, rank + 1), rank) if rank else slice(0)
    some = {"names": ["columns"], "slices": {"columns": slice(rank * 64, rank * 64 + 128)}}
    loads("some", lambda: stream(**some), {"columns": whole["columns"][some["slices"]["columns"]]})
    if device == "cpu":
        boxes = {"names": ["rows"], "slices": {"rows": box}}
        loads("boxes", lambda: stream(**boxes), {"rows": whole["rows"][box]})
    else:
        with as_if_nccl():
            loads("on the GPU", lambda: stream(slices=slices), mine)
    loads("nothing", lambda: stream(names=[]), {})
    if rank:
        loads(
            "pair", lambda: load_slices(good, DIMS, device, group=pair), sliced(whole, rank - 1, 2)
        )
    else:
        loads("alone", lambda: load_slices(good, DIMS, device), mine)

    fails("damaged", lambda: stream(directory / "damaged"))
    fails("damaged slices", lambda: load_slices(directory / "damaged", DIMS, device, group=world))
    fails("missing", lambda: stream(on_last(directory / "missing", good)))
    fails("other checksums", lambda: stream(on_last(directory / "edited", good)))
    fails("other data", lambda: stream(directory / on_last("negated", "plain")))
    fails("names", lambda: stream(names=on_last(["rows"], None)))
    fails("dtypes", lambda: stream(dtype=on_last(torch.half, None)))
    fails("budgets", lambda: stream(budget=on_last("1GiB", None)))
    fails("dims", lambda: load_slices(good, on_last({"rows": 1}, {"rows": 0}), group=world))
    fails("bad index", lambda: stream(slices=on_last({"few": 9}, None)))
    fails("bad device", lambda: stream(on=on_last("abacus", device)))
    fails("callback", lambda: stream(names=on_last(lambda name: 1 / 0, None)))
    fails("one abandons", lambda: abandon(on_last(True, False)))
    fails("all abandon", lambda: abandon(True))
    loads("last", lambda: stream(slices=slices), mine)

    (directory / f"report{rank}").write_text(json.dumps(report))
    tensors = abandon(False)
    time.sleep(on_last(0.4, 0))
    tensors.close()
    sys.keep_alive = world
    dist.destroy_process_group()
    hold_gil_until_exit()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
