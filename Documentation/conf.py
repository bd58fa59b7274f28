# SPDX-License-Identifier: MIT
"""Sphinx's settings, for "make html"."""

import re
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.dont_write_bytecode = True
sys.path.insert(0, str(HERE / "sphinx"))

project = "gmm"
header = (HERE.parent / "libgmm/include/libgmm/version.h").read_text()
version = release = ".".join(re.findall(r"#define GMM_VERSION_[A-Z]+ (\d+)", header))

extensions = ["api"]
highlight_language = "none"
smartquotes = False  # It would make a dash of the "--" of an option.

html_theme = "sphinx_rtd_theme"
html_theme_options = {"navigation_depth": 2}
html_static_path = ["sphinx/manual.css"]
html_css_files = ["manual.css"]
html_show_copyright = False
html_show_sphinx = False
html_copy_source = False
