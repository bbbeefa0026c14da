"""Sums buckets over the ranks, as each unit's `Reduction` says, and passes the sums to a sink."""

from collections import deque
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fzero.comm.agenda import Agenda, Task
from fzero.grads.buckets import Buckets
from fzero.grads.norms import no_squares
from fzero.grads.sinks import DeviceSink, GradOffloader
from fzero.layout.spec import Sharded
from fzero.layout.units import Unit, cut
from fzero.params.state_view import StateView
from fzero.state.store import Store
from fzero.storage.slab import Wait

IN_FLIGHT = 2  # reductions that may hold borrowed memory. With fewer, ranks stall on each other


class _InFlight(NamedTuple):
    unit: Unit
    wait: Wait
    total: Tensor  # this rank's part of the sum, once `wait` has returned
    buffer: Tensor  # the memory behind `total`, which the sink gives back to the pool
    spent: tuple[Tensor, ...]  # what goes back as soon as `wait` has returned, such as scratch
    add: bool  # the slab already holds an earlier sum
    goes_on: bool  # the slab is then summed across replicas, during backward
    urgent: bool  # it holds borrowed memory, or holds up that sum


def reals(flat: Tensor) -> Tensor:
    """The backends' reduce-scatter takes no complex numbers."""
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def _hybrid_units(store: Store) -> set[Unit]:
    """Those whose shards have replicas, across which a second sum must follow."""
    sharded = (unit for unit in store.plan.trained if isinstance(unit.master_placement, Sharded))
    return {unit for unit in sharded if not store.topology.replicas(unit).alone}


class Reducer:
    """Fills one state's grad slabs, for one step. Each unit's reduction is a task on the agenda."""

    def __init__(self, view: StateView, agenda: Agenda) -> None:
        self._store, self._plan, self._pool = view.store, view.store.plan, view.store.grad_pool
        self._squares = no_squares(view.store.topology)
        self._on_device = DeviceSink(view.store)
        self._offloader = GradOffloader(view.store, agenda, self._squares)
        self._in_flight: deque[_InFlight] = deque()
        self._last_round = False  # unlike the last microbatch, it begins at the same task on all ranks
        self._across_replicas: dict[Unit, Wait] = {}  # sums in slabs on the device that have been started
        self._hybrid = view.store.derived(_hybrid_units)
        self.buckets = self._make_buckets(view, agenda)

    def _make_buckets(self, view: StateView, agenda: Agenda) -> Buckets:
        codes = {unit: agenda.add(Task(partial(self._start, unit))) for unit in self._plan.trained}
        return Buckets(view, agenda, codes)

    def begin_round(self, last: bool) -> None:
        self._last_round = last

    def finish(self) -> Tensor:
        """Leaves the sum over all ranks in the slabs, and returns this rank's squares. All ranks call it."""
        self._wait()
        self._last_round = False
        for unit in self._plan.trained:
            self._complete(unit)
        self._wait()
        for wait in self._across_replicas.values():
            wait()
        return self._on_device.measure(self._squares)

    def close(self) -> None:
        self.buckets.close()
        self._offloader.wait()
        if self._pool.lent_bytes:  # the step failed, and its channel waits for what is still in flight
            self._pool.clear()

    def _complete(self, unit: Unit) -> None:
        if unit not in self.buckets.sent:
            self._sink(unit).clear(unit)
        elif unit in self._hybrid and unit not in self._across_replicas:
            total, replicas = self._sink(unit).read(unit), self._store.topology.replicas(unit)
            self._launch(unit, replicas.all_reduce(total), total, total, (), add=False)

    def _sink(self, unit: Unit) -> DeviceSink | GradOffloader:
        return self._offloader if self._plan.reductions[unit].offloaded else self._on_device

    def _start(self, unit: Unit) -> None:
        how, add = self._plan.reductions[unit], unit in self.buckets.sent
        group, flat = self._store.topology.reducers(unit), self.buckets.pop(unit)
        if flat.dtype != how.dtype:
            flat = self._pool.take(unit.numel, how.dtype).copy_(flat)
        total, scratch = cut(flat, range(unit.numel), unit.owned), flat[:0]
        if how.collective == "reduce_scatter":
            # The first sum can go straight to a slab on the device, unless that slab is the bucket itself.
            direct = not (add or how.in_place or how.offloaded) and how.dtype == unit.policy.grad_dtype
            total = self._on_device.read(unit) if direct else total
            if size := group.scratch_size(flat, in_place=not direct):
                scratch = self._pool.take(size, how.dtype)
            wait = group.reduce_scatter(reals(flat), reals(total) if direct else None, reals(scratch))
        elif how.collective == "all_reduce_rows":
            wait = group.all_reduce_rows(unit.segments[0].view(flat).flatten(1))
        else:
            wait = group.all_reduce(flat)
        self.buckets.sent.add(unit)
        self._launch(unit, wait, total, flat, (scratch,), add)
        if group.alone or not self._plan.sharding.overlap:
            self._land(len(self._in_flight))

    def _launch(
        self, unit: Unit, wait: Wait, total: Tensor, buffer: Tensor, spent: tuple[Tensor, ...], add: bool
    ) -> None:
        goes_on = self._last_round and unit in self._hybrid and not self._plan.reductions[unit].offloaded
        urgent = goes_on or any(map(self._pool.owns, (buffer, *spent)))
        self._in_flight.append(_InFlight(unit, wait, total, buffer, spent, add, goes_on, urgent))
        while sum([each.urgent for each in self._in_flight]) > IN_FLIGHT:
            self._land(1)

    def _land(self, count: int) -> None:
        """Waits for the oldest reductions, and stores their sums."""
        for _ in range(count):
            reduction = self._in_flight.popleft()
            reduction.wait()
            self._pool.give(*reduction.spent)
            self._store_sum(reduction)

    def _store_sum(self, reduction: _InFlight) -> None:
        unit, topology = reduction.unit, self._store.topology
        if unit in self._across_replicas:  # a late gradient, for a slab that already sums all replicas
            self._across_replicas[unit]()
            topology.replicas(unit).all_reduce(reduction.total)()
        self._sink(unit).store(unit, reduction.total, reduction.buffer, reduction.add)
        if reduction.goes_on and unit not in self._across_replicas:
            self._across_replicas[unit] = topology.replicas(unit).all_reduce(self._on_device.read(unit))

    def _wait(self) -> None:
        self._land(len(self._in_flight))
        self._offloader.wait()
