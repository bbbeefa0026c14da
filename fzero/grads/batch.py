"""Batches: how one is split into microbatches, and moved to the device."""

from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.grads.containers import map_tensors
from fzero.grads.packed import check_not_packed
from fzero.grads.rows import Splitter
from fzero.storage.device import upload


class Microbatches:
    """A batch that is already split. The parts may be ragged, fewer than `accumulate` allows, or none.

    Each part reaches the loss as it is, so this also serves batches that `accumulate` cannot cut.

    >>> tx = fz.chain(fz.accumulate(4), fz.sgd(0.1))
    >>> step = fz.make_step(tx, lambda params, rows: fz.Loss((params["w"] * rows).sum(), len(rows)))
    >>> batch = fz.Microbatches([torch.ones(3), torch.zeros(1)])
    >>> state, metrics = step(fz.init(tx, {"w": torch.ones(())}), batch)
    >>> float(metrics.loss)
    0.75
    """

    _follows_world_size = False  # whether they would be other microbatches on more or fewer ranks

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


def split(batch: Any, k: int) -> list[Any]:
    """At most `k` microbatches, each with the same share of every column. Constants go whole to each."""
    if isinstance(batch, Microbatches):
        return batch._split(k)
    return [batch] if k == 1 else _cut_evenly(batch, k)


def split_any(batch: Any, k: int) -> list[Any]:
    """Like `split`, for a caller that takes any number of ready-made microbatches."""
    return split(batch, max(k, len(batch)) if isinstance(batch, Microbatches) else k)


def _cut_evenly(batch: Any, k: int) -> list[Any]:
    splitter = Splitter(k, "split the batch yourself, and pass fz.Microbatches([...])")
    root = splitter.read(batch)
    columns = root.columns()
    idle = "a rank with no data passes fz.Microbatches([])"
    if batch is None or (isinstance(batch, list | tuple | Mapping) and not batch):
        raise FzeroError(f"accumulate({k}) finds no tensor in the batch {batch!r}; {idle}")
    if columns and not any(column.rows for column in columns):
        raise FzeroError(f"accumulate({k}) cannot split {columns[0].name} of 0 rows; {idle}")
    if not (counts := {column.rows for column in columns if column.holds_arrays}):
        raise splitter.refuse(f"finds no tensor in this {type(batch).__name__}")
    for column in columns:
        if column.rows not in counts:
            raise splitter.refuse(
                f"needs an item in {column.name} for each of {max(counts)} rows, but finds {column.rows}. "
                "A constant must be a torch.Size or a further argument of the step"
            )
        if column.rows % k or not column.rows:
            raise FzeroError(
                f"accumulate({k}) cannot split {column.name} of {column.rows} rows; use a multiple of {k}, "
                "or pass fz.Microbatches([...])"
            )
    check_not_packed(splitter, columns)
    return [root.cut(partial(_even_share, index, k)) for index in range(k)]


def _even_share(index: int, k: int, rows: int) -> slice:
    return slice(index * rows // k, (index + 1) * rows // k)


def to_device(batch: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """Moves the tensors of `batch` to `device`, and casts the floats to `dtype`. The rest keeps its type."""
    return map_tensors(lambda x: upload(x, device, dtype if x.is_floating_point() else None), batch)


def arguments_to_device(args: tuple[Any, ...], device: torch.device) -> Any:
    """Opens only pytrees and dicts. The rest may be a config, a log to write to, or a costly .npz file."""

    def closed(node: Any) -> bool:
        return not isinstance(node, dict | UserDict) and optree.tree_is_leaf(node)

    return map_tensors(lambda x: upload(x, device), args, closed)
