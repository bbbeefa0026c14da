"""Gathers sharded units when lazy tensors need them, and frees them soon after."""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fzero.comm.agenda import Agenda, Task
from fzero.layout.units import Segment, Unit, cut
from fzero.params.lazy import Lazy, Source
from fzero.params.mapped import map_units
from fzero.params.views import expired_error
from fzero.state.store import Store
from fzero.storage.slab import Wait, no_wait


class _Arriving(NamedTuple):
    flat: Tensor  # a whole unit, whose values are there once `wait` has returned
    wait: Wait


class Gatherer:
    """Serves one state's lazy tensors for one call. Each sharded unit is a task on the agenda."""

    def __init__(self, store: Store, agenda: Agenda) -> None:
        self._store, self._agenda, self._pool = store, agenda, store.gather_pool
        self._groups = {unit: store.topology.shards(unit) for unit in store.plan.units if unit.lazy}
        # This rank's shard of each unit, or None if it is offloaded.
        self._shards = {unit: store.weights(unit).view(unit.owned, store.device) for unit in self._groups}
        self.mapped = map_units(store, self._groups, self._shards)
        self._codes = {unit: agenda.add(self._task(unit)) for unit in self._groups}
        agenda.budget = max(agenda.budget, store.plan.budgets.prefetch_bytes)
        # Least recently used first. It depends on this rank's own uses alone, never on the agenda's list.
        self._resident: dict[Unit, Tensor] = {}
        self._loading: dict[Unit, _Arriving] = {}  # offloaded shards on their way to the device
        self._lent: set[Unit] = set()  # resident units of which the loss may hold views
        self._holding = self._closed = False

    def lazy(self, unit: Unit, segment: Segment) -> Lazy:
        meta = torch.empty(segment.block.shape, dtype=unit.policy.dtype, device="meta")
        fetch = partial(self._fetch, unit, segment)
        source = Source(segment.leaf.path, unit, fetch, segment.start, partial(self._lend, unit))
        return Lazy(source, meta, self._store.device)

    def hold_all(self) -> None:
        """Gathers every unit, and keeps it until the call ends. All ranks do this together."""
        self._holding = True
        for unit, (flat, wait) in [(unit, self._start(unit)) for unit in self._codes]:
            wait()
            self._resident[unit] = flat

    def release(self) -> None:
        for unit in list(self._resident):
            self._evict(unit)
        while self._loading:
            self._drop(self._loading.popitem()[1])

    def close(self) -> None:
        self.release()
        self._closed, self.mapped, self._shards = True, {}, {}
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
        return flat

    def _lend(self, unit: Unit) -> bool:
        """The state's own memory is never lent: a stray write would last, and an update would show."""
        self._lent.add(unit)
        is_own_slab = self._groups[unit].alone and self._shards[unit] is not None
        return not (is_own_slab or unit in self.mapped)

    def _evict(self, unit: Unit) -> None:
        flat = self._resident.pop(unit)
        if unit in self._lent:
            self._lent.remove(unit)
            self._pool.disown_if_viewed(flat)
        self._pool.give(flat)

    def _make_room(self, unit: Unit, needed: set[Hashable]) -> None:
        held = sum([other.nbytes for other in (unit, *self._resident)])
        for other in list(self._resident)[:-1]:  # the last one stays, as a layer may span two units
            if held > self._store.plan.budgets.resident_bytes and other not in needed:
                held -= other.nbytes
                self._evict(other)

    def _task(self, unit: Unit) -> Task:
        # A gather cannot start before the shard is loaded, so loading runs one unit further ahead.
        loads_ahead = self._shards[unit] is None and unit.shards > 1
        prepare = partial(self._load_ahead, unit) if loads_ahead else None
        return Task(partial(self._start, unit), self._drop, unit.nbytes, prepare)

    def _start(self, unit: Unit) -> _Arriving:
        if unit in self.mapped:
            return _Arriving(self.mapped[unit].flat, no_wait)
        group, shard = self._groups[unit], self._shards[unit]
        if shard is not None and group.alone:
            return _Arriving(shard, no_wait)
        if shard is not None:
            flat = self._pool.take(unit.numel, unit.policy.dtype)
            return _Arriving(flat, group.all_gather(flat, shard))
        loading = self._loading.pop(unit, None) or self._load(unit)
        if group.alone:
            return loading
        with self._agenda.deferring():
            loading.wait()
        return _Arriving(loading.flat, group.all_gather(loading.flat))

    def _load(self, unit: Unit) -> _Arriving:
        """Starts to bring this rank's offloaded shard to its place in a whole unit."""
        flat, slab = self._pool.take(unit.numel, unit.policy.dtype), self._store.weights(unit)
        return _Arriving(flat, slab.read(slab.span, cut(flat, range(unit.numel), slab.span)))

    def _load_ahead(self, unit: Unit) -> None:
        if unit not in self._loading:
            self._loading[unit] = self._load(unit)

    def _drop(self, arriving: _Arriving) -> None:
        with self._agenda.deferring():
            arriving.wait()
        self._pool.give(arriving.flat)
