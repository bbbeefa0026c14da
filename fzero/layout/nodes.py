"""Which objects are pytree nodes, and the walks over a caller's trees."""

from collections.abc import Callable, Iterable
from typing import Any

import optree
from torch import Tensor


def dotted(keys: Iterable[object]) -> str:
    return ".".join(str(key) for key in keys)


def flatten(tree: Any, is_leaf: Any = None) -> tuple[list[tuple[Any, ...]], list[Any], optree.PyTreeSpec]:
    """Keys, leaves and structure. Named tuples give their field names, and dicts keep their order."""
    with optree.dict_insertion_ordered(True, namespace="fzero"):
        accessors, values, treespec = optree.tree_flatten_with_accessor(tree, is_leaf, namespace="fzero")
    keys = [tuple(getattr(step, "field", step.entry) for step in each) for each in accessors]
    return keys, values, treespec


def leaves_of(tree: Any) -> list[Any]:
    """The leaves in the order of `flatten`. Plain containers take a short cut, as each tile asks."""
    if isinstance(tree, Tensor):
        return [tree]
    if type(tree) is dict:
        return [leaf for child in tree.values() for leaf in leaves_of(child)]
    if type(tree) is tuple or type(tree) is list:
        return [leaf for child in tree for leaf in leaves_of(child)]
    return flatten(tree)[1]


def map_tree(fn: Callable[[Any], Any], tree: Any) -> Any:
    """The tree with `fn` of each leaf, called in the order of `flatten`."""
    if isinstance(tree, Tensor):
        return fn(tree)
    if type(tree) is dict:
        return {key: map_tree(fn, child) for key, child in tree.items()}
    if type(tree) is tuple or type(tree) is list:
        return type(tree)([map_tree(fn, child) for child in tree])
    _, leaves, treespec = flatten(tree)
    return treespec.unflatten([fn(leaf) for leaf in leaves])
