# SPDX-License-Identifier: MIT
"""Chooses the weights in a directory that only Python can list, by the library's own rules."""

import errno
import os
import tempfile
from collections.abc import Callable, Iterable

from ._errors import Error, error
from ._source import locate

_SINGLE = "model.safetensors"


def choose(
    directory: str, names: Iterable[str], variant: str | None, read: Callable[[str], bytes]
) -> str:
    """Returns one of `names`. `directory` is for messages.

    The library is shown empty files of those names. The only contents that it looks at are those of
    an index beside model.safetensors, which may list that as a shard.
    """
    files = {name for name in names if name not in ("", ".", "..") and "/" not in name}
    with tempfile.TemporaryDirectory(prefix="gmm-listing-") as mirror:
        for name in files:
            with open(os.path.join(mirror, name), "wb") as file:
                if _SINGLE in files and name.endswith(".safetensors.index.json"):
                    file.write(read(name))
        try:
            chosen = os.path.basename(locate(mirror, variant))
        except Error as failure:
            raise error(failure.errno or 0, str(failure).replace(mirror, directory)) from None
    if chosen.startswith("model_index."):
        raise error(errno.EINVAL, f"{directory}: this is a pipeline; name one of its components")
    return chosen
