# SPDX-License-Identifier: MIT
"""Runs one benchmark. scripts/bench installs and builds what it needs first."""

import argparse
import importlib
import sys
from pathlib import Path

from report import Ratio


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("name")
    parser.add_argument("--check", action="store_true")
    args = parser.parse_args()

    ratios: list[Ratio] = importlib.import_module(args.name).run(Path("build"))
    print("", *ratios, sep="\n")
    return int(args.check and not all(ratio.met for ratio in ratios))


if __name__ == "__main__":
    sys.exit(main())
