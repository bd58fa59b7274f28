# SPDX-License-Identifier: GPL-2.0
"""load_model() and load_into(), which overwrite existing tensors."""

import copy

import pytest
import safetensors.torch
import torch
from libgmm.torch import load_into, load_model, save_file, save_model
from samples import assert_same, bytes_read, damage
from torch import nn

import libgmm


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8), nn.Linear(8, 50)
        self.head.weight = self.embed.weight
        self.conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(8)
        self.register_buffer("empty", torch.ones(0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("save", [save_model, safetensors.torch.save_model])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_tied_model_is_loaded_in_place(path, device, save, dtype):
    source, model = Tied().to(memory_format=torch.contiguous_format), Tied().to(device, dtype)
    source.conv.weight.data = source.conv.weight.data.contiguous()
    save(source, path)
    state = model.state_dict()
    before = {name: (t.data_ptr(), t.stride(), t._version) for name, t in state.items()}
    assert load_model(model, path) == ([], [])
    assert_same(model.state_dict(), source.to(dtype).state_dict())
    for name, t in model.state_dict().items():
        assert (t.data_ptr(), t.stride()) == before[name][:2] and t._version > before[name][2]


def test_safetensors_loads_a_tied_model_that_gmm_saved(path):
    source, model = Tied(), Tied()
    save_model(source, path)
    safetensors.torch.load_model(model, path)
    assert_same(model.state_dict(), source.state_dict())


def test_autograd_notices_a_load(path):
    model = nn.Linear(3, 3)
    save_model(model, path)
    loss = model(torch.ones(1, 3, requires_grad=True)).sum()
    load_model(model, path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_are_loaded_into(path):
    source = Tied()
    save_model(source, path)
    with torch.inference_mode():
        model = Tied()
    load_model(model, path)
    assert_same(model.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    "change, message",
    [
        ({"extra": torch.ones(1)}, "Unexpected key.*'extra'"),
        ({"head.bias": None}, "Missing key.*'head.bias'"),
        ({"norm.bias": torch.ones(9)}, r"'norm.bias': it is \[8\].*\[9\]"),
        ({"head.weight": torch.ones(50, 8)}, "are tied, but differ"),
        ({}, "checksum"),
    ],
)
def test_a_refused_load_leaves_the_model(path, change, message):
    state = Tied().state_dict() | change
    save_file({name: tensor for name, tensor in state.items() if tensor is not None}, path)
    if not change:
        damage(path)
    model = Tied()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((RuntimeError, ValueError), match=message):
        load_model(model, path)
    assert_same(model.state_dict(), before)


def test_a_lenient_load_names_what_it_left(path):
    state = {name: tensor.clone() for name, tensor in Tied().state_dict().items()}
    del state["head.bias"], state["norm.num_batches_tracked"]
    save_file(state | {"extra": torch.ones(1)}, path)
    model = Tied()
    assert load_model(model, path, strict=False) == (["head.bias"], ["extra"])
    assert torch.equal(model.head.weight, state["head.weight"])


def test_a_models_own_loading_code_runs(path):
    class Renaming(Tied):
        def _load_from_state_dict(self, state, *args):
            state["head.bias"] = -state.pop("old_bias")
            super()._load_from_state_dict(state, *args)

    state = Tied().state_dict()
    state["old_bias"] = state.pop("head.bias")
    del state["head.weight"]
    save_file(state, path)
    model = Renaming()
    assert load_model(model, path) == ([], [])
    assert torch.equal(model.head.bias, -state["old_bias"])


def test_views_on_either_side(path):
    a = torch.arange(12.0).reshape(3, 4)
    save_file({"a": a, "row": a[1], "tie": a}, path, keep_views=True)
    apart = {"a": torch.zeros(3, 4), "row": torch.zeros(4), "tie": torch.zeros(3, 4)}
    load_into(apart, path)
    assert_same(apart, {"a": a, "row": a[1], "tie": a})
    b = torch.zeros(3, 4)
    assert load_into({"a": b, "row": b[1], "column": b[:, 1]}, path, False) == ([], ["tie"])
    assert torch.equal(a, b)


def test_a_model_without_memory_is_refused(path):
    save_model(nn.Linear(2, 2), path)
    with pytest.raises(RuntimeError, match="meta device"):
        load_model(nn.Linear(2, 2, device="meta"), path)


class Unwritable(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.detach.default:
            return cls._make_wrapper_subclass(cls, (2, 2))
        raise RuntimeError("it takes no plain tensor")


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: torch.zeros(2).expand(2, 2), "'b' is expanded"),
        (lambda: torch.eye(2).to_sparse(), "'b' is sparse"),
        (lambda: torch.eye(2).numpy(), "'b' is ndarray"),
        (lambda: Unwritable._make_wrapper_subclass(Unwritable, (2, 2)), "no plain tensor"),
    ],
)
def test_a_tensor_that_cannot_be_written_leaves_the_others(path, make, message):
    save_file({"a": torch.ones(2), "b": torch.ones(2, 2), "c": torch.ones(2)}, path)
    a, c = torch.zeros(2), torch.zeros(4)[::2]
    with pytest.raises((RuntimeError, TypeError), match=message):
        load_into({"a": a, "c": c, "b": make()}, path)
    assert not a.any() and not c.any()


def test_ties_inside_a_larger_tensor_are_checked(path):
    save_file({"flat": torch.ones(4), "x": torch.ones(2), "y": torch.zeros(2)}, path)
    flat = torch.zeros(4)
    with pytest.raises(RuntimeError, match="'x' and 'y' are tied, but differ"):
        load_into({"flat": flat, "x": flat[:2], "y": flat[:2]}, path)
    assert not flat.any()


@pytest.mark.parametrize("order", [("all", "part"), ("part", "all")], ids=str)
def test_of_tensors_that_overlap_the_last_wins_as_in_pytorch(path, order):
    def make():
        model, whole = nn.Module(), torch.zeros(4)
        for name in order:
            model.register_buffer(name, whole if name == "all" else whole[:2])
        return model

    state, ours, theirs = {"all": torch.ones(4), "part": torch.full((2,), 5.0)}, make(), make()
    save_file(state, path)
    load_model(ours, path)
    theirs.load_state_dict(state)
    assert_same(ours.state_dict(), theirs.state_dict())


def test_a_scalar_takes_a_vector_of_one_as_in_pytorch(path):
    model = nn.BatchNorm1d(2)
    save_file(model.state_dict() | {"num_batches_tracked": torch.tensor([7])}, path)
    assert load_model(model, path) == ([], [])
    assert model.num_batches_tracked.tolist() == 7


@pytest.mark.parametrize("backend", ["pread", "mmap"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dim", [0, 1], ids=["dense views", "strided views"])
def test_slices_are_fused_into_one_parameter(path, device, backend, dtype, dim):
    stored = {name: torch.randn(6, 8) for name in "qkv"}
    save_file(stored, path)
    index = (slice(None),) * (1 - dim) + (slice(2, 4),)
    expected = torch.cat([each[index] for each in stored.values()], dim).to(dtype)
    fused = nn.Parameter(torch.zeros(expected.shape, dtype=dtype).to(device))
    views = {f"qkv.{i}": view for i, view in enumerate(fused.chunk(3, dim))}
    names = dict(zip(views, stored, strict=True))
    found = load_into(views, path, stored_names=names, slices=lambda _: index, backend=backend)
    assert found == ([], [])
    assert torch.equal(fused.cpu(), expected) and fused._version


@pytest.mark.parametrize("backend", ["pread", "mmap"])
def test_one_stored_tensor_fills_several_parameters(path, device, backend):
    w = torch.randn(8, 6)
    save_file({"w": w}, path)
    slices = {"gate": slice(4), "up": slice(4, None), "all": None, "again": None}
    slices |= {"box": (slice(1, 3), slice(0, 6, 2)), "column": (..., 5), "none": slice(0)}
    expected = {name: w if index is None else w[index] for name, index in slices.items()}
    ours = {name: torch.zeros(each.shape).to(device) for name, each in expected.items()}
    load_into(ours, path, slices=slices, stored_names=lambda _: "w", backend=backend)
    assert_same(ours, expected)


@pytest.mark.parametrize(
    "arguments, kind, message",
    [
        ({"stored_names": {"x": "typo"}}, RuntimeError, "Missing key.*'x'"),
        ({"stored_names": {"typo": "b"}}, libgmm.Error, "'typo', which is in stored_names"),
        ({"stored_names": {"x": 1}}, TypeError, "stored_names gives 1"),
        ({"slices": {"b": slice(2)}}, libgmm.Error, "'b', which is in slices"),
        ({"slices": {"x": slice(3)}}, RuntimeError, r"'x': it is \[2\].*\[3\] for 'b' as sliced"),
    ],
)
def test_a_wrong_name_or_slice_writes_nothing(path, arguments, kind, message):
    save_file({"a": torch.ones(2), "b": torch.ones(4)}, path)
    ours = {"a": torch.zeros(2), "x": torch.zeros(2)}
    with pytest.raises(kind, match=message):
        load_into(ours, path, **{"stored_names": {"x": "b"}, "slices": {"x": slice(2)}} | arguments)
    assert not ours["a"].any()


def test_tied_tensors_must_get_equal_slices(path):
    save_file({"w": torch.arange(4.0)}, path)
    tied = dict.fromkeys("ab", torch.zeros(2))
    with pytest.raises(RuntimeError, match="'a' and 'b' are tied, but differ"):
        load_into(tied, path, stored_names=lambda _: "w", slices={"a": slice(2), "b": slice(2, 4)})


@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_only_the_slice_has_to_fit_its_dtype(path, step):
    save_file({"a": torch.ones(2), "w": torch.tensor([1, 2, 1e9])}, path, checksums=False)
    ours = {"a": torch.zeros(4)[::2], "w": torch.zeros(2 * step, dtype=torch.half)[::step]}
    with pytest.raises(libgmm.Error, match='"w"'):
        load_into(ours, path, slices={"w": slice(1, 3)})
    assert not ours["a"].any() and not ours["w"].any()
    load_into(ours, path, slices={"w": slice(2)})
    assert ours["w"].tolist() == [1, 2]


def test_damage_under_a_strided_tensor_writes_nothing(path):
    save_file({"a": torch.ones(2 << 20), "b": torch.ones(2)}, path, durable=False)
    damage(path)
    ours = {"a": torch.zeros(4 << 20)[::2], "b": torch.zeros(4)[::2]}
    with pytest.raises(libgmm.FormatError, match="checksum"):
        load_into(ours, path)
    assert not ours["a"].any()


@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
@pytest.mark.parametrize(
    "stored, dtype, checksums, passes",
    [
        (torch.bfloat16, torch.bfloat16, False, 1),
        (torch.bfloat16, torch.float32, False, 1),
        (torch.half, torch.bfloat16, False, 1),
        (torch.int8, torch.half, False, 1),
        (torch.bfloat16, torch.half, False, 2),
        (torch.bfloat16, torch.bfloat16, True, 2),
    ],
)
def test_a_slice_is_read_twice_only_to_check_it(path, step, stored, dtype, checksums, passes):
    save_file({"w": torch.ones(4 << 20, dtype=stored)}, path, checksums=checksums, durable=False)
    ours, slices = {"w": torch.zeros(step << 20, dtype=dtype)[::step]}, {"w": slice(1 << 20)}
    before = bytes_read()
    load_into(ours, path, slices=slices)
    assert round((bytes_read() - before) / (stored.itemsize << 20)) == passes and ours["w"].all()


def test_a_tensor_whose_storage_was_freed_is_refused(path):
    save_file({"w": torch.ones(4)}, path)
    ours = torch.zeros(4)
    ours.untyped_storage().resize_(4)
    with pytest.raises(ValueError, match="past the end of its storage"):
        load_into({"w": ours}, path)


def test_a_swap_gives_the_weights_a_new_version_and_a_refused_one_does_not(tmp_path, device):
    from libgmm.torch import ids, load_into, save_file

    weights = {"a": torch.zeros(9, device=device), "b": torch.zeros(1 << 17, device=device)}
    update = {name: torch.ones(weight.shape) for name, weight in weights.items()}
    save_file(update, tmp_path / "good")
    (tmp_path / "bad").write_bytes((tmp_path / "good").read_bytes()[:-1] + b"x")
    before = ids.version_of(weights)
    with pytest.raises(ValueError, match="checksum"):
        load_into(weights, tmp_path / "bad")
    assert ids.version_of(weights) == before
    load_into(weights, tmp_path / "good")
    assert before != ids.version_of(weights) == ids.version_of(update)
