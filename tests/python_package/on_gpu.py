# SPDX-License-Identifier: GPL-2.0
"""Runs the cases that are marked "cuda", and reports them as kselftest does, for gpu-check.

The argument is a directory that holds pytest, for a machine that has none.
"""

import importlib.util
import os
import re
import sys
from pathlib import Path


def skip_all(reason):
    print(f"1..0 # SKIP {reason}")
    sys.exit(4)


class Tap:
    """Prints a line for each case, after its teardown, and for each file that fails to import."""

    def __init__(self):
        self.count, self.failed, self.phases = 0, False, []

    def say(self, name, failures=(), skip=None):
        self.count += 1
        self.failed |= bool(failures)
        for line in "\n".join(failures).splitlines():
            print("#", line)
        note = f" # SKIP {skip}" if skip and not failures else ""
        print(f"{'not ok' if failures else 'ok'} {self.count} {name}{note}", flush=True)

    def judge(self, reports):
        failures = [str(report.longrepr) for report in reports if report.failed]
        skips = (
            report.longrepr[2] if isinstance(report.longrepr, tuple) else "it is expected to fail"
            for report in reports
            if report.skipped
        )
        self.say(reports[0].nodeid, failures, next(skips, None))

    def pytest_collectreport(self, report):
        lacking = re.search(r"No module named '(?!libgmm)(\w+)", str(report.longrepr))
        if report.failed and lacking:
            self.say(report.nodeid, skip=f"needs {lacking[1]}")
        elif not report.passed:
            self.judge([report])

    def pytest_runtest_logreport(self, report):
        self.phases.append(report)
        if report.when == "teardown":
            self.judge(self.phases)
            self.phases = []


def main(pytest_dir):
    if sys.version_info < ((3, 10) if importlib.util.find_spec("pytest") else (3, 11)):
        skip_all("python3 is too old: it takes 3.11, or 3.10 with a pytest of its own")
    if not importlib.util.find_spec("torch"):
        skip_all("python3 has no PyTorch")
    import torch

    if not torch.cuda.is_available():
        skip_all(f"PyTorch {torch.__version__} cannot use CUDA")
    print(f"# PyTorch {torch.__version__}", flush=True)
    sys.path.append(str(Path(pytest_dir).resolve()))
    import pytest

    # Only the machine's PyTorch is wanted, not its plugins; and only these lines, not pytest's.
    options = ["-m", "cuda", "--continue-on-collection-errors", "-p", "no:terminal"]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    tap = Tap()
    status = pytest.main([*options, str(Path(__file__).parent)], plugins=[tap])
    print(f"1..{tap.count}")
    finished = status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    return int(tap.failed or not finished)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
