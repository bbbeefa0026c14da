"""Runs the built-in optimizers' kernels."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import optree
import torch
from torch import Tensor

from fzero.lowering.rules import ParamGroup
from fzero.state.store import Store
from fzero.storage.device import HOST, upload, widest_dtype
from fzero.update.capture import Replay, captures
from fzero.update.operands import FusedUpdate, KernelCall

Keywords = Mapping[ParamGroup, dict[str, Any]]  # for each group, the arguments of its optimizer's kernels


def prepare_fused(store: Store, factors: Mapping[ParamGroup, Tensor], skip: Tensor) -> Callable[[], None]:
    """A function that updates the groups in `factors` in place. Each gradient is read times its factor."""
    calls, inputs = store.derived(FusedUpdate).calls, [store.counters.step, skip, *factors.values()]

    def keywords(count: Tensor, skip: Tensor, *values: Tensor) -> Keywords:
        return {
            group: rule.hyper(count) | {"grad_scale": -factor if rule.maximize else factor, "skip": skip}
            for group, factor in zip(factors, values, strict=True)
            if (rule := group.optimizer)
        }

    ready = keywords(*inputs)  # here, so that a schedule that raises does so before anything is written
    if store.plan.offloads:
        # The kernels may run on the host, and a skipped step must not write staging buffers back.
        if skip.item():
            return lambda: None
        ready = {group: optree.tree_map(_number, each | {"skip": None}) for group, each in ready.items()}  # type: ignore[arg-type,misc]
    # A graph that holds a collective, as LAMB's would, keeps NCCL from shutting down.
    elif ready and captures(store) and (store.topology.alone or not _layerwise(ready)):
        replay = store.derived(Replay)
        return lambda: replay(lambda *tensors: optimize(store, calls, keywords(*tensors)), inputs)
    return lambda: optimize(store, calls, ready)


def optimize(store: Store, calls: Callable[[bool], Iterable[KernelCall]], keywords: Keywords) -> None:
    """Runs the optimizers of the groups in `keywords`. `calls` is as in `FusedUpdate`."""
    # LAMB's Σp² and Σu² by leaf. Each device on which kernels run has a table, so no tile waits for a copy.
    tables: dict[torch.device, Tensor] = {}
    if _layerwise(keywords):
        devices = {store.device, HOST} if store.plan.offloads else {store.device}
        shape = (len(store.plan.leaf_index), 2)
        tables = {d: torch.zeros(shape, dtype=widest_dtype(d), device=d) for d in devices}
        with store.disk_errors():
            for group, optimizer, operands, leaf_index in calls(True):
                if optimizer.layerwise:
                    tables[leaf_index.device][leaf_index] += optimizer.measure(operands, **keywords[group])
        total = store.derived(_is_primary) * sum(t.to(tables[store.device]) for t in tables.values())
        store.topology.world.all_reduce(total)()
        tables = {device: total.to(device) for device in tables}
    with store.disk_errors():
        for group, optimizer, operands, leaf_index in calls(False):
            squares = tables[leaf_index.device][leaf_index] if tables else None
            optimizer.apply(operands, squares, **keywords[group])


def _number(value: object) -> object:
    return value.item() if isinstance(value, Tensor) else value


def _layerwise(groups: Iterable[ParamGroup]) -> bool:
    return any(group.optimizer and group.optimizer.layerwise for group in groups)


def _is_primary(store: Store) -> Tensor:
    """A column with a flag for each trained leaf."""
    flags = [[store.topology.primary(store.plan.locations[path].unit)] for path in store.plan.leaf_index]
    return upload(torch.tensor(flags, device=HOST), store.device)
