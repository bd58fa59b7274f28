# SPDX-License-Identifier: MIT
"""Runs one benchmark. scripts/bench installs and builds what it needs first."""

import argparse
import importlib
import sys
from pathlib import Path

from report import Ratio, rst_table


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("name")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--rst", type=Path, dest="table")
    args = parser.parse_args()

    ratios: list[Ratio] = importlib.import_module(args.name).run(Path("build"))
    if not ratios:
        sys.exit("bench: no table matches --only; Documentation/figures.rst has their names")
    if any(ratio.interval for ratio in ratios):
        print("\nRatios of paired rounds, with 95% confidence intervals. Above 1, gmm is better.")
    print("", *ratios, sep="\n")
    if args.table:
        args.table.write_text(rst_table(ratios))
    return int(args.check and not all(ratio.met for ratio in ratios))


if __name__ == "__main__":
    sys.exit(main())
