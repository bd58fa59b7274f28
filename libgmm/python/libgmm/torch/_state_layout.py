# SPDX-License-Identifier: MIT
"""Records and restores the layout of a training state's tensors: dimension order and aliasing.

Each tensor is stored whole under its own name, so other readers still get its values.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch

from .._dtypes import DType
from .._reclaim import retry_on_oom
from .._tensor import extent, overlapping
from . import _convert as convert
from . import _streams

# For each name of a group: its offset in bytes from the group's start, its strides, and the size
# of its elements.
Group = dict[str, Any]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dim_order(tensor: torch.Tensor) -> list[int] | None:
    """Returns the dimensions from the outermost in, if the tensor is dense but not row-major."""
    if not convert.is_plain(tensor) or tensor.is_contiguous():
        return None
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return order if tensor.detach().permute(order).is_contiguous() else None


@retry_on_oom
def with_dim_order(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """Returns a copy whose dim_order() is `order`."""
    back = sorted(range(len(order)), key=order.__getitem__)
    copy = tensor.permute(order).contiguous().permute(back)
    _streams.wait_for([copy])
    return copy


def find_aliases(tensors: Mapping[str, torch.Tensor]) -> Iterator[Group]:
    """Yields the groups of tensors that overlap other than as plain ties."""
    devices: dict[torch.device, dict[str, Any]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if convert.is_plain(tensor):
            devices[tensor.device][name] = tensor
    for members in devices.values():
        spans = {name: (t.data_ptr(), _nbytes(t, t.stride())) for name, t in members.items()}
        for names in overlapping(spans):
            group = [members[name] for name in names]
            if len(group) == 1 or len(set(map(convert.view_key, group))) == 1:
                continue
            # Tensors over a foreign buffer can overlap in ways that one storage cannot hold.
            if any(t.data_ptr() % t.element_size() for t in group):
                continue
            start = group[0].data_ptr()
            start -= start % max(t.element_size() for t in group)
            yield {
                name: [t.data_ptr() - start, t.stride(), t.element_size()]
                for name, t in zip(names, group, strict=True)
            }


def _nbytes(tensor: torch.Tensor, strides: Sequence[int]) -> int:
    """Returns the bytes from the first element to the end of the last, with these strides."""
    return extent(DType.U8, tensor.shape, strides) * int(tensor.element_size())


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Views a tensor as integers, which every device copies and compares exactly."""
    return tensor.view(_INTEGERS[tensor.element_size()])


@retry_on_oom
def restore_aliases(saved: Group, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns the loaded members as views of one storage, unless an edit or a cast changed them."""
    saved = {name: layout for name, layout in saved.items() if name in tensors}
    if len(saved) < 2 or any(tensors[name].is_meta for name in saved):
        return {}
    scales = {Fraction(tensors[name].element_size(), was) for name, (_, _, was) in saved.items()}
    if len(scales) != 1:
        return {}
    scale = scales.pop()
    group = {name: (int(offset * scale), strides) for name, (offset, strides, _) in saved.items()}
    for name, (offset, strides) in group.items():
        if tensors[name].ndim != len(strides) or offset % tensors[name].element_size():
            return {}
    # A part of a state may need only the end of the group.
    start = min(offset for offset, _ in group.values()) // 8 * 8
    group = {name: (offset - start, strides) for name, (offset, strides) in group.items()}
    size = max(
        offset + _nbytes(tensors[name], strides) for name, (offset, strides) in group.items()
    )
    device = tensors[next(iter(group))].device
    storage = torch.zeros(size, dtype=torch.uint8, device=device).untyped_storage()
    views = {}
    for name, (offset, strides) in group.items():
        tensor = tensors[name]
        view = torch.empty(0, dtype=tensor.dtype, device=device)
        views[name] = view.set_(storage, offset // tensor.element_size(), tensor.shape, strides)
        once = tuple(slice(None if stride else 1) for stride in strides)  # if it is expanded
        _bits(view)[once].copy_(_bits(tensor)[once])
    agree = all(torch.equal(_bits(views[n]), _bits(tensors[n])) for n in group)
    _streams.wait_for(views.values())
    return views if agree else {}
