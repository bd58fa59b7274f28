# SPDX-License-Identifier: GPL-2.0
"""Every block of code in the README, and in the pages as Sphinx has read them."""

import pickle
import re
from dataclasses import dataclass
from pathlib import Path

from docutils import nodes

TOP = Path(__file__).resolve().parents[2]
# Their blocks are declarations, out of the headers.
GENERATED = "api", "uapi"


@dataclass
class Block:
    page: str
    language: str  # empty if the page gives none
    text: str
    name: str = ""
    then: str = ""  # the next block, if that is plain text

    def __str__(self):
        first_line = self.text.lstrip("#").splitlines()[0].split("#")[0][:50].strip()
        return f"{self.page}: {self.name or first_line}"


def of_readme():
    text = (TOP / "README.md").read_text()
    fence = re.compile(r"^ *```(\w*)\n(.*?)\n *```$", re.M | re.S)
    yield from (Block("README", *found) for found in fence.findall(text))
    indented = re.findall(r"\n\n(?: {4}|\t)(.+)", fence.sub("", text))
    yield from (Block("README", "", found) for found in indented)


def of_page(page, doctree):
    for node in doctree.findall(nodes.FixedTextElement):
        if isinstance(node, nodes.literal_block | nodes.doctest_block):
            yield Block(page, node.get("language", ""), node.astext(), "".join(node["names"]))


def every_block(doctrees):
    blocks = list(of_readme())
    for file in sorted((TOP / "Documentation").rglob("*.rst")):
        page = str(file.relative_to(TOP / "Documentation").with_suffix(""))
        if page not in GENERATED:
            blocks += of_page(page, pickle.loads((doctrees / f"{page}.doctree").read_bytes()))
    for block, following in zip(blocks, blocks[1:], strict=False):
        if (following.page, following.language) == (block.page, "text"):
            block.then = following.text
    return blocks
