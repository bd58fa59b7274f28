# SPDX-License-Identifier: MIT
"""The API reference, and links to it from every page.

".. kernel-doc:: DIR" stands for a section on each header under FOLDER, written by the kernel's
script, which $KERNEL_DOC names. An incomplete comment is a warning, and so is a mention of a
call that no header declares.
"""

import functools
import os
import re
import subprocess
from pathlib import Path
from typing import Any

import headers
from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

TOP = Path(__file__).resolve().parents[2]
PUBLIC = "libgmm/include", "kmod/uapi"
MENTION = re.compile(r"(\b(?:gmm_\w+(?:\(\))?|GMM_\w+(?:\(\))?))")
logger = logging.getLogger(__name__)


def headers_of(directory: str) -> list[Path]:
    """The header that includes the others, those in its order, and then the rest."""
    base = TOP / directory
    first = list(base.glob("*.h"))
    listed = [base / n for h in first for n in re.findall(r"#include <(.*)>", h.read_text())]
    every = sorted(base.rglob("*.h"))
    return [h for h in dict.fromkeys(first + listed + every) if h in every]


@functools.cache
def targets() -> dict[str, str]:
    """For each public name, the declaration that documents it."""
    found = {}
    for header in (header for directory in PUBLIC for header in headers_of(directory)):
        for paragraph in headers.paragraphs(header):
            if paragraph.is_kernel_doc and paragraph.code:
                name = headers.declared(paragraph.code[0])[0]
                constants = re.findall(r"^@(GMM_\w+):", paragraph.text, re.M)
                found |= dict.fromkeys([name, *constants], name)
    return found


def prose(paragraph: headers.Paragraph) -> str:
    """A plain comment and its declarations, as reStructuredText."""
    text = re.sub(r"^DOC:.*\n", "", paragraph.text)
    text = re.sub(r":\n\n(?=\t)", "::\n\n", text)
    text = re.sub(r"^ {4,}(?=\S)", "   ", text, flags=re.M)
    code = [line for c in paragraph.code for line in re.sub(r"\s*\\\n(?s:.*)", "", c).split("\n")]
    return "\n".join([text, "", *([".. code-block:: c", ""] if code else []), ""]) + "".join(
        f"   {line}\n" for line in code
    )


def reference(header: Path) -> str:
    command = [os.environ["KERNEL_DOC"], "-rst", "-no-doc-sections", "-sphinx-version", "3.1.0"]
    done = subprocess.run([*command, header], capture_output=True, text=True, check=True)
    for line in done.stderr.splitlines():
        if "no structured comments found" not in line:
            logger.warning(line)
    text = re.sub(r"\*\*Parameters\*\*\s+``void``\s+no arguments", "", done.stdout)
    written = iter(re.split(r"^(?=\.\. c:)", text, flags=re.M)[1:])
    return "\n\n".join(
        next(written, "") if paragraph.is_kernel_doc else prose(paragraph)
        for paragraph in headers.paragraphs(header)
        if paragraph.comment
    )


class KernelDoc(SphinxDirective):
    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        directory = self.arguments[0]
        every = headers_of(directory)
        if not every:
            logger.warning(f"{directory} has no headers")
        for problem in headers.problems(every):
            logger.warning(problem)
        for header in reversed(every):
            title = f"<{header.relative_to(TOP / directory)}>"
            text = f"{title}\n{'=' * len(title)}\n\n{reference(header)}\n"
            self.state_machine.insert_input(text.expandtabs().splitlines(), str(header))
        return []


def link(word: str, shown: nodes.Node, place: nodes.Element) -> nodes.Node:
    target = targets().get(word.removesuffix("()"))
    if target:
        return addnodes.pending_xref(
            "", shown, refdomain="c", reftype="identifier", reftarget=target
        )
    if word.startswith("gmm_") and word.endswith("()"):
        logger.warning(f"no public header declares {word}", location=place)
    return shown


def link_mentions(app: Sphinx, doctree: nodes.document) -> None:
    for text in list(doctree.findall(nodes.Text)):
        parent = text.parent
        if isinstance(parent, nodes.literal):
            word = re.sub("^(struct|enum) ", "", text.astext())
            if MENTION.fullmatch(word):
                parent.parent.replace(parent, link(word, parent.deepcopy(), parent.parent))
        elif isinstance(parent, nodes.paragraph):
            parts = MENTION.split(text.astext())
            linked: list[nodes.Node] = [nodes.Text(part) for part in parts]
            linked[1::2] = [link(word, nodes.literal("", word), parent) for word in parts[1::2]]
            parent.replace(text, linked)


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_directive("kernel-doc", KernelDoc)
    app.connect("doctree-read", link_mentions)
    return {}
