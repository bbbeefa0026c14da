"""Lowers user rules: which rank calls a rule on which leaves, and what state it keeps there."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import optree
import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.layout.nodes import dotted, flatten
from fzero.layout.spec import Memory, memory_of
from fzero.layout.units import Location, Unit
from fzero.lowering.rules import BoundRule
from fzero.transforms.rules import UserRule

Locations = Mapping[str, Location]
Key = tuple[Hashable, ...]  # the way to one leaf of a pytree


@dataclass(frozen=True)
class StateField:
    """One tensor of a user rule's state. `span` is the flat range that this rank holds."""

    key: Key
    path: str
    slot: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    span: range
    flat: bool  # the rule sees this rank's share of it, not the whole
    divided: Unit | None  # the unit among whose ranks it is divided
    memory: Memory


@dataclass(frozen=True)
class RuleCall:
    """One call of a user rule in each update. With an `owner`, only the rank with that shard makes it."""

    paths: tuple[str, ...]
    owner: int | None
    mine: bool
    treespec: optree.PyTreeSpec  # of its state
    fields: tuple[StateField, ...]


def lower_rule_calls(
    rules: Sequence[BoundRule], locations: Locations, widest: torch.dtype
) -> dict[BoundRule, list[RuleCall]]:
    calls = {}
    for bound in rules:
        if isinstance(bound.rule, UserRule):
            calls[bound] = _calls(bound.rule, {path: locations[path] for path in bound.paths}, widest)
    names = Counter((f.path, f.slot) for each in calls.values() for call in each for f in call.fields)
    for (path, slot), count in names.items():
        if count > 1 or slot in ("param", "mu", "nu", "max_nu", "momentum"):
            raise FzeroError(f"the state {slot!r} of {path!r} is taken twice; give each rule its own name=")
    return calls


def _calls(rule: UserRule, leaves: Locations, widest: torch.dtype) -> list[RuleCall]:
    if rule.sees == "tree":
        return [_call(rule, leaves, None, widest)]
    owners = _balance(leaves) if rule.sees == "leaf" else {}
    return [_call(rule, {path: leaves[path]}, owners.get(path), widest) for path in leaves]


def _balance(leaves: Locations) -> dict[str, int]:
    """Gives each divided leaf, largest first, to the shard that has the fewest elements so far."""
    owners: dict[str, int] = {}
    loads: dict[str | None, list[int]] = {}
    for unit, segment in sorted(leaves.values(), key=lambda location: -location.segment.leaf.numel):
        if unit.divided:
            load = loads.setdefault(unit.policy.spec.axis, [0] * unit.shards)
            owners[segment.leaf.path] = shard = load.index(min(load))
            load[shard] += segment.leaf.numel
    return owners


def _call(rule: UserRule, leaves: Locations, owner: int | None, widest: torch.dtype) -> RuleCall:
    unit, segment = location = next(iter(leaves.values()))
    mine = owner in (None, unit.shard)
    tensors, treespec = flatten_state(rule, _trial_state(rule, leaves))
    fields = []
    for key, tensor in tensors.items():
        default = rule.label if rule.sees == "tree" else segment.leaf.path
        path = next((str(step) for step in key if step in leaves), default)
        slot = dotted([rule.label, *(step for step in key if step != path)])
        flat = rule.sees == "shard" and tensor.ndim > 0
        if flat and tensor.shape != (segment.leaf.numel,):
            raise FzeroError(
                f"elementwise: the state {slot!r} of {path!r} has shape {tuple(tensor.shape)}, but must be a "
                "scalar or shaped like the weight that `init` was given; use fz.rule for other shapes"
            )
        span = location.share if flat else range(tensor.numel() if mine else 0)
        shape = segment.leaf.shape if flat else tuple(tensor.shape)
        divided = unit if owner is not None or (flat and unit.divided) else None
        memory = memory_of(unit.master_placement) if tensor.ndim and rule.sees != "tree" else None
        dtype = widest if tensor.dtype == torch.float64 else tensor.dtype
        fields.append(StateField(key, path, slot, shape, dtype, span, flat, divided, memory))
    return RuleCall(tuple(leaves), owner, mine, treespec, tuple(fields))


def _trial_state(rule: UserRule, leaves: Locations) -> object:
    """The rule's state for stand-in weights: only its structure, shapes and dtypes matter."""

    def ones(location: Location, device: str) -> Tensor:
        leaf, dtype = location.segment.leaf, location.unit.policy.work_dtype
        return torch.ones((leaf.numel,) if rule.sees == "shard" else leaf.shape, dtype=dtype, device=device)

    with torch.random.fork_rng([]):
        try:
            return rule.init({path: ones(leaves[path], "meta") for path in leaves})
        except (RuntimeError, NotImplementedError, TypeError):  # it reads the values
            return rule.init({path: ones(leaves[path], "cpu") for path in leaves})


def flatten_state(rule: UserRule, state: object) -> tuple[dict[Key, Tensor], optree.PyTreeSpec]:
    """The leaves of a rule's state as tensors, and its structure."""
    keys, values, treespec = flatten(state)
    tensors = {}
    for key, value in zip(keys, values, strict=True):
        if not isinstance(value, Tensor | int | float):
            name, kind = dotted([rule.label, *key]), type(value).__name__
            raise FzeroError(f"the state {name!r} is a {kind}; it must be a tensor or a number")
        tensors[key] = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return tensors, treespec
