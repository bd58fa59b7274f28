# SPDX-License-Identifier: GPL-2.0
"""libgmm.torch and libgmm.numpy, compared with safetensors."""

import copy
import errno
import inspect
import io
import pickle

import libgmm.numpy
import libgmm.torch
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from libgmm.torch import load_file, save_file, save_file_async
from libgmm.torch._convert import TO_TORCH
from samples import assert_same, damage, noise, shares

import libgmm

# The ways in which a load can get its memory.
WAYS = [{}, {"resizable": True}, {"shared": "require"}, {"shared": True, "resizable": True}]
ways = pytest.mark.parametrize("way", WAYS, ids=lambda way: "+".join(way) or "pool")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


CALLS = [
    *(
        ("torch", name)
        for name in ["load", "load_file", "load_model", "save", "save_file", "save_model"]
    ),
    *(("numpy", name) for name in ["load", "load_file", "save", "save_file"]),
]


@pytest.mark.parametrize("module, name", CALLS)
def test_signatures_start_with_safetensors_own(module, name):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(call).parameters.values()]
        for call in (getattr(getattr(top, module), name) for top in (libgmm, safetensors))
    )
    # Unlike safetensors, gmm maps a file only on request.
    assert ours[: len(theirs)] == [(*p[:2], "pread") if p[0] == "backend" else p for p in theirs]
    assert all(kind >= inspect.Parameter.KEYWORD_ONLY for _, kind, _ in ours[len(theirs) :])


def test_safe_open_has_safetensors_arguments_and_methods(path):
    theirs = list(inspect.signature(safetensors.safe_open).parameters)
    assert list(inspect.signature(libgmm.safe_open).parameters)[: len(theirs)] == theirs
    save_file({"a": torch.ones(1)}, path)
    with libgmm.safe_open(path, "pt") as ours, safetensors.safe_open(path, "pt") as theirs:
        for a, b in (ours, theirs), (ours.get_slice("a"), theirs.get_slice("a")):
            assert {name for name in dir(b) if name[0] != "_"} <= set(dir(a))


@ways
def test_every_dtype_round_trips_with_safetensors(path, device, way):
    tensors = {dtype.name: noise(theirs, 3, 6) for dtype, theirs in TO_TORCH.items()}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3), "": torch.ones(1)}
    assert {"BF16", "F8_E4M3", "F8_E5M2", "F4"} <= tensors.keys()
    save_file({name: tensor.to(device) for name, tensor in tensors.items()}, path)
    assert_same(safetensors.torch.load_file(path), tensors)
    safetensors.torch.save_file(tensors, path)
    loaded = load_file(path, device, **way)
    assert_same(loaded, tensors)
    assert {tensor.device.type for tensor in loaded.values()} == {device}


@ways
def test_a_rank_above_eight_loads(path, way):
    tensors = {"a": noise(torch.int16, *[2] * 10), "b": noise(torch.int16, *[2] * 8)}
    safetensors.torch.save_file(tensors, path)
    assert_same(load_file(path, **way), tensors)
    with pytest.raises(ValueError, match="'a' has more than 8 dimensions"):
        save_file(tensors, path)


def test_other_programs_files(data):
    for name in "burn_mnist", "flux_12dtypes", "mlx_lora", "runai_empty", "swift_unpadded":
        path = data / "safetensors" / f"{name}.safetensors"
        assert_same(load_file(path), safetensors.torch.load_file(path))


def test_bytes():
    tensors = {"a": noise(torch.bfloat16, 4, 5)}
    assert_same(safetensors.torch.load(libgmm.torch.save(tensors, {"k": "v"})), tensors)
    assert_same(libgmm.torch.load(bytearray(safetensors.torch.save(tensors))), tensors)
    assert libgmm.torch.load(libgmm.torch.save({})) == {}
    with pytest.raises(TypeError, match=r"libgmm\.save"):
        libgmm.torch.save(tensors, "checkpoint.pt")
    with pytest.raises(TypeError, match=r"libgmm\.load"):
        libgmm.torch.load("checkpoint.pt")


def test_strided_views_are_saved_by_value(path, device):
    base = torch.arange(120.0, device=device).reshape(4, 5, 6)
    tensors = {
        "transposed": base.permute(2, 0, 1),
        "stepped": base[1:, ::2, 3],
        "expanded": base[0, 0].expand(7, 6),
        "conjugate": torch.tensor([1 + 2j], device=device).conj(),
        "trained": base.clone().requires_grad_() * 2,
    }
    save_file(tensors, path)
    tensors["conjugate"] = torch.tensor([1 - 2j])
    assert_same(safetensors.torch.load_file(path), tensors)


@ways
def test_ties_and_views_share_a_storage_again(path, device, way):
    a = torch.arange(24.0, device=device).reshape(4, 6)
    tensors = {"a": a, "tie": a, "view": a[1:3, ::2].T, "other": a + 1}
    save_file(tensors, path, keep_views=True)
    assert safetensors.torch.load_file(path).keys() == {"a", "other"}
    loaded = load_file(path, device, dtype=torch.bfloat16, **way)
    assert_same(loaded, {name: tensor.bfloat16() for name, tensor in tensors.items()})
    assert shares(loaded["a"], loaded["tie"]) and shares(loaded["a"], loaded["view"])
    assert [loaded[name].untyped_storage().nbytes() for name in ("a", "other")] == [48, 48]


@ways
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_a_cast_leaves_integers_alone(path, device, dtype, way):
    tensors = {"w": torch.randn(300, 300), "ids": torch.arange(5)}
    save_file(tensors, path)
    expected = tensors | {"w": tensors["w"].to(dtype)}
    assert_same(load_file(path, device, dtype=dtype, **way), expected)


def test_shards(tmp_path):
    tensors = {f"layer.{i}": torch.randn(100, 10) for i in range(5)}
    save_file(tensors, tmp_path / "model", {"note": "é"}, shard_size="8K")
    assert len(list(tmp_path.glob("model/*.safetensors"))) == 3
    assert_same(load_file(tmp_path / "model"), tensors)
    assert libgmm.safe_open(tmp_path / "model", "pt").metadata() == {"note": "é", "format": "pt"}


def test_safe_open_answers_as_safetensors_does(path):
    tensors = {"b": torch.randn(2, 3).double(), "a": torch.ones(4, dtype=torch.int8)}
    for metadata in None, {"k": "v\0w"}:
        safetensors.torch.save_file(tensors, path, metadata)
        with libgmm.safe_open(path, "pt") as ours, safetensors.safe_open(path, "pt") as theirs:
            for method in "keys", "offset_keys", "metadata":
                assert getattr(ours, method)() == getattr(theirs, method)()
            assert_same(ours.get_tensors(), tensors)
            part = ours.get_slice("b")
            assert (part.get_shape(), part.get_dtype()) == ([2, 3], "F64")
            with pytest.raises(libgmm.SafetensorError, match='no tensor named "c"'):
                ours.get_tensor("c")
    with pytest.raises(libgmm.Error, match="closed"):
        ours.get_tensor("b")


S = np.s_
INDICES = [
    *(S[:], S[...], S[1], S[-1], S[1:3], S[:, 2:4], S[..., 1], S[:, ::2], S[3:1], S[1, 2, 3]),
    *(S[-3:, 1:99, 2::3], S[None, 1:2, ..., None, 4:], S[[0, 2]], S[1:3, [4, 0]], S[()]),
]


@pytest.mark.parametrize("index", INDICES, ids=str)
@pytest.mark.parametrize("name", ["a", "tie", "view"])
def test_slices(path, device, name, index):
    a = torch.arange(6 * 5 * 6.0).reshape(6, 5, 6)
    tensors = {"a": a, "tie": a, "view": a[1:5].transpose(1, 2)}
    save_file(tensors, path, keep_views=True)
    expected = tensors[name][index]
    got = libgmm.safe_open(path, "pt", device).get_slice(name)[index]
    assert_same({name: got}, {name: expected})
    assert got.is_contiguous() and got.untyped_storage().nbytes() == got.nbytes
    assert np.array_equal(libgmm.safe_open(path, "np").get_slice(name)[index], expected.numpy())


def test_a_slice_reads_only_its_part(path):
    a = torch.randn(8, 1 << 16)
    save_file({"a": a}, path)
    damage(path)
    part = libgmm.safe_open(path, "pt").get_slice("a")
    assert torch.equal(part[2:4, 1:], a[2:4, 1:])
    with pytest.raises(libgmm.FormatError, match='"a"'):
        part[7]
    for index in 8, S[0, 0, 0], S[..., 0, ...]:
        with pytest.raises(IndexError):
            part[index]


@ways
def test_loaded_tensors_are_ordinary(path, way):
    save_file({"w": torch.ones(4, 4), "large": torch.zeros(1 << 18)}, path)
    w = load_file(path, **way)["w"]
    assert type(w) is torch.Tensor and not w._is_view() and w.mul_(2).sum() == 32
    file = io.BytesIO()
    torch.save(w, file)
    assert file.tell() < 4000
    for again in torch.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(w)):
        assert torch.equal(again, copy.deepcopy(w))
    weight = torch.nn.Parameter(w)
    weight.sum().backward()
    torch.optim.SGD([weight], lr=0.5).step()
    assert w.share_memory_().is_shared() and w.sum() == 24


def test_growing_needs_a_resizable_load(path):
    save_file({"w": torch.ones(4)}, path)
    assert load_file(path)["w"].resize_(2).tolist() == [1, 1]
    assert load_file(path, resizable=True)["w"].resize_(1000)[:4].tolist() == [1] * 4
    with pytest.raises(RuntimeError, match="not resizable"):
        load_file(path)["w"].resize_(1000)


def test_inference_mode(path):
    with torch.inference_mode():
        save_file({"w": torch.ones(3)}, path)
        w = load_file(path)["w"]
        assert w.is_inference() and w.add_(1).sum() == 6


def test_the_shared_cache_is_copy_on_write(path, tmp_path, python):
    save_file({"w": torch.ones(1 << 16)}, path)
    first, second = (load_file(path, shared="require")["w"] for _ in range(2))
    with open("/proc/self/maps") as maps:
        assert maps.read().count(str(tmp_path / "shared-cache")) == 2
    first.zero_()
    assert (first.sum(), second.sum()) == (0, 1 << 16)
    script = f"import libgmm.numpy as g; print(g.load_file({str(path)!r}, shared=True)['w'].sum())"
    assert python(script).stdout == "65536.0\n"


def test_a_bypassed_cache_says_why(path, monkeypatch):
    save_file({"w": torch.ones(1 << 16)}, path)
    monkeypatch.setenv("GMM_SHARED_BUDGET", "1K")
    with pytest.warns(RuntimeWarning, match="budget"):
        assert load_file(path, shared=True)["w"].sum() == 1 << 16
    with pytest.raises(libgmm.Error, match="budget"):
        load_file(path, shared="require")


def test_asynchronous_saves_take_a_snapshot_and_keep_their_order(path, tmp_path, device):
    w = torch.zeros(1 << 20, device=device)
    savings = [save_file_async({"w": w.add_(1)}, each) for each in (tmp_path / "1", path, path)]
    w.fill_(-1)
    assert [saving.result() for saving in savings] == [None] * 3
    assert [load_file(each)["w"].unique().item() for each in (tmp_path / "1", path)] == [1, 3]
    with pytest.raises(FileNotFoundError, match="nowhere"):
        save_file_async({"w": w}, tmp_path / "nowhere/model").result()
    with pytest.warns(RuntimeWarning, match="no room for a snapshot"):
        save_file_async({"w": w}, path, snapshot_bytes=1).result()


@pytest.mark.cuda
def test_work_on_torchs_other_streams_comes_first(path):
    w = torch.zeros(1 << 20, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 30)
        w.fill_(1)
    save_file({"w": w}, path)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 30)
        w.fill_(2)
    libgmm.torch.load_into({"w": w}, path)
    torch.cuda.synchronize()
    assert w.unique().item() == 1


def emptied():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: {"a": 1}, "'a' is int"),
        (lambda: {"a": torch.ones(2, device="meta")}, "'a' is on the meta device"),
        (lambda: {"a": torch.eye(2).to_sparse()}, "'a' is sparse"),
        (lambda: {"a": torch.ones(2, dtype=torch.complex128)}, "'a'.*no dtype for"),
        (lambda: {"a": emptied()}, "'a'.*past the end"),
        (lambda: {"a\0b": torch.ones(2)}, "NUL"),
        (lambda: {1: torch.ones(2)}, "a string is needed"),
        (lambda: {"__metadata__": torch.ones(2)}, "__metadata__"),
    ],
)
def test_a_refused_save_leaves_the_file(path, make, message):
    path.write_text("old")
    with pytest.raises((TypeError, ValueError), match=message):
        save_file(make(), path)
    assert path.read_text() == "old"


@ways
def test_errors_have_the_librarys_message(path, way):
    with pytest.raises(FileNotFoundError, match="model.safetensors") as caught:
        load_file(path, **way)
    again = pickle.loads(pickle.dumps(caught.value))
    assert (again.errno, str(again)) == (errno.ENOENT, str(caught.value))
    save_file({"w": torch.ones(9)}, path)
    damage(path)
    with pytest.raises(libgmm.FormatError, match='"w".*checksum'):
        load_file(path, **way)
    assert load_file(path, verify=False, **way)["w"][8] != 1


def test_numpy(path):
    base = np.arange(24).reshape(2, 3, 4)
    arrays = {code: base.astype(code) for code in "?bBhHiIqQefdF"}
    arrays |= {"fortran": base.T, "reversed": base[::-1], "big": base.astype(">i4")}
    arrays |= {"0d": np.array(1.5), "empty": np.ones((0, 2)), "fixed": np.frombuffer(b"ab", "B")}
    arrays["field"] = np.array([(1, 2), (3, 4)], "u1,i4")["f1"]
    libgmm.numpy.save_file(arrays, path)
    ours = libgmm.numpy.load_file(path)
    for loaded in safetensors.numpy.load_file(path), libgmm.numpy.load(libgmm.numpy.save(ours)):
        assert loaded.keys() == arrays.keys()
        for name, array in arrays.items():
            assert loaded[name].dtype.name == array.dtype.name
            assert np.array_equal(loaded[name], array)
    assert ours["f"].flags.writeable and ours["f"].flags.c_contiguous
    save_file({"w": torch.tensor([1.5], dtype=torch.bfloat16)}, path)
    assert libgmm.numpy.load_file(path, dtype="float32")["w"].tolist() == [1.5]


def test_numpy_writes_an_array_under_each_of_its_names_as_safetensors_does(path):
    array = np.arange(6.0).reshape(2, 3)
    arrays = {"a": array, "b": array, "c": array[:], "d": array.T, "e": array.T}
    arrays |= {"f": array[None], "g": array.reshape(1, 2, 3), "h": array[0, :1], "i": array[:1, 0]}
    libgmm.numpy.save_file_async(arrays, path).result()
    for loaded in safetensors.numpy.load_file(path), libgmm.numpy.load(libgmm.numpy.save(arrays)):
        assert loaded.keys() == arrays.keys()
        loaded["a"] += 1
        assert all(np.array_equal(loaded[name], arrays[name]) for name in "bcdefghi")
    libgmm.numpy.save_file(arrays, path, keep_views=True)
    assert "b" not in safetensors.numpy.load_file(path)
