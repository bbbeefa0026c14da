"""The memory behind a train state. A step changes it in place, and hands it on to the next state."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fzero.comm.collectives import Group
from fzero.comm.team import Team
from fzero.executor.entries import Entry
from fzero.executor.plan import Plan, SlabKey
from fzero.layout.spec import Sharded
from fzero.layout.units import Unit
from fzero.storage.pool import Pool
from fzero.storage.slab import Slab, create

# Slabs that a caller has written to, and how. States share frozen slabs, so this is no store's own affair.
spoiled: WeakKeyDictionary[Slab, str] = WeakKeyDictionary()


class Site:
    """A plan on its ranks: what all states that descend from one `init` share. Making one is collective."""

    def __init__(self, plan: Plan, team: Team, device: torch.device) -> None:
        self.plan, self.team, self.device = plan, team, device
        axes = dict.fromkeys([None, *(unit.style.spec.axis for unit in plan.units)])
        self._groups = {axis: team.split(plan.mesh, axis, device) for axis in axes}
        self.everyone = self._groups[None][0]
        self._nobody = Group()
        self.passes: dict[str, Any] = {}  # the agenda's memory of evaluations, on which no sum depends

    def shards(self, unit: Unit) -> Group:
        """The ranks among which the unit is divided."""
        return self._groups[unit.style.spec.axis][0] if isinstance(unit.home, Sharded) else self._nobody

    def replicas(self, unit: Unit) -> Group:
        """The ranks that hold the same part of it as this one."""
        return self._groups[unit.style.spec.axis][1] if isinstance(unit.home, Sharded) else self.everyone

    def primary(self, unit: Unit) -> bool:
        return self.replicas(unit).rank == 0


@dataclass(frozen=True)
class History:
    """What the host knows of a run."""

    seed: int = 0
    calls: int = 0  # steps tried; the seed of dropout follows it
    # The agenda's lists. The order of a sum can depend on them, so a checkpoint holds them.
    schedules: dict[str, Any] = field(default_factory=dict)


class Store:
    """Zeros, until they are written. After writing masters through `entries`, set `stale`."""

    def __init__(self, site: Site, history: History, shared: dict[SlabKey, Slab] | None = None) -> None:
        self.site, self.plan, self.team, self.device = site, site.plan, site.team, site.device
        self.history = history
        shared = shared or {}
        self.slabs = (
            create({k: spec for k, spec in self.plan.slabs.items() if k not in shared}, self.device) | shared
        )
        scaler = self.plan.precision.loss_scale
        initial = {
            "step": 0,
            "loss_scale": scaler.initial,
            "clean": 0,
            "grace": scaler.hysteresis,
            "streak": 0,
        }
        # These are replaced at each step, never written to.
        self.counters: dict[str, Tensor] = {
            name: torch.full(
                (), value, dtype=torch.float64 if name == "loss_scale" else torch.int64, device=self.device
            )
            for name, value in initial.items()
        }
        self.stale = False  # the weights have yet to follow the masters
        self.broken: str | None = None  # why the values can no longer be trusted
        self.gather_pool, self.grad_pool = Pool(self.device), Pool(self.device)
        self.cache: dict[Any, Any] = {}  # whatever is derived from the slabs and worth keeping

    @property
    def fault(self) -> str | None:
        return self.broken or next(
            (why for slab, why in spoiled.items() if slab in self.slabs.values()), None
        )

    def slab(self, unit: Unit, name: str) -> Slab:
        return self.slabs.get((unit.index, name)) or self.slabs[unit.index, "weights"]

    def has_master(self, unit: Unit) -> bool:
        return (unit.index, "master") in self.slabs

    def reading(self, call: str) -> AbstractContextManager[None]:
        """A block that uses the slabs. A disk can fail on one rank alone, and the others must hear of it."""
        return self.team.together(call) if self.plan.offloads else nullcontext()

    def blank(self) -> "Store":
        """A store of the same layout, to be filled through its entries."""
        store = Store(self.site, self.history)
        store.stale = True
        return store

    def copy(self, *, share_frozen: bool = True) -> "Store":
        frozen = [(unit.index, "weights") for unit in self.plan.units if unit.style.kind == "frozen"]
        shared: dict[SlabKey, Slab] = {key: self.slabs[key] for key in frozen if share_frozen}
        store = Store(self.site, self.history, shared)
        for key, slab in store.slabs.items():
            if key not in shared and key[1] != "grad":
                slab.copy_from(self.slabs[key], slab.span)
        store.counters, store.stale = dict(self.counters), self.stale
        store.cache["skips"] = list(self.cache.get("skips", ()))
        return store

    def note(self, **changes: Any) -> None:
        self.history = replace(self.history, **changes)

    def cast_weights(self, units: Iterable[Unit] | None = None) -> None:
        for unit in self.plan.trained if units is None else units:
            if self.has_master(unit):
                self.slab(unit, "weights").copy_from(self.slab(unit, "master"), unit.owned)

    def share_weights(self) -> None:
        """Completes replicated weights of which each rank has updated its own shard."""
        divided = [unit for unit in self.plan.trained if not unit.lazy]
        waits = [self.site.shards(u).all_gather(self.slab(u, "weights").get(range(u.numel))) for u in divided]
        for wait in waits:
            wait()

    @cached_property
    def entries(self) -> dict[tuple[str, str], Entry]:
        """Every logical tensor by path and slot, in the same order on all ranks."""
        return {(entry.path, entry.slot): entry for entry in self._entries()}

    def _entries(self) -> Iterator[Entry]:
        for path, (unit, segment) in self.plan.places.items():
            leaf, part = segment.leaf, segment.within(unit.owned)
            start, stop = part.start - segment.start, part.stop - segment.start
            held = (start, stop, self.site.primary(unit), len(unit.owned) < unit.numel)
            for slot in ("param", *dict(unit.style.slots)):
                slab = self.slab(unit, "master" if slot == "param" else slot)
                kind = leaf.kind if slot == "param" else "optimizer"
                what = (path, slot, kind, leaf.shape, slab.dtype)
                yield Entry(*what, *held, leaf.aliases, leaf.persistent, slab, segment.start)
        for f in (f for jobs in self.plan.jobs.values() for job in jobs for f in job.fields):
            primary = self.team.rank == 0 if f.divided is None else self.site.primary(f.divided)
            held = (f.span.start, f.span.stop, primary, f.divided is not None)
            slab = self.slabs[f.path, f.slot]
            yield Entry(f.path, f.slot, "optimizer", f.shape, f.dtype, *held, (), True, slab, 0)
