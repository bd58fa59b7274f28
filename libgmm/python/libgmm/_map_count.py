# SPDX-License-Identifier: MIT
"""Keeps mapped loads away from vm.max_map_count, at which malloc() and new threads fail too."""

import itertools

# Counting the mappings takes time in proportion to their number.
_LOADS_PER_COUNT = 512

_loads = itertools.count(1)
_has_room = True


def _limit() -> int:
    with open("/proc/sys/vm/max_map_count", "rb") as file:
        return int(file.read())


def may_map() -> bool:
    """Returns whether a load may map: whether the process had used at most half of its limit."""
    global _has_room
    if next(_loads) % _LOADS_PER_COUNT == 0:
        try:
            with open("/proc/self/maps", "rb") as file:
                _has_room = file.read().count(b"\n") <= _limit() // 2
        except OSError:
            _has_room = True
    return _has_room
