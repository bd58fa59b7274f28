# SPDX-License-Identifier: GPL-2.0
"""progress= on loads and saves."""

import fcntl
import io
import os
import sys
import threading
import time

import libgmm.numpy
import libgmm.torch
import pytest
import torch

import libgmm

TENSORS = {"a": torch.ones(3 << 20), "b": torch.ones(4, 1 << 18)}
NBYTES = 16 << 20


class Reports(list):
    def __call__(self, done, total):
        self.append((done, total))

    def check(self, nbytes):
        assert self == sorted(self) and all(done <= total for done, total in self)
        done, total = self[-1]
        assert done == total and nbytes <= total < nbytes + 4096


class SlowFile(io.BytesIO):
    def read(self, size):
        time.sleep(0.03)
        return super().read(size)


@pytest.fixture
def path(tmp_path):
    libgmm.torch.save_file(TENSORS, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.fixture
def held(tmp_path):
    """Keeps saves to the directory from committing, until it is called."""
    descriptor = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    yield lambda: fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


@pytest.mark.parametrize(
    "load, options",
    [
        (libgmm.torch.load_file, {}),
        (libgmm.torch.load_file, {"resizable": True}),
        (libgmm.torch.load_file, {"backend": "mmap"}),
        (libgmm.torch.load_file, {"dtype": torch.float16}),
        (libgmm.torch.load_file, {"shared": "require"}),
        (libgmm.numpy.load_file, {}),
        (libgmm.load_tensors, {}),
        (libgmm.verify, {}),
    ],
)
def test_loads(path, load, options):
    assert load(path, progress=(reports := Reports()), **options)
    reports.check(NBYTES)


@pytest.mark.parametrize("save", [libgmm.save, torch.save])
def test_a_training_state(tmp_path, save):
    save({"model": TENSORS, "step": 1}, tmp_path / "state")
    assert libgmm.load(tmp_path / "state", progress=(reports := Reports()))["step"] == 1
    reports.check(NBYTES)


def test_a_load_in_place_knows_its_total_from_the_start(path):
    model = torch.nn.Module()
    model.register_buffer("a", torch.zeros(3 << 20))
    model.register_buffer("b", torch.zeros(1 << 18, 4).T)  # which goes through a copy
    libgmm.torch.load_model(model, SlowFile(path.read_bytes()), progress=(reports := Reports()))
    reports.check(2 * NBYTES)
    assert {total for _, total in reports} == {2 * NBYTES} and reports[0][0] < NBYTES
    assert model.a.all() and model.b.all()
    libgmm.torch.load_into(model.state_dict(), path, verify=False, progress=(reports := Reports()))
    reports.check(NBYTES)


@pytest.mark.parametrize("save", [libgmm.torch.save_file, libgmm.save, libgmm.save_async])
@pytest.mark.parametrize("shard_size", [None, "13MB"])
def test_saves(tmp_path, save, shard_size):
    saving = save(TENSORS, tmp_path / "out", shard_size=shard_size, progress=(reports := Reports()))
    if saving:
        saving.result()
    reports.check(NBYTES)


def test_a_save_to_a_file_object():
    libgmm.save(TENSORS, io.BytesIO(), progress=(reports := Reports()))
    reports.check(NBYTES)


def test_reports_come_meanwhile_on_any_thread(path):
    reports, file = Reports(), SlowFile(path.read_bytes())
    thread = threading.Thread(
        target=libgmm.torch.load_file, args=[file], kwargs={"progress": reports}
    )
    thread.start()
    thread.join()
    reports.check(NBYTES)
    assert any(done < total for done, total in reports)


@pytest.mark.parametrize("save", [libgmm.save, libgmm.save_async])
def test_an_error_in_the_function_cancels_a_save(tmp_path, held, save):
    with pytest.raises(ZeroDivisionError):
        save(TENSORS, tmp_path, progress=lambda done, total: 1 / 0).result()
    held()
    libgmm.save(1, tmp_path / "next")
    assert os.listdir(tmp_path) == ["next"]


def test_the_bar(path, capsys):
    libgmm.torch.load_file(path)
    assert capsys.readouterr() == ("", "")
    libgmm.torch.load_file(path, progress=True)
    libgmm.torch.save_file_async(TENSORS, path, progress=True).result()
    said = capsys.readouterr()
    assert not said.out and "16.0M/16.0M" in said.err
    assert all(f"{verb} model.safetensors: 100%" in said.err for verb in ("Loading", "Saving"))


def test_bad_input_saves_nothing(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="progress is 'yes'"):
        libgmm.save(1, tmp_path / "out", progress="yes")
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match=r"libgmm\[tqdm\]"):
        libgmm.save_async(1, tmp_path / "out", progress=True)
    assert not os.listdir(tmp_path)
