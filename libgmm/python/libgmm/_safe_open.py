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
    """Opens a file, an index of shards or a directory. `framework` is "pt" or "numpy".

    The keywords are as for libgmm.torch.load_file(), but `shared` cannot be "device", and there is
    no `resizable` or `progress`. No two calls return the same memory, even for tied tensors.
    Threads may share an open file, and a forked child may go on using it.

    Once four tensors have been taken in the order of keys() or offset_keys(), by get_tensor() or by
    an index that selects everything, a thread reads the next ones, and follows any repeating
    pattern of skips. It reads ahead in proportion to what was taken, into at most 192 MiB of host
    memory, which the end of the `with` frees. A tensor of over 64 MiB, a tie and a view are read
    only on request. Damage or an overflow fails only that tensor's call. With fewer than four CPUs,
    a warm file is read for the CPU in batches of 4 MiB on the calling thread instead, since another
    thread would take a core from your copies.

    With `shared`, opening attaches the whole entry, and builds it first if necessary. The first
    call for a tensor returns the cache's pages, if what it selects is contiguous or `backend` is
    "mmap". A later call for the same data returns a copy.
    """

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
        """Returns the names, sorted."""
        return self._open_reader().file.sorted_names.copy()

    def offset_keys(self) -> list[str]:
        """Returns the names in the order of their data."""
        return self._open_reader().file.names.copy()

    def metadata(self) -> dict[str, str] | None:
        """Returns the metadata without gmm's own keys, so that it can be passed on to a save."""
        return self._open_reader().file.metadata() or None

    def get_tensor(self, name: str) -> Any:
        """Reads one tensor."""
        return (self._reader or self._open_reader()).tensor(name)

    def get_tensors(self) -> dict[str, Any]:
        """Reads every tensor."""
        return self._open_reader().tensors()

    def get_slice(self, name: str) -> Slice:
        """Returns an object to index, with get_shape() and get_dtype(). It keeps the file open.

        It takes any index that the framework does: integers, slices with steps, lists, index
        tensors, masks, None and `...`. It reads the selected bytes and gaps of up to 4 KiB between
        them or, where there are checksums to verify, the 256 KiB chunks that hold them. Only
        selected values can overflow `dtype`. F4 tensors are indexed as PyTorch packs them. With
        `backend="mmap"`, an index of integers, slices, None and `...` returns a view.

        A slice along one dimension with a step of 1 is read by several threads. Any other index is
        read by the calling thread, through the page cache even with `direct`.

        PyTorch misplaces what follows a mask of several dimensions: in 2.8 always, and later if the
        index has `...` and the mask is not a tensor. Such an index gives PyTorch's result, and
        reads the whole tensor. Before 2.11, so does any other index with such a mask.
        """
        reader = self._open_reader()
        return Slice(reader, reader.file.entry(name))
