# SPDX-License-Identifier: GPL-2.0
"""Lists what programs may rely on: the public modules, their names, and the parameters of each.

Each line of a surface.txt is a promise that has been released. Add lines for what is new, and never
change or remove one.
"""

import dataclasses
import importlib
import inspect
import pkgutil

import libgmm
from libgmm import _safe_open, _saving

# They need libraries that only tests/integrations has.
INTEGRATIONS = ["libgmm.lightning", "libgmm.transformers", "libgmm.vllm"]
# The package makes the instances of any other class.
CONSTRUCTED = {
    "Arena",
    "CheckedGraph",
    "CheckpointIO",
    "Context",
    "Kernel",
    "StorageReader",
    "StorageWriter",
    "safe_open",
}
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
        is_torchs = base.__module__.startswith("torch") and not base.__name__.startswith("_")
        if base in (libgmm.Error, ValueError, OSError) or is_torchs:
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


def surface(modules):
    if "libgmm" in modules:
        yield from members("libgmm.safe_open.get_slice()", _safe_open.Slice)
    first = {}
    for module in map(importlib.import_module, modules):
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if first.setdefault(id(value), name) != name:
                yield f"{name} is {first[id(value)]}"
            elif inspect.isclass(value):
                yield from (name, *members(name, value))
            else:
                yield from calls(name, value) if callable(value) else [name]


def own_modules():
    """The package's modules, private ones too, without those of the integrations."""
    prefixes = (*INTEGRATIONS, "libgmm._lightning")
    walk = pkgutil.walk_packages(libgmm.__path__, "libgmm.")
    return ["libgmm", *(each.name for each in walk if not each.name.startswith(prefixes))]


def check_surface(file, modules):
    promised, found = set(file.read_text().splitlines()), set(surface(modules))
    assert promised <= found, f"these were released, and must stay: {sorted(promised - found)}"
    assert found <= promised, f"add these to surface.txt: {sorted(found - promised)}"
