"""What a rule knows about the elements that it is working on."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.transforms.hyperparams import Clock, Scalar
from fzero.transforms.recipe import Transform

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Tile:
    """The last argument of a `Rule`'s methods: a flat run of one leaf's elements, which may be empty.

    A rule whose scope is "leaf" gets a whole leaf as its tile. For "tree", `params` is a dict by path.

    Attributes:
        path: of the leaf.
        shape: of the whole leaf.
        start: the place of the tile's first element in the flattened leaf.
        params: the weights before this update, in fp32 or wider.
        count: how many updates this rule's state has seen, as a 0-d tensor.
        totals: what the rule's `measure` gave, summed over all tiles and ranks.

    >>> class ByRow(fz.Rule):
    ...     def measure(self, updates, state, tile):
    ...         return [tile.sum(updates.abs(), dims=[1])]
    ...     def update(self, updates, state, tile):
    ...         return -updates / tile.spread(tile.totals[0]), state
    >>> tx = ByRow()
    >>> state = fz.init(tx, {"w": torch.zeros(2, 2)})
    >>> fz.apply_gradients(tx, state, {"w": torch.tensor([[1.0, 3.0], [5.0, 5.0]])})[0].params["w"].tolist()
    [[-0.25, -0.75], [-0.5, -0.5]]
    """

    path: str
    shape: tuple[int, ...]
    start: int
    params: Any
    count: Tensor
    clock: Clock = field(repr=False)
    totals: Sequence[Tensor] = ()
    wrapped: Callable[[Transform, Tensor, Tensor | None], Tensor] | None = field(default=None, repr=False)

    @property
    def step(self) -> Tensor:
        """How many updates the run has applied, which is what schedules see."""
        return self.clock.step

    @property
    def loss(self) -> Tensor:
        """This step's mean loss, over all microbatches and ranks."""
        if self.clock.loss is None:
            raise FzeroError(
                "a rule reads the loss, but there is none: it is only known in an update, and only for "
                "gradients from a step or from fz.value_and_grad"
            )
        return self.clock.loss

    def value(self, hyperparam: Scalar) -> Any:
        """The present value of a number, a schedule or a `Hyperparam`: a float or a 0-d tensor."""
        return self.clock.value(hyperparam)

    def apply(self, inner: Transform, updates: Tensor, *, count: Tensor | None = None) -> Tensor:
        """Passes `updates` through `inner`, an attribute of the calling rule. Call it once an update.

        With `count`, the inner rules and their schedules take that for the number of updates so far, and
        their state starts afresh when it is 0.
        """
        if self.wrapped is None:
            raise FzeroError("tile.apply works only in the `update` of a rule whose scope is 'element'")
        return self.wrapped(inner, updates, count)

    def sum(self, values: Tensor, dims: Sequence[int] | None = None) -> Tensor:
        """This tile's part of the leaf's `sum(dims, keepdim=True)`, or without `dims` of its `sum()`."""
        if dims is None or not self.shape:
            return values.sum()
        if not all(-len(self.shape) <= dim < len(self.shape) for dim in dims):
            raise FzeroError(f"tile.sum: {self.path!r} has shape {self.shape}, and so no dims {list(dims)}")
        summed = {dim % len(self.shape) for dim in dims}
        total = values.new_zeros([1 if dim in summed else size for dim, size in enumerate(self.shape)])
        boxes = list(self._boxes())
        for box, part in zip(boxes, values.split([math.prod(_sizes(box)) for box in boxes]), strict=False):
            total[_within(box, total)] += part.view(_sizes(box)).sum(tuple(summed), keepdim=True)
        return total

    def spread(self, statistic: Tensor) -> Tensor:
        """This tile's elements of `statistic`, broadcast to the leaf's shape and cast like the weights."""
        statistic = statistic.to(self.params.real.dtype) if statistic.is_floating_point() else statistic
        whole = statistic.expand(self.shape)
        parts = [whole[box].reshape(-1) for box in self._boxes()]
        return parts[0] if len(parts) == 1 else torch.cat([whole.new_empty(0), *parts])

    def _boxes(self) -> Iterator[Box]:
        return boxes(self.shape, self.start, self.start + self.params.numel())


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


def _sizes(box: Box) -> list[int]:
    return [part.stop - part.start for part in box]


def _within(box: Box, total: Tensor) -> Box:
    return tuple(slice(None) if size == 1 else part for part, size in zip(box, total.shape, strict=True))
