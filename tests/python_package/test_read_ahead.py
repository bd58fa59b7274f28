# SPDX-License-Identifier: GPL-2.0
# ruff: noqa: SIM118
"""safe_open reads ahead of a caller who goes through the file, and that changes no result."""

import gc
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from libgmm.torch import save_file
from reading import reads
from samples import assert_same, damage, noise
from sparse import zeroes

import libgmm
from libgmm import _abi as c
from libgmm import _read_ahead, _reader

MIB = 1 << 20
backends = pytest.mark.parametrize("backend", ["pread", "mmap"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def misses(monkeypatch):
    """The names that were read on demand."""
    names, read = [], _reader.FileReader._read

    def counted(self, entry, *args):
        names.append(entry.name)
        return read(self, entry, *args)

    monkeypatch.setattr(_reader.FileReader, "_read", counted)
    return names


def numbered(count, size=16):
    """Tensors whose sorted order is not that of their data."""
    return {str(i): torch.full((size,), float(i)) for i in range(count)}


def pool_used():
    info = c.gmm_pool_info()
    c.gmm_pool_query(libgmm.default_context().handle, c.Place.HOST, info)
    return info.used


@backends
@pytest.mark.parametrize("framework", ["pt", "np"])
@pytest.mark.parametrize("order", ["keys", "offset_keys"])
@pytest.mark.parametrize("checksums", [True, False])
def test_small_tensors_are_batched(path, misses, backend, framework, order, checksums):
    save_file(numbered(2000), path, checksums=checksums)
    with libgmm.safe_open(path, framework, backend=backend) as file:
        for name in getattr(file, order)():
            tensor = file.get_tensor(name)
            tensor += 1
            assert tensor.tolist() == [int(name) + 1] * 16
    assert len(misses) < 10


def test_whole_slices_are_read_ahead(path, misses):
    save_file(numbered(500), path)
    with libgmm.safe_open(path, "pt") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}
        assert all(part[...][0] == int(name) for name, part in slices.items())
    assert len(misses) < 10


@pytest.mark.parametrize(
    "wanted", [lambda i: i % 2, lambda i: i % 8 == 3, lambda i: i % 5 < 3, lambda i: i > 300]
)
def test_what_the_caller_skips_is_mostly_not_read(path, misses, wanted):
    zeroes(path, [MIB // 2] * 400)
    names = [str(i) for i in range(400) if wanted(i)]
    with reads() as count, libgmm.safe_open(path, "pt") as file:
        for name in names:
            file.get_tensor(name)
    assert len(misses) < 15 and count.bytes < 1.2 * len(names) * MIB / 2


def test_irregular_skips_waste_a_bounded_share(path):
    zeroes(path, [MIB] * 1000)
    names = map(str, sorted(random.Random(0).sample(range(1000), 40)))
    with reads() as count, libgmm.safe_open(path, "pt") as file:
        for name in names:
            file.get_tensor(name)
    assert count.bytes < 3 * 40 * MIB


@pytest.mark.parametrize("names", ["5", "012", "9753186"])
def test_a_few_tensors_cost_only_themselves(path, names):
    zeroes(path, [MIB] * 50)
    file = libgmm.safe_open(path, "pt")
    file.get_tensor("40")
    with reads() as count, file:
        for name in names:
            file.get_tensor(name)
    assert count.bytes < (len(names) + 0.1) * MIB


def test_memory_is_bounded_and_closing_frees_it(path, monkeypatch):
    monkeypatch.setattr(_read_ahead, "WINDOW_BYTES", 4 * MIB)
    zeroes(path, [MIB] * 200)
    gc.collect()
    before, peak = pool_used(), 0
    with libgmm.safe_open(path, "pt") as file:
        kept = file.get_slice("0")
        for name in file.offset_keys()[:150]:
            file.get_tensor(name)
            peak = max(peak, pool_used() - before)
    assert 2 * MIB <= peak <= 12 * MIB and pool_used() == before
    assert len(kept[:]) == MIB


@backends
def test_a_damaged_tensor_fails_alone(path, backend, device):
    tensors = numbered(300)
    save_file(tensors, path)
    damage(path, -100 * 64)
    failed = []
    with libgmm.safe_open(path, "pt", device, backend=backend) as file:
        names = file.offset_keys()
        for name in names:
            try:
                assert file.get_tensor(name).cpu().equal(tensors[name])
            except libgmm.FormatError as failure:
                failed.append((name, f'"{name}"' in str(failure)))
    assert failed == [(names[200], True)]


def test_an_overflow_fails_alone(path, device, misses):
    tensors = numbered(300) | {"110": torch.full((16,), 1e9)}
    save_file(tensors, path)
    with libgmm.safe_open(path, "pt", device, dtype=torch.float16) as file:
        for name in file.keys():
            if name == "110":
                with pytest.raises(libgmm.Error, match='"110".*overflows'):
                    file.get_tensor(name)
            else:
                tensor = file.get_tensor(name)
                assert tensor.device.type == device
                assert_same({name: tensor}, {name: tensors[name].half()})
    assert len(misses) < 100


@pytest.mark.parametrize("way", [{}, {"backend": "mmap"}, {"shared": "require"}], ids=str)
def test_no_two_results_share_memory(path, device, way):
    tensors = numbered(60)
    tensors |= {f"{i}.tie": tensors[str(i)] for i in range(60)}
    tensors |= {f"{i}.view": tensors[str(i)][2::2] for i in range(60)}
    tensors |= {"8.fp8": noise(torch.float8_e4m3fn, 4), "8.empty": torch.ones(0, 2)}
    tensors |= {"8.scalar": torch.tensor(2.0)}
    save_file(tensors, path, keep_views=True)
    with libgmm.safe_open(path, "pt", device, **way) as file:
        for name in file.keys() + file.offset_keys():
            tensor = file.get_tensor(name)
            assert_same({name: tensor}, {name: tensors[name]})
            tensor.zero_()
        for _ in range(2):
            everything = file.get_tensors()
            assert_same(everything, tensors)
            everything["3"].zero_()
            assert not everything["3.tie"].any()


@backends
def test_a_change_of_the_file_is_reported(path, backend):
    safetensors.torch.save_file(numbered(100), path)
    with libgmm.safe_open(path, "pt", backend=backend) as file:
        names = file.offset_keys()
        for name in names[:10]:
            file.get_tensor(name)
        os.truncate(path, 100)
        time.sleep(_read_ahead._CHECK_INTERVAL)
        with pytest.raises(libgmm.FormatError, match="written to|shrank"):
            file.get_tensor(names[10])


def test_results_follow_the_mode_of_their_own_call(path):
    save_file(numbered(50), path)
    with libgmm.safe_open(path, "pt") as file:
        for at, name in enumerate(file.keys()):
            with torch.inference_mode(at % 2 == 0):
                assert file.get_tensor(name).is_inference() == (at % 2 == 0)


@backends
def test_threads_share_a_file(path, backend, misses):
    save_file(numbered(1000, 1024), path)
    with libgmm.safe_open(path, "pt", backend=backend) as file, ThreadPoolExecutor(4) as pool:
        names = file.keys() * 2
        tensors = list(pool.map(file.get_tensor, names))
    assert all(tensor.eq(int(name)).all() for name, tensor in zip(names, tensors, strict=True))
    assert len({tensor.data_ptr() for tensor in tensors}) == len(names) > 2 * len(misses)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@backends
def test_a_child_continues_after_a_fork(path, backend):
    save_file(numbered(600), path)
    with libgmm.safe_open(path, "np", backend=backend) as file:
        names = file.keys()

        def is_right(some):
            return all(file.get_tensor(name)[0] == int(name) for name in some)

        assert is_right(names[:100])
        with file._reader._ahead._lock:
            if (child := os.fork()) == 0:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                try:
                    os._exit(not is_right(names[100:]))
                finally:
                    os._exit(2)
        assert is_right(names[100:]) and os.waitpid(child, 0)[1] == 0


def test_the_cycle_collector_stops_the_thread_before_it_closes_the_file(path, monkeypatch):
    def record(name):
        close = getattr(c, name)
        monkeypatch.setattr(c, name, lambda handle: (closed.append(name), close(handle)))

    closed = []
    record("gmm_loader_close")
    record("gmm_checkpoint_close")
    zeroes(path, [MIB] * 300)
    file = libgmm.safe_open(path, "np")
    file.cycle = file
    for name in file.offset_keys()[:40]:
        file.get_tensor(name)
    del file
    closed.clear()
    gc.collect()
    gc.collect()
    assert closed[0] == "gmm_loader_close" and closed[-1] == "gmm_checkpoint_close"


def test_a_file_may_be_collected_or_left_open_while_it_reads_ahead(path, python):
    zeroes(path, [MIB] * 300)
    script = """
        import gc, libgmm

        for _ in range(10):
            gc.collect()
            file = libgmm.safe_open("model.safetensors", "np")
            file.cycle = file
            for name in file.offset_keys()[:40]:
                file.get_tensor(name)
    """
    assert not python(script, MALLOC_PERTURB_="165").stderr


def test_wrong_names_do_not_disturb_it(path):
    save_file(numbered(50), path)
    with libgmm.safe_open(path, "pt") as file:
        for name in file.keys():
            assert file.get_tensor(name)[0] == int(name)
            for wrong, raised in ("x", libgmm.Error), (1, TypeError), ("1\0", ValueError):
                with pytest.raises(raised):
                    file.get_tensor(wrong)
