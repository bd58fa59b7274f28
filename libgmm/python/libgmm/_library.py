# SPDX-License-Identifier: MIT
"""Finds and opens libgmm.so, and the bridge (libgmm_python.so) in the same directory.

This avoids pathlib, which is slow to import.
"""

import ctypes
import os

from ._version import __version__

PATH = os.environ.get("GMM_LIBRARY") or os.path.join(os.path.dirname(__file__), "lib/libgmm.so.1")
if not os.path.isabs(PATH):
    PATH = os.path.join(os.getcwd(), PATH)


def sibling(name: str) -> str:
    """Returns the path of a library that is installed with libgmm.so, such as libgmm_torch.so."""
    return os.path.join(os.path.dirname(PATH), name)


def _open() -> tuple[ctypes.CDLL, ctypes.PyDLL]:
    """The bridge has no stable ABI, so the library must be of the same release as the package."""
    try:
        library = ctypes.CDLL(PATH)
        library.gmm_version.restype = ctypes.c_char_p
        if (version := library.gmm_version().decode()) == __version__:
            return library, ctypes.PyDLL(sibling("libgmm_python.so"))
        cause = f"{PATH} is release {version}, and this package is {__version__}"
    except (AttributeError, OSError) as failure:
        cause = str(failure)
    raise ImportError(
        f"{cause}; install libgmm with pip, or set GMM_LIBRARY to the libgmm.so that make has built"
    )


library, bridge = _open()
