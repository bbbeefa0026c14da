"""Reads values for a state's leaves from a dict by path, or from a tree in the caller's own structure."""

from collections.abc import Mapping
from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.layout.nodes import unmark
from fzero.layout.tree import MARKS, Tree, path_of


def values_by_path(tree: Tree, given: Any, owner: str, *, same_constants: bool = False) -> dict[str, Any]:
    """What `given` has for each leaf. A name that `tree` lacks stays, for the caller to refuse.

    Keys are joined by dots, so both forms read alike, and either may leave leaves out or give None for them.
    Constants are passed over; with `same_constants`, one that has plainly changed is refused.
    """
    if isinstance(given, Mapping) and all(isinstance(value, Tensor) for value in given.values()):
        named = [(path_of([key]), value) for key, value in given.items()]
    else:
        named = [(path_of(leaf.key), leaf.value) for leaf in unmark(given, MARKS)[0]]
    paths = {name: leaf.path for leaf in tree.leaves for name in (leaf.path, *leaf.aliases)}
    constants = {each.name: each.constant for each in tree.positions if each.path is None}
    values: dict[str, Any] = {}
    names: dict[str, str] = {}  # under which each value came
    for name, value in named:
        if name in constants and name not in paths:
            if same_constants and _has_changed(constants[name], value):
                raise FzeroError(
                    f"{owner}[{name!r}] is the constant {constants[name]!r}, which cannot become {value!r}; "
                    "give fz.init a value that changes as fz.Frozen(tensor)"
                )
            continue
        path = paths.get(name, name)
        if path in values and not _are_equal(values[path], value):
            raise FzeroError(
                f"{owner} has different values at {names[path]!r} and {name!r}, which are one leaf; give "
                "both the same, or one of them None"
            )
        values[path], names[path] = value, name
    return values


def _has_changed(old: object, new: object) -> bool:
    # Other objects, such as modules, need not equal their own copies.
    comparable = isinstance(old, Number | str | Enum)
    return isinstance(new, Tensor) or (comparable and old is not new and old != new)


def _are_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if not (isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape):
        return False
    return torch.allclose(first, second.to(first), rtol=0, atol=0, equal_nan=True)
