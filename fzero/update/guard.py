"""Calls a rule that may write to its arguments or draw random numbers, so that neither does harm."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.layout.blocks import Block
from fzero.layout.nodes import map_tree
from fzero.storage.device import generator_states, seeded_torch
from fzero.transforms.hyperparams import Clock
from fzero.transforms.tile import Tile, TileStart


class Arrived(BaseException):
    """Ends a passage at its goal, from inside however many wrappers."""


def private(tile: Tile, params: Any) -> Tile:
    """A tile around `params` that shares no tensor with the state, or with other tiles."""
    step, loss = tile.clock.step.clone(), None if tile.clock.loss is None else tile.clock.loss.clone()
    clock, totals = Clock(step, tile.clock.hyperparams, loss), [total.clone() for total in tile.totals]
    return replace(tile, params=params, count=tile.count.clone(), clock=clock, totals=totals)


def guarded(
    method: Callable[..., Any],
    args: tuple[Any, ...],
    tile: Tile,
    window: range,
    key: tuple[Hashable, ...],
    sums: bool,
) -> Any:
    """`method(*args, tile)` on copies. An element's draws depend on `key` and its place in `window`.

    Where a tile is only part of its window, and the method does draw, it runs again on the tile padded to the
    whole window. Every layout then makes the same draws, whichever of torch's samplers the rule uses. A
    method that `sums` over its tile cannot be padded.
    """
    device, numel = tile.params.device, len(tile.params)
    whole_window = numel in (0, len(window))
    with seeded_torch(device, key):
        before = generator_states(device)

        def drew() -> bool:
            return not all(map(torch.equal, before, generator_states(device)))

        try:
            result = method(*map_tree(Tensor.clone, args), private(tile, tile.params.clone()))
            if sums and drew():
                raise FzeroError("a rule draws random numbers in `measure`; draw them in a rule before it")
            if whole_window or not drew():
                return result
        except Arrived:
            if whole_window or not drew():
                raise
    # The padding repeats real elements, as a sampler may refuse other values.
    own = tile.positions - window.start
    index = own.new_zeros(len(window)).index_fill_(0, own, 1).cumsum(0).sub(1).clamp(min=0)

    def pad(x: Tensor) -> Tensor:
        return x[index] if x.ndim == 1 else x.clone()

    def crop(x: Any) -> Any:
        return x[own] if isinstance(x, Tensor) and x.ndim == 1 else x

    def wrapped(inner: Any, updates: Tensor, count: Tensor | None) -> Tensor:
        return pad(tile.apply(inner, crop(updates), count=count))

    padded = replace(
        private(tile, pad(tile.params)), start=TileStart(Block(tile.shape), window.start), wrapped=wrapped
    )
    with seeded_torch(device, key):
        return map_tree(crop, method(*map_tree(pad, args), padded))
