"""Which objects are pytree nodes, and the walks over a caller's trees.

Besides optree's own nodes, those are dataclasses and the types that are registered with torch, or with optree
in any namespace. Such a type is adopted into fzero's namespaces when a walk first meets it, so the caller's
own `tree_map` goes on as before.
"""

import dataclasses
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import optree
from optree import PyTreeSpec
from torch import Tensor, nn

from fzero._torch import torch_node

Key = tuple[Any, ...]  # the way from the root of a tree to a leaf

# In the first namespace dicts keep their order, and in the second their keys are sorted.
_ORDERED, _SORTED = "fzero", "fzero.sorted"
# The mode is shared by all threads, so it is set once and never left.
_keeps_order = optree.dict_insertion_ordered(True, namespace=_ORDERED)
_keeps_order.__enter__()

_PLAIN = frozenset({dict, list, tuple, bool, int, float, str, type(None)})
_adopting = threading.Lock()


def register_node(kind: type, flatten: Callable[[Any], Any], unflatten: Callable[[Any, Any], Any]) -> None:
    """Makes `kind` a node for plain `optree.tree_map`, whose namespace has no public name."""
    namespace = vars(optree.registry)["__GLOBAL_NAMESPACE"]
    optree.register_pytree_node(kind, flatten, unflatten, namespace=namespace)


class Static(NamedTuple):
    """What an adopted node holds besides its children."""

    kind: type
    data: Any

    def __reduce__(self) -> tuple[Callable[..., "Static"], tuple[type, Any]]:
        # A structure may travel to a rank that has never met the type.
        return _unpickle_static, (self.kind, self.data)


def _unpickle_static(kind: type, data: Any) -> Static:
    _adopt(kind)
    return Static(kind, data)


class Fields(NamedTuple):
    """The `Static.data` of a dataclass."""

    children: tuple[str, ...]
    static: dict[str, Any]  # the fields that are marked so, and the attributes that are no fields


def _open_dataclass(node: Any) -> tuple[list[Any], Fields, tuple[str, ...]]:
    state = object.__getstate__(node)
    tables = state if isinstance(state, tuple) else (state,)  # its dict, and its slots
    static = {name: value for table in tables if table for name, value in table.items()}
    names = tuple(x.name for x in dataclasses.fields(node) if not is_static(x) and hasattr(node, x.name))
    children = [static.pop(name) if name in static else getattr(node, name) for name in names]
    return children, Fields(names, static), names


def is_static(field: dataclasses.Field[Any]) -> bool:
    """JAX and equinox mark a field with `static=True`, and flax with `pytree_node=False`."""
    return bool(field.metadata.get("static")) or not field.metadata.get("pytree_node", True)


def _build_dataclass(kind: type, fields: Fields, children: Iterable[Any]) -> Any:
    # Its constructor may want other arguments, or convert the values a second time.
    node: Any = object.__new__(kind)
    for name, value in (*zip(fields.children, children, strict=True), *fields.static.items()):
        object.__setattr__(node, name, value)
    return node


def _entry_of(kind: type) -> Any:
    return optree.register_pytree_node.get(kind, namespace=_ORDERED)  # type: ignore[attr-defined]


def _adopt(kind: type) -> None:
    """Makes `kind` a node in fzero's namespaces, if it can be opened."""
    with _adopting:
        if _entry_of(kind):
            return
        # optree has no public way to ask in which namespaces a type is known.
        known = list(vars(optree.registry)["_NODETYPE_REGISTRY"].values())
        if functions := torch_node(kind):
            _register(kind, *functions)
        elif entry := next((entry for entry in known if entry.type is kind), None):
            _register(kind, entry.flatten_func, entry.unflatten_func, entry.path_entry_type)
        elif dataclasses.is_dataclass(kind) and not issubclass(kind, nn.Module | dict | list):
            _register(kind, _open_dataclass, partial(_build_dataclass, kind))


def _register(
    kind: type,
    open_node: Callable[[Any], Any],
    build: Callable[[Any, Any], Any],
    entry_type: type[optree.PyTreeEntry] = optree.FlattenedEntry,
) -> None:
    def flatten_node(node: Any) -> Any:
        children, data, *keys = open_node(node)
        return children, Static(kind, data), *keys

    def build_node(static: Any, children: Iterable[Any]) -> Any:
        return build(static.data, children)

    for namespace in (_SORTED, _ORDERED):
        optree.register_pytree_node(
            kind, flatten_node, build_node, path_entry_type=entry_type, namespace=namespace
        )


def _meet(is_leaf: Callable[[Any], bool] | None, node: Any) -> bool:
    """optree asks this before it looks a type up, which is the moment to adopt it."""
    if is_leaf is not None and is_leaf(node):
        return True
    if type(node) not in _PLAIN and not isinstance(node, Tensor):
        _adopt(type(node))
    return False


def is_adopted(node: Any) -> bool:
    """Whether it is a node for fzero, though not for plain optree."""
    _meet(None, node)
    entry = _entry_of(type(node))
    return entry is not None and entry.namespace == _ORDERED


def dotted(keys: Iterable[object]) -> str:
    return ".".join(str(key) for key in keys)


def flatten(tree: Any, is_leaf: Any = None, *, sort: bool = False) -> tuple[list[Key], list[Any], PyTreeSpec]:
    """Keys, leaves and structure. Fields give their names, and unless told to `sort`, dicts keep order."""
    accessors, values, treespec = optree.tree_flatten_with_accessor(
        tree, partial(_meet, is_leaf), namespace=_SORTED if sort else _ORDERED
    )
    keys = [tuple(getattr(step, "field", step.entry) for step in each) for each in accessors]
    return keys, values, treespec


class Marked(NamedTuple):
    """A leaf, and the innermost mark around it."""

    key: Key
    value: Any
    mark: Any = None


def unmark(tree: Any, marks: tuple[type, ...], *, sort: bool = False) -> tuple[list[Marked], PyTreeSpec]:
    """Flattens a tree as if each of the `marks`, which wrap a subtree as their `value`, were not there."""
    keys, values, treespec = flatten(tree, lambda node: isinstance(node, marks), sort=sort)
    leaves, inner = [], {}
    for index, (key, value) in enumerate(zip(keys, values, strict=True)):
        if isinstance(value, marks):
            found, inner[index] = unmark(vars(value)["value"], marks, sort=sort)
            leaves += [Marked((*key, *leaf.key), leaf.value, leaf.mark or value) for leaf in found]
        else:
            leaves.append(Marked(key, value))
    if inner:
        indices = iter(range(len(values)))
        treespec = treespec.transform(None, lambda leaf: inner.get(next(indices), leaf))
    return leaves, treespec


def rename_keys(treespec: PyTreeSpec, rename: Callable[[Any], Any]) -> PyTreeSpec:
    """The same structure, with `rename` of each key of each dict."""

    def renamed(node: PyTreeSpec) -> PyTreeSpec:
        return flatten(dict.fromkeys(map(rename, node.entries()), 0))[2] if node.type is dict else node

    return treespec.transform(renamed)


def statics_of(treespec: PyTreeSpec) -> list[Static]:
    """What each adopted node keeps in the structure."""
    found: list[Any] = []
    treespec.walk(range(treespec.num_leaves), lambda kind, data, children: found.append(data))
    return [data for data in found if isinstance(data, Static)]


def open_node(node: Any) -> tuple[Sequence[Any], Sequence[Any], PyTreeSpec]:
    """The keys and the children of one node, and its structure. That of a leaf says `is_leaf()`."""
    _, children, treespec = flatten(node, lambda child: child is not node)
    return treespec.entries(), children, treespec


def child_of(node: Any, key: Any) -> Any:
    """The child at one of a structure's `entries()`. It raises LookupError or TypeError if there is none."""
    if type(node) in (dict, OrderedDict, list, tuple):
        return node[key]
    keys, children, _ = open_node(node)
    return dict(zip(keys, children, strict=False))[key]


def leaves_of(tree: Any) -> list[Any]:
    """The leaves in the order of `flatten`. Each tile of an update asks, so plain trees take a short cut."""
    if isinstance(tree, Tensor):
        return [tree]
    if type(tree) is dict:
        return [leaf for child in tree.values() for leaf in leaves_of(child)]
    if type(tree) is tuple or type(tree) is list:
        return [leaf for child in tree for leaf in leaves_of(child)]
    return optree.tree_leaves(tree, partial(_meet, None), namespace=_ORDERED)


def map_tree(fn: Callable[[Any], Any], tree: Any) -> Any:
    """The tree with `fn` of each leaf, called in the order of `flatten`."""
    if isinstance(tree, Tensor):
        return fn(tree)
    if type(tree) is dict:
        return {key: map_tree(fn, child) for key, child in tree.items()}
    if type(tree) is tuple or type(tree) is list:
        return type(tree)([map_tree(fn, child) for child in tree])
    return optree.tree_map(fn, tree, is_leaf=partial(_meet, None), namespace=_ORDERED)
