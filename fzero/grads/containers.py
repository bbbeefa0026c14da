"""Opens the containers that batches are made of, and builds them again around other values."""

import copy
import dataclasses
import operator
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import optree
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fzero.layout.constants import holds_arrays
from fzero.layout.nodes import is_adopted, is_static, open_node
from fzero.params.context import is_state

_SCALARS = {bool, int, float, str, bytes, type(None)}


class Opened(NamedTuple):
    keys: Sequence[Any]  # `Attribute`s, or else what goes between brackets
    values: Sequence[Any]
    build: Callable[[Sequence[Any]], Any]  # a container of the same type, around other values


class Attribute(str):
    """A key that is written after a dot."""


def spell_key(key: Any) -> str:
    return f".{key}" if isinstance(key, Attribute) else f"[{key!r}]".replace("'", '"')


def is_dataclass(node: Any) -> bool:
    return dataclasses.is_dataclass(node) and not isinstance(node, type)


def is_record(node: Any) -> bool:
    """Whether it is a dataclass or a registered class, either of which may as well be a config."""
    return is_dataclass(node) or (not isinstance(node, Mapping) and is_adopted(node))


def open_container(node: Any) -> Opened | None:
    """One level of a pytree node, a mapping or a dataclass. Anything else gives None."""
    if type(node) in _SCALARS or isinstance(node, Tensor | np.ndarray | PackedSequence) or is_state(node):
        return None
    if type(node) in (list, tuple):
        # Long lists of numbers are common, and there is nothing to find in them.
        return None if set(map(type, node)) <= _SCALARS else Opened(range(len(node)), node, type(node))
    values, treespec = optree.tree_flatten(node, lambda child: child is not node, none_is_leaf=True)
    if not treespec.is_leaf():
        fields = getattr(node, "_fields", None)
        return Opened([*map(Attribute, fields)] if fields else treespec.entries(), values, treespec.unflatten)
    if isinstance(node, UserDict):
        # A tokenizer's output keeps a record for each sample beside its items.
        items = dict(node) | {Attribute(name): x for name, x in vars(node).items() if name == "_encodings"}
        return Opened(list(items), list(items.values()), partial(_copy_with, node, list(items)))
    if isinstance(node, Mapping):
        return Opened(list(node), list(node.values()), partial(_mapping_like, node))
    if is_dataclass(node):
        static = {field.name for field in dataclasses.fields(node) if is_static(field)}
        found = {name: x for name, x in attributes(node).items() if name not in static or holds_arrays(x)}
        return Opened(list(found), list(found.values()), partial(_copy_with, node, list(found)))
    keys, children, structure = open_node(node)  # registered with torch, or in a namespace of optree
    return None if structure.is_leaf() else Opened(keys, children, structure.unflatten)


def attributes(node: Any) -> dict[Attribute, Any]:
    """What an object holds, in its dict or in slots."""
    state = object.__getstate__(node)
    tables = state if isinstance(state, tuple) else (state,)
    return {Attribute(name): value for table in tables if table for name, value in table.items()}


def _copy_with(node: Any, keys: Sequence[Any], values: Sequence[Any]) -> Any:
    # Its constructor may want other arguments, or convert the values a second time.
    new = copy.copy(node)
    if isinstance(new, UserDict):
        new.data = {}
    for key, value in zip(keys, values, strict=True):
        if isinstance(key, Attribute):
            object.__setattr__(new, key, value)
        else:
            new.data[key] = value
    return new


def _mapping_like(mapping: Any, values: Sequence[Any]) -> Any:
    items = dict(zip(mapping, values, strict=True))
    try:
        return type(mapping)(items)
    except TypeError:
        return items


def map_tensors(
    fn: Callable[[Tensor], Tensor],
    node: Any,
    closed: Callable[[Any], bool] = lambda node: False,
    above: tuple[int, ...] = (),
) -> Any:
    """Applies `fn` to the tensors outside `closed` containers. What does not change stays the same object."""
    if isinstance(node, Tensor):
        return fn(node)
    if isinstance(node, PackedSequence):  # torch reads its `batch_sizes` on the host
        order, inverse = (x if x is None else fn(x) for x in (node.sorted_indices, node.unsorted_indices))
        return node._replace(data=fn(node.data), sorted_indices=order, unsorted_indices=inverse)
    if id(node) in above or is_state(node) or closed(node) or (opened := open_container(node)) is None:
        return node
    values = [map_tensors(fn, value, closed, (*above, id(node))) for value in opened.values]
    return node if all(map(operator.is_, values, opened.values)) else opened.build(values)
