# SPDX-License-Identifier: MIT
"""Works out which elements of a tensor an index selects, and which bytes cover those.

The framework applies the index itself afterwards, and reports most errors in it. So a cover may be
too large, but never too small.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from ._framework import Framework
from ._loading import Part

Ranges: TypeAlias = list[tuple[int, int]]

# Index arrays are reduced to blocks of at least this many bytes, which bounds the work in Python.
_BLOCK = 512


class Selection(NamedTuple):
    """The indices that are selected along each dimension. Each is in one of the two dicts."""

    shape: tuple[int, ...]
    items: list[Any]  # the index
    ranges: dict[int, range]
    arrays: dict[int, Any]  # broadcast together, they are coordinates
    item_of: dict[int, int]  # the position in `items` of a dimension's slice or integer
    is_view: bool  # the index has only integers, slices, None and Ellipsis

    def narrowed(self) -> list[int]:
        """Returns the dimensions of `ranges` that are not selected whole."""
        return [dim for dim, each in self.ranges.items() if len(each) != self.shape[dim]]

    def is_one_part(self) -> bool:
        """Returns whether covering_part() has no element that is not selected."""
        picked = [self.ranges[dim] for dim in self.narrowed()]
        dense = all(len(each) < 2 or abs(each.step) == 1 for each in picked)
        return self.is_view and len(picked) < 2 and dense

    def covering_part(self, name: str) -> tuple[Part, tuple[Any, ...]]:
        """Returns the smallest slice along one dimension that covers a view, and its index."""
        best, best_fraction, items = Part(name), 1.0, self.items
        for dim in self.narrowed():
            each, at = self.ranges[dim], self.item_of[dim]
            start, stop = (min(each[0], each[-1]), max(each[0], each[-1]) + 1) if each else (0, 0)
            if stop - start < best_fraction * self.shape[dim]:
                rest = slice(None, None, each.step) if isinstance(self.items[at], slice) else 0
                items = [*self.items[:at], rest, *self.items[at + 1 :]]
                best, best_fraction = Part(name, dim, start, stop), (stop - start) / self.shape[dim]
        return best, tuple(items)


def is_view(index: Any) -> bool:
    """Returns whether an index has only plain integers, slices, None and at most one Ellipsis."""
    items = index if type(index) is tuple else (index,)
    basic = all(item is None or item is ... or type(item) in (int, slice) for item in items)
    return basic and items.count(...) < 2


def _parse(framework: Framework, item: Any) -> tuple[Any, int] | None:
    """Returns an item as itself or as an array, and how many dimensions it indexes."""
    if item is None or item is ...:
        return item, 0
    if type(item) in (int, slice):
        return item, 1
    if not isinstance(item, bool | list | tuple | range) and not hasattr(item, "dtype"):
        return (operator.index(item), 1) if hasattr(item, "__index__") else None
    try:
        array = framework.index_array(item)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    if array is None:
        return None
    if array.dtype != framework.module.int64:
        return array, array.ndim
    # A NumPy scalar is an integer. An array without dimensions makes NumPy copy.
    return array if hasattr(item, "__len__") else int(array), 1


def select(framework: Framework, name: str, shape: tuple[int, ...], index: Any) -> Selection | None:
    """Returns what `index` selects, or None if only the framework can tell."""
    items, parsed = framework.index_items(index), []
    if items is None:
        return None
    for item in items:
        if (result := _parse(framework, item)) is None:
            return None
        parsed.append(result)
    skipped = len(shape) - sum(dims for _, dims in parsed)
    if skipped < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f"{index!r} does not fit {name!r}, of shape {list(shape)}")

    ranges = dict(enumerate(map(range, shape)))
    arrays, item_of, basic, dim = {}, {}, True, 0
    for at, (item, dims) in enumerate(parsed):
        if item is None or item is ...:
            dim += skipped if item is ... else 0
        elif isinstance(item, slice):
            ranges[dim], item_of[dim] = ranges[dim][item], at
        elif isinstance(item, int):
            if not -shape[dim] <= item < shape[dim]:
                size = shape[dim]
                raise IndexError(f"index {item} is outside dimension {dim} of {name!r} ({size})")
            ranges[dim], item_of[dim] = ranges[dim][item:][:1], at
        else:
            basic, is_mask = False, item.dtype != framework.module.int64
            found = framework.module.argwhere(item) if is_mask and dims else None
            for axis in range(dims):
                arrays[dim + axis] = item if found is None else found[:, axis]
                del ranges[dim + axis]
        dim += dims
    return Selection(shape, items, ranges, arrays, item_of, basic)


def merge(ranges: Ranges, gap: int) -> Ranges:
    """Sorts ranges, and joins those that are at most `gap` apart."""
    merged: Ranges = []
    for start, end in sorted(ranges):
        if not merged or start - merged[-1][1] > gap:
            merged.append((start, end))
        elif end > merged[-1][1]:
            merged[-1] = merged[-1][0], end
    return merged


def _points(
    framework: Framework, picked: Selection, strides: Sequence[int]
) -> tuple[list[int], int]:
    """Returns the offsets that the arrays select, rounded down, and the most that was cut off."""
    unit = math.gcd(*(strides[dim] for dim in picked.arrays)) or 1
    block = _BLOCK + -_BLOCK % unit
    try:
        offsets = sum(array % picked.shape[d] * strides[d] for d, array in picked.arrays.items())
    except (ValueError, RuntimeError):
        return [], 0  # the arrays do not broadcast, as the framework will report
    blocks = framework.module.unique(offsets // block).tolist()
    return [each * block for each in blocks], block - unit


def cover(
    framework: Framework, picked: Selection, strides: Sequence[int], width: int, gap: int
) -> Ranges:
    """Returns sorted byte ranges that hold each selected element. `strides` are in bytes."""
    if 0 in picked.shape or not all(picked.ranges.values()):
        return []
    steps: list[tuple[int, Sequence[int]]] = []
    slack = 0
    for dim, each in picked.ranges.items():
        each, stride = each if each.step > 0 else each[::-1], strides[dim]
        if stride:
            steps.append(
                (stride, range(each[0] * stride, each[-1] * stride + 1, each.step * stride))
            )
    if picked.arrays:
        points, slack = _points(framework, picked, strides)
        steps.append((max(strides[dim] for dim in picked.arrays), points))

    ranges = [(0, width + slack)]
    for _, offsets in sorted(steps, key=lambda step: step[0]):
        if isinstance(offsets, range) and len(ranges) == 1:
            [(start, end)] = ranges
            if offsets.step - (end - start) <= gap:
                ranges = [(start + offsets[0], end + offsets[-1])]
                continue
        ranges = merge([(at + start, at + end) for at in offsets for start, end in ranges], gap)
    return ranges
