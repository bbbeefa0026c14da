"""Finds different tensors that share memory."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fzero._torch import has_own_operators


class _Span(NamedTuple):
    """From a tensor's first byte to the end of its last element."""

    start: int
    stop: int
    path: str


def overlaps(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """For each tensor that has an element in common with others, their paths."""
    spaces: dict[object, list[_Span]] = defaultdict(list)
    for path, x in tensors.items():
        if x.layout == torch.strided and x.numel() and not has_own_operators(type(x)):
            # The meta device has no addresses, so there each storage is a space of its own.
            space = x.untyped_storage() if x.is_meta else x.device
            start = int(x.storage_offset()) * x.itemsize if x.is_meta else x.data_ptr()
            last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
            spaces[space].append(_Span(start, start + (last + 1) * x.itemsize, path))
    found: dict[str, list[str]] = defaultdict(list)
    for spans in spaces.values():
        reaching: list[_Span] = []
        for span in sorted(spans):
            reaching = [other for other in reaching if other.stop > span.start]
            for other in reaching:
                if _meet(other, span, tensors):
                    found[span.path].append(other.path)
                    found[other.path].append(span.path)
            reaching.append(span)
    return dict(found)


def _meet(first: _Span, second: _Span, tensors: Mapping[str, Tensor]) -> bool:
    """Spans that cross may still be disjoint, as the column blocks of one matrix are."""
    a, b = tensors[first.path], tensors[second.path]
    if first.start == second.start or (a.is_contiguous() and b.is_contiguous()):
        return True
    grain = min(a.itemsize, b.itemsize)
    marks = torch.zeros((max(first.stop, second.stop) - first.start) // grain, dtype=torch.bool, device="cpu")

    def marks_of(x: Tensor, span: _Span) -> Tensor:
        width = x.itemsize // grain
        strides = [stride * width for stride in x.stride()]
        return marks.as_strided((*x.shape, width), (*strides, 1), (span.start - first.start) // grain)

    marks_of(a, first).fill_(True)
    return bool(marks_of(b, second).any())
