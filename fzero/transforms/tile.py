"""What a rule knows about the elements that it is working on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.layout.blocks import Block, Box, split_by
from fzero.transforms.hyperparams import Clock, Scalar
from fzero.transforms.recipe import Transform


class TileStart(NamedTuple):
    """Where a tile begins, in this rank's block of its leaf."""

    block: Block
    offset: int


@dataclass(frozen=True)
class Tile:
    """The last argument of a `Rule`'s methods: some of one leaf's elements, flat and in order, or none.

    A rule whose scope is "leaf" gets a whole leaf as its tile. For "tree", `params` is a dict by path.

    Attributes:
        path: of the leaf.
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
    start: TileStart = field(repr=False)
    params: Any
    count: Tensor
    clock: Clock = field(repr=False)
    totals: Sequence[Tensor] = ()
    wrapped: Callable[[Transform, Tensor, Tensor | None], Tensor] | None = field(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the whole leaf."""
        return self.start.block.whole

    @property
    def positions(self) -> Tensor:
        """Where its elements lie in the flattened leaf. In a split leaf they need not be neighbours."""
        block, offset = self.start
        return block.position(torch.arange(offset, offset + self.params.numel(), device=self.params.device))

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
        for box, part in zip(boxes, split_by(values, boxes), strict=True):
            total[_within(box, total)] += part.sum(tuple(summed), keepdim=True)
        return total

    def spread(self, statistic: Tensor) -> Tensor:
        """This tile's elements of `statistic`, broadcast to the leaf's shape and cast like the weights."""
        statistic = statistic.to(self.params.real.dtype) if statistic.is_floating_point() else statistic
        whole = statistic.expand(self.shape)
        parts = [whole[box].reshape(-1) for box in self._boxes()]
        return parts[0] if len(parts) == 1 else torch.cat([whole.new_empty(0), *parts])

    def _boxes(self) -> Iterator[Box]:
        block, offset = self.start
        return block.boxes(range(offset, offset + self.params.numel()))


def _within(box: Box, total: Tensor) -> Box:
    return tuple(slice(None) if size == 1 else part for part, size in zip(box, total.shape, strict=True))
