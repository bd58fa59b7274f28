# SPDX-License-Identifier: GPL-2.0
"""StorageReader with PyTorch's checkpoints and with models, and the way back to PyTorch's."""

import io
import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from libgmm.torch import save_file
from libgmm.torch.distributed import StorageReader, StorageWriter, convert_to_pytorch
from samples import bits, noise
from tiled import bytes_read, cut, flip, grid, save_tiled
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

import libgmm

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class OneBox(dcp.DefaultLoadPlanner):
    """Plans as the rank that has one box of the tensor "w"."""

    def __init__(self, offsets):
        super().__init__()
        self.offsets = torch.Size(offsets)

    def create_local_plan(self):
        box = ChunkStorageMetadata(self.offsets, self.state_dict["w"].shape)
        stored = self.metadata.state_dict_metadata["w"]
        return dcp.LoadPlan(create_read_items_for_chunk_list("w", stored, [box]))

    def lookup_tensor(self, index):
        return self.state_dict["w"]


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def load(state, path, planner=None, **options):
    dcp.load(state, storage_reader=StorageReader(path, **options), planner=planner)
    return state


def refused(message):
    return pytest.raises(dcp.CheckpointException, match=message)


def save_pytorch(path, tensors, boxes):
    save_tiled(
        dcp.FileSystemWriter(path, sync_files=False, per_thread_copy_ahead=0), tensors, boxes
    )


def save_model(path, tensors, boxes):
    save_file(tensors, path / "model.safetensors")


@pytest.fixture(params=[save_pytorch, save_model])
def save(request):
    return request.param


def test_into_any_sharding(tmp_path, save, device):
    tensor = noise(torch.bfloat16, 7, 5, 40000)
    save(tmp_path, {"w": tensor}, {"w": grid(tensor.shape, 2, 2)})
    for mesh in (1,), (3,), (1, 3), (2, 1, 3):
        for offsets, sizes in grid(tensor.shape, *mesh):
            state = {"w": torch.zeros(sizes, dtype=tensor.dtype, device=device)}
            load(state, tmp_path, OneBox(offsets))
            assert bits(state["w"]) == bits(cut(tensor, offsets, sizes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_rank_reads_little_more_than_its_rows(tmp_path, save, dtype):
    tensor = torch.randn(4096, 1024)
    save(tmp_path, {"w": tensor}, {})
    state = {"w": torch.zeros(1024, 1024, dtype=dtype)}
    read = bytes_read(lambda: load(state, tmp_path, OneBox([1000, 0])))
    assert 0.25 <= read / tensor.nbytes < 0.29 and torch.equal(state["w"], tensor[1000:2024])


def test_a_value_that_overflows_its_destination_is_refused(tmp_path, save):
    save(tmp_path, {"w": torch.tensor([1e6, 1]), "fits": torch.tensor([65519, torch.inf])}, {})
    assert load({"fits": torch.zeros(2).half()}, tmp_path)["fits"].tolist() == [65504, torch.inf]
    with refused("overflows"):
        load({"w": torch.zeros(2).half()}, tmp_path)


def test_damaged_and_truncated_data(tmp_path, save):
    save(tmp_path, state := {"w": torch.ones(10000)}, {})
    path = max(tmp_path.iterdir(), key=os.path.getsize)
    flip(path, 20000)
    with refused("does not match its checksum"):
        load(state, tmp_path)
    assert (load(state, tmp_path, verify=False)["w"] != 1).sum() == 1
    os.truncate(path, 20000)
    with refused("truncated"):
        load(state, tmp_path)


def test_any_layout_and_any_plain_value_of_pytorchs(tmp_path):
    values = {"set": {1}, "bytes": b"", "pair": (torch.ones(1), "x"), "none": None, "big": 2**70}
    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    tensors = {"image": image, "turned": torch.randn(3, 4).t(), "scalar": torch.tensor(3)}
    tensors |= {"empty": torch.ones(0, 2), "wide": torch.randn(2, dtype=torch.complex128)}
    tensors |= {"conj": tensors["wide"].conj(), "small": torch.ones(3).to(torch.float8_e5m2)}
    tensors |= {"tied": tensors["scalar"], "parameter": torch.nn.Parameter(torch.ones(2))}
    dcp.save(tensors | values | {"stream": io.BytesIO(b"abc")}, checkpoint_id=tmp_path)

    state = {name: torch.zeros(each.shape, dtype=each.dtype) for name, each in tensors.items()}
    state |= {"tied": state["scalar"], "stream": None} | dict.fromkeys(values, 0)
    load(state, tmp_path)
    assert all(bits(state[name]) == bits(t.resolve_conj()) for name, t in tensors.items())
    assert {name: state[name] for name in values} == values and state["stream"].read() == b"abc"
    assert state["parameter"]._version > 0
    assert io.BytesIO not in torch.serialization.get_safe_globals()


def test_no_code_runs_from_a_value_unless_asked(tmp_path):
    dcp.save({"value": Payload(tmp_path / "ran")}, checkpoint_id=tmp_path)
    with refused("the item 'value' needs posix.mkdir; .* weights_only=False"):
        load({"value": 0}, tmp_path)
    assert not (tmp_path / "ran").exists()
    load({"value": 0}, tmp_path, weights_only=False)
    assert (tmp_path / "ran").exists()


def edit_metadata(directory, edit):
    metadata = pickle.loads((directory / ".metadata").read_bytes())
    edit(metadata, next(iter(metadata.storage_data.values())))
    (directory / ".metadata").write_bytes(pickle.dumps(metadata))


EDITS = {
    "it needs posix.mkdir": lambda m, _: setattr(m, "planner_data", Payload("ran")),
    "an object of StorageMeta": lambda m, _: setattr(m, "planner_data", [m.storage_meta]),
    "outside its directory": lambda _, at: setattr(at, "relative_path", "../data"),
    "through stream.zstd/1": lambda _, at: setattr(at, "transform_descriptors", ["stream.zstd/1"]),
    "cannot read a chunk of 'w'": lambda _, at: setattr(at, "length", 100),
}


@pytest.mark.parametrize("message", EDITS)
def test_metadata_that_gmm_does_not_take(tmp_path, monkeypatch, message):
    monkeypatch.chdir(tmp_path)
    dcp.save(state := {"w": torch.ones(2)}, checkpoint_id=tmp_path)
    edit_metadata(tmp_path, EDITS[message])
    with refused(message):
        load(state, tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("writer", [StorageWriter, dcp.FileSystemWriter])
def test_a_save_that_did_not_finish_and_options_for_a_model(tmp_path, writer):
    dcp.save({"w": torch.ones(2)}, storage_writer=writer(tmp_path))
    with pytest.raises(ValueError, match="key, variant and ties are for a model"):
        StorageReader(tmp_path, key="model").read_metadata()
    for name in "manifest.safetensors", ".metadata":
        (tmp_path / name).unlink(missing_ok=True)
    with pytest.raises(FileNotFoundError, match="its save did not finish"):
        StorageReader(tmp_path).read_metadata()


@pytest.mark.parametrize("options", [{}, {"shard_size": 40}, {"keep_views": True}], ids=str)
def test_a_model_under_a_key_with_its_ties_and_views(tmp_path, options):
    embed = torch.arange(12.0).view(4, 3)
    tensors = {"embed": embed, "head": embed, "turned": embed.t(), "norm": torch.ones(9)}
    save_file(tensors, tmp_path, **options)
    state = {"app": {"model": {name: torch.zeros(each.shape) for name, each in tensors.items()}}}
    torch.testing.assert_close(load(state, tmp_path, key="app.model")["app"]["model"], tensors)


def test_ties_that_the_weights_do_not_record(tmp_path):
    def head(**options):
        return load({"lm_head.weight": torch.zeros(2)}, tmp_path, **options)["lm_head.weight"]

    save_file({"model.embed_tokens.weight": torch.ones(2)}, tmp_path / "model.safetensors")
    with refused("Missing key"):
        head()
    assert head(ties={"lm_head.weight": "model.embed_tokens.weight"}).tolist() == [1, 1]
    with refused("neither of the tied 'a' and 'b'"):
        head(ties={"a": "b"})
    (tmp_path / "config.json").write_text('{"tie_word_embeddings": true}')
    assert head().tolist() == [1, 1]
    tensors = {"wte.weight": torch.ones(2), "lm_head.weight": torch.full((2,), 2.0)}
    save_file(tensors, tmp_path / "model.other.safetensors")
    assert head(variant="other").tolist() == [2, 2]


def test_a_conversion_that_pytorchs_reader_loads(tmp_path, monkeypatch):
    monkeypatch.setattr("libgmm.torch._dcp_export._FILE_BYTES", 100)
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    tensors = {"a": torch.randn(6, 8), "b": torch.randn(5, 7), "c": torch.tensor(1)}
    save_tiled(StorageWriter(ours), tensors, {"a": grid((6, 8), 1, 2), "b": grid((5, 7), 2)})
    convert_to_pytorch(ours, theirs)
    state = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    dcp.load(state, checkpoint_id=theirs)
    torch.testing.assert_close(state, tensors, rtol=0, atol=0)
    assert len([*theirs.glob("*.distcp")]) == 4

    with pytest.raises(libgmm.Error, match="it is not empty"):
        convert_to_pytorch(ours, ours)
    with pytest.raises(ValueError, match="StorageWriter did not save it"):
        convert_to_pytorch(theirs, tmp_path / "again")
    flip(next(ours.glob("tensors-1-*")), -1)
    with pytest.raises(libgmm.FormatError, match="checksum"):
        convert_to_pytorch(ours, tmp_path / "damaged")
    assert not (tmp_path / "damaged/.metadata").exists()
