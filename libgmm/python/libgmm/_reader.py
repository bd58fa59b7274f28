# SPDX-License-Identifier: MIT
"""Reads tensors and slices for safe_open. No two calls return the same memory."""

import math
from dataclasses import replace
from typing import Any

from . import _abi as c
from . import _index, _saving
from ._checkpoint import Checkpoint, Entry
from ._dtypes import DType
from ._errors import Error, error
from ._framework import Framework
from ._index import Selection
from ._loading import Options, Part, load
from ._map_count import may_map
from ._read_ahead import ReadAhead
from ._shared_cache import SharedEntry
from ._sparse_read import array_shape, read_cover, verify_cover

_SMALL_RANGE = 1 << 20
_INTEGERS = {8: DType.U8, 16: DType.I16, 32: DType.I32, 64: DType.I64}


class FileReader:
    def __init__(self, file: Checkpoint, options: Options, framework: Framework) -> None:
        self.file, self._options, self._framework = file, options, framework
        self._ahead = ReadAhead(file, options, framework)

    def close(self) -> None:
        """Frees what only speeds up later calls. Slices may still make those."""
        self._ahead.close()

    def _read(self, entry: Entry, part: Part, options: Options) -> Any:
        framework = self._framework
        if not framework.on_host:
            return framework.read(self.file, [part], options)[part.name]
        if self._is_small_range(entry, part):
            return self._read_range(entry, part)
        brief = options.maps_lazily(entry)
        loaded = load(self.file, [part], options, codes=framework.codes, brief=brief)
        return framework.wrap(loaded.capsules[0] or loaded.tensors[part.name])

    def _is_small_range(self, entry: Entry, part: Part) -> bool:
        options = self._options
        if options.backend == "mmap" or options.direct or options.dtype not in (None, entry.dtype):
            return False
        if part.dim or entry.strides is not None or entry.dtype.bits < 8:
            return False
        return 0 < math.prod(part.shape_in(entry.shape)) * entry.dtype.bits <= 8 * _SMALL_RANGE

    def _read_range(self, entry: Entry, part: Part) -> Any:
        """Reads consecutive bytes on this thread, which is quicker than setting up a load."""
        array, address = self._framework.empty(entry.dtype, part.shape_in(entry.shape))
        start = part.start and part.start * (entry.nbytes // entry.shape[0])
        flags = 0 if self._options.verify else int(c.LoadFlags.NO_VERIFY)
        index = self.file.index_of(entry.name)
        c.gmm_checkpoint_read(self.file.handle, index, start, address, array.nbytes, flags)
        return array

    def _to_device(self, array: Any) -> Any:
        return self._framework.to_device({"": array})[""]

    def tensor(self, name: str) -> Any:
        loaded = self._ahead.take(name)
        if loaded is None:
            return self._read(self.file.entry(name), Part(name), self._options)
        array = self._framework.wrap(loaded)
        return array if self._framework.on_host else self._to_device(array)

    def tensors(self) -> dict[str, Any]:
        return self._framework.read(self.file, None, self._options)

    def slice(self, entry: Entry, index: Any) -> Any:
        framework, options, shape = self._framework, self._options, array_shape(entry)
        if framework.on_host and options.maps_lazily(entry) and _index.is_view(index) and may_map():
            return framework.view(self.tensor(entry.name), index)
        picked = None if shape is None else _index.select(framework, entry.name, shape, index)
        dtype = options.loaded_as(self.file, entry)
        maps = options.backend == "mmap" and framework.on_host and dtype == entry.dtype
        dense, whole_bytes = entry.strides is None, entry.dtype.bits >= 8

        if picked is None or (picked.is_view and dense and not picked.narrowed()):
            whole = self.tensor(entry.name)
        elif picked.is_view and maps and whole_bytes:
            part, index = picked.covering_part(entry.name)
            if options.verify and entry.checksums and not (dense and picked.is_one_part()):
                verify_cover(framework, self.file, entry, picked)
                options = replace(options, verify=False)
            whole = self._read(entry, part, options)
        elif picked.is_one_part() and dense and whole_bytes:
            part, index = picked.covering_part(entry.name)
            whole = self._read(entry, part, options)
        else:
            return self._gather(entry, picked, index, dtype)
        result = framework.view(whole, index)
        return result if maps else framework.compact(result, whole)

    def _gather(self, entry: Entry, picked: Selection, index: Any, dtype: DType) -> Any:
        framework = self._framework
        sparse = read_cover(framework, self.file, entry, picked, self._options.verify)
        if dtype != entry.dtype:
            # The framework may not have the stored dtype.
            sparse = replace(sparse, dtype=_INTEGERS[entry.dtype.bits])
        whole = framework.wrap(sparse)
        part = framework.view(whole, index)
        part = framework.copy(part) if picked.is_view else framework.compact(part, whole)
        return self._to_device(part) if dtype == entry.dtype else self._cast(entry, part, dtype)

    def _cast(self, entry: Entry, bits: Any, dtype: DType) -> Any:
        """Casts as a load does. Only the selected elements can overflow, not their whole cover."""
        flat = self._framework.unwrap(bits)
        flat = replace(flat, dtype=entry.dtype, shape=(math.prod(flat.shape),), strides=(1,))
        options = Options(saturate=self._options.saturate, verify=False)
        with Checkpoint.from_bytes(_saving.save_bytes({entry.name: flat}, None)) as file:
            try:
                cast = self._framework.read(file, [Part(entry.name, dtype=dtype)], options)
            except Error as failure:
                raise error(failure.errno or 0, f"{self.file.path}: {failure}") from None
        return self._framework.view(cast[entry.name].reshape(tuple(bits.shape)), ...)


class CacheReader:
    """Reads from the shared cache. The first call for some data maps it, and later ones copy."""

    def __init__(
        self, file: Checkpoint, options: Options, framework: Framework, cache: SharedEntry
    ) -> None:
        self.file, self._framework, self._cache = file, framework, cache
        self._strided = options.backend == "mmap"

    def close(self) -> None:
        pass

    def tensor(self, name: str) -> Any:
        return self.slice(self.file.entry(name), ...)

    def tensors(self) -> dict[str, Any]:
        """Returns each tensor, with ties and views that share memory as they do in the file."""
        return self._framework.to_device(self._framework.wrap_all(self._cache.claim_all()))

    def slice(self, entry: Entry, index: Any) -> Any:
        framework = self._framework
        claimed = self._cache.claim(entry) if framework.on_host else None
        part = framework.view(framework.wrap(claimed or self._cache.original(entry)), index)
        if claimed and (self._strided or framework.is_dense(part)):
            return part
        if not framework.on_host and index is ... and entry.strides is None:
            return framework.to_device({"": part})[""]
        return framework.to_device({"": framework.copy(part)})[""]
