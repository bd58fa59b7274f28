# SPDX-License-Identifier: GPL-2.0
"""stream_tensors() in one process."""

import gc
import threading
import time
from pathlib import Path

import pytest
import samples
import torch
from libgmm.torch import _background, save_file, stream_tensors
from samples import assert_same, damage, noise
from torch.multiprocessing.reductions import StorageWeakRef

import libgmm
from libgmm import _loader

MIB = 1 << 20
S = slice
backends = pytest.mark.parametrize("backend", ["pread", "mmap"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def layers(path):
    tensors = {f"{i:02}": torch.full((MIB // 4,), float(i)) for i in range(24)}
    save_file(tensors, path, durable=False)
    return tensors


@pytest.fixture
def bytes_read(device, monkeypatch):
    """The double makes reads of its own, so for a GPU this counts what the library is asked for."""
    if device == "cpu":
        return samples.bytes_read
    sizes, load_dense = [], _background.load_dense

    def counting(file, parts, targets, *rest):
        load_dense(file, parts, targets, *rest)
        sizes.extend(tensor.nbytes for tensor, *_ in targets)

    monkeypatch.setattr(_background, "load_dense", counting)
    return lambda: sum(sizes)


def readers():
    names = []
    for task in Path("/proc/self/task").iterdir():
        try:
            names.append((task / "comm").read_text().strip())
        except (FileNotFoundError, ProcessLookupError):
            continue
    return names.count("gmm-loader") + sum("libgmm_" in t.name for t in threading.enumerate())


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@backends
def test_every_shard_is_streamed(tmp_path, device, backend):
    tensors = {f"w{i}": noise(torch.bfloat16, 300, 301) for i in range(6)}
    tensors |= {"empty": torch.ones(0, 3), "scalar": torch.tensor(7), "b": noise(torch.bool, 5)}
    tensors |= {"f8": noise(torch.float8_e4m3fn, 9), "deep": noise(torch.int8, *[2] * 8)}
    save_file(tensors, tmp_path / "shards", shard_size=400_000)
    got = list(stream_tensors(tmp_path / "shards", device, backend=backend, budget="200KiB"))
    assert len(got) == len(tensors) and all(tensor.device.type == device for _, tensor in got)
    assert_same(dict(got), tensors)


INDICES = [
    S(2, 5),
    (S(None), S(1, 3)),
    (..., S(-2, None)),
    (S(1, 6, 2), S(1, 2), 3),
    (-1, ..., 0),
    (2, 1, 0),
    S(5, 2),
    (S(0, 99), S(None, None, 3)),
    (),
    ...,
]


@backends
@pytest.mark.parametrize("index", INDICES, ids=str)
def test_a_slice_is_what_pytorch_would_index(path, device, backend, index):
    a = torch.randn(7, 4, 5)
    tensors = {"a": a, "tie": a, "view": a.transpose(1, 2)[1:], "other": torch.randn(6, 4, 4)}
    save_file(tensors, path, keep_views=True, durable=False)
    got = stream_tensors(path, device, backend=backend, slices=lambda name: index)
    assert_same(dict(got), {name: tensor[index] for name, tensor in tensors.items()})


def test_packed_values_are_sliced_as_pytorch_counts_them(path, device):
    packed = noise(torch.uint8, 4, 6)
    save_file({"w": packed.view(torch.float4_e2m1fn_x2)}, path)
    [(_, got)] = stream_tensors(path, device, slices={"w": (..., S(1, 4))})
    assert torch.equal(got.view(torch.uint8).cpu(), packed[:, 1:4])


@pytest.mark.parametrize("names", [["07", "03", "07"], lambda name: name in ("03", "07")])
def test_only_the_names_and_slices_are_read(path, layers, device, bytes_read, names):
    list(stream_tensors(path, device, names=["00"]))
    before = bytes_read()
    got = list(stream_tensors(path, device, names=names, slices={"07": S(MIB // 8)}))
    assert 1.5 * MIB <= bytes_read() - before < 1.6 * MIB
    assert [(name, tensor.nbytes) for name, tensor in got] == [("03", MIB), ("07", MIB // 2)]
    assert not list(stream_tensors(path, device, names=[]))


@backends
def test_dtypes(path, device, backend):
    tensors = {"a": torch.randn(9), "b": torch.full((2,), 1e6), "ids": torch.arange(3)}
    save_file(tensors, path)

    def load(dtype, **more):
        return dict(stream_tensors(path, device, backend=backend, dtype=dtype, **more))

    a, b, _ = tensors.values()
    assert_same(load(torch.bfloat16), tensors | {"a": a.bfloat16(), "b": b.bfloat16()})
    assert_same(load({"a": torch.half, "ids": torch.int64}), tensors | {"a": a.half()})
    assert_same(load({"b": torch.double}.get), tensors | {"b": b.double()})
    assert load(torch.half, saturate=True)["b"].tolist() == [65504] * 2
    with pytest.raises(libgmm.Error, match='"b"'):
        load(torch.half)


@pytest.mark.parametrize(
    "arguments, kind, message",
    [
        ({"names": ["a", "typo"]}, libgmm.Error, "'typo', which is in names"),
        ({"names": "a"}, TypeError, "collection of names"),
        ({"slices": {"typo": S(1)}}, libgmm.Error, "'typo', which is in slices"),
        ({"dtype": {"typo": torch.half}}, libgmm.Error, "'typo', which is in dtype"),
        ({"slices": S(1)}, TypeError, "mapping or a function"),
        ({"slices": {"a": (0, 0, 0)}}, IndexError, "does not fit 'a'"),
        ({"slices": {"a": 2}}, IndexError, "outside dimension 0"),
        ({"slices": {"a": [0, 1]}}, TypeError, "slices, integers"),
        ({"slices": {"a": S(None, None, -1)}}, ValueError, "negative step"),
        ({"dtype": torch.int8}, ValueError, "does not cast"),
        ({"dtype": {"a": torch.int8}}, libgmm.Error, '"a".*cast'),
        ({"dtype": "half"}, TypeError, "dtype is 'half'"),
        ({"budget": "lots"}, ValueError, "lots"),
        ({"budget": -1}, ValueError, "-1"),
        ({"backend": "magic"}, ValueError, "backend"),
        ({"backend": "mmap", "direct": True}, ValueError, "direct"),
        ({"group": 3}, ValueError, "not initialised"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_bad_argument_raises_at_the_call(path, device, arguments, kind, message):
    save_file({"a": torch.ones(2, 2)}, path, durable=False)
    with pytest.raises(kind, match=message):
        stream_tensors(path, device, **arguments)


@pytest.mark.parametrize("keep_views", [False, True])
def test_ties_follow_their_base_and_are_read_once(path, device, bytes_read, keep_views):
    a = torch.randn(MIB // 4)
    save_file({"a": a, "m": torch.randn(MIB // 4), "z": a}, path, keep_views=keep_views)
    list(stream_tensors(path, device))
    before = bytes_read()
    got = dict(stream_tensors(path, device, budget=1))
    assert bytes_read() - before < 2.1 * MIB
    assert list(got) == ["a", "z", "m"] and got["a"].data_ptr() == got["z"].data_ptr()
    assert_same(dict(stream_tensors(path, device, names=["z"])), {"z": a})


@backends
def test_kept_tensors_outlive_dropped_ones_and_the_stream(path, layers, device, backend):
    stream = stream_tensors(path, device, backend=backend, budget=2 * MIB)
    kept = {name: tensor for name, tensor in stream if int(name) % 5 == 0}
    list(stream_tensors(path, device, backend=backend))
    assert_same(kept, {name: layers[name] for name in kept})


@backends
def test_a_dropped_tensor_is_freed_at_once(path, layers, device, backend):
    stream = stream_tensors(path, device, backend=backend)
    for _ in layers:
        storage = StorageWeakRef(next(stream)[1].untyped_storage())
        assert storage.expired()


@pytest.mark.parametrize("taken", [0, 1])
@pytest.mark.parametrize("close", [True, False], ids=["closed", "dropped"])
def test_it_reads_ahead_within_its_budget_until_abandoned(
    path, layers, device, bytes_read, taken, close, monkeypatch
):
    context = libgmm.Context(threads=4)  # with fewer, a warm file is read on demand
    monkeypatch.setattr(_loader, "default_context", lambda: context)
    list(stream_tensors(path, device, names=["00"]))
    before = bytes_read()
    stream = stream_tensors(path, device, budget=4 * MIB)
    for _ in range(taken):
        next(stream)
    assert eventually(lambda: bytes_read() - before >= 4 * MIB) and readers() == 1
    if close:
        stream.close()
    else:
        del stream
    assert eventually(lambda: not readers())
    assert bytes_read() - before < 7 * MIB


@backends
def test_a_damaged_tensor_is_never_yielded(path, layers, device, backend):
    damage(path)
    got = {}
    with pytest.raises(libgmm.FormatError, match='"23".*checksum'):
        got.update(stream_tensors(path, device, backend=backend, budget=2 * MIB))
    assert list(got) == list(layers)[:-1] and eventually(lambda: not readers())
    assert len(list(stream_tensors(path, device, backend=backend, verify=False))) == 24


@pytest.mark.cuda
def test_gpu_tensors_are_pytorchs_and_stay_within_the_budget(path, layers):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for name, tensor in stream_tensors(path, "cuda", budget=4 * MIB):
        with torch.cuda.stream(torch.cuda.Stream()):
            assert torch.equal(tensor.cpu(), layers[name])
    assert 4 * MIB <= torch.cuda.max_memory_allocated() - before <= 5 * MIB


@pytest.mark.cuda
def test_memory_is_not_reused_under_the_callers_queued_copies(path, layers):
    parameters = {name: torch.empty(MIB // 4, device="cuda") for name in layers}
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, tensor in stream_tensors(path, "cuda", budget=2 * MIB):
            parameters[name].copy_(tensor, non_blocking=True)
    torch.cuda.synchronize()
    assert_same(parameters, layers)
