"""Sums gradients in the order of their microbatches' numbers, for `fz.reproducible()`.

Each unit is cut into a part for every rank of the job. In each round all ranks send that rank their parts,
and it adds them to its sum one by one, in the order of ranks. A missing gradient is -0, which changes no sum.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fzero.comm.agenda import Agenda, Task
from fzero.errors import FzeroError
from fzero.grads.buckets import Buckets
from fzero.grads.reduce import IN_FLIGHT, Reducer, reals
from fzero.layout.units import Unit
from fzero.params.state_view import StateView
from fzero.storage.slab import no_wait


class OrderedBuckets(Buckets):
    """A bucket goes out only once in a microbatch, when no rank will add to its own."""

    def __init__(self, view: StateView, agenda: Agenda, codes: Mapping[Unit, int]) -> None:
        super().__init__(view, agenda, codes)
        (self._code,) = set(codes.values())
        self.begin()

    def begin(self) -> None:
        self._taken: set[tuple[Unit, int]] = set()
        self._full: set[Unit] = set()
        self._ended = False

    def has(self, unit: Unit) -> bool:
        return unit in self._open

    def is_ready(self, unit: Unit) -> bool:
        return self._ended or unit in self._full

    def flush(self) -> None:
        self._ended = True
        self._arrived.clear()
        self._agenda.need(self._code)

    def _send(self, unit: Unit) -> None:
        self._full.add(unit)
        # Ranks wait for each other when they ask, so they ask for several at a time.
        if len(self._full) % IN_FLIGHT == 0:
            self._agenda.need(self._code)

    def _take(self, unit: Unit, index: int, leaf: Tensor) -> None:
        if (unit, index) in self._taken:
            raise FzeroError(
                f"{unit.segments[index].leaf.path!r} gets its gradient in several backward passes, whose "
                "order fz.reproducible() cannot keep across ranks; checkpoint with use_reentrant=False"
            )
        self._taken.add((unit, index))
        super()._take(unit, index, leaf)

    def _make_room(self, unit: Unit) -> None:
        """No bucket can go out early."""

    def _blank(self, flat: Tensor) -> None:
        reals(flat).fill_(-0.0)


class OrderedReducer(Reducer):
    """One task serves all units: ranks say on the host which are ready, and sum those that are on all."""

    buckets: OrderedBuckets

    def _make_buckets(self, view: StateView, agenda: Agenda) -> Buckets:
        code = agenda.add(Task(self._start_ready))
        return OrderedBuckets(view, agenda, dict.fromkeys(self._plan.trained, code))

    def begin_round(self, last: bool) -> None:
        self.buckets.begin()

    def _complete(self, unit: Unit) -> None:
        if unit not in self.buckets.sent:
            reals(total := self._total(unit)).fill_(-0.0)
            self._launch(unit, no_wait, total, total, (), add=False)
        elif not (replicas := self._store.topology.replicas(unit)).alone:
            total = self._total(unit)
            self._launch(unit, replicas.all_gather(reals(total)), total, total, (), add=False)

    def _start_ready(self) -> None:
        units, buckets = self._plan.trained[::-1], self.buckets
        own = np.packbits([[buckets.is_ready(unit), buckets.has(unit)] for unit in units])
        words = self._store.topology.control.gather(np.pad(own, (0, -len(own) % 8)).view(np.int64).tolist())
        flags = np.unpackbits(np.array(words, np.int64).view(np.uint8), axis=1, count=2 * len(units))
        for index in np.flatnonzero(flags[:, 0::2].all(0) & flags[:, 1::2].any(0)):
            self._start(units[index])

    def _start(self, unit: Unit) -> None:
        topology, grid, buckets = self._store.topology, self._plan.grid(unit), self.buckets
        while any(each.unit is unit for each in self._in_flight):
            self._land(1)
        flat, total, world = self._in_rank_order(unit, buckets.pop(unit)), self._total(unit), topology.world
        own = total.view(grid.replicas, -1)[int((grid.ranks[0, :, grid.shard] < self._plan.rank).sum())]
        scratch = self._pool.take(size, flat.dtype) if (size := world.fold_scratch_size(flat)) else flat[:0]
        wait = world.fold(reals(flat), reals(own), reals(scratch), add=unit in buckets.sent)
        buckets.sent.add(unit)
        self._launch(unit, wait, total, total, (flat, scratch), add=False)
        if world.alone or not self._plan.sharding.overlap:
            self._land(len(self._in_flight))

    def _in_rank_order(self, unit: Unit, flat: Tensor) -> Tensor:
        """A shard's parts go to its replicas, which need not be neighbours."""
        ranks = np.sort(self._plan.grid(unit).ranks[0], axis=0).T.ravel()
        if (np.diff(ranks) > 0).all():
            return flat
        parts = flat.view(len(ranks), -1).unbind()
        ordered = torch.cat(
            [parts[at] for at in np.argsort(ranks)], out=self._pool.take(len(flat), flat.dtype)
        )
        self._pool.give(flat)
        return ordered

    def _total(self, unit: Unit) -> Tensor:
        """The unit's sum so far, on the device."""
        if not self._plan.reductions[unit].offloaded:
            return self._on_device.read(unit)
        if unit in self.buckets.sent:
            return self._offloader.read(unit)
        return self._pool.take(len(unit.owned), unit.policy.grad_dtype)
