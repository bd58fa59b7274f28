# SPDX-License-Identifier: MIT
"""Finds the pickle and the storages in torch.save()'s two containers, zip and legacy."""

import errno
import io
import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any

from .._errors import error
from ._pickle_tree import Parser, Stored

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LEGACY_VERSION = 1001
_CHUNK = 16 << 20


def _fill(stream: IO[bytes], buffer: memoryview) -> None:
    while buffer:
        if not (data := stream.read(min(len(buffer), _CHUNK))):
            raise EOFError("the file is truncated")
        buffer[: len(data)] = data
        buffer = buffer[len(data) :]


class ZipContainer:
    def __init__(self, stream: IO[bytes], path: str, encoding: str, verify: bool) -> None:
        self._stream, self._verify = stream, verify
        self.end = stream.seek(0, io.SEEK_END)
        self._archive = zipfile.ZipFile(stream)
        self._members = {info.filename.partition("/")[2]: info for info in self._archive.filelist}
        if "constants.pkl" in self._members:
            raise error(errno.EBADMSG, f"{path}: it is TorchScript, which is a program")
        if "data.pkl" not in self._members:
            raise error(errno.EBADMSG, f"{path}: it is a zip archive, but not from torch.save()")
        self.is_big_endian = "byteorder" in self._members and self._member("byteorder") == b"big"
        self.root = Parser(io.BytesIO(self._member("data.pkl")), encoding).load()

    def _member(self, name: str) -> bytearray:
        data = bytearray(self._members[name].file_size)
        self._read(self._members[name], memoryview(data))
        return data

    def _read(self, info: zipfile.ZipInfo, buffer: memoryview) -> None:
        if info.compress_type != zipfile.ZIP_STORED:
            with self._archive.open(info) as member:
                return _fill(member, buffer)
        # zipfile would refuse the files that PyTorch writes without CRCs.
        self._stream.seek(info.header_offset)
        magic, name, extra = _LOCAL_HEADER.unpack(self._stream.read(_LOCAL_HEADER.size))
        if magic != b"PK\3\4":
            raise ValueError(f"{info.filename} has no header")
        self._stream.seek(name + extra, io.SEEK_CUR)
        _fill(self._stream, buffer)
        if self._verify and info.CRC and zlib.crc32(buffer) != info.CRC:
            raise ValueError(f"{info.filename} does not match its checksum")

    def size_of(self, key: str) -> int:
        return self._members[f"data/{key}"].file_size

    def read(self, key: str, buffer: memoryview) -> None:
        self._read(self._members[f"data/{key}"], buffer)


class LegacyContainer:
    """Five pickles; then each storage's number of elements and its bytes, always little-endian."""

    is_big_endian = False

    def __init__(
        self, stream: IO[bytes], encoding: str, itemsize_of: Callable[[Stored], int]
    ) -> None:
        def parse() -> Any:
            return Parser(stream, encoding).load()

        _magic, version, _system = parse(), parse(), parse()
        if version != _LEGACY_VERSION:
            raise ValueError(f"its version is {version!r:.20}")
        parser = Parser(stream, encoding)
        self.root, keys = parser.load(), parse()
        first = {stored.fields[1]: stored for stored in reversed(parser.stored)}
        self._stream, self.end = stream, stream.tell()
        self._spans: dict[str, tuple[int, int]] = {}
        for key in (each.decode() if type(each) is bytes else each for each in keys):
            nbytes = first[key].fields[3] * itemsize_of(first[key])
            self._spans[key] = self.end + 8, nbytes
            self.end += 8 + nbytes
        if self.end > stream.seek(0, io.SEEK_END):
            raise EOFError("the file is truncated")

    def size_of(self, key: str) -> int:
        return self._spans[key][1]

    def read(self, key: str, buffer: memoryview) -> None:
        self._stream.seek(self._spans[key][0])
        _fill(self._stream, buffer)
