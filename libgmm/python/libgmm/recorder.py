# SPDX-License-Identifier: MIT
"""Prints the path of the image recorder, for a process that is to save imported graphs.

Start that process as `LD_PRELOAD=$(python -m libgmm.recorder) python capture.py`.
"""

import errno
import sys
from pathlib import Path

from ._errors import Error, error
from ._library import sibling

__all__ = ["path"]


def path() -> Path:
    """Returns the path of libgmm_record.so, for LD_PRELOAD."""
    found = Path(sibling("libgmm_record.so"))
    if not found.exists():
        raise error(errno.ENOENT, f"there is no {found}; build libgmm with the CUDA toolkit")
    if {" ", ":"} & set(str(found)):
        cause = f"LD_PRELOAD would split {str(found)!r} at a space or a colon"
        raise error(errno.EINVAL, f"{cause}; preload a link to it")
    return found


if __name__ == "__main__":
    try:
        print(path())
    except Error as failure:
        sys.exit(f"libgmm: {failure}")
