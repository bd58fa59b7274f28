# SPDX-License-Identifier: GPL-2.0
"""The progress bar."""

import contextlib
import os
import pty
import subprocess
import termios

import pytest
import reference
from programs import BUILD

ERASE = b"\r\x1b[K"


def on_terminal(args, columns=80, term="xterm"):
    """What the command writes to its standard error, if that is a terminal."""
    master, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, columns))
    env, shown = dict(os.environ, TERM=term, GMM_DEVICE="host"), b""
    command = [BUILD / "bin/gmm", *args]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=terminal) as child:
        os.close(terminal)
        with contextlib.suppress(OSError):
            while piece := os.read(master, 4096):
                shown += piece
    os.close(master)
    assert child.returncode == 0, shown
    return shown


@pytest.mark.parametrize("line", ["load A", "verify A", "convert A B", "cache add A --folder B"])
def test_a_bar_shows_on_a_terminal_only_and_is_erased(gmm, tmp_path, line):
    paths = {"A": reference.write_zeroes(tmp_path / "a", 3 << 20), "B": tmp_path / "b"}
    args = [paths.get(word, word) for word in line.split()]
    *_, last, end = on_terminal(args).split(ERASE)
    assert b" 100% [" + b"#" * 24 + b"] 3.0 MiB of 3.0 MiB" in last and end == b""
    assert max(map(len, on_terminal(args, columns=30).split(ERASE))) == 29
    assert on_terminal(args, term="dumb") == b""
    assert gmm(*args).stderr == b""
