# SPDX-License-Identifier: MIT
"""Sphinx's settings, for "make html"."""

import inspect
import re
import sys
from pathlib import Path

from sphinx.application import Sphinx
from sphinx.ext.autodoc.mock import _MockObject

HERE = Path(__file__).resolve().parent
sys.dont_write_bytecode = True
sys.path[:0] = [str(HERE / "sphinx"), str(HERE.parent / "libgmm/python")]

project = "gmm"
header = (HERE.parent / "libgmm/include/libgmm/version.h").read_text()
version = release = ".".join(re.findall(r"#define GMM_VERSION_[A-Z]+ (\d+)", header))

extensions = ["api", "sphinx.ext.autodoc"]
highlight_language = "none"
smartquotes = False  # It would make a dash of the "--" of an option.

autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # They would show the mocks, and private aliases in full.
autodoc_mock_imports = [
    "fsspec",
    "lightning",
    "numpy",
    "torch",
    "transformers",
    # These open the compiled libraries, or inspect a real framework as they are imported.
    "libgmm._library",
    "libgmm._lightning_hooks",
    "libgmm.torch._allocator",
    "libgmm.torch._version_check",
]
# Sphinx's mocks lack the | of type hints, and ctypes would follow their _as_parameter_ for ever.
_MockObject.__or__ = _MockObject.__ror__ = lambda self, other: self
_MockObject._as_parameter_ = None

html_theme = "sphinx_rtd_theme"
html_theme_options = {"navigation_depth": 2}
html_static_path = ["sphinx/manual.css"]
html_css_files = ["manual.css"]
html_show_copyright = False
html_show_sphinx = False
html_copy_source = False


def constructor(
    app: Sphinx,
    what: str,
    name: str,
    obj: type,
    options: object,
    signature: str | None,
    returns: str | None,
) -> tuple[str, None] | None:
    """Shows the parameters of __init__(), where autodoc found those of a mocked base class."""
    if what == "class" and signature == "(*args, **kwargs)":
        _, *parameters = inspect.signature(obj.__init__).parameters.values()
        return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters])), None
    return None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-signature", constructor)
