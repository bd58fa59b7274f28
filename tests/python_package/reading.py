# SPDX-License-Identifier: GPL-2.0
"""Measures what a process reads and maps."""

import contextlib
import types


def _io(field):
    with open("/proc/self/io") as file:
        return int(dict(line.split(": ") for line in file)[field])


@contextlib.contextmanager
def reads():
    """Yields an object that afterwards has the `bytes` and `calls` of all threads' reads."""
    count, before = types.SimpleNamespace(), (_io("rchar"), _io("syscr"))
    yield count
    count.bytes, count.calls = _io("rchar") - before[0], _io("syscr") - before[1]


def mappings_of(path):
    with open("/proc/self/maps") as file:
        spans = [line.split()[0] for line in file if str(path) in line]
    return [range(*(int(each, 16) for each in span.split("-"))) for span in spans]


def address(array):
    return array.data_ptr() if hasattr(array, "data_ptr") else array.ctypes.data


def is_mapped(array, path):
    return any(address(array) in span for span in mappings_of(path))
