"""Adds reduced gradients to slabs that lie off the device, without making backward wait for them."""

from collections import deque

from torch import Tensor

import fzero_kernels as kernels
from fzero.comm.agenda import Agenda
from fzero.executor.store import Store
from fzero.executor.sweep import leaf_numbers
from fzero.layout.units import Unit, cut
from fzero.storage.slab import Wait

_WRITES = 2  # that may be under way at once


class Spill:
    """Enters the squares of all that it writes in `squares`, which saves reading it back for the norm."""

    def __init__(self, store: Store, agenda: Agenda, squares: Tensor) -> None:
        self._store, self._agenda, self._pool, self._squares = store, agenda, store.grad_pool, squares
        self._writing: deque[tuple[Wait, Tensor]] = deque()
        # Oldest first, which is the order in which the next microbatch will add to them.
        self._written: dict[Unit, None] = {}
        self._ahead: tuple[Unit, Tensor, Wait] | None = None
        # Indexing with a list would wait for the device. Made during backward, these small lasting tensors
        # would each split the memory of a freed gradient, and the heap would grow with the model.
        if store.plan.offloads and "numbers" not in store.cache:
            paths = {u: [s.leaf.path for s, _ in u.pieces(u.owned)] for u in store.plan.trained}
            store.cache["numbers"] = {u: leaf_numbers(store, each, store.device) for u, each in paths.items()}

    def land(self, unit: Unit, total: Tensor, buffer: Tensor, add: bool) -> None:
        """Stores or adds `total`, and gives back the borrowed `buffer` that it lies in."""
        if not add and total.dtype == unit.style.grad_dtype:
            return self._write(unit, total, buffer)
        self._written.pop(unit, None)
        staged = self.read(unit) if add else self._pool.take(len(total), unit.style.grad_dtype)
        if add and self._written:
            following = next(iter(self._written))
            del self._written[following]
            self._ahead = self._start_read(following)
        kernels.scale_into_(staged, total, 1.0, add=add)
        self._pool.give(buffer)
        self._write(unit, staged, staged)

    def read(self, unit: Unit) -> Tensor:
        """The unit's sum so far, in a borrowed buffer."""
        if self._ahead is None or self._ahead[0] is not unit:
            self._forget()
            self._ahead = self._start_read(unit)
        (_, staged, loaded), self._ahead = self._ahead, None
        self._await(loaded)
        return staged

    def wait(self) -> None:
        self._forget()
        self._retire(keep=0)

    def _start_read(self, unit: Unit) -> tuple[Unit, Tensor, Wait]:
        staged = self._pool.take(len(unit.owned), unit.style.grad_dtype)
        return unit, staged, self._store.slab(unit, "grad").read(unit.owned, staged)

    def _forget(self) -> None:
        if self._ahead is not None:
            (_, staged, loaded), self._ahead = self._ahead, None
            self._await(loaded)
            self._pool.give(staged)

    def _write(self, unit: Unit, total: Tensor, buffer: Tensor) -> None:
        store, pieces = self._store, list(unit.pieces(unit.owned))
        if pieces and store.site.primary(unit):
            sums = kernels.sum_squares([cut(total, unit.owned, part) for _, part in pieces])
            self._squares.index_copy_(0, store.cache["numbers"][unit], sums)
        self._written[unit] = None
        self._writing.append((store.slab(unit, "grad").write(unit.owned, total), buffer))
        self._retire(keep=_WRITES)

    def _retire(self, keep: int) -> None:
        while len(self._writing) > keep:
            written, buffer = self._writing.popleft()
            self._await(written)
            self._pool.give(buffer)

    def _await(self, transfer: Wait) -> None:
        with self._agenda.deferring():
            transfer()
