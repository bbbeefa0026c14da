"""Batches: how one is split into microbatches, and how ranks with unequal amounts of data stay in step."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from fzero.comm.team import Team
from fzero.errors import FzeroError


class Microbatches:
    """A batch that is already split. The parts may be ragged, fewer than `accumulate` allows, or none.

    >>> tx = fz.chain(fz.accumulate(4), fz.sgd(0.1))
    >>> step = fz.make_step(tx, lambda params, rows: fz.Loss((params["w"] * rows).sum(), len(rows)))
    >>> batch = fz.Microbatches([torch.ones(3), torch.zeros(1)])
    >>> state, metrics = step(fz.init(tx, {"w": torch.ones(())}), batch)
    >>> float(metrics.loss)
    0.75
    """

    def __init__(self, microbatches: Iterable[Any]) -> None:
        if isinstance(microbatches, Mapping | Tensor) or not isinstance(microbatches, Iterable):
            raise FzeroError(f"Microbatches takes a list of batches, not a {type(microbatches).__name__}")
        self._parts = tuple(microbatches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __repr__(self) -> str:
        return f"Microbatches({list(self._parts)!r})"


def lockstep(batches: Iterable[Any]) -> Iterator[Any]:
    """Yields this rank's batches, and then empty ones until every rank has run out. No data is dropped.

    >>> list(fz.lockstep(["a", "b"]))
    ['a', 'b']
    """
    team, own, nothing = Team(), iter(batches), Microbatches(())
    while True:
        batch, error = nothing, None
        try:
            batch = next(own, nothing)
        except Exception as raised:
            error = raised
        if not team.vote("lockstep", batch is not nothing, error=error)[1][0]:
            return
        yield batch


def _plain(node: Any) -> Any:
    """Opens up mappings that optree takes for leaves, such as a tokenizer's output."""
    return optree.tree_map(lambda x: _plain(dict(x)) if isinstance(x, Mapping) else x, node)


def split(batch: Any, k: int) -> list[Any]:
    if isinstance(batch, Microbatches):
        if len(batch) > k:
            raise FzeroError(
                f"the batch has {len(batch)} microbatches, but the chain allows {k}; raise accumulate(k)"
            )
        return list(batch)
    if k == 1:
        return [batch]
    accessors, leaves, treespec = optree.tree_flatten_with_accessor(_plain(batch))
    rows = [len(leaf) if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim else None for leaf in leaves]
    fix = "or pass fz.Microbatches([...])"
    if all(count is None for count in rows):
        raise FzeroError(
            f"accumulate({k}) finds no tensor in this {type(batch).__name__}; use a dict or tuple, {fix}"
        )
    for accessor, count in zip(accessors, rows, strict=True):
        if count is not None and (count % k or not count):
            name = accessor.codify("batch").replace("'", '"')
            raise FzeroError(
                f"accumulate({k}) cannot split {name} of {count} rows; use a multiple of {k}, {fix}"
            )
    return [
        treespec.unflatten(
            [x if n is None else x[i * n // k : (i + 1) * n // k] for x, n in zip(leaves, rows, strict=True)]
        )
        for i in range(k)
    ]


def place(batch: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """Moves the tensors of `batch` to `device`, and casts the floats to `dtype`. The rest keeps its type."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):
            moved = place(inner := dict(leaf), device, dtype)
            return leaf if moved is inner else _like(leaf, moved)
        if not isinstance(leaf, Tensor):
            return leaf
        return leaf.to(device, dtype if leaf.is_floating_point() else None, non_blocking=device.type != "cpu")

    leaves, treespec = optree.tree_flatten(batch, lambda node: type(node).__name__ == "TrainState")
    moved = [move(leaf) for leaf in leaves]
    return (
        batch
        if all(new is old for new, old in zip(moved, leaves, strict=True))
        else treespec.unflatten(moved)
    )


def _like(mapping: Any, items: dict[Any, Any]) -> Any:
    try:
        return type(mapping)(items)
    except TypeError:
        return items
