"""Gives different leaves different rules."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fzero.errors import FzeroError
from fzero.layout.nodes import dotted, unmark
from fzero.layout.tree import MARKS, Leaf, no_match
from fzero.transforms.protocol import Rule, rules_of
from fzero.transforms.recipe import Transform, spell

LeafFunction = Callable[[str, tuple[int, ...]], Any]  # of a leaf's path and shape


@dataclass(frozen=True)
class _Lookup:
    """A pytree of flags or labels. One that stands for a subtree covers all leaves in it."""

    by_path: tuple[tuple[str, Hashable], ...]

    @staticmethod
    def of(tree: Any) -> "_Lookup":
        return _Lookup(tuple((dotted(leaf.key), leaf.value) for leaf in unmark(tree, MARKS)[0]))

    def __call__(self, path: str, shape: tuple[int, ...]) -> Hashable:
        for prefix, value in self.by_path:
            if not prefix or f"{path}.".startswith(f"{prefix}."):
                return value
        raise FzeroError(
            f"the mask or the labels have no entry for {path!r}; use the structure of the params"
        )


@dataclass(frozen=True)
class _Labelled:
    labels: LeafFunction
    label: Hashable

    def __call__(self, path: str, shape: tuple[int, ...]) -> bool:
        return bool(self.labels(path, shape) == self.label)


Mask = tuple[str, ...] | LeafFunction  # globs, or a test


def as_mask(owner: str, mask: Any) -> Mask:
    """From a glob or several, a function of path and shape, a boolean, or a pytree of booleans."""
    if callable(mask):
        return _leaf_function(owner, mask)
    lookup = _Lookup.of(sorted(mask, key=str) if isinstance(mask, set | frozenset) else mask)
    values: list[Any] = [value for _, value in lookup.by_path]
    if values and all(isinstance(value, str) for value in values) and not isinstance(mask, Mapping):
        return tuple(values)
    if values and all(isinstance(value, bool) for value in values):
        return lookup
    shown = "a tensor" if isinstance(mask, Tensor) else f"{mask!r:.200}"
    raise FzeroError(
        f"{owner} takes globs such as '*.bias', a function of (path, shape), or a pytree of booleans, "
        f"not {shown}"
    )


def _leaf_function(owner: str, function: Any) -> LeafFunction:
    try:
        inspect.signature(function).bind("path", ())
    except (TypeError, ValueError):
        raise FzeroError(
            f"{owner} takes a function of a leaf's path and shape, as in lambda path, shape: len(shape) > 1, "
            f"not {spell(function)}"
        ) from None
    return function


def select(owner: str, mask: Mask, leaves: Sequence[Leaf], *, allow_empty: bool = False) -> set[str]:
    """The paths that the mask chooses. A glob that matches nothing is taken for a typing error."""
    if callable(mask):
        return {leaf.path for leaf in leaves if mask(leaf.path, leaf.shape)}
    chosen = set()
    for glob in mask:
        matched = {leaf.path for leaf in leaves if leaf.matches(glob)}
        if not (matched or allow_empty):
            raise no_match(owner, glob, [leaf.path for leaf in leaves])
        chosen |= matched
    return chosen


@dataclass(frozen=True)
class Partition(Rule):
    """Lowering replaces it by the rules of its groups. Leaves that no mask chooses get those of `rest`."""

    name = "partition"
    groups: tuple[tuple[Mask, tuple[Rule, ...]], ...]
    rest: tuple[Rule, ...] | None = None
    allow_empty: bool = False

    def route(self, leaves: Sequence[Leaf]) -> Iterator[tuple[tuple[Rule, ...], list[Leaf]]]:
        owner, left = "partition" if self.rest is None else "masked", list(leaves)
        for mask, rules in self.groups:
            chosen = select(owner, mask, leaves, allow_empty=self.allow_empty)
            members = [leaf for leaf in left if leaf.path in chosen]
            if not (members or self.allow_empty or self.rest is not None):
                raise _empty_group(mask, chosen)
            left = [leaf for leaf in left if leaf.path not in chosen]
            yield rules, members
        if left and self.rest is None:
            raise self._no_group(left)
        yield self.rest or (), left

    def _no_group(self, leaves: Sequence[Leaf]) -> FzeroError:
        if isinstance(first := self.groups[0][0], _Labelled):
            label = first.labels(leaves[0].path, leaves[0].shape)
            return FzeroError(f"partition: {leaves[0].path!r} has the label {label!r}, which is not a group")
        paths = [leaf.path for leaf in leaves[:5]]
        return FzeroError(f"partition: no pattern matches {paths}; add a last group '*', or use fz.Frozen")


def _empty_group(mask: Mask, chosen: set[str]) -> FzeroError:
    name = repr(mask.label) if isinstance(mask, _Labelled) else spell(mask if callable(mask) else mask[0])
    if chosen:
        return FzeroError(f"partition: earlier patterns take all that {name} matches; put it before them")
    return FzeroError(f"partition: the group {name} has no leaf; pass allow_empty=True if that may be so")


def partition(groups: Mapping[Any, Transform], labels: Any = None, *, allow_empty: bool = False) -> Transform:
    """Gives each trained leaf the rule, or chain of rules, of the first group that takes it.

    A key is a glob over paths, or a test `fn(path, shape)`. With `labels`, a function of the same or a
    pytree, the keys are labels. A group that gets no leaf is an error, unless `allow_empty`.

    >>> tx = fz.partition({"*.bias": fz.adamw(1e-3, weight_decay=0.0), "*": fz.adamw(1e-3, weight_decay=0.1)})
    >>> tx = fz.partition({1: fz.adam(1e-3), 2: fz.muon(0.02)}, lambda path, shape: len(shape))
    """
    if not isinstance(groups, Mapping) or not groups:
        raise FzeroError(f"partition takes a dict such as {{'*': fz.adam(1e-3)}}, not {groups!r}")
    if labels is None:
        masks = [as_mask("partition", key) for key in groups]
    else:
        label = _leaf_function("partition: labels", labels) if callable(labels) else _Lookup.of(labels)
        masks = [_Labelled(label, key) for key in groups]
    chains = [rules_of(f"partition, in the group {spell(key)}", tx) for key, tx in groups.items()]
    return Partition(tuple(zip(masks, chains, strict=True)), allow_empty=bool(allow_empty))
