# SPDX-License-Identifier: MIT
"""safetensors' safe_open, which reads the tensors and slices that are requested."""

import errno
from typing import Any

from ._checkpoint import Checkpoint, Entry
from ._errors import error
from ._framework import framework_for
from ._reader import CacheReader, FileReader
from ._shared_cache import Shared, open_shared
from ._source import Source


class Slice:
    """A tensor that has not been read. Index it to read a part. It keeps its file open."""

    __slots__ = ("_reader", "_entry")

    def __init__(self, reader: FileReader | CacheReader, entry: Entry) -> None:
        self._reader, self._entry = reader, entry

    def get_shape(self) -> list[int]:
        return list(self._entry.shape)

    def get_dtype(self) -> str:
        return self._entry.dtype.name

    def __getitem__(self, index: Any) -> Any:
        return self._reader.slice(self._entry, index)


class safe_open:
    """Opens a file, an index of shards or a directory. `framework` is "pt" or "numpy"."""

    _reader: FileReader | CacheReader | None

    def __init__(
        self,
        filename: Source,
        framework: str,
        device: Any = "cpu",
        *,
        backend: str = "pread",
        variant: str | None = None,
        dtype: Any = None,
        saturate: bool = False,
        verify: bool = True,
        buffered: bool = False,
        direct: bool = False,
        shared: Shared = False,
    ) -> None:
        target = framework_for(framework, "cpu" if device is None else device)
        options = target.options_for(
            dtype,
            saturate=saturate,
            verify=verify,
            buffered=buffered,
            direct=direct,
            backend=backend,
        )
        file = Checkpoint(filename, variant)
        self._path = file.path
        if verify:
            file.check_header()
        if shared and (cache := open_shared(file, options, shared)):
            self._reader = CacheReader(file, options, target, cache)
        else:
            self._reader = FileReader(file, options, target)

    def __enter__(self) -> "safe_open":
        return self

    def __exit__(self, _exc_type: object, _exc_value: object, _traceback: object) -> None:
        reader, self._reader = self._reader, None
        if reader:
            reader.close()

    def __reduce__(self) -> str:
        raise TypeError("an open checkpoint cannot be copied or pickled; pass its path")

    def _open_reader(self) -> FileReader | CacheReader:
        reader = self._reader
        if reader is None:
            raise error(errno.EBADF, f"{self._path}: the file is closed")
        return reader

    def keys(self) -> list[str]:
        return self._open_reader().file.sorted_names.copy()

    def offset_keys(self) -> list[str]:
        return self._open_reader().file.names.copy()

    def metadata(self) -> dict[str, str] | None:
        return self._open_reader().file.metadata() or None

    def get_tensor(self, name: str) -> Any:
        return (self._reader or self._open_reader()).tensor(name)

    def get_tensors(self) -> dict[str, Any]:
        return self._open_reader().tensors()

    def get_slice(self, name: str) -> Slice:
        reader = self._open_reader()
        return Slice(reader, reader.file.entry(name))
