# SPDX-License-Identifier: GPL-2.0
"""usage: check.py DIRECTORY. Builds the manual there, and checks it against the code."""

import os
import re
import shutil
import sys
from pathlib import Path

from blocks import TOP, every_block
from examples import BUILD, Examples
from tap import Failed, case, expect_none, output_of, results

WORK = Path(sys.argv[1])
SPHINX = [sys.executable, "-m", "sphinx"]
PAGES = [TOP / "README.md", *(TOP / "Documentation").rglob("*.rst")]
SOURCES = [
    path
    for directory in ["kmod", "libgmm", "scripts", "tests", "tools"]
    for path in (TOP / directory).rglob("*")
    if path.is_file() and path.suffix in ("", ".c", ".h", ".py", ".sh", ".mk")
    if TOP / "tests/manual" not in path.parents
]

# Badly documented declarations, and the warning that the build must print for each.
BAD_HEADER = {
    "int gmm_bare(void);": "gmm_bare has no kernel-doc comment",
    "/* Plain. */\nstruct gmm_plain {\n\tint a;\n};": "gmm_plain has no kernel-doc comment",
    "typedef void (*gmm_bare_fn)(int a);": "gmm_bare_fn has no kernel-doc comment",
    "#define GMM_BARE 1": "GMM_BARE has no comment",
    "struct gmm_opaque;": "gmm_opaque has no comment",
    "/**\n * gmm_mute() - it\n */\nvoid *gmm_mute(void);": 'gmm_mute has no "Return:"',
    "/**\n * gmm_old() - it\n */\nvoid gmm_new(void);": "gmm_new lacks its name",
    "/**\n * gmm_few() - it\n */\nvoid gmm_few(int lost);": "'lost' not described",
    "/**\n * enum gmm_e - it\n */\nenum gmm_e {\n\tGMM_LOST,\n};": "'GMM_LOST' not described",
    "/**\n * gmm_see() - as gmm_gone()\n */\nvoid gmm_see(void);": "declares gmm_gone()",
}


def bad_comments_fail_the_build():
    tree = WORK / "bad"
    manual, include = tree / "Documentation", tree / "libgmm/include"
    shutil.copytree(TOP / "Documentation/sphinx", manual / "sphinx")
    include.mkdir(parents=True)
    (include / "bad.h").write_text("\n\n".join(BAD_HEADER) + "\n")
    (manual / "index.rst").write_text(".. kernel-doc:: libgmm/include\n")
    command = [*SPHINX, "-qW", "--keep-going", "-bdummy", "-C", "-Dextensions=api", manual, tree]
    try:
        output_of(*command, env=os.environ | {"PYTHONPATH": str(manual / "sphinx")})
    except Failed as output:
        expect_none(
            [f"no: {word}\n{output}" for word in BAD_HEADER.values() if word not in str(output)]
        )
    else:
        raise Failed("the build passed")


def the_reference_has_every_exported_call():
    calls = re.findall(r" T (\w+)", output_of("nm", "-D", BUILD / "lib/libgmm.so"))
    page = (WORK / "html/api.html").read_text()
    expect_none([call for call in ["gmm_open", *calls] if f'id="c.{call}"' not in page])
    assert "gmm_open" in calls


def words(pattern, paths):
    return {w for path in paths for w in re.findall(pattern, path.read_text(errors="replace"))}


def the_constants_and_variables_in_the_pages_exist():
    pattern = r"\bGMM_[A-Z0-9_]+"
    expect_none(words(pattern, PAGES) - words(pattern, SOURCES))


def the_pages_that_the_code_names_exist():
    named = words(r"\b([a-z-]+\.rst)\b", SOURCES)
    expect_none(named - {page.name for page in PAGES})


def the_readme_links_every_page_and_nothing_else():
    links = {TOP / link for link in words(r"\]\(([^)#]+)", PAGES[:1])}
    expect_none([f"{link} is missing" for link in links if not link.exists()])
    pages = set((TOP / "Documentation").glob("*.rst")) - {TOP / "Documentation/index.rst"}
    expect_none([f"{page} has no link" for page in pages - links])


def the_html_loads_nothing_from_elsewhere():
    pattern = r"<(?:script|link|img)[^>]*(?:src|href)=\"((?:https?:)?//[^\"]*)"
    expect_none(words(pattern, (WORK / "html").rglob("*.html")))


with case("the manual builds without a warning"):
    output_of("make", "-s", "html", f"O={WORK}", f"SPHINX={' '.join(SPHINX)}")
for test in (
    bad_comments_fail_the_build,
    the_reference_has_every_exported_call,
    the_constants_and_variables_in_the_pages_exist,
    the_pages_that_the_code_names_exist,
    the_readme_links_every_page_and_nothing_else,
    the_html_loads_nothing_from_elsewhere,
):
    with case(test.__name__.replace("_", " ")):
        test()
Examples(WORK, every_block(WORK / "doctrees")).check_all()
print(f"1..{len(results)}")
sys.exit(not all(results))
