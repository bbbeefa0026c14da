"""Where summed gradients go: into a slab on the device, or off it. Both have `read`, `store` and `clear`."""

from collections import OrderedDict, deque
from typing import NamedTuple

from torch import Tensor

import fzero_kernels as kernels
from fzero._torch import shares_memory
from fzero.comm.agenda import Agenda
from fzero.grads.norms import SumOfSquares, shares_of
from fzero.layout.units import Unit
from fzero.state.store import Store
from fzero.storage.slab import Wait

_WRITES = 2  # how many writes off the device may be under way at once


class DeviceSink:
    """Adds sums to slabs that lie on the device."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def read(self, unit: Unit) -> Tensor:
        """This rank's part of the unit's sum so far."""
        return self._store.grad(unit).get(unit.owned)

    def store(self, unit: Unit, total: Tensor, buffer: Tensor, add: bool) -> None:
        """Stores or adds `total`, and gives `buffer` back to the pool."""
        if not shares_memory(total, slab := self.read(unit)):
            kernels.scale_into_(slab, total, 1.0, add=add)
        self._store.grad_pool.give(buffer)

    def clear(self, unit: Unit) -> None:
        self.read(unit).zero_()

    def measure(self, squares: Tensor) -> Tensor:
        """Enters the squares of all gradients on the device, in one pass."""
        return self._store.derived(_on_device).into(squares)


def _on_device(store: Store) -> SumOfSquares:
    units = [unit for unit, how in store.plan.reductions.items() if not how.offloaded]
    shares = (shares_of(unit, store.grad(unit).get(unit.owned)) for unit in units)
    return SumOfSquares(store.topology, {path: share for each in shares for path, share in each.items()})


class _Transfer(NamedTuple):
    buffer: Tensor  # borrowed from the pool
    wait: Wait


class GradOffloader:
    """Adds sums to slabs that lie off the device, without making backward wait for the transfers.

    It enters the squares of all that it writes in `squares`, which saves reading it back for the norm.
    """

    def __init__(self, store: Store, agenda: Agenda, squares: Tensor) -> None:
        self._store, self._agenda, self._pool, self._squares = store, agenda, store.grad_pool, squares
        self._writing: deque[_Transfer] = deque()
        # Oldest first, which is the order in which the next microbatch will add to them.
        self._written: OrderedDict[Unit, None] = OrderedDict()
        self._read_ahead: dict[Unit, _Transfer] = {}  # at most one
        # Fills the cache of index tensors now. Made during backward, each would pin the memory of a freed
        # gradient, and the heap would grow with the model.
        for unit, how in store.plan.reductions.items():
            if how.offloaded:
                store.topology.leaf_indices((s.leaf.path for s, _ in unit.pieces(unit.owned)), store.device)

    def read(self, unit: Unit) -> Tensor:
        self._drop_read_ahead(but=unit)
        return self._await(self._read_ahead.pop(unit) if unit in self._read_ahead else self._start_read(unit))

    def store(self, unit: Unit, total: Tensor, buffer: Tensor, add: bool) -> None:
        if add or total.dtype != unit.policy.grad_dtype:
            self._written.pop(unit, None)
            staged = self.read(unit) if add else self._take(unit)
            if add and self._written:
                following, _ = self._written.popitem(last=False)
                self._read_ahead[following] = self._start_read(following)
            kernels.scale_into_(staged, total, 1.0, add=add)
            self._pool.give(buffer)
            total = buffer = staged
        SumOfSquares(self._store.topology, shares_of(unit, total)).into(self._squares)
        self._written[unit] = None
        self._writing.append(_Transfer(buffer, self._store.grad(unit).write(unit.owned, total)))
        self._retire(keep=_WRITES)

    def clear(self, unit: Unit) -> None:
        zeros = self._take(unit).zero_()
        self.store(unit, zeros, zeros, add=False)

    def wait(self) -> None:
        self._drop_read_ahead()
        self._retire(keep=0)

    def _take(self, unit: Unit) -> Tensor:
        return self._pool.take(len(unit.owned), unit.policy.grad_dtype)

    def _start_read(self, unit: Unit) -> _Transfer:
        staged = self._take(unit)
        return _Transfer(staged, self._store.grad(unit).read(unit.owned, staged))

    def _drop_read_ahead(self, but: Unit | None = None) -> None:
        for unit in self._read_ahead.keys() - {but}:
            self._pool.give(self._await(self._read_ahead.pop(unit)))

    def _retire(self, keep: int) -> None:
        while len(self._writing) > keep:
            self._pool.give(self._await(self._writing.popleft()))

    def _await(self, transfer: _Transfer) -> Tensor:
        with self._agenda.deferring():
            transfer.wait()
        return transfer.buffer
