# SPDX-License-Identifier: GPL-2.0
"""Results as TAP, and the commands behind them."""

import contextlib
import subprocess

results = []


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


@contextlib.contextmanager
def case(name):
    passed, note = True, ""
    try:
        yield
    except Skipped as why:
        note = f" # SKIP {why}"
    except Exception as error:
        passed = False
        note = "".join(f"\n# {line}" for line in f"{type(error).__name__}: {error}".splitlines())
    results.append(passed)
    print(f"{'ok' if passed else 'not ok'} {len(results)} {name}{note}", flush=True)


def expect_none(faults):
    if faults:
        raise Failed("\n".join(map(str, faults)))


def output_of(*command, may_skip=False, **options):
    done = subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=900, **options
    )
    if may_skip and done.returncode == 4:
        raise Skipped(f"only compiled: {done.stdout.strip()}")
    if done.returncode:
        raise Failed(
            f"{command[0]} exited with {done.returncode}\n{done.stdout[-2000:]}{done.stderr}"
        )
    return done.stdout
