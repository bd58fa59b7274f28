# SPDX-License-Identifier: MIT
"""Finds what a public header declares, and what lacks its comment.

kernel-doc judges the comments that it finds, and says nothing of a declaration without one.
A function, a typedef and a named struct or enum need kernel-doc. It has no form for an opaque
type or a run of constants, so a plain comment above their paragraph serves for those.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

COMMENT = r"/\*(?s:.*?)\*/"
TOKEN = re.compile(
    rf"""(?P<comment>{COMMENT})
    | (?P<skip>extern\ "C"\ \{{ | \}} | \#\s*ifndef\ (?P<guard>\w+)\n\#define\ (?P=guard)$)
    | (?P<define>\#\s*define(?:\\\n|.)*)
    | (?P<directive>\#.*)
    | (?P<code>\w(?:{COMMENT}|[^;{{/]|/(?!\*))*(?:\{{(?s:.*?)^\}}(?:[^;\n]*;)?|;))""",
    re.M | re.X,
)
NEEDS_KERNEL_DOC = [
    r"typedef[^(]*\(\*(\w+)\)",
    r"typedef(?s:.*)\b(\w+);",
    r"(?:struct|union|enum) (\w+) \{",
    r"(?!_Static_assert|static_assert)[^({]*?(\w+)\(",
    r"extern .*\b(\w+)(?:\[\])?;",
]
NEEDS_COMMENT = r"(?:#\s*define |struct |enum \{\s*)(\w+)"


@dataclass
class Paragraph:
    """A comment, which may be empty, and the declarations that follow it without a gap."""

    line: int
    comment: str = ""
    code: list[str] = field(default_factory=list)

    @property
    def is_kernel_doc(self) -> bool:
        return self.comment.startswith("/**") and not self.text.startswith("DOC:")

    @property
    def text(self) -> str:
        return re.sub(r"^ \* ?", "", self.comment.strip("/*"), flags=re.M).strip()


def paragraphs(header: Path) -> list[Paragraph]:
    source, end = header.read_text(), 0
    found: list[Paragraph] = []
    for token in TOKEN.finditer(source):
        gap, end = source[end : token.start()], token.end()
        line = source.count("\n", 0, token.start()) + 1
        if token["comment"]:
            if "\n" in gap and not re.match(r"/\* (NOLINT|clang-format)", token[0]):
                found.append(Paragraph(line, token[0]))
        elif token["define"] or token["code"]:
            if not found or "\n\n" in gap or (found[-1].is_kernel_doc and found[-1].code):
                found.append(Paragraph(line))
            found[-1].code.append(token[0])
        else:
            found.append(Paragraph(line))
    return [p for p in found if p.comment or p.code]


def declared(code: str) -> tuple[str, bool]:
    """The name that a declaration makes, if any, and whether that needs kernel-doc."""
    if not code.startswith("#"):
        for pattern in NEEDS_KERNEL_DOC:
            if match := re.match(pattern, code):
                return match[1], True
    match = re.match(NEEDS_COMMENT, code)
    return match[1] if match else "", False


def problems(headers: list[Path]) -> list[str]:
    """One message for each declaration whose comment is missing or incomplete."""
    every = [(h, p, c, *declared(c)) for h in headers for p in paragraphs(h) for c in p.code]
    # A type may be declared in several headers, and a macro in each arm of an #if.
    commented = {name for _, paragraph, _, name, _ in every if paragraph.comment}
    found = []
    for header, paragraph, code, name, strict in every:
        where = f"{header}:{paragraph.line}: {name}"
        if strict and not paragraph.is_kernel_doc:
            found.append(f"{where} has no kernel-doc comment")
        elif name and name not in commented:
            found.append(f"{where} has no comment")
        elif paragraph.is_kernel_doc:
            if not re.match(rf"(\w+ )?{name}(\(\))? - \S", paragraph.text):
                found.append(f"{where} lacks its name and summary in the comment's first line")
            returns = re.match(r"(?!#|(typedef |static inline )?void [\w(])[^{]*\(", code)
            if returns and not re.search(r"^Return: *\S", paragraph.text, re.M):
                found.append(f'{where} has no "Return:"')
    return found
