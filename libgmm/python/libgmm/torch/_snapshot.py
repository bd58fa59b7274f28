# SPDX-License-Identifier: MIT
"""Finds out in one native call that some storages and parameters have not changed.

PyTorch gives no notice when a storage is reallocated or `.data` is assigned, and asking each tensor
from Python would take longer than a replay. So a snapshot keeps the bytes of StorageImpl and
TensorImpl that hold those facts. A difference proves nothing: the caller then asks PyTorch.

The offsets of the fields are measured on sample objects, so no layout is assumed.
"""

import ctypes
import errno
import functools
import struct
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .. import _abi as c
from .._errors import error
from ._block_owners import is_dense

_WORD = struct.Struct("P")


class Step(NamedTuple):
    """An attribute of an object, or an item of a dict."""

    kind: c.ProbeKind
    key: str

    def follow(self, owner: Any) -> Any:
        """Returns None if there is none."""
        if self.kind == c.ProbeKind.ATTRIBUTE:
            return getattr(owner, self.key, None)
        return owner[self.key] if owner is not None and self.key in owner else None


class _Layout(NamedTuple):
    storage_extent: range  # in StorageImpl, from the data pointer to the size
    impl: range  # in the Python object, the pointer to its TensorImpl
    storage: range  # in TensorImpl, the pointer to its StorageImpl
    view: range  # in TensorImpl, from the number of dimensions to the dtype


def _find(address: int, *values: int) -> range:
    """Returns the offsets that span the first words with these values."""
    offsets = []
    for value in values:
        words = (ctypes.c_uint64.from_address(address + at).value for at in range(0, 256, 8))
        index = next((i for i, word in enumerate(words) if word == value), None)
        if index is None:
            raise error(
                errno.EOPNOTSUPP, f"cannot check the tensors of PyTorch {torch.__version__}"
            )
        offsets.append(8 * index)
    return range(min(offsets), max(offsets) + 8)


@functools.cache
def layout() -> _Layout:
    with torch.inference_mode(False), torch.utils._python_dispatch._disable_current_modes():
        sample = torch.empty(12345, dtype=torch.uint8, device="cpu")
        sample = sample.as_strided((11, 13, 17), (307, 23, 1), 4321)
    storage = sample.untyped_storage()
    view = _find(sample._cdata, 11, 307, 4321, sample.numel())
    return _Layout(
        _find(storage._cdata, storage.data_ptr(), storage.nbytes()),
        _find(id(sample), sample._cdata),
        _find(sample._cdata, storage._cdata),
        range(view.start - 8, view.stop + 8),
    )


# Above this, TensorImpl has its sizes and strides in an allocation of their own.
_INLINE_DIMENSIONS = 5


class Snapshot:
    """Keeps no tensor or module alive."""

    def __init__(self) -> None:
        self._probes: list[tuple[int, int | None, int, int]] = []
        self._expected: list[bytes] = []
        self._followed: set[tuple[int, Step]] = set()
        self._roots: dict[int, weakref.ref[object]] = {}
        # These keep each StorageImpl allocated. Its data pointer is cleared when it is freed.
        self._storages: list[StorageWeakRef] = []

    def _add_bytes(self, address: int, offsets: range) -> None:
        self._probes.append((address + offsets.start, None, len(offsets), c.ProbeKind.BYTES))
        self._expected.append(ctypes.string_at(address + offsets.start, len(offsets)))

    def add_storage(self, storage: torch.UntypedStorage) -> None:
        self._storages.append(StorageWeakRef(storage))
        self._add_bytes(storage._cdata, layout().storage_extent)

    def add_tensor(self, root: object, path: Sequence[Step]) -> bool:
        """Adds each step from `root`, and the tensor. Returns False if it cannot."""
        objects: list[Any] = [root]
        for step in path:
            objects.append(step.follow(objects[-1]))
            # A property may make a new object each time, as those of a ScriptModule do.
            is_in_dict = step.kind == c.ProbeKind.ATTRIBUTE or isinstance(objects[-2], dict)
            if not is_in_dict or objects[-1] is not step.follow(objects[-2]):
                return False
        tensor = objects[-1]
        if not is_dense(tensor) or tensor.dim() > _INLINE_DIMENSIONS:
            return False

        self._roots[id(root)] = weakref.ref(root)
        for step, owner, found in zip(path, objects, objects[1:], strict=False):
            if (id(owner), step) not in self._followed:
                self._followed.add((id(owner), step))
                self._probes.append((id(owner), id(step.key), _WORD.size, step.kind))
                self._expected.append(_WORD.pack(id(found)))
        # Another object may have the tensor's address by then, so its type comes first.
        self._add_bytes(id(tensor), _find(id(tensor), id(type(tensor))))
        self._add_bytes(id(tensor), layout().impl)
        self._add_bytes(tensor._cdata, layout().storage)
        self._add_bytes(tensor._cdata, layout().view)
        return True

    @functools.cached_property
    def _arguments(self) -> tuple[object, int, bytes]:
        return c.array(c.gmm_py_probe, self._probes), len(self._probes), b"".join(self._expected)

    def is_unchanged(self) -> bool:
        roots = [root() for root in self._roots.values()]
        return None not in roots and bool(c.gmm_py_unchanged(*self._arguments))
