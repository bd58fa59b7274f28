# SPDX-License-Identifier: MIT
"""Rebuilds NumPy's arrays, scalars and dtypes from what pickle's protocol gives for them.

NumPy's own functions trust their input: with them, a file could make pointers of its bytes.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np


def _ndarray(*_: object) -> NoReturn:
    """Stands in for the class, which every array names and none calls."""
    raise ValueError("numpy.ndarray cannot be called")


def _dtype(arguments: Any, state: Any) -> Any:
    code, (_, order, subarray, names, fields, size) = arguments[0], state[:6]
    if subarray is not None:
        return np.dtype(subarray)
    if names is not None:
        formats, offsets = ([fields[name][at] for name in names] for at in (0, 1))
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if code in ("M8", "m8"):
        unit, count = state[8][1][:2]
        code += "" if unit == b"generic" else f"[{count}{unit.decode()}]"
    return np.dtype(order + code)


def _from_bytes(data: Any, dtype: Any, shape: Any, order: Any = "C") -> Any:
    if dtype.hasobject or len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(data)} bytes are not an array {shape} of {dtype}")
    if not data:
        return np.zeros(shape, dtype)
    array = np.frombuffer(data, dtype).reshape(shape, order=order)
    return array.astype(dtype if dtype.isnative else dtype.newbyteorder("="))


def _array(arguments: Any, state: Any) -> Any:
    shape, dtype, is_fortran, data = state[-4:]
    if type(data) is list and dtype.hasobject:
        array = np.empty(len(data), dtype)
        for at, item in enumerate(data):
            array[at] = item
        array = array.reshape(shape)
    else:
        data = data.encode("latin1") if type(data) is str else data  # from Python 2
        array = _from_bytes(data, dtype, shape, "F" if is_fortran else "C")
    return array if arguments[0] in (_ndarray, np.ndarray) else array.view(arguments[0])


def _scalar(arguments: Any, _: Any) -> Any:
    return _from_bytes(arguments[1], arguments[0], ())[()]


BUILDERS: dict[str, Callable[[Any, Any], Any]] = {"numpy.dtype": _dtype}
for _core in "numpy.core", "numpy._core":
    BUILDERS[f"{_core}.multiarray._reconstruct"] = _array
    BUILDERS[f"{_core}.multiarray.scalar"] = _scalar
    BUILDERS[f"{_core}.numeric._frombuffer"] = lambda arguments, _: _from_bytes(*arguments)

_NUMBERS = {
    f"numpy.{kind.__name__}": kind
    for kind in np.sctypeDict.values()
    if kind.__module__ == "numpy" and issubclass(kind, np.number | np.bool_)
}
# What a save may name, and what a load gets for each.
ALLOWED = _NUMBERS | {"numpy.ndarray": np.ndarray}
CHECKED = _NUMBERS | {"numpy.ndarray": _ndarray}
