"""Lowers a chain's rules: which of them each trained leaf passes through, and which run as kernels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fzero.errors import FzeroError
from fzero.layout.tree import Leaf
from fzero.transforms.optimizers import Optimizer
from fzero.transforms.partition import Partition
from fzero.transforms.protocol import FusedRule, NormRule, Rule, rules_of, wrapped_by


class Nesting(NamedTuple):
    """Where a wrapped rule stands."""

    wrapper: "BoundRule"
    attribute: int  # the id of the wrapper's transform that holds it


@dataclass(frozen=True, eq=False)
class BoundRule:
    """One rule of the chain, with the leaves that it serves."""

    rule: Rule
    paths: tuple[str, ...]
    index: int  # in the order in which rules start: a wrapper comes before what it wraps
    nesting: Nesting | None


@dataclass(frozen=True, eq=False)
class ParamGroup:
    """The leaves that pass through the same rules.

    `folded` are the `NormRule`s that see the gradient itself, whose norm is known: they only change the
    factor by which it is read. `rules` are the others, wrapped ones included.
    """

    folded: tuple[BoundRule, ...]
    rules: tuple[BoundRule, ...]
    paths: tuple[str, ...]

    @property
    def optimizer(self) -> Optimizer | None:
        return next((bound.rule for bound in self.rules if isinstance(bound.rule, Optimizer)), None)

    @property
    def fused(self) -> bool:
        """Whether kernels can do it all, in place."""
        return all(isinstance(bound.rule, FusedRule) for bound in self.rules)

    def chain(self, nesting: Nesting | None = None) -> list[BoundRule]:
        return [bound for bound in self.rules if bound.nesting == nesting]


def trains(rules: Sequence[Rule]) -> bool:
    return not all(isinstance(rule, NormRule) for rule in rules)


def lower_rules(rules: Sequence[Rule], leaves: Sequence[Leaf]) -> tuple[list[BoundRule], list[ParamGroup]]:
    """The rules in order, with partitions and wrappers opened, and the groups that they make."""
    bound_rules: list[BoundRule] = []
    _bind(rules, leaves, None, bound_rules)
    routes: dict[str, list[BoundRule]] = {leaf.path: [] for leaf in leaves}
    folded: set[BoundRule] = set()
    for bound in bound_rules:
        if isinstance(bound.rule, NormRule) and all(folded.issuperset(routes[path]) for path in bound.paths):
            folded.add(bound)
        for path in bound.paths:
            routes[path].append(bound)
    members = defaultdict(list)
    for path, route in routes.items():
        members[tuple(route)].append(path)
    groups = []
    for each, paths in members.items():
        _check(each, paths[0])
        count = len(folded.intersection(each))
        groups.append(ParamGroup(each[:count], each[count:], tuple(paths)))
    return bound_rules, groups


def _bind(
    rules: Sequence[Rule], leaves: Sequence[Leaf], nesting: Nesting | None, into: list[BoundRule]
) -> None:
    if not leaves:
        return
    for rule in rules:
        if isinstance(rule, Partition):
            for inner, members in rule.route(leaves):
                _bind(inner, members, nesting, into)
            continue
        if rule.scope not in ("element", "leaf", "tree"):
            raise FzeroError(
                f"the rule {rule.name!r} has the scope {rule.scope!r}; use 'element', 'leaf' or 'tree'"
            )
        into.append(bound := BoundRule(rule, tuple(leaf.path for leaf in leaves), len(into), nesting))
        for wrapped in wrapped_by(rule):
            if rule.scope != "element":
                raise FzeroError(f"the rule {rule.name!r} wraps another, so its scope must be 'element'")
            _bind(rules_of(rule.name, wrapped), leaves, Nesting(bound, id(wrapped)), into)


def _check(route: Sequence[BoundRule], path: str) -> None:
    if len(names := [bound.rule.name for bound in route if isinstance(bound.rule, Optimizer)]) > 1:
        raise FzeroError(f"{path!r} has the optimizers {names}; keep one, or divide leaves with fz.partition")
    watchers = [bound for bound in route if isinstance(bound.rule, FusedRule) and bound.rule.watches]
    others = route[: len(route) - len(watchers)]
    if any(bound in others or bound.nesting for bound in watchers):
        raise FzeroError(
            f"{path!r} has a rule after fz.ema, or around it, but it must see the update; put it last"
        )
    if not trains([bound.rule for bound in others]):
        raise FzeroError(f"{path!r} has no optimizer; give it one, or wrap it in fz.Frozen")
