# SPDX-License-Identifier: MIT
"""The steps that follow a trainer's asynchronous saves, such as removing an older checkpoint.

Steps run in the background, in order. Once one has failed, those behind it do nothing but pass its
error on, so only the last can have an error that has not been retrieved. The process has one queue,
since a load need not come from the object that saved.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from typing import NamedTuple

from ._saving import AsyncSave, _in_background


class _Step(NamedTuple):
    future: AsyncSave
    saves: bool
    exists: Mapping[str, bool]


_steps: list[_Step] = []
os.register_at_fork(after_in_child=_steps.clear)


def submit(
    action: Callable[[], object] = lambda: None,
    saves: Sequence[futures.Future[None]] = (),
    exists: Mapping[str, bool] | None = None,
    cleanup: Callable[[], object] = lambda: None,
) -> None:
    """Calls `action` once `saves` and every earlier step have succeeded; `cleanup` in any case.

    `exists` has the absolute paths that the step changes, and whether each exists afterwards.
    """
    needed = [*(step.future for step in _steps[-1:]), *saves]

    def run() -> None:
        try:
            for failure in [future.exception() for future in needed]:
                if failure:
                    raise failure
            action()
        finally:
            needed.clear()
            cleanup()

    _steps.append(step := _Step(AsyncSave(), bool(saves), exists or {}))
    _in_background(step.future, run)


def _drop(step: _Step) -> None:
    """Another thread, or a signal handler, may have dropped it and submitted others."""
    with suppress(ValueError):
        _steps.remove(step)


def wait() -> None:
    """Waits for every step, and raises the first failure, once."""
    if steps := _steps.copy():
        futures.wait([steps[-1].future])
        for step in steps:
            _drop(step)
        steps[-1].future.result()


def check() -> None:
    """Raises if a step has failed by now."""
    for step in _steps.copy():
        if not step.future.done():
            return
        if step.future.exception():
            wait()
        _drop(step)


def make_room(path: str, limit: int) -> None:
    """Waits until no step changes `path`, and fewer than `limit` have saves in flight."""
    steps = _steps.copy()
    with_saves = [step.future for step in steps if step.saves]
    at_path = [step.future for step in steps if path in step.exists]
    futures.wait(at_path + with_saves[: max(len(with_saves) - limit + 1, 0)])
    check()


def will_exist(path: str) -> bool | None:
    """Returns whether a path exists once the queue is empty, or None if no step changes it."""
    pending = (step for step in _steps[::-1] if not step.future.done())
    return next((step.exists[path] for step in pending if path in step.exists), None)
