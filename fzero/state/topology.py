"""A plan on its ranks: the named groups in which collectives run."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fzero.comm.agenda import Rounds
from fzero.comm.collectives import Group
from fzero.comm.control import ControlGroup
from fzero.layout.mesh import Axes
from fzero.layout.units import Unit
from fzero.lowering.plan import Plan
from fzero.storage.device import HOST, upload

_ALL = Axes(sharded=True)


class _Groups(NamedTuple):
    shards: Group
    holders: Group
    replicas: Group
    reducers: Group


class Topology:
    """What all states that descend from one `init` share. All ranks make it together."""

    def __init__(self, plan: Plan, control: ControlGroup, device: torch.device) -> None:
        self.plan, self.device, self.alone = plan, device, control.alone
        self.eval_rounds: Rounds = {}  # no sum depends on these, so checkpoints leave them out
        self.visible_first_use: dict[Unit, bool] = {}  # what `Arrivals` has found out in earlier steps
        self.first_step = True  # which may wait for the device, to compare ranks that share a batch
        # On an accelerator, backward's gathers would otherwise queue behind its reductions.
        overlaps = plan.device_type != "cpu" and plan.sharding.overlap
        self._contended = {unit.policy.axes for unit in plan.trained if unit.lazy and overlaps}
        self._grids = {_ALL: plan.mesh.grid(_ALL, plan.rank)}
        self._grids |= {unit.policy.axes: plan.grid(unit) for unit in plan.units}
        self._indices: dict[tuple[tuple[str, ...], torch.device], Tensor] = {}
        self._thread = threading.local()  # each thread has its own groups
        self._thread.control = control
        self._groups(_ALL)
        groups = (group for axes in self._grids for group in self._groups(axes))
        self.arena = next((group.arena for group in groups if group.arena), None)  # for tensors that travel

    @property
    def control(self) -> ControlGroup:
        if not hasattr(self._thread, "control"):
            self._thread.control = ControlGroup(alone=self.alone)
        return self._thread.control

    @property
    def world(self) -> Group:
        """All ranks. Sums to which each element of the model contributes once, such as norms, run here."""
        return self._groups(_ALL).shards

    def shards(self, unit: Unit) -> Group:
        """The ranks among which the unit is divided."""
        return self._groups(unit.policy.axes).shards

    def holders(self, unit: Unit) -> Group:
        """The ranks that have one whole copy of the unit's leaves between them: all shards of all blocks."""
        return self._groups(unit.policy.axes).holders

    def reducers(self, unit: Unit) -> Group:
        """The ranks that first sum the unit's gradient. If they are its `shards`, its `replicas` follow."""
        return self._groups(unit.policy.axes).reducers

    def replicas(self, unit: Unit) -> Group:
        """The ranks that hold the same part of the unit as this one."""
        return self._groups(unit.policy.axes).replicas

    def primary(self, unit: Unit | None) -> bool:
        """Whether this rank is the first of the unit's replicas, and so counts and saves its part."""
        return self.plan.grid(unit).primary if unit else self.plan.rank == 0

    def leaf_indices(self, paths: Iterable[str], device: torch.device) -> Tensor:
        """The `plan.leaf_index` of each path. Indexing with a list instead would wait for the device."""
        key = (tuple(paths), device)
        if key not in self._indices:
            indices = [self.plan.leaf_index[path] for path in key[0]]
            self._indices[key] = upload(torch.tensor(indices, dtype=torch.int64, device=HOST), device)
        return self._indices[key]

    def _groups(self, axes: Axes) -> _Groups:
        if getattr(self._thread, "epoch", None) != (epoch := self.control.epoch):
            self._thread.groups = self._connect()
            self._thread.epoch = epoch
        return self._thread.groups[axes]

    def _connect(self) -> dict[Axes, _Groups]:
        largest = max((unit.nbytes for unit in self.plan.units if unit.policy.kind != "buffer"), default=0)
        made: dict[object, Group] = {}

        def group(rows: np.ndarray, purpose: str = "tensors") -> Group:
            if (key := (rows.shape, rows.tobytes(), purpose)) not in made:
                made[key] = self.control.group(rows.tolist(), self.device.type, purpose, largest)
            return made[key]

        groups = {}
        for axes, grid in self._grids.items():
            shards, replicas = (
                group(grid.shard_rows()) if axes.sharded else Group(),
                group(grid.replica_rows()),
            )
            reducers = shards if axes.sharded else replicas
            if axes in self._contended:
                reducers = group(grid.shard_rows(), "reductions")
            groups[axes] = _Groups(
                shards, group(grid.holder_rows()) if axes.split else shards, replicas, reducers
            )
        return groups
