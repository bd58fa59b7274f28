# SPDX-License-Identifier: GPL-2.0
"""torch.distributed. Two gloo ranks run ranks.py once, and this process restores their saves."""

import fcntl
import io
import json
import os
import shutil
import zipfile

import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
from libgmm.torch import load_file, save_file
from libgmm.torch.distributed import StorageReader, StorageWriter
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import libgmm

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
ROWS = 2049 * 1024 * 4


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    save_file(ranks.whole()["model"], directory / "model")
    ranks.launch(ranks.__file__, directory)
    return directory


@pytest.fixture(params=[0, 1], ids=["rank 0", "rank 1"])
def report(directory, request):
    return json.loads((directory / f"report{request.param}").read_text())


def save(state, path, **options):
    dcp.save(state, storage_writer=StorageWriter(path), **options)


def load(state, path, **options):
    dcp.load(state, storage_reader=StorageReader(path), **options)
    return state


def assert_holds(path, step):
    state, expected = load(ranks.whole(9), path), ranks.whole(step)
    torch.testing.assert_close(state.pop("model"), expected.pop("model"), rtol=0, atol=0)
    assert state == expected


def test_a_rank_loads_its_slice_and_reads_little_more(report):
    assert report["slices"]
    assert 0.49 * ROWS < report["slice bytes"] < 0.56 * ROWS
    assert 0.49 * ROWS < report["restore bytes"] < 0.56 * ROWS


def test_one_rank_restores_what_two_have_saved(directory):
    assert_holds(directory / "saved", 2)
    assert sum(path.stat().st_size for path in (directory / "saved").iterdir()) < 1.01 * ROWS


def test_what_two_have_saved_opens_as_whole_tensors(directory):
    expected = {f"model.{name}": tensor for name, tensor in ranks.whole(2)["model"].items()}
    torch.testing.assert_close(load_file(directory / "saved"), expected, rtol=0, atol=0)


def test_two_ranks_restore_it_with_another_sharding(report):
    assert report["resharded"]


def test_an_asynchronous_save_has_the_state_of_its_call(directory):
    assert_holds(directory / "async", 6)


def test_a_rank_that_fails_leaves_the_old_checkpoint(directory, report):
    assert "['of 1']" in report["failure"] and "without pickle" in report["failure"]
    assert_holds(directory / "failed", 3)


def test_ranks_that_do_not_share_the_directory_commit_nothing(directory, report):
    assert "all ranks must share the directory" in report["apart"]
    assert not [*directory.glob("apart*/manifest*")]


def test_ranks_that_see_different_saves_load_nothing(report):
    assert "the ranks see different saves" in report["mixed"]


def test_a_step_on_a_dtensor_is_a_write_of_its_shard(report):
    assert report["cast"]


def test_every_file_is_safetensors_and_no_pickle(directory):
    for path in (directory / "saved").iterdir():
        assert libgmm.safe_open(path, "pt").keys() and not zipfile.is_zipfile(path)
        assert b"data.pkl" not in path.read_bytes()


def test_training_goes_on_equal_with_ties_and_an_optimiser(tmp_path, device):
    def start(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)).to(device)
        model[1].weight = model[0].weight
        return model, torch.optim.AdamW(model.parameters(), lr=0.1 * seed)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(4, device=device)).square().sum().backward()
        optimizer.step()
        return model.state_dict()

    first, second = start(1), start(2)
    step(*first)
    save(dict(zip("mo", get_state_dict(*first), strict=True)), tmp_path)
    state = load(dict(zip("mo", get_state_dict(*second), strict=True)), tmp_path)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    torch.testing.assert_close(step(*second), step(*first), rtol=0, atol=0)


def test_any_destination_and_any_plain_value(tmp_path):
    values = {"set": {1}, "bytes": b"\0", "inf": float("inf"), "pair": (torch.ones(1), "x")}
    source = torch.arange(6.0).view(2, 3)
    tensors = {"a": source, "b": source.clone(), "strided": source.t(), "wide": source}
    tensors |= {"scalar": torch.tensor(3), "none": torch.ones(0, 2)}
    save(tensors | values | {"stream": io.BytesIO(b"abc")}, tmp_path)

    state = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    state |= {"b": state["a"], "wide": state["wide"].double(), "stream": None}
    load(state := state | dict.fromkeys(values), tmp_path)
    assert all((state[name] == tensor).all() for name, tensor in tensors.items())
    assert {name: state[name] for name in values} == values and state["stream"].read() == b"abc"
    assert state["scalar"]._version > 0


def test_planners_that_keep_their_plan_or_reuse_one_buffer(tmp_path):
    class OneBuffer(dcp.DefaultLoadPlanner):
        buffer = torch.zeros(4)

        def resolve_tensor(self, item):
            return self.buffer

        def commit_tensor(self, item, tensor):
            self.state_dict[item.dest_index.fqn].copy_(tensor)

    for step in (1.0, 2.0):
        state = {"a": torch.full((4,), step), "b": torch.full((4,), -step)}
        save(state, tmp_path, planner=dcp.DefaultSavePlanner(enable_plan_caching=True))
    loaded = load({"a": torch.zeros(4), "b": torch.zeros(4)}, tmp_path, planner=OneBuffer())
    torch.testing.assert_close(loaded, state)


def test_a_save_deletes_only_what_saves_have_left(tmp_path, monkeypatch):
    (tmp_path / "notes.safetensors").touch()
    save(ranks.whole(1), tmp_path)
    with monkeypatch.context() as patch, pytest.raises(dcp.CheckpointException):
        patch.setattr(StorageWriter, "finish", None)
        save(ranks.whole(2), tmp_path)
    assert_holds(tmp_path, 1)
    save(ranks.whole(3), tmp_path)
    kinds = sorted(path.stem.partition("-")[0] for path in tmp_path.iterdir())
    assert kinds == ["manifest", "notes", "tensors", "values"]


def test_a_save_spares_the_files_of_one_that_began_later(tmp_path, monkeypatch):
    later, finish = tmp_path / f"tensors-0-{'0' * 32}.safetensors", StorageWriter.finish

    def overtaken(*args, **kwargs):
        later.touch()
        finish(*args, **kwargs)

    monkeypatch.setattr(StorageWriter, "finish", overtaken)
    save(ranks.whole(1), tmp_path)
    assert later.exists()


def test_a_directory_that_stays_locked_keeps_its_checkpoint(tmp_path, monkeypatch):
    save(ranks.whole(1), tmp_path)
    monkeypatch.setattr("libgmm.torch._dcp._LOCK_TIMEOUT", 0.1)
    holder = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(holder, fcntl.LOCK_EX)
    with pytest.raises(dcp.CheckpointException, match="nothing was committed"):
        save(ranks.whole(2), tmp_path)
    os.close(holder)
    assert_holds(tmp_path, 1)


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_of_pytorchs_save_and_ours_only_the_later_is_readable(tmp_path):
    def step(n):
        return {"step": torch.tensor([n])}

    dcp.save(step(1), checkpoint_id=tmp_path)
    shutil.copy(tmp_path / ".metadata", tmp_path / "__0.metadata")
    save(step(2), tmp_path)
    assert load(step(0), tmp_path)["step"] == 2
    assert sorted(path.name[:7] for path in tmp_path.iterdir()) == ["manifes", "tensors"]

    dcp.save(step(3), checkpoint_id=tmp_path)
    dcp.load(state := step(0), checkpoint_id=tmp_path)
    assert state["step"] == 3
    with pytest.raises(libgmm.FormatError, match="PyTorch's writer has saved here too"):
        StorageReader(tmp_path).read_metadata()


def test_damage_is_named(tmp_path):
    state = {"a": torch.ones(1000)}
    save(state, tmp_path)
    with next(tmp_path.glob("tensors-*")).open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\1")
    with pytest.raises(dcp.CheckpointException, match="checksum"):
        load(state, tmp_path)

    manifest = libgmm.load(tmp_path / "manifest.safetensors")
    manifest["items"]["a"]["chunks"][0][2] = "../elsewhere"
    libgmm.save(manifest, tmp_path / "manifest.safetensors")
    with pytest.raises(libgmm.FormatError, match="names the file '../elsewhere'"):
        StorageReader(tmp_path).read_metadata()

    with pytest.raises(ValueError, match="use_collectives"):
        save(state, tmp_path, use_collectives=False)


def test_a_value_that_overflows_its_destination_is_refused(tmp_path):
    dcp.save({"w": torch.tensor([1e6, 1])}, storage_writer=StorageWriter(tmp_path))
    state = {"w": torch.zeros(2, dtype=torch.half)}
    with pytest.raises(dcp.CheckpointException, match="overflows"):
        dcp.load(state, storage_reader=StorageReader(tmp_path))
    assert state["w"].tolist() == [0, 0]
