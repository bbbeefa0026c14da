"""A plan on its ranks: the named groups in which collectives run."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fzero.comm.agenda import Rounds
from fzero.comm.collectives import Group
from fzero.comm.control import ControlGroup
from fzero.layout.spec import Sharded
from fzero.layout.units import Unit
from fzero.lowering.plan import Plan
from fzero.storage.device import HOST, upload


class _Axis(NamedTuple):
    shards: Group
    replicas: Group
    reducers: Group  # the ranks of `shards` again


class Topology:
    """What all states that descend from one `init` share. All ranks make it together."""

    def __init__(self, plan: Plan, control: ControlGroup, device: torch.device) -> None:
        self.plan, self.device, self.alone = plan, device, control.alone
        self.eval_rounds: Rounds = {}  # no sum depends on these, so checkpoints leave them out
        self.visible_first_use: dict[Unit, bool] = {}  # what `Arrivals` has found out in earlier steps
        # On an accelerator, backward's gathers would otherwise queue behind its reductions.
        overlaps = plan.device_type != "cpu" and plan.sharding.overlap
        self._contended = {unit.policy.spec.axis for unit in plan.trained if unit.lazy and overlaps}
        axes = dict.fromkeys([None, *(unit.policy.spec.axis for unit in plan.units)])
        self._rows = {axis: plan.mesh.rows(axis) for axis in axes}
        self._primary = {axis: plan.rank in rows.min(0) for axis, rows in self._rows.items()}
        self._indices: dict[tuple[tuple[str, ...], torch.device], Tensor] = {}
        self._thread = threading.local()  # each thread has its own groups
        self._thread.control = control
        self._axis(None)

    @property
    def control(self) -> ControlGroup:
        if not hasattr(self._thread, "control"):
            self._thread.control = ControlGroup(alone=self.alone)
        return self._thread.control

    @property
    def world(self) -> Group:
        """All ranks. Sums to which each element of the model contributes once, such as norms, run here."""
        return self._axis(None).shards

    @property
    def data(self) -> Group:
        """The ranks that see different batches. Every axis of a mesh is a data axis, so that is all ranks."""
        return self.world

    def shards(self, unit: Unit) -> Group:
        """The ranks among which the unit is divided."""
        sharded = isinstance(unit.master_placement, Sharded)
        return self._axis(unit.policy.spec.axis).shards if sharded else Group()

    def reducers(self, unit: Unit) -> Group:
        """The ranks that first sum the unit's gradient. If they are its `shards`, its `replicas` follow."""
        sharded = isinstance(unit.master_placement, Sharded)
        return self._axis(unit.policy.spec.axis).reducers if sharded else self.data

    def replicas(self, unit: Unit) -> Group:
        """The ranks that hold the same part of the unit as this one."""
        sharded = isinstance(unit.master_placement, Sharded)
        return self._axis(unit.policy.spec.axis).replicas if sharded else self.data

    def primary(self, unit: Unit | None) -> bool:
        """Whether this rank is the first of the unit's replicas, and so counts and saves its part."""
        sharded = unit is not None and isinstance(unit.master_placement, Sharded)
        return self._primary[unit.policy.spec.axis] if unit and sharded else self.plan.rank == 0

    def leaf_indices(self, paths: Iterable[str], device: torch.device) -> Tensor:
        """The `plan.leaf_index` of each path. Indexing with a list instead would wait for the device."""
        key = (tuple(paths), device)
        if key not in self._indices:
            indices = [self.plan.leaf_index[path] for path in key[0]]
            self._indices[key] = upload(torch.tensor(indices, dtype=torch.int64, device=HOST), device)
        return self._indices[key]

    def _axis(self, name: str | None) -> _Axis:
        if getattr(self._thread, "epoch", None) != (epoch := self.control.epoch):
            self._thread.axes = {axis: self._connect(axis) for axis in self._rows}
            self._thread.epoch = epoch
        return self._thread.axes[name]

    def _connect(self, axis: str | None) -> _Axis:
        group, rows, kind = self.control.group, self._rows[axis], self.device.type
        shards, replicas = group(rows.tolist(), kind), group(rows.T.tolist(), kind)
        reducers = group(rows.tolist(), kind, "reductions") if axis in self._contended else shards
        return _Axis(shards, replicas, reducers)
