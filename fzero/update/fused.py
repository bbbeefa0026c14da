"""Runs the kernels of the fused groups."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import optree
import torch
from torch import Tensor

from fzero.grads.norms import limbs, rounded
from fzero.lowering.rules import ParamGroup
from fzero.state.store import Store
from fzero.storage.device import HOST, upload, widest_dtype
from fzero.transforms.hyperparams import Clock
from fzero.update.capture import Replay, captures
from fzero.update.operands import FusedUpdate, Launch

Keywords = Mapping[Launch, dict[str, Any]]


def prepare_fused(
    store: Store, clock: Clock, factors: Mapping[ParamGroup, Tensor], skip: Tensor
) -> Callable[[], None]:
    """A function that updates the fused groups in place. Each gradient is read times its group's factor."""
    launches = store.derived(FusedUpdate).launches
    # Here, so that a schedule that raises does so before anything is written.
    ready = _keywords(launches, clock, factors, skip)
    if store.plan.offloads and skip.item():  # a skipped step must not write staging buffers back
        return lambda: None
    if store.plan.offloads and not store.plan.reproducible:  # the kernels may run on the host
        ready = {launch: optree.tree_map(_number, each | {"skip": None}) for launch, each in ready.items()}  # type: ignore[arg-type,misc]
    for launch, keywords in ready.items():
        _check(store, launch, keywords)
    # A graph that holds a collective, as LAMB's would, keeps NCCL from shutting down.
    if ready and captures(store) and (store.topology.alone or not _layerwise(ready)):
        hyperparams = store.hyperparams

        def run(step: Tensor, skip: Tensor, *values: Tensor) -> None:
            recorded = Clock(step, dict(zip(hyperparams, values[len(factors) :], strict=True)))
            _optimize(store, _keywords(launches, recorded, dict(zip(factors, values, strict=False)), skip))

        values = [skip.new_full((), value, dtype=torch.float64) for value in hyperparams.values()]
        return lambda: store.derived(Replay)(run, [clock.step, skip, *factors.values(), *values])
    return lambda: _optimize(store, ready)


def _keywords(
    launches: Iterable[Launch], clock: Clock, factors: Mapping[ParamGroup, Tensor], skip: Tensor
) -> Keywords:
    return {
        x: x.rule.keywords(clock, clock.since(x.birth), factors[x.group]) | {"skip": skip} for x in launches
    }


def _check(store: Store, launch: Launch, keywords: dict[str, Any]) -> None:
    """A launch on no tensors, in which the kernel refuses bad numbers before anything is written."""
    treespec, fields = store.plan.rule_forms[launch.bound][launch.group.paths[0]]
    state: object = treespec.unflatten([[] for _ in fields])
    launch.rule.apply({"master": [], "grad": []}, state, torch.zeros(0, 2, device=store.device), **keywords)


def _optimize(store: Store, keywords: Keywords) -> None:
    calls = store.derived(FusedUpdate).calls
    # LAMB's Σp² and Σu² by leaf. Each device on which kernels run has a table, so no tile waits for a copy.
    tables: dict[torch.device, Tensor] = {}
    if _layerwise(keywords):
        devices = {store.device, HOST} if store.plan.offloads else {store.device}
        shape = (len(store.plan.leaf_index), 2, *limbs(store.plan))
        tables = {d: torch.zeros(shape, dtype=widest_dtype(d), device=d) for d in devices}
        with store.disk_errors():
            for launch, operands, state, leaf_index in calls(True):
                if launch.rule.layerwise:
                    tables[leaf_index.device][leaf_index] += launch.rule.moments(
                        operands, state, **keywords[launch]
                    )
        primary = store.derived(_is_primary).view(-1, *[1] * (len(shape) - 1))
        total = primary * sum(t.to(tables[store.device]) for t in tables.values())
        store.topology.world.all_reduce(total)()
        tables = {device: rounded(store.plan, total).to(device) for device in tables}
    with store.disk_errors():
        for launch, operands, state, leaf_index in calls(False):
            squares = tables[leaf_index.device][leaf_index] if launch.rule.layerwise else None
            launch.rule.apply(operands, state, squares, **keywords[launch])


def _number(value: object) -> object:
    return value.item() if isinstance(value, Tensor) else value


def _layerwise(launches: Iterable[Launch]) -> bool:
    return any(launch.rule.layerwise for launch in launches)


def _is_primary(store: Store) -> Tensor:
    """A flag for each trained leaf."""
    flags = [store.topology.primary(store.plan.locations[path].unit) for path in store.plan.leaf_index]
    return upload(torch.tensor(flags, device=HOST), store.device)
