"""Finds what state each rule keeps, by a trial of its `init`, and where that state lies."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.layout.blocks import Block
from fzero.layout.mesh import Grid
from fzero.layout.nodes import dotted, flatten
from fzero.layout.spec import Memory, memory_of
from fzero.layout.tree import Leaf
from fzero.layout.units import Location, Unit
from fzero.lowering.rules import BoundRule
from fzero.transforms.functions import FunctionRule
from fzero.transforms.hyperparams import Clock
from fzero.transforms.optimizers import SLOTS, Optimizer
from fzero.transforms.protocol import Rule
from fzero.transforms.tile import Tile, TileStart

Key = tuple[Hashable, ...]  # the way to one leaf of a pytree


class StateField(NamedTuple):
    """One tensor of a rule's state. One that is `per_element` is a slot of its leaf's unit."""

    key: Key
    path: str
    slot: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    per_element: bool


class StateForm(NamedTuple):
    """The state that one call of a rule gets."""

    treespec: optree.PyTreeSpec
    fields: tuple[StateField, ...]


class PlacedField(NamedTuple):
    """A field that has a slab of its own. This rank holds all of it, or else nothing."""

    field: StateField
    span: range
    divided: Unit | None  # the unit of whose ranks only one holds it
    memory: Memory


Forms = dict[BoundRule, dict[str, StateForm]]  # by leaf; all leaves of a rule on the tree have the same
Owners = dict[BoundRule, dict[str, int]]  # the holder that runs a rule on a scattered leaf


def find_forms(
    rules: Sequence[BoundRule],
    leaves: Mapping[str, Leaf],
    dtypes: Mapping[str, torch.dtype],
    widest: torch.dtype,
) -> Forms:
    """`dtypes` are those in which rules compute."""
    forms: Forms = {}
    taken: set[tuple[str, str]] = set()
    for bound in rules:
        rule, forms[bound] = bound.rule, {}
        for paths in [bound.paths] if rule.scope == "tree" else [(path,) for path in bound.paths]:
            with torch.random.fork_rng([]):
                tensors, treespec = flatten_state(
                    rule, _trial(rule, [leaves[path] for path in paths], dtypes)
                )
            # A second rule of one name gets a number.
            for name in (rule.name if number == 1 else f"{rule.name}_{number}" for number in count(1)):
                fields = tuple(
                    _field(rule, name, key, x, leaves, paths, widest) for key, x in tensors.items()
                )
                if taken.isdisjoint((field.path, field.slot) for field in fields):
                    break
            for field in fields:
                _claim(rule, field, taken)
            forms[bound] |= dict.fromkeys(paths, StateForm(treespec, fields))
    return forms


def _trial_numel(rule: Rule, leaf: Leaf) -> int:
    """Functions may have been written for whole shares, so a leaf that fits in one tile is whole for them."""
    return min(leaf.numel, 1 << 18 if isinstance(rule, FunctionRule) else 64)


def _trial(rule: Rule, leaves: Sequence[Leaf], dtypes: Mapping[str, torch.dtype]) -> object:
    """The rule's state for stand-in weights: only its structure, shapes and dtypes matter."""

    def attempt(device: str) -> object:
        params = {}
        for leaf in leaves:
            shape = (_trial_numel(rule, leaf),) if rule.scope == "element" else leaf.shape
            params[leaf.path] = torch.ones(shape, dtype=dtypes[leaf.path], device=device)
        return rule.init(
            whole_tile(rule, leaves, params, Clock(torch.zeros((), dtype=torch.int64, device="cpu"), {}))
        )

    if rule.scope == "element":
        return attempt("cpu")
    try:
        return attempt("meta")
    except (RuntimeError, NotImplementedError, TypeError):  # it reads the values
        return attempt("cpu")


def whole_tile(
    rule: Rule, leaves: Sequence[Leaf], params: Mapping[str, Tensor], clock: Clock, birth: int = 0
) -> Tile:
    if rule.scope == "tree":
        return Tile("", TileStart(Block(()), 0), dict(params), clock.since(birth), clock)
    return Tile(
        leaves[0].path,
        TileStart(Block(leaves[0].shape), 0),
        params[leaves[0].path],
        clock.since(birth),
        clock,
    )


def _field(
    rule: Rule,
    name: str,
    key: Key,
    x: Tensor,
    leaves: Mapping[str, Leaf],
    paths: Sequence[str],
    widest: torch.dtype,
) -> StateField:
    path, steps = name if rule.scope == "tree" else paths[0], list(key)
    if rule.scope == "tree" or isinstance(rule, FunctionRule):  # its state holds dicts by path
        path = next((str(step) for step in key if step in paths), path)
        steps = [step for step in key if step != path]
    slot = dotted(steps if isinstance(rule, Optimizer) else [name, *steps])
    dtype = widest if x.dtype == torch.float64 else x.dtype
    if rule.scope != "element" or x.ndim != 1:
        return StateField(key, path, slot, tuple(x.shape), dtype, per_element=False)
    if len(x) != _trial_numel(rule, leaves[path]):
        raise FzeroError(
            f"the state {slot!r} of {path!r} has shape {tuple(x.shape)}, but a state of one dimension must "
            "be shaped like the weights that `init` was given"
        )
    return StateField(key, path, slot, leaves[path].shape, dtype, per_element=True)


def _claim(rule: Rule, field: StateField, taken: set[tuple[str, str]]) -> None:
    reserved = field.slot in ("param", *SLOTS) and not isinstance(rule, Optimizer)
    if reserved or (field.path, field.slot) in taken:
        raise FzeroError(
            f"the state {field.slot!r} of {field.path!r} is taken twice; give the rule another name"
        )
    taken.add((field.path, field.slot))


def flatten_state(rule: Rule, state: Any) -> tuple[dict[Key, Tensor], optree.PyTreeSpec]:
    """The leaves of a rule's state as tensors, and its structure."""
    keys, values, treespec = flatten(state)
    tensors = {}
    for key, value in zip(keys, values, strict=True):
        if isinstance(value, int | float):
            value = torch.tensor(
                value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu"
            )
        elif not isinstance(value, Tensor):
            name, kind = dotted([rule.name, *key]), type(value).__name__
            raise FzeroError(f"the state {name!r} is a {kind}; it must be a tensor or a number")
        tensors[key] = value
    return tensors, treespec


def choose_owners(
    bound: BoundRule, locations: Mapping[str, Location], grid: Callable[[Unit], Grid]
) -> dict[str, int]:
    """Gives each scattered leaf, largest first, to the holder that has the fewest elements so far."""
    owners: dict[str, int] = {}
    loads: dict[Grid, list[int]] = {}
    served = [locations[path] for path in bound.paths]
    for unit, segment in sorted(served, key=lambda location: -location.segment.leaf.numel):
        if unit.scattered:
            load = loads.setdefault(grid(unit), [0] * len(grid(unit).holders))
            owners[segment.leaf.path] = holder = load.index(min(load))
            load[holder] += segment.leaf.numel
    return owners


def place_fields(
    forms: Forms, owners: Owners, locations: Mapping[str, Location], grid: Callable[[Unit], Grid]
) -> Iterator[PlacedField]:
    """All fields but those that lie in the slots of units."""
    for bound, by_leaf in forms.items():
        for path in bound.paths[:1] if bound.rule.scope == "tree" else bound.paths:
            unit, owner = locations[path].unit, owners.get(bound, {}).get(path)
            for field in by_leaf[path].fields:
                if not field.per_element:
                    span = range(torch.Size(field.shape).numel() if owner in (None, grid(unit).holder) else 0)
                    offloadable = field.shape and bound.rule.scope == "leaf"
                    memory = memory_of(unit.master_placement) if offloadable else None
                    yield PlacedField(field, span, None if owner is None else unit, memory)
