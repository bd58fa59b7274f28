# SPDX-License-Identifier: GPL-2.0
"""The types that a state may hold, whether libgmm or PyTorch saved it; and those it may not."""

import dataclasses
import enum
import errno
import json
import os
import pickle
import subprocess
import zipfile
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import BUILD
from libgmm.torch import load_file, save_file
from samples import shares
from states import SAVERS, describe
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import libgmm
from libgmm import _state_types

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
every_saver = pytest.mark.parametrize("save", SAVERS.values(), ids=list(SAVERS))


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(_state_types, "_registered", {})
    monkeypatch.setattr(_state_types, "converters", {})
    return tmp_path / "state"


def tagged(value, **attributes):
    vars(value).update(attributes)
    return value


def grid():
    return torch.arange(16.0).view(4, 4).triu()


VALUES = {
    "scalars": lambda: [
        None,
        True,
        2**70,
        float("inf"),
        1j,
        "é",
        b"",
        b"\xff",
        bytearray(b"a\xff"),
    ],
    "containers": lambda: [{1}, frozenset([2]), Counter(a=1), deque([grid()], 2), deque(), ()],
    "defaultdict": lambda: [defaultdict(list, a=[grid()]), defaultdict(int), defaultdict(None)],
    "namespaces": lambda: [Namespace(a=Namespace(w=grid())), Namespace(), SimpleNamespace(b=1)],
    "paths": lambda: {Path("a/b"): Path("/"), "windows": PureWindowsPath("C:/a")},
    "constants": lambda: [
        *(torch.__version__, torch.Size([1]), torch.device("cuda:1"), torch.qint8),
        *(torch.strided, torch.sparse_csr, torch.per_channel_affine),
    ],
    "numpy": lambda: [
        *(np.arange(6).reshape(2, 3).T, np.float32(1), np.zeros((0, 2)), np.array([1j])),
        *(np.array(["a", "bc"]), np.str_("a"), np.str_(""), np.array([{}, 1], object)),
        *(np.array([5], "M8[ms]"), np.ones(2, "i2,f8"), np.dtype("f2"), np.float16),
        np.random.get_state(),
    ],
    "attributes": lambda: [
        tagged(grid(), scale=torch.ones(1), note="a"),
        tagged(nn.Parameter(grid()), group=Path("a")),
        tagged(OrderedDict(a=1), _metadata={"": 1}, other=2),
    ],
    "lazy": lambda: [torch.tensor([1 + 2j]).conj(), torch.tensor([1 + 2j, 3j]).conj().imag],
    "dtypes": lambda: [
        *(grid().to(each).t() for each in (torch.complex128, torch.bfloat16, torch.bool)),
        torch.tensor([1 + 2j], dtype=torch.complex128).conj(),
    ],
    "new dtypes": lambda: [
        grid().to(torch.uint8).view(each) for each in (torch.bits8, torch.uint16, torch.complex32)
    ],
    "shapes": lambda: [torch.ones([1] * 9 + [2]), torch.ones(0, 3), torch.tensor(1), grid()[1:, 2]],
    "sparse": lambda: [
        *(grid().to_sparse(), grid().to_sparse(1), grid().to_sparse_csr(), grid().to_sparse_csc()),
        *(grid().to_sparse_bsr(2), grid().to_sparse_bsc(2), nn.Parameter(grid().to_sparse())),
        torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,)),
    ],
    "quantised": lambda: [
        torch.quantize_per_tensor(grid(), 0.3, 2, torch.quint8)[1:],
        torch.quantize_per_tensor(grid(), 0.3, 2, torch.qint32),
        torch.quantize_per_channel(grid(), grid()[0] + 0.1, torch.arange(4), 1, torch.qint8),
        torch.quantize_per_tensor(grid(), 1.0, 0, torch.quint4x2),
    ],
    "nested": lambda: torch.nested.nested_tensor([grid(), grid()[:2]]),
    "meta": lambda: [grid().to("meta").t(), nn.Parameter(grid().to("meta"))],
    "storages": lambda: [grid().untyped_storage(), grid().storage(), torch.UntypedStorage(0)],
}


@every_saver
@pytest.mark.parametrize("make", VALUES.values(), ids=list(VALUES))
def test_values_and_types_come_back(path, save, make):
    state = {"first": torch.ones(3), "value": make()}
    save(state, path)
    assert describe(libgmm.load(path)) == describe(state)
    assert describe(libgmm.load(path, key="value", mmap=True)) == describe(state["value"])


@every_saver
def test_views_of_any_dtype_share_their_storage(path, save):
    wide, plain = torch.zeros(1000, dtype=torch.complex128), torch.zeros(4)
    save([wide[2:], *wide.chunk(10), plain.storage(), plain[1:]], path)
    assert path.stat().st_size < 2 * wide.nbytes
    loaded = libgmm.load(path)
    assert shares(loaded[0], loaded[5]) and loaded[5].storage_offset() == 400
    loaded[-1].fill_(1)
    assert loaded[-2].tolist() == [0, 1, 1, 1] and loaded[-2].dtype == torch.float32


def test_a_conversion_leaves_the_pieces_of_a_tensor_alone(path):
    state = {"model": {"weight": VALUES["quantised"]()[2], "bias": torch.ones(2)}}
    libgmm.save(state, path)
    out = path.with_name("out.safetensors")
    subprocess.run([BUILD / "bin/gmm", "convert", path, out, "--dtype", "bf16"], check=True)
    state["model"]["bias"] = state["model"]["bias"].bfloat16()
    assert describe(libgmm.load(out)) == describe(state)


def test_an_attribute_that_cannot_be_saved_is_left_out_with_a_warning(path):
    weight = tagged(nn.Parameter(grid()), loader=[Path("a"), torch.ones(1), print])
    weight.itself = weight
    with pytest.warns(RuntimeWarning, match=r"'(loader|itself)' of state\['w'\]") as warned:
        libgmm.save({"w": weight}, path)
    assert [each.filename for each in warned] == [__file__] * 2
    libgmm.save({"w": nn.Parameter(grid())}, path.with_name("bare"))
    assert path.read_bytes() == path.with_name("bare").read_bytes()


@dataclasses.dataclass
class Config:
    layers: int
    weight: object = None


@dataclasses.dataclass(slots=True)
class Slotted:
    value: int


class Stateful:
    def __getstate__(self):
        return 7

    def __setstate__(self, state):
        self.restored = state

    def __repr__(self):
        return f"Stateful({getattr(self, 'restored', 7)})"


class Mode(enum.Enum):
    TRAIN = "train"


class Settings(dict):
    pass


class Marked(torch.Tensor):
    pass


Point = namedtuple("Point", "x y")

OBJECTS = [
    *(Config(2, torch.ones(1)), Slotted(1), Stateful(), Mode.TRAIN, Point(1, [2])),
    *(Settings(a=1), tagged(grid().as_subclass(Marked), mark=1)),
]


@every_saver
@pytest.mark.parametrize("value", OBJECTS, ids=lambda value: type(value).__name__)
def test_other_types_load_only_while_they_are_allowed(path, save, value):
    name = f"test_state_types.{type(value).__name__}"
    if name.endswith("Mode") and save is not SAVERS["libgmm"] and b"getattr" in pickle.dumps(value):
        pytest.skip("this release of Python pickles an enum through getattr()")
    with pytest.raises(TypeError, match=rf"state\['v'\] is {name}.*register_type"):
        libgmm.save({"v": value}, path)
    with torch.serialization.safe_globals([type(value)]):
        save({"v": value, "step": 1}, path)
        assert describe(libgmm.load(path)["v"]) == describe(value)
    with pytest.raises(pickle.UnpicklingError, match=f"{name}.*register_type") as info:
        libgmm.load(path, weights_only=False)
    assert isinstance(info.value, libgmm.Error) and info.value.errno == errno.EPERM
    assert libgmm.load(path, key="step") == 1
    assert libgmm.register_type(type(value)) is type(value)
    assert describe(libgmm.load(path)["v"]) == describe(value)


@every_saver
def test_a_wrapper_follows_its_tensors_to_their_device(path, save):
    libgmm.register_type(TwoTensor)
    save(TwoTensor(grid(), grid() + 1), path)
    assert libgmm.load(path).b.equal(grid() + 1)
    for where in "meta", lambda storage, _: torch.UntypedStorage(storage.nbytes(), device="meta"):
        loaded = libgmm.load(path, map_location=where)
        assert type(loaded) is TwoTensor and loaded.is_meta and loaded.a.is_meta


@every_saver
def test_a_jagged_tensor(path, save):
    from torch.nested._internal.nested_tensor import NestedTensor, _rebuild_njt

    jagged = torch.nested.nested_tensor([grid(), grid()[:2]], layout=torch.jagged)
    libgmm.register_type(NestedTensor)
    libgmm.register_type(_rebuild_njt)
    libgmm.register_type(torch._dynamo.decorators._DimRange)
    save(jagged, path)
    assert describe(libgmm.load(path)) == describe(jagged)


def test_a_type_with_functions_and_a_name_of_its_own(path):
    libgmm.register_type(Config, lambda c: [c.layers, c.weight], lambda s: Config(*s), name="old")
    libgmm.save({"config": Config(2, grid())}, path)
    libgmm.register_type(Config, lambda c: [c.layers, c.weight], lambda s: Config(*s), name="new")
    assert repr(libgmm.load(path, key="config")) == repr(Config(2, grid()))
    libgmm.save(Config(1), path)
    del _state_types._registered["new"]
    with pytest.raises(libgmm.Error, match="'new'.*with to_state and from_state"):
        libgmm.load(path)


def test_a_wrong_registration_is_refused(path):
    with pytest.raises(TypeError, match="both"):
        libgmm.register_type(Fraction, str)
    with pytest.raises(TypeError, match="not a class"):
        libgmm.register_type(Fraction(1))
    with pytest.raises(ValueError, match="builtins.dict is saved by libgmm"):
        libgmm.register_type(dict, list, dict)


def test_a_factory_that_is_code_is_named(path):
    with pytest.raises(TypeError, match=r"state\['a'\].* is test_state_types.*lambda"):
        libgmm.save({"a": defaultdict(lambda: 1)}, path)


class Calls:
    """Pickles as a call."""

    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


def test_no_file_gets_a_function_called_or_a_module_imported(path):
    made = path.with_name("made")
    rebuild = torch._tensor._rebuild_from_type_v2
    for value in (
        Calls(os.mkdir, (str(made),)),
        Calls(rebuild, (os.mkdir, torch.Tensor, (str(made),), {})),
        Calls(defaultdict, (os.mkdir,)),
    ):
        for save in list(SAVERS.values())[1:]:
            save(value, path)
            with pytest.raises(pickle.UnpicklingError, match="posix.mkdir"):
                libgmm.load(path, weights_only=False)
    call = ["object", "posix.mkdir", False, ["tuple", [str(made)]], None, ["list", []], ["dict"]]
    for node in call, ["global", "posix.mkdir"], ["registered", "posix.mkdir", str(made)]:
        node = [*node[:-1], ["dict", [], None]] if node is call else node
        text = json.dumps({"version": 2, "devices": {}, "state": node}).encode()
        save_file({"libgmm.state": torch.tensor(list(text), dtype=torch.uint8)}, path)
        with pytest.raises(pickle.UnpicklingError, match="posix.mkdir"):
            libgmm.load(path)
    assert not made.exists()


def test_a_pickle_cannot_change_an_allowed_class(path):
    change = pickle.dumps((None, {"changed": 1}), 2)[2:-1]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x02cargparse\nNamespace\n" + change + b"b.")
    with pytest.raises(libgmm.FormatError):
        libgmm.load(path)

    libgmm.register_type(same)
    torch.save(Calls(same, (Namespace,), (None, {"changed": 1})), path)
    with pytest.raises(pickle.UnpicklingError, match="builtins.type"):
        libgmm.load(path)
    assert not hasattr(Namespace, "changed")


def same(value):
    return value


def sparse_outside():
    data = torch.tensor([[9]]), torch.ones(1), (2,), False
    return Calls(torch._utils._rebuild_sparse_tensor, (torch.sparse_coo, data))


def nested_outside():
    layout = torch.tensor([[2]]), torch.tensor([[9]]), torch.tensor([0])
    return Calls(torch._utils._rebuild_nested_tensor, (torch.ones(2), *layout))


def pointers():
    function, arguments, _ = np.empty(0).__reduce__()
    return Calls(function, arguments, (1, (1,), np.dtype(object), False, bytes(8)))


def dense_outside():
    arguments = torch.ones(2).storage(), 1, (2,), (1,), False, OrderedDict()
    return Calls(torch._utils._rebuild_tensor_v2, arguments)


@pytest.mark.parametrize("resizable", [False, True])
@pytest.mark.parametrize(
    "make",
    [sparse_outside, nested_outside, dense_outside, pointers, lambda: Calls(np.ndarray, ((1,),))],
)
def test_a_value_that_would_reach_other_memory_is_refused(path, make, resizable):
    torch.save({"a": make()}, path)
    with pytest.raises(libgmm.FormatError):
        libgmm.load(path, resizable=resizable)


def test_other_readers_get_the_tensors_inside_an_object(path):
    libgmm.save({"args": Namespace(mean=grid()), "ema": defaultdict(list, w=grid())}, path)
    assert sorted(load_file(path)) == ["args.mean", "ema.w", "libgmm.state"]
