# SPDX-License-Identifier: MIT
"""safetensors' safe_open, which reads only the tensors and slices that are requested."""

import importlib
from collections.abc import Sequence
from typing import Any

from ._checkpoint import Checkpoint, Entry, Path
from ._loading import Part

_FRAMEWORKS = {
    **dict.fromkeys(["pt", "torch", "pytorch"], ".torch._load_file"),
    **dict.fromkeys(["np", "numpy"], ".numpy"),
}


def _covering_part(entry: Entry, index: Any) -> tuple[Part, Any]:
    """Returns the smallest slice along one dimension that covers `index`, and the index into it."""
    items = list(index) if isinstance(index, tuple) else [index]
    basic = all(item is None or item is ... or type(item) in (int, slice) for item in items)
    if not basic or entry.dtype.bits < 8:
        return Part(entry.name), index
    skipped = len(entry.shape) - sum(item is not None and item is not ... for item in items)
    if skipped < 0 or items.count(...) > 1:
        raise IndexError(f"{index!r} does not fit {entry.name!r}, of shape {list(entry.shape)}")

    best, best_fraction, dim = (Part(entry.name), index), 1.0, 0
    for at, item in enumerate(items):
        if item is None or item is ...:
            dim += skipped if item is ... else 0
            continue
        size = entry.shape[dim]
        rest: int | slice
        if isinstance(item, slice):
            start, stop, step = item.indices(size)
            stop, rest = max(start, stop), slice(None, None, step)
        elif -size <= item < size:
            start, stop, step, rest = item % size, item % size + 1, 1, 0
        else:
            raise IndexError(f"index {item} is outside dimension {dim} of {entry.name!r} ({size})")
        if step > 0 and stop - start < best_fraction * size:
            best = Part(entry.name, dim, start, stop), (*items[:at], rest, *items[at + 1 :])
            best_fraction = (stop - start) / size
        dim += 1
    return best


class Slice:
    """A tensor that has not been read. Index it to read a part."""

    def __init__(self, file: "safe_open", entry: Entry) -> None:
        self._file, self._entry = file, entry

    def get_shape(self) -> list[int]:
        return list(self._entry.shape)

    def get_dtype(self) -> str:
        return self._entry.dtype.name

    def __getitem__(self, index: Any) -> Any:
        part, rest = _covering_part(self._entry, index)
        return self._file._framework.select(self._file._read([part])[part.name], rest)


class safe_open:
    """Opens a file, an index of shards or a directory. `framework` is "pt" or "numpy"."""

    def __init__(
        self,
        filename: Path,
        framework: str,
        device: Any = "cpu",
        *,
        backend: str = "pread",
        dtype: Any = None,
        saturate: bool = False,
        verify: bool = True,
        buffered: bool = False,
        direct: bool = False,
    ) -> None:
        if framework not in _FRAMEWORKS:
            raise ValueError(f"framework is {framework!r}, and must be 'pt' or 'numpy'")
        self._framework = importlib.import_module(_FRAMEWORKS[framework], __package__)
        self._options = self._framework.options_for(
            dtype,
            saturate=saturate,
            verify=verify,
            buffered=buffered,
            direct=direct,
            backend=backend,
        )
        self._device = "cpu" if device is None else device
        self._checkpoint = Checkpoint(filename)
        if verify:
            self._checkpoint.check_header()

    def __enter__(self) -> "safe_open":
        return self

    def __exit__(self, _exc_type: object, _exc_value: object, _traceback: object) -> None:
        self._checkpoint.close()

    def _read(self, parts: Sequence[Part] | None) -> dict[str, Any]:
        return dict(self._framework.read(self._checkpoint, parts, self._options, self._device))

    def keys(self) -> list[str]:
        return sorted(self._checkpoint.entries)

    def offset_keys(self) -> list[str]:
        return list(self._checkpoint.entries)

    def metadata(self) -> dict[str, str] | None:
        return self._checkpoint.metadata() or None

    def get_tensor(self, name: str) -> Any:
        return self._read([Part(name)])[name]

    def get_tensors(self) -> dict[str, Any]:
        return self._read(None)

    def get_slice(self, name: str) -> Slice:
        return Slice(self, self._checkpoint.entry(name))
