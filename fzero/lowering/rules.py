"""Lowers a chain's rules: which of them each trained leaf passes through."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fzero.errors import FzeroError
from fzero.layout.tree import Leaf, first_matches
from fzero.transforms.optimizers import Optimizer
from fzero.transforms.recipe import Clip, Partition, Rule
from fzero.transforms.rules import UserRule


@dataclass(frozen=True, eq=False)
class BoundRule:
    """One rule of the chain, with the leaves that it serves."""

    rule: Rule
    paths: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class ParamGroup:
    """The leaves that pass through the same rules."""

    rules: tuple[BoundRule, ...]
    paths: tuple[str, ...]

    @property
    def optimizer(self) -> Optimizer | None:
        return next((bound.rule for bound in self.rules if isinstance(bound.rule, Optimizer)), None)

    @property
    def fused(self) -> bool:
        """Whether one kernel can do it all: a clip only changes the factor on the gradient."""
        *first, last = (bound.rule for bound in self.rules)
        return isinstance(last, Optimizer) and all(isinstance(rule, Clip) for rule in first)


def lower_rules(rules: Sequence[Rule], leaves: Sequence[Leaf]) -> tuple[list[BoundRule], list[ParamGroup]]:
    """The rules in the order in which they run, with partitions opened, and the groups that they make."""
    served = {bound: set(bound.paths) for bound in _bind(rules, leaves) if bound.paths}
    members = defaultdict(list)
    for leaf in leaves:
        route = tuple(bound for bound, paths in served.items() if leaf.path in paths)
        members[route].append(leaf.path)
    groups = [ParamGroup(route, tuple(paths)) for route, paths in members.items()]
    for group in groups:
        _check([bound.rule for bound in group.rules], group.paths[0])
    return list(served), groups


def _check(rules: list[Rule], path: str) -> None:
    if len(names := [rule.name for rule in rules if isinstance(rule, Optimizer)]) > 1:
        raise FzeroError(f"{path!r} has the optimizers {names}; keep one, or divide leaves with fz.partition")
    watching = [isinstance(rule, UserRule) and rule.watches for rule in rules]
    if watching != sorted(watching):
        raise FzeroError(f"{path!r} has a rule after fz.ema, which must see the update; put it last")
    if all(isinstance(rule, Clip) for rule in rules[: watching.count(False)]):
        raise FzeroError(f"{path!r} has no optimizer; give it one, or wrap it in fz.Frozen")


def _bind(rules: Sequence[Rule], leaves: Sequence[Leaf]) -> Iterator[BoundRule]:
    for rule in rules:
        if not isinstance(rule, Partition):
            yield BoundRule(rule, tuple(leaf.path for leaf in leaves))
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
            yield from _bind(inner, members)
