"""The part of a split leaf that one rank has, and where its elements lie in the whole leaf."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

Box = tuple[slice, ...]
Index = TypeVar("Index", int, Tensor)


class Cut(NamedTuple):
    axis: str
    dim: int
    parts: int


@dataclass(frozen=True)
class Block:
    """Number `index` of the equal blocks that `cuts` make of a tensor. Without cuts it is the whole tensor.

    A position counts in the flattened whole, and an offset in the flattened block. Both have the same order.
    """

    whole: tuple[int, ...]
    cuts: tuple[Cut, ...] = ()
    index: int = 0  # the last cut counts fastest

    @cached_property
    def slices(self) -> Box:
        slices, rest = [slice(0, size) for size in self.whole], self.index
        for _, dim, parts in reversed(self.cuts):
            (rest, number), size = divmod(rest, parts), self.whole[dim] // parts
            slices[dim] = slice(number * size, (number + 1) * size)
        return tuple(slices)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return box_shape(self.slices) if self.cuts else self.whole

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def strided(self) -> bool:
        """Whether its elements are more than one flat range of the whole."""
        return len(self.cover(range(self.numel))) > self.numel

    def all(self) -> list["Block"]:
        return [replace(self, index=index) for index in range(math.prod(cut.parts for cut in self.cuts))]

    def position(self, offset: Index) -> Index:
        if not (self.cuts and self.numel):
            return offset
        position, stride = offset * 0, 1
        for part, size, whole in reversed(list(zip(self.slices, self.shape, self.whole, strict=True))):
            position = position + (part.start + offset % size) * stride
            offset, stride = offset // size, stride * whole
        return position

    def offset(self, position: int) -> int:
        """How many of its elements come before `position`."""
        if not (self.cuts and self.numel):
            return position
        before = 0
        for dim, part in enumerate(self.slices):
            row, position = divmod(position, math.prod(self.whole[dim + 1 :]))
            before += (min(max(row, part.start), part.stop) - part.start) * math.prod(self.shape[dim + 1 :])
            if not part.start <= row < part.stop:
                break
        return before

    def cover(self, offsets: range) -> range:
        """The positions from the first of these elements to the last."""
        if not (self.cuts and offsets):
            return offsets
        return range(self.position(offsets.start), self.position(offsets.stop - 1) + 1)

    def pick(self, values: Tensor, start: int = 0) -> Tensor:
        """Its own elements among flat `values` of the whole, which begin at the position `start`."""
        if not self.cuts:
            return values
        spanned, picked = list(boxes(self.whole, start, start + len(values))), []
        for box, part in zip(spanned, split_by(values, spanned), strict=True):
            own = (
                slice(max(mine.start - theirs.start, 0), max(mine.stop - theirs.start, 0))
                for mine, theirs in zip(self.slices, box, strict=True)
            )
            picked.append(part[tuple(own)].reshape(-1))
        return picked[0] if len(picked) == 1 else torch.cat([values[:0], *picked])

    def boxes(self, offsets: range) -> Iterator[Box]:
        """These elements, as the fewest slices of the whole in their order."""
        for box in boxes(self.shape, offsets.start, offsets.stop):
            yield tuple(
                slice(own.start + part.start, own.start + part.stop)
                for own, part in zip(self.slices, box, strict=True)
            )


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """The flat range of a tensor from `start` to `stop`, as the fewest slices in their order."""
    if start < stop and not shape:
        yield ()
    while start < stop and shape:
        width = math.prod(shape[1:])
        row, offset = divmod(start, width)
        if offset == 0 and (rows := (stop - start) // width):
            yield (slice(row, row + rows), *(slice(0, size) for size in shape[1:]))
            start += rows * width
        else:
            end = min(stop - row * width, width)
            yield from ((slice(row, row + 1), *box) for box in boxes(shape[1:], offset, end))
            start = row * width + end


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def split_by(flat: Tensor, spanned: Sequence[Box]) -> list[Tensor]:
    """The values of boxes that lie end to end in `flat`, each in its shape."""
    shapes = [box_shape(box) for box in spanned]
    parts = flat.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=False)]
