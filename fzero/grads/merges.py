"""The parts of `aux` that are not averaged: sums, extremes and concatenations over microbatches and ranks."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from fzero.comm.collectives import Group
from fzero.comm.control import ControlGroup
from fzero.errors import FzeroError
from fzero.layout.nodes import register_node
from fzero.storage.device import upload, widest_dtype

AuxMerge = Literal["mean", "sum", "max", "min", "concat"]
_OVER_ROWS: dict[str, Any] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


@dataclass(frozen=True, eq=False)
class Aux:
    """Says how a tensor, a number or a subtree in `Loss.aux` is merged over microbatches and ranks.

    "mean" is weighted by the loss's count, as for anything unmarked. "sum", "max" and "min" go element by
    element, take every microbatch whatever its count, and keep integers exact, as int64. "concat" joins along
    the first axis, in the order of ranks and then of microbatches, or under `fz.reproducible()` in that of
    their numbers; the lengths may differ.

    >>> def loss_fn(params, x):
    ...     aux = {"largest": fz.Aux(x.max(), "max"), "odd": fz.Aux(x[x % 2 == 1], "concat")}
    ...     return fz.Loss((params["w"] * x).sum(), len(x), aux)
    >>> tx = fz.chain(fz.accumulate(2), fz.sgd(0.1))
    >>> state, metrics = fz.make_step(tx, loss_fn)(fz.init(tx, {"w": torch.ones(())}), torch.arange(6))
    >>> metrics.aux
    {'largest': tensor(5), 'odd': tensor([1, 3, 5])}
    """

    value: Any
    merge: AuxMerge = "mean"

    def __post_init__(self) -> None:
        if self.merge not in get_args(AuxMerge):
            raise FzeroError(f"Aux: merge must be one of {get_args(AuxMerge)}, not {self.merge!r}")


register_node(Aux, lambda node: ([node.value], node.merge), lambda merge, values: Aux(values[0], merge))


class Entry(NamedTuple):
    """One leaf of `aux`, as all microbatches and ranks must have it."""

    path: str
    merge: AuxMerge
    shape: tuple[int, ...]  # for "concat", that of one row
    dtype: torch.dtype  # in which it is merged

    def __str__(self) -> str:
        shape = f"rows of shape {self.shape}" if self.merge == "concat" else f"shape {self.shape}"
        return f"a {self.merge!r} of {self.dtype} with {shape}"


def read_entry(path: str, merge: AuxMerge, value: Any, device: torch.device) -> tuple[Entry, Tensor]:
    """A copy of `value` on the device. The original may be a view of a weight, or of a reused batch."""
    if not isinstance(value, Tensor):
        exact = torch.bool if isinstance(value, bool) else torch.int64
        dtype = exact if hasattr(value, "__index__") else widest_dtype(device)
        value = torch.full((), value, dtype=dtype, device=device)
    if merge == "concat":
        rows = torch.atleast_1d(upload(value.detach(), device).clone())
        return Entry(path, merge, tuple(rows.shape[1:]), rows.dtype), rows
    if value.is_complex():
        raise FzeroError(f"Loss: aux {path!r} is complex; for a {merge!r}, pass torch.view_as_real of it")
    dtype = widest_dtype(device) if value.is_floating_point() else torch.int64
    if value.dtype == torch.bool and merge != "sum":
        dtype = torch.bool
    return Entry(path, merge, tuple(value.shape), dtype), upload(value.detach(), device, dtype).clone()


class Merges:
    """This rank's part of each entry so far, by the entry's place among those that are not averaged."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._parts: dict[int, list[Tensor]] = defaultdict(list)  # several only for "concat"

    def add(self, read: Sequence[tuple[Entry, Tensor]]) -> None:
        for index, (entry, value) in enumerate(read):
            parts = self._parts[index]
            if parts and entry.merge != "concat":
                combine: Any = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}[entry.merge]
                value = combine(parts.pop(), value)
            parts.append(value)

    def over_ranks(self, entries: Sequence[Entry], group: Group, control: ControlGroup) -> list[Tensor]:
        """Each entry's value for the whole job. All ranks call it, after a vote."""
        values = [self._own(index, entry) for index, entry in enumerate(entries)]
        if group.alone:
            return values
        # Entries that can share a collective do.
        alike: dict[tuple[str, bool], list[int]] = defaultdict(list)
        for index, entry in enumerate(entries):
            how: str = "max" if entry.merge == "min" else entry.merge
            alike[how, how != "concat" and entry.dtype.is_floating_point].append(index)
        for (how, _), indices in alike.items():
            chosen, own = [entries[i] for i in indices], [values[i] for i in indices]
            merged = _concat(chosen, own, group, control) if how == "concat" else _reduce(chosen, own, group)
            for index, value in zip(indices, merged, strict=True):
                values[index] = value
        return values

    def _own(self, index: int, entry: Entry) -> Tensor:
        parts = self._parts[index] or [_neutral(entry, self._device)]
        return torch.cat(parts) if entry.merge == "concat" else parts[0]


def in_order(
    entries: Sequence[Entry],
    own: Mapping[int, Sequence[Tensor]],
    group: Group,
    control: ControlGroup,
    device: torch.device,
) -> list[Tensor]:
    """Merges the values that all ranks have by the number of their microbatch, as one rank would.

    All ranks call it, after a vote.
    """
    columns, kinds = [], []  # for each entry: its rows, and then the number of each row
    for index, entry in enumerate(entries):
        rows = {
            n: values[index] if entry.merge == "concat" else values[index][None] for n, values in own.items()
        }
        labels = [torch.full((len(each),), n, device=device) for n, each in rows.items()]
        for kind, parts in ((entry, rows.values()), (Entry("", "concat", (), torch.int64), labels)):
            kinds.append(kind._replace(merge="concat"))
            columns.append(torch.cat([_neutral(kinds[-1], device), *parts]))
    if not group.alone:
        columns = _concat(kinds, columns, group, control)
    merged = []
    for entry, values, numbers in zip(entries, columns[::2], columns[1::2], strict=True):
        values = values[numbers.argsort(stable=True)]
        if entry.merge != "concat":
            values = _OVER_ROWS[entry.merge](torch.cat([_neutral(entry, device)[None], values]), 0)
        merged.append(values)
    return merged


def _neutral(entry: Entry, device: torch.device) -> Tensor:
    """What a rank without microbatches gives."""
    if entry.merge == "concat":
        return torch.zeros((0, *entry.shape), dtype=entry.dtype, device=device)
    low: float
    high: float
    if entry.dtype.is_floating_point:
        low, high = -math.inf, math.inf
    elif entry.dtype == torch.bool:
        low, high = False, True
    else:
        low, high = torch.iinfo(entry.dtype).min, torch.iinfo(entry.dtype).max
    value = {"sum": 0, "max": low, "min": high}[entry.merge]
    return torch.full(entry.shape, value, dtype=entry.dtype, device=device)


def _reduce(entries: Sequence[Entry], values: Sequence[Tensor], group: Group) -> list[Tensor]:
    """One all-reduce for sums, or for extremes, that are all floats or all not."""

    def flipped(entry: Entry, value: Tensor) -> Tensor:
        """Turns a minimum into a maximum, and back. Unlike `-`, `~` cannot overflow."""
        if entry.merge != "min":
            return value
        return -value if value.is_floating_point() else ~value

    flat = torch.cat([flipped(entry, x).reshape(-1) for entry, x in zip(entries, values, strict=True)])
    if entries[0].merge == "sum":
        group.all_reduce(flat)()
    elif flat.is_floating_point():
        # A backend's maximum may drop a NaN, so that travels as a flag.
        group.all_reduce(both := torch.stack([flat, flat.isnan().to(flat.dtype)]), "MAX")()
        flat = torch.where(both[1] > 0, math.nan, both[0])
    else:
        group.all_reduce(flat := flat.long(), "MAX")()
    parts = zip(entries, flat.split([value.numel() for value in values]), strict=True)
    return [flipped(entry, part.to(entry.dtype)).view(entry.shape) for entry, part in parts]


def _concat(
    entries: Sequence[Entry], values: Sequence[Tensor], group: Group, control: ControlGroup
) -> list[Tensor]:
    """The lengths travel on the host, and then all rows in one all-gather, as bytes."""
    lengths = control.gather([len(value) for value in values])  # by rank, and then by entry
    row_bytes = [math.prod(entry.shape) * entry.dtype.itemsize for entry in entries]
    sizes = [[rows * size for rows, size in zip(each, row_bytes, strict=True)] for each in lengths]
    table = values[0].new_zeros((group.size, max(map(sum, sizes))), dtype=torch.uint8)
    for value, place in zip(values, _places(table[group.rank], sizes[group.rank]), strict=True):
        place.copy_(value.new_empty(value.numel()).copy_(value.flatten()).view(torch.uint8))
    if table.numel():
        group.all_gather(table.view(-1))()
    by_rank = [_places(row, each) for row, each in zip(table, sizes, strict=True)]
    joined = []
    for index, entry in enumerate(entries):
        data = torch.cat([places[index] for places in by_rank])
        joined.append(data.view(entry.dtype).view(sum(each[index] for each in lengths), *entry.shape))
    return joined


def _places(row: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return row[: sum(sizes)].split(sizes)
