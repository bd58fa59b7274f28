# SPDX-License-Identifier: GPL-2.0
"""What the package declares through ctypes is what the C headers say."""

import ctypes
import importlib
import re
import subprocess

import pytest
from conftest import TOP
from public_api import own_modules

import libgmm
from libgmm import _abi as c

PATTERNS = "include/libgmm/*.h", "python/bridge.h", "shims/torch_allocator/torch.h"
HEADERS = [header for pattern in PATTERNS for header in TOP.glob(f"libgmm/{pattern}")]

PRELUDE = """
#include <type_traits>
template <class T> constexpr int kind() {
    if constexpr (std::is_void_v<T>) return 0;
    else if constexpr (std::is_pointer_v<T>) return 1;
    else if constexpr (std::is_integral_v<T>) return 10 * sizeof(T) + std::is_signed_v<T>;
    else if constexpr (std::is_array_v<T>) return kind<std::remove_extent_t<T>>();
    else return 2;
}
template <int... K> struct kinds {};
template <class R, class... A> kinds<kind<R>(), kind<A>()...> signature(R (*)(A...));
"""


def kind(ctype):
    if ctype is None:
        return 0
    if issubclass(ctype, ctypes.Array):
        return kind(ctype._type_)
    if issubclass(ctype, ctypes.Structure | ctypes.c_double | ctypes.c_float):
        return 2
    code = getattr(ctype, "_type_", None)
    if isinstance(code, str) and code in "bBhHiIlLqQ?":
        return 10 * ctypes.sizeof(ctype) + (code in "bhilq")
    return 1


def descendants(cls):
    return [each for child in cls.__subclasses__() for each in (child, *descendants(child))]


def struct_asserts(cls, tag):
    yield f"sizeof(struct {tag}) == {ctypes.sizeof(cls)}"
    for name, ctype in c.Sized._fields_ * issubclass(cls, c.Sized) + cls._fields_:
        field = getattr(cls, name)
        yield f"offsetof(struct {tag}, {name}) == {field.offset}"
        yield f"sizeof({tag}::{name}) == {field.size}"
        yield f"kind<decltype({tag}::{name})>() == {kind(ctype)}"


def function_assert(name, result, arguments):
    kinds = ", ".join(str(kind(ctype)) for ctype in (result, *arguments))
    return f"std::is_same_v<decltype(signature({name})), kinds<{kinds}>>"


def compile_errors(asserts):
    source = "".join(f'#include "{header}"\n' for header in HEADERS) + PRELUDE
    source += "".join(f'static_assert({condition}, "{condition}");\n' for condition in asserts)
    command = ["g++", "-std=gnu++17", "-fsyntax-only", f"-I{TOP}/libgmm/include", "-xc++", "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    return done.stderr if done.returncode else ""


def test_every_struct_constant_and_function_matches_the_headers():
    for name in own_modules():
        importlib.import_module(name)
    structs = [cls for cls in descendants(ctypes.Structure) if cls.__module__.startswith("libgmm")]
    structs = [cls for cls in structs if cls not in (c.Struct, c.Sized)]
    assert len(structs) > 10 and len(c.ENUMS) > 5 and len(c.FUNCTIONS) > 30

    asserts = [condition for cls in structs for condition in struct_asserts(cls, cls.__name__)]
    for enum, prefix in c.ENUMS.items():
        asserts += [f"{prefix}{name} == {item.value}" for name, item in enum.__members__.items()]
    asserts += [function_assert(f.__name__, f.restype, f.argtypes) for f in c.FUNCTIONS]
    asserts.append(f"GMM_MAX_DIMS == {c.MAX_DIMS}")
    assert compile_errors(asserts) == ""


def test_everything_is_declared_once_and_in_abi_py():
    importlib.import_module("libgmm.torch._allocator")
    names = [function.__name__ for function in c.FUNCTIONS]
    assert len(names) == len(set(names))
    declaration = re.compile(r"_fields_ =|argtypes|\bc\.(call|function)\(")
    files = TOP.glob("libgmm/python/libgmm/**/*.py")
    assert [file.name for file in files if declaration.search(file.read_text())] == ["_abi.py"]


def test_loads_and_saves_do_not_open_the_allocator_shim(python):
    python("""
        import libgmm.numpy, libgmm.torch

        def has_shim():
            return "libgmm_torch" in open("/proc/self/maps").read()

        assert not has_shim()
        import libgmm.torch.memory
        assert has_shim()
    """)


def test_no_dtype_is_missing():
    assert c.gmm_dtype_bits(max(libgmm._dtypes.DType) + 1) == 0


class Swapped(ctypes.Structure):
    _fields_ = [("count", c.size), ("names", c.pointer), ("tensors", c.pointer)]


@pytest.mark.parametrize(
    "asserts",
    [
        list(struct_asserts(Swapped, "gmm_list")),
        [function_assert("gmm_free", c.integer, [c.pointer, c.u32])],
    ],
)
def test_a_wrong_declaration_is_found(asserts):
    assert "static assertion failed" in compile_errors(asserts)
