"""The memory behind a train state. A step changes it in place, and hands it on to the next state."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from fzero.comm.agenda import Rounds
from fzero.layout.units import Unit
from fzero.lowering.plan import SlabKey
from fzero.lowering.rules import BoundRule
from fzero.state.tensors import LogicalTensor, logical_tensors
from fzero.state.topology import Topology
from fzero.storage.device import widest_dtype
from fzero.storage.encoded import EncodedSlab
from fzero.storage.pool import Pool
from fzero.storage.slab import Slab, create

T = TypeVar("T")


class Counters(NamedTuple):
    """0-d tensors on the device. A step replaces them, and never writes to them."""

    step: Tensor  # updates applied
    loss_scale: Tensor
    clean: Tensor  # steps since the scale last changed or overflowed
    grace: Tensor  # overflows left until the scale halves
    streak: Tensor  # skips in a row that a lower scale could not cure


class SkipReport(NamedTuple):
    """One step's verdict on the skip limit, on its way from the device to the host."""

    values: Tensor  # how far the streak is past the limit, the first leaf that is not finite, and how many
    arrived: torch.Event | None
    paths: list[Iterable[str]]  # the trained leaves of each state in that step


@dataclass(frozen=True)
class History:
    """What the host knows of a run."""

    seed: int = 0
    calls: int = 0  # steps tried; the seed of dropout follows it
    rounds: Rounds = field(default_factory=dict)  # they fix the order of sums, so checkpoints hold them
    hyperparams: Mapping[str, float] = field(default_factory=dict)  # those that the caller has set
    # By path and slot: the step at which a rule's state was made, unless that is 0.
    births: Mapping[tuple[str, str], int] = field(default_factory=dict)


class Store:
    """The slabs and counters of one state: zeros, until they are written.

    The two pools and whatever `derived` keeps are its workspace. They hold no state; a copy starts afresh.
    """

    def __init__(self, topology: Topology, history: History, shared: Mapping[SlabKey, Slab] = {}) -> None:
        self.topology, self.plan, self.device = topology, topology.plan, topology.device
        self.history = history
        own = {key: spec for key, spec in self.plan.slabs.items() if key not in shared}
        self.slabs = {**create(own, self.device, topology.arena), **shared}
        scaler, zero = self.plan.precision.loss_scale, torch.zeros((), dtype=torch.int64, device=self.device)
        scale = zero.new_full((), scaler.initial, dtype=widest_dtype(self.device))
        self.counters = Counters(zero, scale, clean=zero, grace=zero + scaler.hysteresis, streak=zero)
        self.skip_reports: list[SkipReport] = []  # those not yet read, oldest first
        self.stale = False  # set it after writing masters: the weights have yet to follow them
        self.broken: str | None = None  # why the values can no longer be trusted
        self.gather_pool, self.grad_pool = (Pool(self.device, topology.arena) for _ in range(2))
        self._derived: dict[object, object] = {}

    def weights(self, unit: Unit) -> Slab:
        return self.slabs[SlabKey(unit.index, "weights")]

    def master(self, unit: Unit) -> Slab:
        return self.slot(unit, "param")

    def slot(self, unit: Unit, slot: str) -> Slab:
        """The masters for "param", or else some optimizer state."""
        slab = self.slabs[
            self.plan.master_key(unit) if slot == "param" else SlabKey(unit.index, "slot", slot)
        ]
        if slot in unit.policy.encoded:
            return EncodedSlab(slab, self.slabs[SlabKey(unit.index, "extras", slot)])
        return slab

    def grad(self, unit: Unit) -> Slab:
        return self.slabs[SlabKey(unit.index, "grad")]

    @cached_property
    def tensors(self) -> dict[tuple[str, str], LogicalTensor]:
        """By path and slot."""
        return {
            (tensor.path, tensor.slot): tensor
            for tensor in logical_tensors(self.topology, self.slabs, self.slot)
        }

    @property
    def fault(self) -> str | None:
        return self.broken or next((slab.damage for slab in self.slabs.values() if slab.damage), None)

    @property
    def hyperparams(self) -> dict[str, float]:
        return {**self.plan.hyperparams, **self.history.hyperparams}

    def birth(self, bound: BoundRule, path: str) -> int:
        """The step from which the rule counts its updates of this leaf."""
        if not (births := self.history.births):
            return 0
        return min(
            (births.get((f.path, f.slot), 0) for f in self.plan.rule_forms[bound][path].fields), default=0
        )

    def set_births(self, births: Mapping[tuple[str, str], int]) -> None:
        self.history = replace(self.history, births={key: step for key, step in births.items() if step})
        self._derived.clear()  # kernel calls are grouped by birth

    def derived(self, build: Callable[["Store"], T]) -> T:
        """`build(self)`, made once. It must not refer to the store: a cycle would keep the memory alive."""
        if build not in self._derived:
            self._derived[build] = build(self)
        return cast(T, self._derived[build])

    def set_counters(self, values: Mapping[str, Tensor | float]) -> None:
        for name, value in values.items():
            new = torch.as_tensor(value, dtype=getattr(self.counters, name).dtype).to(self.device, copy=True)
            self.counters = self.counters._replace(**{name: new})

    def disk_errors(self) -> AbstractContextManager[None]:
        """A block that uses the slabs. A disk can fail on one rank alone, and the others must hear of it."""
        return self.topology.control.together() if self.plan.offloads else nullcontext()

    def copy(self, *, share_frozen: bool = True) -> "Store":
        frozen = [SlabKey(unit.index, "weights") for unit in self.plan.units if unit.policy.kind == "frozen"]
        shared = {key: self.slabs[key] for key in frozen if share_frozen}
        store = Store(self.topology, self.history, shared)
        for key, slab in store.slabs.items():
            if key not in shared and key.kind != "grad":
                slab.copy_from(self.slabs[key], slab.span)
        store.counters, store.skip_reports, store.stale = self.counters, list(self.skip_reports), self.stale
        return store

    def cast_weights(self, units: Iterable[Unit]) -> None:
        """Makes this rank's shard of the weights follow the masters."""
        for unit in filter(self.plan.has_master, units):
            self.weights(unit).copy_from(self.master(unit), unit.owned)

    def gather_weights(self) -> None:
        """Completes replicated weights of which each rank has updated its own shard."""
        wholes = {unit: self.weights(unit).get(range(unit.numel)) for unit in self.plan.regathered}
        if self.gathered_late:
            for unit, whole in wholes.items():
                self.weights(unit).arrival = self.topology.shards(unit).all_gather_late(whole)
        else:
            for wait in [self.topology.shards(unit).all_gather(whole) for unit, whole in wholes.items()]:
                wait()

    @property
    def gathered_late(self) -> tuple[Unit, ...]:
        """The units whose gather may run on into the next call. CPUs have nothing to overlap it with."""
        return self.plan.regathered if self.plan.sharding.overlap and self.plan.device_type != "cpu" else ()

    def settle(self) -> None:
        """Makes all slabs safe to use through views that were kept."""
        slabs = self.slabs.values() if self.plan.offloads else map(self.weights, self.gathered_late)
        for slab in slabs:
            slab.settle()
