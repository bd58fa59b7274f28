# SPDX-License-Identifier: GPL-2.0
"""The files of torch.save, compared with what PyTorch makes of them."""

import argparse
import collections
import ctypes
import errno
import json
import os
import random
import zipfile

import libgmm.numpy
import numpy as np
import pytest
import torch
from libgmm._checkpoint import Checkpoint
from libgmm.torch import load_file, load_into, stream_tensors
from reading import is_mapped, reads
from samples import assert_same, bits, damage, noise, shares

import libgmm
from libgmm import _abi as c

DTYPES = """bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64
    complex64 float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz float8_e8m0fnu
    float4_e2m1fn_x2""".split()  # noqa: SIM905

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


@pytest.fixture(params=["zip", "legacy"])
def save(request, tmp_path):
    def save(value, name="m.pt", **options):
        as_zip = request.param == "zip"
        torch.save(value, tmp_path / name, _use_new_zipfile_serialization=as_zip, **options)
        return tmp_path / name

    return save


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.pt"


def flatten(value, name=None):
    if isinstance(value, torch.TypedStorage):
        value = torch.tensor(value.tolist(), dtype=value.dtype)
    if isinstance(value, torch.Tensor | np.ndarray):
        return {"tensor" if name is None else name: value}
    if not isinstance(value, dict | list | tuple):
        return {}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    nested = (flatten(v, str(k) if name is None else f"{name}.{k}") for k, v in items)
    return {name: tensor for each in nested for name, tensor in each.items()}


def views():
    w, flat, wide = torch.randn(6, 8), torch.randn(100), torch.randn(9, 10)
    return {
        "transposed": torch.randn(5, 7).T,
        "row": w[2],
        "w": w,
        "tie": w,
        "w.T": w.T,
        "flat.a": flat[10:40].view(5, 6),
        "flat.b": flat[30:60],
        "flat.c": flat[70:90].view(4, 5).T,
        "column": wide[2:, 3],
        "conv": torch.randn(4, 3, 2, 5).to(memory_format=torch.channels_last),
        "expanded": torch.randn(3, 1).expand(3, 4),
        "slice": torch.randn(50)[20:30],
        "empty": w[:0],
        "scalar": torch.tensor(3),
        "rank 9": torch.randn([2] * 9),
    }


def refusal(path):
    with pytest.raises(libgmm.Error) as caught:
        load_file(path)
    assert str(path) in str(caught.value)
    return str(caught.value)


def metadata(path):
    with libgmm.safe_open(path, "pt") as file:
        return file.metadata()


def repack(path, change=lambda name, data: data, compress=lambda name: False):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w") as new:
        for name, data in members.items():
            if (data := change(name, data)) is not None:
                new.writestr(name, data, zipfile.ZIP_DEFLATED if compress(name) else None)
    return path


def with_pickle(path, opcodes):
    """Replaces a file's pickle. In `opcodes`, "h\\xff" gets the file's only tensor."""
    torch.save(torch.ones(2), path)
    return repack(
        path, lambda name, data: data[:-1] + b"q\xff0" + opcodes + b"." if "pkl" in name else data
    )


def why_unsupported(value):
    if isinstance(value, np.ndarray):
        return "a NumPy array"
    if value.is_quantized:
        return "a quantised tensor"
    return "a tensor of torch.complex128" if value.dtype == torch.complex128 else None


def test_public_files_give_pytorchs_values_or_name_what_they_hold(data):
    paths = [*(data / "torch").iterdir(), *(data / "safetensors").glob("*.pth")]
    assert len(paths) >= 16
    for path in paths:
        everything = flatten(torch.load(path, weights_only=False))
        lacking = {name: why for name, each in everything.items() if (why := why_unsupported(each))}
        expected = {name: each for name, each in everything.items() if name not in lacking}
        assert everything, path
        libgmm.verify(path)
        if not lacking:
            assert_same(load_file(path), expected)
            continue
        name, why = next(iter(lacking.items()))
        assert f'"{name}" is {why}' in refusal(path)
        with Checkpoint(path) as file:
            assert file.unsupported == [f'"{name}" is {why}' for name, why in lacking.items()]
        with pytest.warns(RuntimeWarning, match=why), libgmm.safe_open(path, "pt") as file:
            assert_same({name: file.get_tensor(name) for name in file.keys()}, expected)  # noqa: SIM118


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_dtype_and_protocol(save, protocol):
    tensors = {name: noise(getattr(torch, name), 3, 4) for name in DTYPES}
    assert_same(load_file(save(tensors, pickle_protocol=protocol)), tensors)


@pytest.mark.parametrize(
    "options",
    [{}, {"backend": "mmap"}, {"resizable": True}, {"direct": True}, {"shared": "require"}],
    ids=str,
)
def test_strides_ties_and_shared_storage_are_kept(save, options, device):
    tensors = views()
    got = load_file(save(tensors), device, **options)
    assert_same(got, tensors)
    for name in tensors.keys() - {"empty"}:
        assert got[name].stride() == tensors[name].stride(), name
    for a, b in (
        ("w", "tie"),
        ("w", "row"),
        ("w", "w.T"),
        ("flat.a", "flat.b"),
        ("flat.b", "flat.c"),
    ):
        assert shares(got[a], got[b]) or b == "flat.c"  # which overlaps no other
        if b == "flat.c" and device == "cuda" and "shared" in options:
            continue  # each storage in the cache is copied by itself
        distance = tensors[a].data_ptr() - tensors[b].data_ptr()
        assert got[a].data_ptr() - got[b].data_ptr() == distance


@pytest.mark.parametrize("options", [{}, {"resizable": True}, {"shared": "require"}], ids=str)
def test_a_cast_takes_views_too_and_leaves_optimiser_state(save, options):
    tensors, state = views(), {"optimizer.exp_avg": torch.randn(3, 4).T}
    got = load_file(save(tensors | state), dtype=torch.bfloat16, **options)
    cast = {name: t.bfloat16() if t.is_floating_point() else t for name, t in tensors.items()}
    assert_same(got, cast | state)


@pytest.mark.parametrize("options", [{}, {"backend": "mmap"}, {"shared": "require"}], ids=str)
def test_safe_open_and_its_slices(save, options, device):
    tensors = views()
    with libgmm.safe_open(save(tensors), "pt", device, **options) as file:
        assert file.keys() == sorted(tensors)
        assert_same({name: file.get_tensor(name) for name in tensors}, tensors)
        for index in slice(1, 3), slice(None, None, 2), (..., slice(1, 2)), [2, 0]:
            chosen = {name: t[index] for name, t in tensors.items() if t.ndim and len(t) > 2}
            assert all(file.get_slice(n)[index].cpu().equal(t) for n, t in chosen.items())


def test_the_other_loads(save, device):
    tensors = views()
    path = save(tensors)
    assert_same(dict(stream_tensors(path, device)), tensors)
    halves = {name: slice(1, 3) for name, t in tensors.items() if t.ndim and len(t) > 2}
    sliced = {name: tensors[name][index] for name, index in halves.items()}
    assert_same(dict(stream_tensors(path, device, names=halves, slices=halves)), sliced)
    targets = {n: torch.zeros(t.shape, dtype=t.dtype, device=device) for n, t in tensors.items()}
    load_into(targets, path)
    assert_same(targets, tensors)
    assert_same(libgmm.torch.load(path.read_bytes()), tensors)
    assert_same({n: torch.from_numpy(a) for n, a in libgmm.numpy.load_file(path).items()}, tensors)


def test_a_group_loads_views(path, python):
    torch.save(views(), path)
    python(
        """
        import torch, torch.distributed as dist
        from libgmm.torch import stream_tensors

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        got, right = dict(stream_tensors("m.pt", group=dist.group.WORLD)), torch.load("m.pt")
        assert got.keys() == right.keys() and all(got[name].equal(right[name]) for name in right)
        dist.destroy_process_group()
        """,
        GLOO_SOCKET_IFNAME="lo",
    )


def test_a_zip_is_mapped(path):
    torch.save({"w": torch.randn(99), "t": torch.randn(5, 6).T}, path)
    assert all(is_mapped(each, path) for each in load_file(path, backend="mmap").values())


def test_one_view_of_a_flat_buffer_reads_only_itself(save, device):
    tensors = dict(zip("abcdefgh", torch.randn(8, 1 << 19), strict=True))
    with libgmm.safe_open(save(tensors), "pt", device) as file:
        file.get_tensor("a")
        with reads() as count:
            got = file.get_tensor("e")
    assert got.cpu().equal(tensors["e"])
    # The test double reads what it copies, which counts too.
    most = got.nbytes * (2 if device == "cpu" else 3)
    assert got.untyped_storage().nbytes() == got.nbytes <= count.bytes < most


def read_in_pieces(file, name, piece):
    size, index = file.entry(name).nbytes, file.index_of(name)
    buffer = ctypes.create_string_buffer(size)
    for at in range(0, size, piece):
        address = ctypes.addressof(buffer) + at
        c.gmm_checkpoint_read(file.handle, index, at, address, min(piece, size - at), 0)
    return buffer.raw


def test_strided_tensors_are_read_row_major_in_any_pieces(path):
    rng, tensors = random.Random(1), {}
    for number in range(60):
        shape = [rng.choice([1, 2, 3, 35]) for _ in range(rng.randint(1, 3))] + [rng.randint(2, 40)]
        whole = noise(rng.choice([torch.uint8, torch.int16, torch.int32, torch.int64]), *shape)
        part = whole[..., rng.randint(0, 1) :: rng.randint(1, 2)]
        tensors[str(number)] = part.permute(rng.sample(range(len(shape)), len(shape)))
    torch.save(tensors, path)
    with Checkpoint(path) as file:
        for name, tensor in tensors.items():
            for piece in tensor.nbytes, tensor.nbytes // 3 + 1, tensor.nbytes // 40 + 3:
                assert read_in_pieces(file, name, piece) == bits(tensor.clone()), (name, piece)


def test_a_transpose_that_is_read_in_pieces_is_read_once(path):
    torch.save(tensor := torch.randn(1024, 1024).T, path)
    with Checkpoint(path) as file, reads() as count:
        assert read_in_pieces(file, "tensor", 100_000) == bits(tensor)
    assert count.bytes < 1.1 * tensor.nbytes


def test_opening_takes_few_reads(save):
    path = save({str(i): torch.ones(4) for i in range(3000)})
    with reads() as count, Checkpoint(path) as file:
        assert len(file.names) == 3000
    assert count.calls < 20


def test_a_large_directory_in_any_order_is_read_once(path):
    torch.save({str(i): torch.ones(1) for i in range(9000)}, path)
    with zipfile.ZipFile(path, "a") as archive:
        random.Random(1).shuffle(archive.filelist)
        archive.comment = b"so that the directory is written again"
    with reads() as count, Checkpoint(path) as file:
        assert len(file.names) == 9000
    assert count.bytes < 2 * path.stat().st_size


def test_nested_values_get_dotted_names(save):
    a, b = torch.randn(2), torch.randn(3)
    state = {
        "model": collections.OrderedDict({"fc.weight": torch.nn.Parameter(a)}),
        "state": collections.defaultdict(dict, {7: {"step": b}, -1: (None, [a])}),
        "args": argparse.Namespace(lr=1e-3, name="é", size=torch.Size([2, 3]), mean=b),
        "epoch": 3,
        "big": -(1 << 40),
        "betas": (0.9, 1.0, None, True),
        "tags": ["x", b"y"],
        "dtype": torch.float16,
        "gmm": {"kind": "graph"},
    }
    path = save(state)
    names = {"model.fc.weight": a, "state.7.step": b, "state.-1.1.0": a, "args.mean": b}
    assert_same(load_file(path), names)
    assert metadata(path) == {
        "state": "<collections.defaultdict>",
        "state.-1.0": "null",
        "args": "<argparse.Namespace>",
        "args.lr": "0.001",
        "args.name": "é",
        "args.size": "[2, 3]",
        "epoch": "3",
        "big": str(-(1 << 40)),
        "betas": "[0.9, 1.0, null, true]",
        "tags.0": "x",
        "tags.1": "<bytes>",
        "dtype": "torch.float16",
        "_gmm.kind": "graph",
    }


def test_colliding_names_are_refused(save):
    for state in {"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, {1: views(), "1": views()}:
        assert "would both be named" in refusal(save(state))


class Tagged(torch.Tensor):
    pass


def test_subclasses_and_their_attributes(save):
    tagged, parameter = torch.randn(3).as_subclass(Tagged), torch.nn.Parameter(torch.randn(2))
    parameter.scale, tagged.note = torch.randn(1), "text"
    expected = {"0": tagged.as_subclass(torch.Tensor), "1": parameter, "1.scale": parameter.scale}
    assert_same(load_file(save([tagged, parameter])), expected)


def test_a_whole_module_has_the_names_of_its_state_dict(save):
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
    )
    model[2].weight = model[0].weight
    model[1].parent = [model]
    got = load_file(path := save(model))
    assert_same(got, model.state_dict())
    assert shares(got["0.weight"], got["2.weight"])
    assert metadata(path)["0"] == "<torch.nn.modules.linear.Linear>"


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_runs(save, tmp_path):
    assert load_file(save({"x": Bomb(tmp_path / "ran"), "w": torch.ones(1)})).keys() == {"w"}
    assert not (tmp_path / "ran").exists()


UNSUPPORTED = {
    "a quantised tensor": lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8),
    "a sparse tensor": lambda: torch.eye(2).to_sparse(),
    "a meta tensor": lambda: torch.ones(2, device="meta"),
    "a NumPy array": lambda: np.ones(2),
    "a tensor of torch.complex128": lambda: torch.ones(2, dtype=torch.complex128),
    "a tensor of torch.bits8": lambda: torch.ones(2, dtype=torch.uint8).view(torch.bits8),
    "a tensor with its conjugate": lambda: torch.randn(2, dtype=torch.complex64).conj(),
    "a tensor with its conjugate or negative": lambda: torch.ones(2)._neg_view(),
    "a tensor of more than 8 dimensions": lambda: torch.ones([2] * 9).transpose(0, 1),
}


@pytest.mark.parametrize("what", UNSUPPORTED)
def test_what_cannot_be_represented_is_named(save, what):
    path, message = (
        save({"x": {"odd": UNSUPPORTED[what]()}, "w": torch.ones(2)}),
        f'"x.odd" is {what}',
    )
    assert message in refusal(path)
    for load in (
        lambda: load_file(path, resizable=True),
        lambda: load_file(path, shared="require"),
        lambda: libgmm.numpy.load_file(path),
        lambda: list(stream_tensors(path)),
        lambda: libgmm.safe_open(path, "pt").get_tensor("x.odd"),
    ):
        with pytest.raises(libgmm.Error, match=message):
            load()
    with pytest.warns(RuntimeWarning, match=message):
        assert libgmm.safe_open(path, "pt").keys() == ["w"]
    with pytest.warns(RuntimeWarning, match=message):
        load_into({"w": (w := torch.zeros(2))}, path)
    assert w.tolist() == [1, 1]


def test_shards_with_an_index(save, tmp_path):
    tensors, weight_map = views(), {"step": "pytorch_model-00002-of-00002.bin"}
    second = {"other": torch.randn(3, 4).T, "last": torch.ones(1)}
    for number, shard in enumerate([tensors, second | {"step": 5}], 1):
        name = save(shard, f"pytorch_model-0000{number}-of-00002.bin").name
        weight_map |= dict.fromkeys(shard, name)
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}))
    for options in {}, {"shared": "require"}:
        got = load_file(tmp_path, **options)
        assert_same(got, tensors | second)
        assert shares(got["w"], got["tie"])

    save({"other": torch.eye(2).to_sparse(), "last": torch.ones(1), "step": 5}, name)
    assert '"other" is a sparse tensor' in refusal(tmp_path)
    save({"last": torch.ones(1), "step": 5}, name)
    assert "which lacks it" in refusal(tmp_path)


def test_every_truncation_is_refused(save):
    whole = save({"a": torch.ones(3), "b": torch.ones(2, 2).T}).read_bytes()
    # A zip's last record repeats what the zip64 record before it says.
    for size in range(len(whole) - 22 * whole.startswith(b"PK")):
        with pytest.raises(libgmm.FormatError, match="truncated|empty|not a whole|not a safet"):
            libgmm.torch.load(whole[:size])


def test_verify_checks_crcs_and_says_when_there_are_none(path):
    tensors = {"w": noise(torch.int32, 5 << 20), "t": torch.randn(300, 400).T}
    for name in tensors:
        torch.save(tensors, path)
        assert libgmm.verify(path)
        damage(path, path.read_bytes().index(bits(tensors[name].t())[-64:]))
        with pytest.raises(libgmm.FormatError, match=f'"{name}" does not match its CRC-32'):
            libgmm.verify(path)

    torch.save(tensors, path, _use_new_zipfile_serialization=False)
    assert not libgmm.verify(path)
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save(tensors, path)
    assert not libgmm.verify(path)
    assert_same(load_file(path), tensors)


def test_a_damaged_pickle_fails_its_crc(path):
    torch.save({"weight": torch.ones(2)}, path)
    damage(path, path.read_bytes().index(b"weight"))
    assert "CRC-32 does not match in m/data.pkl" in refusal(path)


def test_an_archive_that_another_tool_has_repacked(path):
    torch.save(tensors := views(), path)
    assert_same(load_file(repack(path, compress=lambda name: "/data/" not in name)), tensors)
    assert "compressed" in refusal(repack(path, compress=lambda name: True))


@pytest.mark.parametrize(
    ("member", "data", "message"),
    [
        ("byteorder", b"big", "big-endian"),
        ("byteorder", b"middle", "byte order"),
        ("data/0", None, "lacks the storage"),
        ("data/0", b"1234", "has 4 bytes, and its pickle says 8"),
        ("data.pkl", None, "not one that torch.save wrote"),
        ("data.pkl", b"\x80\6N.", "protocol 6"),
        ("data.pkl", b"\x80\2N", "ends too early"),
    ],
)
def test_wrong_members(path, member, data, message):
    torch.save(torch.ones(2), path)
    assert message in refusal(repack(path, lambda n, old: data if n == f"m/{member}" else old))


def test_a_tensor_cannot_reach_outside_its_storage(path):
    torch.save(torch.ones(7), path)
    repack(path, lambda name, data: data.replace(b"QK\0K\7", b"QK\1K\7"))
    assert 'tensor "": it reaches outside its storage' in refusal(path)


def test_a_legacy_storage_of_another_size_is_refused(path):
    torch.save(torch.ones(7), path, _use_new_zipfile_serialization=False)
    damage(path, -7 * 4 - 8)
    assert "not of the size" in refusal(path)


def test_torchscript_is_refused(path):
    """Its constants are tensors that data.pkl does not list."""
    torch.save(torch.ones(2), path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("m/constants.pkl", b"\x80\2).")
    with pytest.raises(libgmm.Error, match="TorchScript") as caught:
        load_file(path)
    assert caught.value.errno == errno.EOPNOTSUPP


def test_an_archive_with_zip64_fields_for_every_member(path, monkeypatch):
    torch.save(tensors := views(), path)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 4)
    assert_same(load_file(repack(path)), tensors)
    assert libgmm.verify(path)


def test_a_file_beyond_4_gib(path):
    """Without data the file is sparse. The last storage is then written by hand."""
    tensors = {"large": torch.empty(5 << 30, dtype=torch.uint8), "last": torch.empty(4)}
    with torch.serialization.skip_data():
        torch.save(tensors, path)
    with path.open("r+b") as file:
        file.seek(torch._C.PyTorchFileReader(str(path)).get_record_offset("data/1"))
        file.write(bits(torch.arange(4.0)))
    with libgmm.safe_open(path, "pt") as file:
        assert file.get_slice("large").get_shape() == [5 << 30]
        assert file.get_tensor("last").tolist() == [0, 1, 2, 3]


DOUBLE = b"q\1h\1\x86"  # x becomes (x, x)


@pytest.mark.parametrize(
    ("opcodes", "message"),
    [
        (b"h\xff" + b"\x85" * 1_000_000, "levels deep"),
        (b"h\xff" + DOUBLE * 60, "which is the limit"),
        (b"]q\2h\2" + DOUBLE * 60 + b"ah\xffa", "steps"),
        (b"}X\0\x10\0\0" + b"n" * 4096 + b"h\xffs", "name has more than"),
        (b"Nr\xff\xff\xff\xff", "memo index"),
        (b"h\xfe", "has not defined"),
        (b"\x8d" + b"\xff" * 8, "ends too early"),
        (b"0" * 9, "lacks its operands"),
        (b"NNa", "cannot take"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_hostile_pickle_meets_a_limit(path, opcodes, message):
    assert message in refusal(with_pickle(path, opcodes))


@pytest.mark.parametrize(
    "opcodes", [b"N" + b"\x85" * 1_000_000, b"U\1x" + DOUBLE * 60], ids=["deep", "shared"]
)
def test_values_without_tensors_only_cut_the_metadata(path, opcodes):
    with_pickle(path, opcodes + b"h\xff\x86")
    assert load_file(path).keys() == {"1"}
    with Checkpoint(path) as file:
        key, value, keys = c.text(), c.pointer(), []
        with pytest.raises(FileNotFoundError):
            while not c.gmm_checkpoint_metadata(file.handle, len(keys), key, value, c.size()):
                keys.append(key.value)
    assert keys[-1] == b"gmm.metadata_cut"


def test_an_ordered_dict_of_python_2(path):
    with_pickle(path, b"ccollections\nOrderedDict\n]](U\1wh\xffea\x85R")
    assert load_file(path).keys() == {"w"}
