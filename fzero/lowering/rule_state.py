"""Lowers user rules: which rank calls a rule on which leaves, and what state it keeps there."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import optree
import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.layout.spec import Memory, memory_of
from fzero.layout.tree import dotted, flatten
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
    calls = {b: _calls(b.rule, b.paths, locations, widest) for b in rules if isinstance(b.rule, UserRule)}
    names = Counter((f.path, f.slot) for each in calls.values() for call in each for f in call.fields)
    for (path, slot), count in names.items():
        if count > 1 or slot in ("param", "mu", "nu", "max_nu", "momentum"):
            raise FzeroError(f"the state {slot!r} of {path!r} is taken twice; give each rule its own name=")
    return calls


def _calls(
    rule: UserRule, paths: tuple[str, ...], locations: Locations, widest: torch.dtype
) -> list[RuleCall]:
    if rule.sees == "tree":
        return [_call(rule, paths, None, locations, widest)]
    owners = _balance(paths, locations) if rule.sees == "leaf" else {}
    return [_call(rule, (path,), owners.get(path), locations, widest) for path in paths]


def _balance(paths: tuple[str, ...], locations: Locations) -> dict[str, int]:
    """Gives each divided leaf, largest first, to the shard that has the fewest elements so far."""
    owners: dict[str, int] = {}
    loads: dict[str | None, list[int]] = {}
    for path in sorted(paths, key=lambda path: -locations[path].segment.leaf.numel):
        unit, segment = locations[path]
        if unit.divided:
            load = loads.setdefault(unit.policy.spec.axis, [0] * unit.shards)
            owners[path] = load.index(min(load))
            load[owners[path]] += segment.leaf.numel
    return owners


def _call(
    rule: UserRule, paths: tuple[str, ...], owner: int | None, locations: Locations, widest: torch.dtype
) -> RuleCall:
    unit, segment = location = locations[paths[0]]
    mine = owner in (None, unit.shard)
    tensors, treespec = flatten_state(rule, _trial_state(rule, paths, locations))
    fields = []
    for key, tensor in tensors.items():
        default = rule.label if rule.sees == "tree" else paths[0]
        path = next((str(step) for step in key if step in paths), default)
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
    return RuleCall(paths, owner, mine, treespec, tuple(fields))


def _trial_state(rule: UserRule, paths: tuple[str, ...], locations: Locations) -> object:
    """The rule's state for stand-in weights: only its structure, shapes and dtypes matter."""

    def ones(location: Location, device: str) -> Tensor:
        leaf, dtype = location.segment.leaf, location.unit.policy.work_dtype
        return torch.ones((leaf.numel,) if rule.sees == "shard" else leaf.shape, dtype=dtype, device=device)

    with torch.random.fork_rng([]):
        try:
            return rule.init({path: ones(locations[path], "meta") for path in paths})
        except (RuntimeError, NotImplementedError, TypeError):  # it reads the values
            return rule.init({path: ones(locations[path], "cpu") for path in paths})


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
