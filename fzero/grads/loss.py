"""What a loss function returns, and its running sums over microbatches."""

import math
import numbers
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from fzero.comm.collectives import Group
from fzero.comm.control import ControlGroup
from fzero.errors import FzeroError
from fzero.grads.merges import Aux, Entry, Merges, in_order, read_entry
from fzero.layout.nodes import dotted, unmark
from fzero.state.store import Store
from fzero.storage.device import upload, widest_dtype


@dataclass(frozen=True, eq=False)
class Loss:
    """A sum and the number of its terms. A step minimises Σtotal / Σcount over microbatches and ranks.

    `aux` is a pytree of tensors or numbers; `metrics.aux` is its mean, weighted by `count`, except where
    `Aux` asks for something else. A count of 0 contributes nothing, even if the total is NaN.

    >>> def loss_fn(params, batch):
    ...     errors = params["w"] - batch[batch > 0]
    ...     return fz.Loss(errors.square().sum(), len(errors), aux={"mean_error": errors.mean()})
    >>> tx = fz.sgd(0.1)
    >>> state = fz.init(tx, {"w": torch.zeros(())})
    >>> state, metrics = fz.make_step(tx, loss_fn)(state, torch.tensor([0.0, 1.0, 3.0]))
    >>> float(metrics.loss), float(metrics.aux["mean_error"])
    (5.0, -2.0)
    """

    total: Any
    count: Any = 1
    aux: Any = None


def _one_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, numbers.Real)


def _show(value: object) -> str:
    shown = f"tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    return f"a {shown}"


def read_loss(result: Any, device: torch.device) -> Loss:
    """A loss whose total is a 0-d tensor. Its count is a float, unless reading it would wait for a device."""
    loss = result if isinstance(result, Loss) else Loss(result)
    if not _one_number(loss.total):
        raise FzeroError(
            f"the loss is {_show(loss.total)}, but must be one number; return its mean, "
            "or fz.Loss(total, count, aux=...)"
        )
    if not _one_number(loss.count):
        raise FzeroError(f"Loss: count is {_show(loss.count)}, but must be one number; sum it")
    count = loss.count.detach() if isinstance(loss.count, Tensor) else loss.count
    if isinstance(count, Tensor) and not count.is_cpu:
        count = _on(device, count).reshape(())
    elif not 0 <= (count := float(count)) < math.inf:
        raise FzeroError(f"Loss: count must be finite and at least 0, not {count}")
    total = loss.total.reshape(()) if isinstance(loss.total, Tensor) else _on(device, loss.total)
    return Loss(total, count, loss.aux)


def _on(device: torch.device, value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return upload(value.detach(), device, widest_dtype(device))
    return torch.full((), value, dtype=widest_dtype(device), device=device)


class _AuxForm(NamedTuple):
    treespec: optree.PyTreeSpec
    entries: list[Entry]

    @property
    def mean_shapes(self) -> list[tuple[int, ...]]:
        return [entry.shape for entry in self.entries if entry.merge == "mean"]

    def difference(self, other: "_AuxForm") -> str:
        if self.treespec != other.treespec:
            return f"{self.treespec} and {other.treespec}"
        ours, theirs = next((a, b) for a, b in zip(self.entries, other.entries, strict=True) if a != b)
        return f"{ours} and {theirs}, at {ours.path!r}"


class Totals(NamedTuple):
    vector: Tensor
    merged: list[Tensor]  # the leaves of aux that are not averaged
    riders: list[Tensor]


class LossSums:
    """This rank's Σtotal, Σcount and Σ(count · aux), as one vector on the device, and the rest of `aux`.

    A rank that `repeats` another's batch leaves means as they are, but would count twice in the rest.
    """

    TOTAL, COUNT, AUX = 0, 1, 2  # where each starts in the vector

    def __init__(self, device: torch.device, repeats: bool = False) -> None:
        self._device, self.repeats = device, repeats
        self._vector: Tensor | None = None
        self._form: _AuxForm | None = None
        self._merges = Merges(device)

    def add(self, loss: Loss, number: int = 0) -> None:
        """`number` is that of its microbatch in a reproducible step."""
        leaves, treespec = unmark(loss.aux, (Aux,), sort=True)  # microbatches may fill a dict in any order
        read = [self._read(dotted(key), value, mark) for key, value, mark in leaves]
        self._expect(_AuxForm(treespec, [entry for entry, _ in read]))
        total, count = _on(self._device, loss.total), _on(self._device, loss.count)
        weighted = (value * count for entry, value in read if entry.merge == "mean")
        terms = torch.cat([x.reshape(-1) for x in (total, count, *weighted)])
        self._add(number, torch.where(count > 0, terms, 0.0), [x for x in read if x[0].merge != "mean"])

    def _add(self, number: int, terms: Tensor, others: Sequence[tuple[Entry, Tensor]]) -> None:
        if not self.repeats:
            self._merges.add(others)
        self._vector = terms if self._vector is None else self._vector + terms

    def _read(self, path: str, value: Any, mark: Aux | None) -> tuple[Entry, Tensor]:
        if not (isinstance(value, Tensor) or _one_number(value)):
            where = f" at {path!r}" if path else ""
            raise FzeroError(
                f"Loss: aux holds {_show(value)}{where}, which cannot be merged; use tensors or numbers"
            )
        if mark and mark.merge != "mean":
            return read_entry(path, mark.merge, value, self._device)
        value = _on(self._device, value)
        return Entry(path, "mean", tuple(value.shape), value.dtype), value

    def _expect(self, form: _AuxForm | None) -> None:
        if self._form and form and self._form != form:
            both = self._form.difference(form)
            raise FzeroError(f"Loss: aux must have one structure in all microbatches and ranks, not {both}")
        self._form = self._form or form

    def agree_on_aux(self, control: ControlGroup) -> None:
        """All ranks call it when their digests differ. One that had no batch learns the form of aux here."""
        forms = control.exchange(self._form)
        with control.together():
            for form in forms:
                self._expect(form)

    @property
    def digest(self) -> int:
        return zlib.crc32(repr(self._form).encode())

    @property
    def vector(self) -> Tensor:
        size = self.AUX + (sum(map(math.prod, self._form.mean_shapes)) if self._form else 0)
        return _on(self._device, 0).repeat(size) if self._vector is None else self._vector

    @property
    def _unaveraged(self) -> list[Entry]:
        return [entry for entry in self._form.entries if entry.merge != "mean"] if self._form else []

    def over_ranks(self, group: Group, control: ControlGroup, riders: Sequence[Tensor] = ()) -> Totals:
        """All ranks call it. `riders` are summed too, in the same all-reduce."""
        vector, *summed = _sum_together(group, [self.vector, *riders])
        return Totals(vector, self._merges.over_ranks(self._unaveraged, group, control), summed)

    def results(self, totals: Totals, dtype: torch.dtype) -> tuple[Tensor, Any]:
        """The loss and aux. Means are zeros if nothing was counted."""
        sums, merged, _ = totals
        means = torch.where(sums[self.COUNT] > 0, sums / sums[self.COUNT], 0.0).to(dtype)
        if self._form is None:
            return means[self.TOTAL], None
        averaged = iter(means[self.AUX :].split([math.prod(shape) for shape in self._form.mean_shapes]))
        others, leaves = iter(merged), []
        for entry in self._form.entries:
            value = next(averaged).view(entry.shape) if entry.merge == "mean" else next(others)
            leaves.append(value.to(dtype) if value.is_floating_point() and entry.merge != "concat" else value)
        return means[self.TOTAL], self._form.treespec.unflatten(leaves)


class OrderedLossSums(LossSums):
    """Keeps the terms of each microbatch apart, and adds those of all ranks in the order of their numbers."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._by_number: dict[int, list[Tensor]] = {}

    def _add(self, number: int, terms: Tensor, others: Sequence[tuple[Entry, Tensor]]) -> None:
        self._by_number[number] = [terms, *(value for _, value in others)]

    def over_ranks(self, group: Group, control: ControlGroup, riders: Sequence[Tensor] = ()) -> Totals:
        entries = [Entry("", "sum", tuple(self.vector.shape), self.vector.dtype), *self._unaveraged]
        vector, *merged = in_order(entries, self._by_number, group, control, self._device)
        return Totals(vector, merged, _sum_together(group, riders) if riders else [])


def loss_sums(store: Store) -> LossSums:
    if store.plan.reproducible:
        return OrderedLossSums(store.device)
    return LossSums(store.device, repeats=store.plan.data_grid.block > 0)


def _sum_together(group: Group, tensors: Sequence[Tensor]) -> list[Tensor]:
    group.all_reduce(joined := torch.cat([x.view(-1) for x in tensors]))()
    parts = joined.split([x.numel() for x in tensors])
    return [part.view(x.shape) for part, x in zip(parts, tensors, strict=True)]
