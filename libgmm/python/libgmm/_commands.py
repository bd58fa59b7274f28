# SPDX-License-Identifier: MIT
"""The entry points gmm and gmmstat. Each replaces Python with the program that is bundled."""

import os
import signal
import sys
from typing import NoReturn


def _run(name: str) -> NoReturn:
    program = os.path.join(os.path.dirname(__file__), "lib", name)
    # Python ignores these, and so would the program and whatever "gmm watch" starts.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(program, [name, *sys.argv[1:]])
    except OSError as failure:
        sys.exit(f"{name}: cannot run {program}: {failure.strerror}; install libgmm again")


def gmm() -> NoReturn:
    _run("gmm")


def gmmstat() -> NoReturn:
    _run("gmmstat")
