"""Batches: how one is split into microbatches, and moved to the device."""

import itertools
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import UnionType
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.params.context import map_leaves
from fzero.storage.device import upload


class Microbatches:
    """A batch that is already split. The parts may be ragged, fewer than `accumulate` allows, or none.

    Each part reaches the loss as it is. In any other batch, `accumulate` cuts tensors, and lists or tuples
    that hold no tensor, into rows.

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

    def _split(self, k: int) -> list[Any]:
        if len(self) > k:
            raise FzeroError(
                f"the batch has {len(self)} microbatches, but the chain allows {k}; raise accumulate(k)"
            )
        return list(self)


def _plain(node: Any) -> Any:
    """Opens up mappings that optree takes for leaves, such as a tokenizer's output."""
    return optree.tree_map(lambda x: _plain(dict(x)) if isinstance(x, Mapping) else x, node)


def _is_array(node: Any) -> bool:
    return isinstance(node, Tensor | np.ndarray) and node.ndim > 0


def _has_rows(node: Any) -> bool:
    """Whether `node` has an item for each sample. Its type decides, since a length may match by chance."""
    if type(node) not in (list, tuple) or not node:
        return _is_array(node)
    # Of samples that are tuples, torch's default_collate makes a list of tensors and of tuples of strings.
    strings = all(type(item) is tuple and all(isinstance(x, str | bytes) for x in item) for item in node)
    return not strings and not any(map(_is_array, optree.tree_leaves(node)))


def split(batch: Any, k: int) -> list[Any]:
    """At most `k` microbatches. Tensors, arrays, and lists or tuples that hold neither are cut into rows.

    Such a list must be as long as a tensor of the batch. Any other leaf, a `torch.Size` too, goes whole to
    each microbatch.
    """
    if isinstance(batch, Microbatches):
        return batch._split(k)
    return [batch] if k == 1 else _cut_evenly(batch, k)


def split_any(batch: Any, k: int) -> list[Any]:
    """Like `split`, for a caller that takes any number of ready-made microbatches."""
    return split(batch, max(k, len(batch)) if isinstance(batch, Microbatches) else k)


def _cut_evenly(batch: Any, k: int) -> list[Any]:
    fix, columns = "or pass fz.Microbatches([...])", columns_of(batch)
    if not (counts := {len(column) for column in columns.values() if _is_array(column)}):
        raise FzeroError(
            f"accumulate({k}) finds no tensor in this {type(batch).__name__}; use a dict or tuple, {fix}"
        )
    for name, column in columns.items():
        if (count := len(column)) not in counts:
            raise FzeroError(
                f"accumulate({k}) needs an item in {name} for each of {max(counts)} rows, but finds {count}; "
                f"make a constant a torch.Size or a further argument of the step, {fix}"
            )
        if count % k or not count:
            raise FzeroError(
                f"accumulate({k}) cannot split {name} of {count} rows; use a multiple of {k}, {fix}"
            )
    return cut_rows(batch, lambda x: [x[i * len(x) // k : (i + 1) * len(x) // k] for i in range(k)])


def columns_of(batch: Any) -> dict[str, Any]:
    """The parts of `batch` that have rows, under the names that its owner would write."""
    accessors, leaves, _ = optree.tree_flatten_with_accessor(_plain(batch), _has_rows)
    found = zip(accessors, leaves, strict=True)
    return {way.codify("batch").replace("'", '"'): leaf for way, leaf in found if _has_rows(leaf)}


def cut_rows(batch: Any, pieces: Callable[[Any], list[Any]]) -> list[Any]:
    leaves, treespec = optree.tree_flatten(_plain(batch), _has_rows)
    cuts = [pieces(leaf) if _has_rows(leaf) else itertools.repeat(leaf) for leaf in leaves]
    parts = [treespec.unflatten(part) for part in zip(*cuts, strict=False)]
    return [part if type(part) is type(batch) else _like(batch, part) for part in parts]


def to_device(
    batch: Any, device: torch.device, dtype: torch.dtype | None = None, opened: type | UnionType = Mapping
) -> Any:
    """Moves the tensors of `batch` to `device`, and casts the floats to `dtype`. The rest keeps its type."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Mapping) and isinstance(leaf, opened):
            moved = to_device(inner := dict(leaf), device, dtype, opened)
            return leaf if moved is inner else _like(leaf, moved)
        if not isinstance(leaf, Tensor):
            return leaf
        return upload(leaf, device, dtype if leaf.is_floating_point() else None)

    return map_leaves(move, batch)


def arguments_to_device(args: tuple[Any, ...], device: torch.device) -> Any:
    """Opens only dicts: any other mapping may be a config or an .npz file, whose items are costly to read."""
    return to_device(args, device, opened=dict | UserDict)


def _like(mapping: Any, items: Any) -> Any:
    try:
        return type(mapping)(items)
    except TypeError:
        return items
