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
        self.mapped = map_units(store, self._groups)
        self._codes = {
            u: agenda.add(Task(partial(self._start, u), self._drop, u.nbytes, partial(self._prepare, u)))
            for u in self._groups
        }
        agenda.budget = max(agenda.budget, store.plan.budgets.prefetch_bytes)
        # Least recently used first. It depends on this rank's own uses alone, never on the agenda's list.
        self._resident: dict[Unit, Tensor] = {}
        self._loading: dict[Unit, _Arriving] = {}  # offloaded shards on their way to the device
        self._lent: set[Unit] = set()  # resident units of which the loss may hold views
        self._holding = self._closed = False

    def lazy(self, unit: Unit, segment: Segment) -> Lazy:
        meta = torch.empty(segment.leaf.shape, dtype=unit.policy.dtype, device="meta")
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
        self._closed, self.mapped = True, {}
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
        return self._pool.owns(self._resident[unit])

    def _evict(self, unit: Unit) -> None:
        flat = self._resident.pop(unit)
        if unit in self._lent:
            self._lent.remove(unit)
            self._pool.disown_if_viewed(flat)
        self._pool.give(flat)

    def _make_room(self, unit: Unit, needed: set[Hashable]) -> None:
        held = unit.nbytes + sum(other.nbytes for other in self._resident)
        for other in list(self._resident)[:-1]:  # the last one stays, as a layer may span two units
            if held > self._store.plan.budgets.resident_bytes and other not in needed:
                held -= other.nbytes
                self._evict(other)

    def _start(self, unit: Unit) -> _Arriving:
        if unit in self.mapped:
            return _Arriving(self.mapped[unit].flat, no_wait)
        group, shard = self._groups[unit], self._device_shard(unit)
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

    def _device_shard(self, unit: Unit) -> Tensor | None:
        slab = self._store.weights(unit)
        return slab.view(slab.span, self._store.device)

    def _load(self, unit: Unit) -> _Arriving:
        """Starts to bring this rank's offloaded shard to its place in a whole unit."""
        flat, slab = self._pool.take(unit.numel, unit.policy.dtype), self._store.weights(unit)
        return _Arriving(flat, slab.read(slab.span, cut(flat, range(unit.numel), slab.span)))

    def _prepare(self, unit: Unit) -> None:
        # A gather cannot start before the shard is loaded, so loading runs one unit further ahead.
        offloaded = self._store.plan.offloads and self._device_shard(unit) is None
        if offloaded and unit.shards > 1 and unit not in self._loading:
            self._loading[unit] = self._load(unit)

    def _drop(self, arriving: _Arriving) -> None:
        with self._agenda.deferring():
            arriving.wait()
        self._pool.give(arriving.flat)
