#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Compares a driver's transcript with the double's answers, with and without its switches.

The exit status is 1 if the double cannot give one of the driver's answers.

That verdict is "DIFFERENT". "the same with its switch" means that the double agrees under
CUDA_DOUBLE=KEY, and nothing needs to change. "not compared" means that the question was not asked
of one of the two.
"""

import argparse
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
PROGRAM = "tests/conformance/conformance"

Answers = dict[str, str]


def switches() -> list[str]:
    return re.findall(r"^\s*X\((\w+),", (TOP / "tests/double/switches.h").read_text(), re.M)


def key_of(name: str) -> str:
    return name.partition("/")[0]


def was_asked(answer: str) -> bool:
    return "not asked" not in answer


def parse(text: str) -> Answers:
    """Parses a transcript, whole or truncated, or a scripts/gpu-check report that contains one."""
    found = re.search(r"^# driver: .*?(?=^# end|^$|\Z)", text, re.M | re.S)
    return dict(re.findall(r"^([^#\s:]+): (.*)", found[0], re.M)) if found else {}


def ask_double(build: Path, settings: str = "", *names: str) -> Answers:
    env = os.environ | {"LD_LIBRARY_PATH": str(build / "tests/double"), "CUDA_DOUBLE": settings}
    done = subprocess.run([build / PROGRAM, *names], env=env, capture_output=True, text=True)
    if not done.stdout.startswith("# driver: the test double") or "\n# end: " not in done.stdout:
        sys.exit(f"compare.py: the double printed no transcript:\n{done.stdout}{done.stderr}")
    return parse(done.stdout)


def compare(build: Path, theirs: Answers) -> Counter[str]:
    ours = ask_double(build)
    counts: Counter[str] = Counter()
    for name in ours | theirs:
        driver, double = (side.get(name, "not asked: no such line") for side in (theirs, ours))
        sides = {"driver": driver, "double": double}
        if not was_asked(driver) or not was_asked(double):
            verdict = "not compared"
        elif driver == double:
            counts["the same"] += 1
            continue
        else:
            verdict = "DIFFERENT"
            if (key := key_of(name)) in switches():
                sides["switch"] = ask_double(build, key, name)[name]
                verdict = "the same with its switch" if sides["switch"] == driver else verdict
        counts[verdict] += 1
        print(f"{name}: {verdict}", *(f"  {who}: {text}" for who, text in sides.items()), sep="\n")
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transcript", type=Path, help="or a report of scripts/gpu-check")
    parser.add_argument("--build", type=Path, default=TOP / "build", help="the build directory")
    args = parser.parse_args()

    if not (args.build / PROGRAM).exists():
        parser.error(f'{args.build / PROGRAM} is missing; run "make conformance double"')
    try:
        theirs = parse(args.transcript.read_text(errors="replace"))
    except OSError as error:
        parser.error(str(error))
    if not any(map(was_asked, theirs.values())):
        parser.error(f"{args.transcript} holds no answers")

    counts = compare(args.build, theirs)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return int(counts["DIFFERENT"] > 0)


if __name__ == "__main__":
    sys.exit(main())
