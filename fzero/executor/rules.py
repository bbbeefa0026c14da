"""Runs a chain's rules up to the point of writing, so that an error in one leaves the state as it was."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import fzero_kernels as kernels
from fzero.errors import FzeroError
from fzero.executor.entries import Entry
from fzero.executor.stages import Cohort, Job, Stage, flatten_state, work_dtype
from fzero.executor.store import Store
from fzero.executor.sweep import Batch, leaf_numbers, optimize
from fzero.executor.unshard import from_owners, to_owners, whole
from fzero.storage.device import seeded
from fzero.transforms.optimizers import Optimizer
from fzero.transforms.recipe import Clip
from fzero.transforms.rules import Tensors, UserRule


@dataclass
class Pending:
    """An update that is ready to be written."""

    factors: dict[Cohort, Tensor]  # on the gradient slabs of each fused cohort
    writes: list[tuple[Entry, Tensor]] = field(default_factory=list)  # new shares of all that is not fused


def run_rules(store: Store, call: str, factor: Tensor, squares: Tensor, skip: Tensor) -> Pending:
    plan = store.plan
    pending = Pending({cohort: factor for cohort in plan.cohorts if cohort.fused})
    paths = [path for cohort in plan.cohorts if not cohort.fused for path in cohort.paths]
    values: Tensors = {}
    if paths:
        with store.team.together(call):
            for path in paths:
                unit, segment = plan.places[path]
                grad = (
                    store.slab(unit, "grad")
                    .get(segment.within(unit.owned))
                    .to(store.device, work_dtype(unit))
                )
                values[path] = torch.where(skip, 0.0, grad * factor)  # a rule never has to cope with NaN
    for stage in plan.stages:
        cohorts = [cohort for cohort in plan.cohorts if stage in cohort.stages]
        if isinstance(stage.rule, Clip):
            _clip(store, stage.rule, cohorts, squares, pending, values)
        elif isinstance(stage.rule, UserRule):
            values |= _user_rule(store, call, stage, stage.rule, values, pending)
        elif isinstance(stage.rule, Optimizer) and (
            unfused := [cohort for cohort in cohorts if not cohort.fused]
        ):
            values |= _optimizer(store, call, stage.rule, unfused, values, pending)
    if paths:
        with store.reading(call):
            pending.writes += [(store.entries[p, "param"], _master(store, p) + values[p]) for p in paths]
    return pending


def initialize_rules(store: Store) -> None:
    for stage, jobs in store.plan.jobs.items():
        rule = stage.rule
        assert isinstance(rule, UserRule)
        params = _seen(store, rule, jobs, _masters(store, "init", stage))
        with store.team.together("init"), seeded(store.device, (store.history.seed, rule.label)):
            for job in (job for job in jobs if job.mine):
                state = rule.init({path: params[path] for path in job.paths})
                for entry, value in _state_writes(store, rule, job, state):
                    entry.write(entry.start, value)


def _master(store: Store, path: str) -> Tensor:
    return (
        store.entries[path, "param"]
        .share()
        .to(store.device, work_dtype(store.plan.places[path][0]), copy=True)
    )


def _masters(store: Store, call: str, stage: Stage) -> Tensors:
    with store.reading(call):
        return {path: _master(store, path) for path in stage.paths}


def _clip(
    store: Store, rule: Clip, cohorts: list[Cohort], squares: Tensor, pending: Pending, values: Tensors
) -> None:
    total = squares.new_zeros(())
    paths = [path for cohort in cohorts if not cohort.fused for path in cohort.paths]
    if paths:
        for path in (path for path in paths if store.entries[path, "param"].primary):
            total += kernels.sum_squares([values[path]])[0]
        store.site.everyone.all_reduce(total)()
    fused = [cohort for cohort in cohorts if cohort.fused]
    for cohort in fused:
        if cohort not in store.cache:
            store.cache[cohort] = leaf_numbers(store, cohort.paths, store.device)
        total += squares[store.cache[cohort]].sum() * pending.factors[cohort].square()
    factor = (rule.max_norm / (total.sqrt() + rule.eps)).clamp(max=1.0)
    pending.factors |= {cohort: pending.factors[cohort] * factor for cohort in fused}
    values |= {path: values[path] * factor for path in paths}


def _optimizer(
    store: Store, call: str, rule: Optimizer, cohorts: list[Cohort], values: Tensors, pending: Pending
) -> Tensors:
    """Runs the kernels on copies, for a built-in optimizer that has user rules before or after it."""
    groups = defaultdict(list)
    for path in (path for cohort in cohorts for path in cohort.paths):
        groups[store.plan.places[path][0].style].append(path)
    batches = []
    moved: Tensors = {}
    with store.reading(call):
        for paths in groups.values():
            on = {
                "master": [_master(store, path) for path in paths],
                "grad": [values[path] for path in paths],
            }
            for slot in rule.slots:
                entries = [store.entries[path, slot] for path in paths]
                on[slot] = [entry.share().to(store.device, copy=True) for entry in entries]
                pending.writes += zip(entries, on[slot], strict=True)
            moved.update(zip(paths, on["master"], strict=True))
            batches.append(Batch(cohorts[0], on, leaf_numbers(store, paths, store.device)))
    hyper = rule.hyper(store.counters["step"]) | {"grad_scale": -1.0 if rule.maximize else 1.0}
    optimize(store, call, lambda _: batches, {cohorts[0]: hyper})
    with store.reading(call):
        return {path: new.sub_(_master(store, path)) for path, new in moved.items()}


def _seen(store: Store, rule: UserRule, jobs: tuple[Job, ...], shares: Tensors) -> Tensors:
    """What this rank's jobs see of these shares."""
    if rule.sees == "shard":
        return shares
    owners = _owners(jobs)
    joined = {
        path: whole(store, store.entries[path, "param"], x)
        for path, x in shares.items()
        if path not in owners
    }
    return joined | to_owners(store, shares, owners)


def _owners(jobs: tuple[Job, ...]) -> dict[str, int]:
    return {job.paths[0]: job.owner for job in jobs if job.owner is not None}


def _user_rule(
    store: Store, call: str, stage: Stage, rule: UserRule, values: Tensors, pending: Pending
) -> Tensors:
    jobs, history = store.plan.jobs[stage], store.history
    updates = _seen(store, rule, jobs, {path: values[path] for path in stage.paths})
    params = _seen(store, rule, jobs, _masters(store, call, stage))
    with store.team.together(call):
        for job in (job for job in jobs if job.mine):
            # Replicas must draw the same noise, and the shards of one leaf must not.
            start = store.entries[job.paths[0], "param"].start if rule.sees == "shard" else 0
            with seeded(store.device, (history.seed, history.calls, rule.label, job.paths[0], start)):
                updates |= _run_job(store, rule, job, updates, params, pending)
    if rule.sees == "shard":
        return updates
    owners = _owners(jobs)
    entries = {path: store.entries[path, "param"] for path in stage.paths if path not in owners}
    shares = {path: updates[path].view(-1)[entry.start : entry.stop] for path, entry in entries.items()}
    return shares | from_owners(store, updates, owners, values)


def _run_job(
    store: Store, rule: UserRule, job: Job, updates: Tensors, params: Tensors, pending: Pending
) -> Tensors:
    tensors = [store.entries[f.path, f.slot].share().to(store.device, copy=True) for f in job.fields]
    state = job.treespec.unflatten(
        [x if f.flat else x.view(f.shape) for x, f in zip(tensors, job.fields, strict=True)]
    )
    given = {path: updates[path] for path in job.paths}
    result = rule.update(dict(given), state, {path: params[path] for path in job.paths})
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
        raise FzeroError(
            f"the rule {rule.label!r} must return (updates, state), with the updates in a dict by path"
        )
    for path, old in given.items():
        if not isinstance(new := result[0].get(path), Tensor) or new.shape != old.shape:
            found = f"shape {tuple(new.shape)}" if isinstance(new, Tensor) else repr(new)
            raise FzeroError(
                f"the rule {rule.label!r} gave {found} for {path!r}, not a tensor of shape {tuple(old.shape)}"
            )
    pending.writes += _state_writes(store, rule, job, result[1])
    return {path: result[0][path].detach().to(old).contiguous() for path, old in given.items()}


def _state_writes(store: Store, rule: UserRule, job: Job, state: Any) -> list[tuple[Entry, Tensor]]:
    keys, tensors, treespec = flatten_state(rule, state)
    by_key = dict(zip(keys, tensors, strict=True))
    if by_key.keys() != {f.key for f in job.fields}:
        raise FzeroError(
            f"the rule {rule.label!r} changed the structure of its state from {job.treespec} to {treespec}"
        )
    writes = []
    for f in job.fields:
        value, shape = by_key[f.key], (len(f.span),) if f.flat else f.shape
        if value.shape != shape or not torch.can_cast(value.dtype, f.dtype):
            raise FzeroError(
                f"the state {f.slot!r} of {f.path!r} must stay {f.dtype} of shape {shape}, "
                f"but became {value.dtype} of shape {tuple(value.shape)}"
            )
        value = value.detach().to(store.device, f.dtype, non_blocking=store.device.type != "cpu")
        writes.append((store.entries[f.path, f.slot], value.reshape(-1)))
    return writes
