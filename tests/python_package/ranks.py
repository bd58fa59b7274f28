# SPDX-License-Identifier: GPL-2.0
"""One of the two gloo ranks of test_torch_distributed.py: ranks.py RANK DIRECTORY."""

import datetime
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from libgmm.torch.casts import cached_cast
from libgmm.torch.distributed import StorageReader, StorageWriter, load_slices
from tiled import bytes_read
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor


def whole(step=0):
    generator = torch.Generator().manual_seed(step)
    shapes = {"rows": (2049, 1024), "columns": (7, 9), "one row": (1, 5), "copied": (3,)}
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    tensors["columns"] = tensors["columns"].bfloat16()
    return {"model": tensors, "step": step, "groups": [{"betas": (0.9, step), "name": None}]}


def sharded(state, mesh, dims):
    for name, dim in dims.items():
        tensor = state["model"][name]
        state["model"][name] = distribute_tensor(tensor, mesh, [Shard(dim)], src_data_rank=None)
    return state


def failure(work):
    try:
        work()
    except dcp.CheckpointException as error:
        return str(error)


def launch(script, directory):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    jobs = [subprocess.Popen([sys.executable, script, r, directory], env=env) for r in "01"]
    try:
        assert [job.wait(300) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()


def join(rank, directory):
    store, timeout = dist.FileStore(str(directory / "store"), 2), datetime.timedelta(seconds=200)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)


def leave(rank, directory):
    """Skips the interpreter's shutdown. A mesh keeps gloo's threads alive, and one that frees the
    last collective's tensors during the shutdown aborts the process."""
    store = dist.FileStore(str(directory / "left"), 2)
    store.set(str(rank), "")
    store.wait(["0", "1"])
    os._exit(0)


def main(rank, directory):
    join(rank, directory)
    mesh, dims, report = DeviceMesh("cpu", [0, 1]), {"rows": 0, "columns": 1, "one row": 0}, {}

    def save(step, name, call=dcp.save, **more):
        state = sharded(whole(step), mesh, dims) | more
        return call(state, storage_writer=StorageWriter(directory / name)), state

    def restored(name, dims):
        state = sharded(whole(9), mesh, dims)
        dcp.load(state, storage_reader=StorageReader(directory / name))
        return state

    def same(a, b):
        def local(tensor):
            return tensor.to_local() if hasattr(tensor, "to_local") else tensor

        tensors = [*a.pop("model").values()], [*b.pop("model").values()]
        return a == b and all(map(torch.equal, *(map(local, each) for each in tensors)))

    slices = load_slices(directory / "model", dims)
    expected = sharded(whole(), mesh, dims)["model"]
    report["slices"] = same({"model": {n: slices[n] for n in expected}}, {"model": expected})
    report["slice bytes"] = bytes_read(lambda: load_slices(directory / "model", dims))

    save(1, "saved")
    save(2, "saved")
    crossed = {"rows": 1, "columns": 0, "copied": 0}
    report["resharded"] = same(restored("saved", crossed), sharded(whole(2), mesh, crossed))
    report["restore bytes"] = bytes_read(lambda: restored("saved", dims))

    save(3, "failed")
    report["failure"] = failure(lambda: save(4, "failed", **{f"of {rank}": [1, object()][rank]}))
    report["apart"] = failure(lambda: save(5, f"apart{rank}"))

    future, state = save(6, "async", dcp.async_save)
    state["model"]["rows"].zero_()
    future.result()
    report["mixed"] = failure(lambda: restored(["saved", "async"][rank], dims))

    weight = torch.nn.Parameter(sharded(whole(), mesh, {"copied": 0})["model"]["copied"])
    local, weight.grad = weight._local_tensor, torch.ones_like(weight)
    old = cached_cast(local, torch.half)
    torch.optim.AdamW([weight], lr=0.5, fused=True).step()
    new = cached_cast(local, torch.half)
    report["cast"] = torch.equal(new, local.half()) and not torch.equal(new, old)
    summed = torch.ones(4)
    cached_cast(summed, torch.half)
    dist.all_reduce(summed)
    report["cast"] &= cached_cast(summed, torch.half).tolist() == [2] * 4

    (directory / f"report{rank}").write_text(json.dumps(report))
    leave(rank, directory)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
