"""Lowers a chain's rules: which rules each leaf passes through, and what state they keep."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import optree
import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.layout.spec import Memory, memory_of
from fzero.layout.tree import Leaf, dotted, first_matches, flatten
from fzero.layout.units import Segment, Unit
from fzero.transforms.optimizers import Optimizer
from fzero.transforms.recipe import Clip, Partition, Rule
from fzero.transforms.rules import UserRule

Places = Mapping[str, tuple[Unit, Segment]]


@dataclass(frozen=True, eq=False)
class Stage:
    """One rule of the chain, with the leaves that it serves."""

    rule: Rule
    paths: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Cohort:
    """The leaves that pass through the same stages."""

    stages: tuple[Stage, ...]
    paths: tuple[str, ...]

    @property
    def optimizer(self) -> Optimizer | None:
        return next((stage.rule for stage in self.stages if isinstance(stage.rule, Optimizer)), None)

    @property
    def fused(self) -> bool:
        """Whether one kernel can do it all: a clip only changes the factor on the gradient."""
        *first, last = (stage.rule for stage in self.stages)
        return isinstance(last, Optimizer) and all(isinstance(rule, Clip) for rule in first)


def lower_rules(
    rules: Sequence[Rule], leaves: Sequence[Leaf]
) -> tuple[tuple[Stage, ...], tuple[Cohort, ...]]:
    stages = tuple(stage for stage in _stages(rules, leaves) if stage.paths)
    routes: dict[str, list[Stage]] = {leaf.path: [] for leaf in leaves}
    for stage in stages:
        for path in stage.paths:
            routes[path].append(stage)
    members = defaultdict(list)
    for path, route in routes.items():
        members[tuple(route)].append(path)
    for stages_of, paths in members.items():
        names = [stage.rule.name for stage in stages_of if isinstance(stage.rule, Optimizer)]
        if len(names) > 1:
            raise FzeroError(
                f"{paths[0]!r} has the optimizers {names}; keep one, or divide leaves with fz.partition"
            )
        watching = [isinstance(stage.rule, UserRule) and stage.rule.watches for stage in stages_of]
        if watching != sorted(watching):
            raise FzeroError(f"{paths[0]!r} has a rule after fz.ema, which must see the update; put it last")
        if all(isinstance(stage.rule, Clip) for stage in stages_of[: watching.count(False)]):
            raise FzeroError(f"{paths[0]!r} has no optimizer; give it one, or wrap it in fz.Frozen")
    return stages, tuple(Cohort(route, tuple(paths)) for route, paths in members.items())


def _stages(rules: Sequence[Rule], leaves: Sequence[Leaf]) -> Iterator[Stage]:
    for rule in rules:
        if not isinstance(rule, Partition):
            yield Stage(rule, tuple(leaf.path for leaf in leaves))
            continue
        chosen = first_matches("partition", (pattern for pattern, _ in rule.groups), leaves)
        if missed := [leaf.path for leaf in leaves if leaf.path not in chosen]:
            raise FzeroError(
                f"partition: no pattern matches {missed[:5]}; add a last group '*', or use fz.Frozen"
            )
        for pattern, inner in rule.groups:
            members = [leaf for leaf in leaves if chosen[leaf.path] == pattern]
            if not members:
                raise FzeroError(
                    f"partition: earlier patterns take all that {pattern!r} matches; put it before them"
                )
            yield from _stages(inner, members)


@dataclass(frozen=True)
class Field:
    """One tensor of a user rule's state. `span` is the flat range that this rank holds."""

    key: tuple[Any, ...]  # its place in the state's pytree
    path: str
    slot: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    span: range
    flat: bool  # the rule sees this rank's share of it, not the whole
    divided: Unit | None  # the unit among whose ranks it is divided
    memory: Memory


@dataclass(frozen=True)
class Job:
    """One call of a user rule. With an `owner`, only the rank that holds that shard makes it."""

    paths: tuple[str, ...]
    owner: int | None
    mine: bool
    treespec: optree.PyTreeSpec
    fields: tuple[Field, ...]


def lower_jobs(stages: Sequence[Stage], places: Places) -> dict[Stage, tuple[Job, ...]]:
    jobs = {
        stage: _jobs(stage.rule, stage.paths, places) for stage in stages if isinstance(stage.rule, UserRule)
    }
    names = Counter(
        (field.path, field.slot) for each in jobs.values() for job in each for field in job.fields
    )
    for (path, slot), count in names.items():
        if count > 1 or slot in ("param", "mu", "nu", "max_nu", "momentum"):
            raise FzeroError(f"the state {slot!r} of {path!r} is taken twice; give each rule its own name=")
    return jobs


def _jobs(rule: UserRule, paths: tuple[str, ...], places: Places) -> tuple[Job, ...]:
    if rule.sees == "tree":
        return (_job(rule, paths, None, places),)
    owners: dict[str, int] = {}
    if rule.sees == "leaf":
        loads: dict[tuple[Any, ...], list[int]] = {}
        for path in sorted(paths, key=lambda path: -places[path][1].leaf.numel):
            unit, segment = places[path]
            if len(unit.owned) < unit.numel:
                load = loads.setdefault((unit.style.spec.axis,), [0] * unit.shards)
                owners[path] = load.index(min(load))
                load[owners[path]] += segment.leaf.numel
    return tuple(_job(rule, (path,), owners.get(path), places) for path in paths)


def _job(rule: UserRule, paths: tuple[str, ...], owner: int | None, places: Places) -> Job:
    unit, segment = places[paths[0]]
    mine = owner in (None, unit.shard)
    keys, tensors, treespec = flatten_state(rule, _trial(rule, paths, places))
    memory = None if rule.sees == "tree" else memory_of(unit.home)
    fields = []
    for key, tensor in zip(keys, tensors, strict=True):
        path = next((step for step in key if step in paths), rule.label if rule.sees == "tree" else paths[0])
        slot = dotted([rule.label, *(step for step in key if step != path)])
        flat = rule.sees == "shard" and tensor.ndim > 0
        if flat and tensor.shape != (segment.leaf.numel,):
            raise FzeroError(
                f"elementwise: the state {slot!r} of {path!r} has shape {tuple(tensor.shape)}, but must be a "
                "scalar or shaped like the weight that `init` was given; use fz.rule for other shapes"
            )
        part = segment.within(unit.owned)
        span = (
            range(part.start - segment.start, part.stop - segment.start)
            if flat
            else range(tensor.numel() * mine)
        )
        shape = segment.leaf.shape if flat else tuple(tensor.shape)
        divided = unit if owner is not None or (flat and len(unit.owned) < unit.numel) else None
        fields.append(
            Field(key, path, slot, shape, tensor.dtype, span, flat, divided, memory if tensor.ndim else None)
        )
    return Job(paths, owner, mine, treespec, tuple(fields))


def work_dtype(unit: Unit) -> torch.dtype:
    return torch.promote_types(unit.style.master_dtype, torch.float32)


def _trial(rule: UserRule, paths: tuple[str, ...], places: Places) -> Any:
    """The rule's state for stand-in weights: only its structure, shapes and dtypes matter."""

    def attempt(device: str) -> Any:
        weights = {}
        for path in paths:
            unit, segment = places[path]
            shape = (segment.leaf.numel,) if rule.sees == "shard" else segment.leaf.shape
            weights[path] = torch.ones(shape, dtype=work_dtype(unit), device=device)
        return rule.init(weights)

    with torch.random.fork_rng([]):
        try:
            return attempt("meta")
        except (RuntimeError, NotImplementedError, TypeError):  # it reads the values
            return attempt("cpu")


def flatten_state(
    rule: UserRule, state: Any
) -> tuple[list[tuple[Any, ...]], list[Tensor], optree.PyTreeSpec]:
    keys, values, treespec = flatten(state)
    for key, value in zip(keys, values, strict=True):
        if not isinstance(value, Tensor | int | float):
            name = dotted([rule.label, *key])
            raise FzeroError(
                f"the state {name!r} is a {type(value).__name__}; it must be a tensor or a number"
            )
    dtypes = [torch.float64 if isinstance(value, float) else None for value in values]
    return (
        keys,
        [torch.as_tensor(value, dtype=dtype) for value, dtype in zip(values, dtypes, strict=True)],
        treespec,
    )
