# SPDX-License-Identifier: MIT
"""One safetensors file as the reference sees it."""

import errno
import json
from ctypes import create_string_buffer
from functools import cached_property

from .. import _abi as c
from .._checkpoint import Checkpoint
from .._errors import error
from .._open_state import torch_format
from .switch import OWN_KEYS

HEAD_BYTES = 32
_HEADER_MAX = 100_000_000


class StoredFile:
    """Leaves out the ties and views that have no data of their own, and gmm's own metadata."""

    def __init__(self, checkpoint: Checkpoint, head: bytes, verify: bool) -> None:
        """`head` is the first HEAD_BYTES of the file."""
        self.checkpoint = checkpoint
        if int.from_bytes(head[:8], "little") > _HEADER_MAX or torch_format(head):
            advice = "load it with libgmm.torch.load_file()"
            raise error(errno.EBADMSG, f"{checkpoint.path}: this is not safetensors; {advice}")
        if verify:
            checkpoint.check_header()
        # The library lists ties and views last. A copy is a tie that has its own data.
        self.names = names = checkpoint.names.copy()
        self.copies: list[str] = []
        while names and (entry := self.entry_at(len(names) - 1)).view_of is not None:
            name = names.pop()
            if entry.flags & c.Flag.ENTRY_COPY:
                self.copies.insert(0, name)
        self.has_views = len(names) < len(checkpoint.names)
        names += self.copies
        self._known = set(names)

    def entry_at(self, index: int) -> c.gmm_entry:
        entry = c.gmm_entry()
        c.gmm_checkpoint_entry(self.checkpoint.handle, index, entry)
        return entry

    def check_name(self, name: str) -> None:
        if name not in self._known:
            if not isinstance(name, str):
                raise TypeError(f"{name!r} is {type(name).__name__}, where a name is needed")
            raise error(errno.ENOENT, f"{self.checkpoint.path}: it does not contain tensor {name}")

    def _read(self, offset: int, size: int) -> bytes:
        buffer = create_string_buffer(size)
        c.gmm_checkpoint_read_file(self.checkpoint.handle, offset, buffer, size, None)
        return buffer.raw

    @cached_property
    def metadata(self) -> dict[str, str] | None:
        """From the header's text, since the library does not tell an empty one from none."""
        length = int.from_bytes(self._read(0, 8), "little")
        pairs = json.loads(self._read(8, length)).get("__metadata__")
        return pairs and {key: value for key, value in pairs.items() if key not in OWN_KEYS}
