"""Gathers sharded units when lazy tensors need them, and frees them soon after."""

from collections.abc import Hashable
from functools import partial

import torch
from torch import Tensor

from fzero.comm.agenda import Agenda, Task
from fzero.comm.collectives import Wait
from fzero.executor.lazy import Lazy, Source
from fzero.executor.lent import expired_error
from fzero.executor.store import Store
from fzero.layout.units import Segment, Unit, cut

Ticket = tuple[Tensor, Wait]


class Gatherer:
    """Serves one state's lazy tensors for one call."""

    def __init__(self, store: Store, agenda: Agenda) -> None:
        self._store, self._agenda, self._pool = store, agenda, store.gather_pool
        self._codes = {
            unit: agenda.add(
                Task(partial(self._start, unit), self._drop, unit.nbytes, partial(self._prepare, unit))
            )
            for unit in store.plan.units
            if unit.lazy
        }
        ahead, self._room = store.plan.gather_budgets
        agenda.budget = max(agenda.budget, ahead)
        # Least recently used first. It depends on this rank's own uses alone, never on the agenda's list.
        self._resident: dict[Unit, Tensor] = {}
        self._loading: dict[Unit, Ticket] = {}
        self._holding = self._closed = False

    def lazy(self, unit: Unit, segment: Segment) -> Lazy:
        meta = torch.empty(segment.leaf.shape, dtype=unit.style.dtype, device="meta")
        return Lazy(
            Source(segment.leaf.path, unit, partial(self._fetch, unit, segment)), meta, self._store.device
        )

    def hold_all(self) -> None:
        """Gathers every unit, and keeps it until the call ends. All ranks do this together."""
        self._holding = True
        for unit, (flat, wait) in [(unit, self._start(unit)) for unit in self._codes]:
            wait()
            self._resident[unit] = flat

    def release(self) -> None:
        self._pool.give(*self._resident.values())
        self._resident.clear()
        while self._loading:
            self._drop(self._loading.popitem()[1])

    def close(self) -> None:
        self.release()
        self._closed = True
        del self._store, self._agenda  # a lazy tensor that escaped must not keep the state alive
        if self._holding or self._pool.lent_bytes:
            self._pool.clear()

    def _fetch(self, unit: Unit, segment: Segment, needed: set[Hashable]) -> Tensor:
        if self._closed:
            raise expired_error(segment.leaf.path)
        flat = self._resident.pop(unit, None)
        if flat is None:
            self._make_room(unit, needed)
            flat, wait = self._agenda.need(self._codes[unit])
            wait()
        self._resident[unit] = flat
        return segment.view(flat)

    def _make_room(self, unit: Unit, needed: set[Hashable]) -> None:
        held = unit.nbytes + sum(other.nbytes for other in self._resident)
        for other in list(self._resident)[:-1]:
            if held > self._room and other not in needed:
                held -= other.nbytes
                self._pool.give(self._resident.pop(other))

    def _start(self, unit: Unit) -> Ticket:
        group = self._store.site.shards(unit)
        shard = self._store.slab(unit, "weights").view(unit.span(unit.style.spec.params), self._store.device)
        if shard is not None and group.alone:
            return shard, lambda: None
        if shard is not None:
            flat = self._pool.take(unit.numel, unit.style.dtype)
            return flat, group.all_gather(flat, shard)
        flat, loaded = self._loading.pop(unit) if unit in self._loading else self._load(unit)
        if group.alone:
            return flat, loaded
        with self._agenda.deferring():
            loaded()
        return flat, group.all_gather(flat)

    def _load(self, unit: Unit) -> Ticket:
        """Starts to bring this rank's offloaded shard to its place in a whole unit."""
        flat, span = self._pool.take(unit.numel, unit.style.dtype), unit.span(unit.style.spec.params)
        return flat, self._store.slab(unit, "weights").read(span, cut(flat, range(unit.numel), span))

    def _prepare(self, unit: Unit) -> None:
        # A gather cannot start before the shard is loaded, so loading runs one unit further ahead.
        offloaded = self._store.plan.slabs[unit.index, "weights"].memory is not None
        if offloaded and unit.shards > 1 and unit not in self._loading:
            self._loading[unit] = self._load(unit)

    def _drop(self, ticket: Ticket) -> None:
        with self._agenda.deferring():
            ticket[1]()
        self._pool.give(ticket[0])
