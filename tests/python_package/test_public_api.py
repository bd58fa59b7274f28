# SPDX-License-Identifier: GPL-2.0
"""What programs may rely on: the public modules, their names, and the parameters of each.

Each line of surface.txt is a promise that has been released. Add lines for what is new, and never
change or remove one.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import subprocess
from pathlib import Path

import libgmm.torch
import pytest
import torch

import libgmm
from libgmm import _safe_open, _saving

# The package makes the instances of any other class.
CONSTRUCTED = {"Arena", "Context", "Kernel", "StorageReader", "StorageWriter", "safe_open"}
PROTOCOLS = {"__enter__", "__exit__", "__getitem__"}


def calls(name, function):
    """The positional parameters in one line, and each keyword in one of its own."""
    positional = []
    for each in inspect.signature(function).parameters.values():
        text = str(each.replace(annotation=each.empty))
        if "SaveOptions" in str(each.annotation):
            options = inspect.signature(_saving._options).parameters
            for key in _saving.SaveOptions.__annotations__:
                yield f"{name}(*, {key}={options[key].default!r})"
        elif each.kind == each.KEYWORD_ONLY:
            assert each.default is not each.empty, f"{name} requires {text}"
            yield f"{name}(*, {text})"
        elif each.name != "self":
            positional.append(text + "/" * (each.kind == each.POSITIONAL_ONLY))
    yield f"{name}({', '.join(positional)})"


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("libgmm")]
    for base in cls.__mro__[1:-1]:
        if base in (libgmm.Error, ValueError, OSError) or base.__module__.startswith("torch"):
            yield f"{name} is a {base.__name__}"
    if cls.__name__ in CONSTRUCTED:
        yield from calls(name, cls.__init__)
    if cls.__module__.endswith("_dcp"):
        return  # its methods are PyTorch's to name
    keys = {key for base in ours for key in vars(base)}
    keys |= {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    keys |= {*vars(libgmm.default_context())} if cls is libgmm.Context else set()
    for key in keys:
        member = getattr(cls, key, None)
        if key in PROTOCOLS or not (key.startswith("_") or callable(member)):
            yield f"{name}.{key}"
        elif not key.startswith("_"):
            yield from calls(f"{name}.{key}", member)


def surface():
    yield from members("libgmm.safe_open.get_slice()", _safe_open.Slice)
    names = [module.name for module in pkgutil.walk_packages(libgmm.__path__, "libgmm.")]
    first = {}
    for module in (importlib.import_module(n) for n in ["libgmm", *names] if "._" not in n):
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if first.setdefault(id(value), name) != name:
                yield f"{name} is {first[id(value)]}"
            elif inspect.isclass(value):
                yield from (name, *members(name, value))
            else:
                yield from calls(name, value) if callable(value) else [name]


def test_the_names_and_their_parameters():
    promised = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    found = set(surface())
    assert sorted(promised - found) == [], "these were released, and must stay"
    assert sorted(found - promised) == [], "add these to surface.txt"


@pytest.mark.parametrize(
    "source, cause",
    [
        ('const char *gmm_version(void) { return "0.9.0"; }', "is release 0.9.0, and this package"),
        ("int other;", "undefined symbol: gmm_version"),
    ],
)
def test_another_library_is_refused(python, tmp_path, source, cause):
    other = tmp_path / "other.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", other], input=source, text=True)
    said = python("import libgmm", status=1, GMM_LIBRARY=str(other)).stderr
    assert "ImportError" in said and cause in said and "GMM_LIBRARY" in said


def test_any_framework_gets_a_cast_by_its_name(tmp_path):
    libgmm.torch.save_file({"w": torch.arange(3.0)}, tmp_path / "w")
    loaded = torch.from_dlpack(libgmm.load_tensors(tmp_path / "w", dtype="bf16")["w"])
    assert loaded.dtype == torch.bfloat16 and loaded.tolist() == [0, 1, 2]
    for wrong in "half", "i8", torch.half:
        with pytest.raises(ValueError, match="BF16|does not cast"):
            libgmm.load_tensors(tmp_path / "w", dtype=wrong)


def test_an_argument_of_the_wrong_kind_is_named(tmp_path):
    with pytest.raises(TypeError, match="context is 'cpu'"):
        libgmm.load_tensors(tmp_path / "w", "cpu")
    with pytest.raises(TypeError, match="module is 'x'"):
        libgmm.Context(module="x")
