"""A caller's pytree, described as a table of leaves with dotted paths."""

import codecs
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, get_args

import optree
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fzero.errors import FzeroError
from fzero.layout.carried import Carried
from fzero.layout.constants import check_constant, check_static_fields
from fzero.layout.nodes import Marked, dotted, register_node, rename_keys, unmark
from fzero.layout.overlaps import overlaps

Kind = Literal["trained", "frozen", "buffer"]
Merge = Literal["mean", "sum", "max", "first", "none"]


@dataclass(frozen=True, eq=False)
class Frozen:
    """Marks a weight, or a subtree of them, that is not trained. It is sharded and cast like the others.

    A `Buffer` inside stays a buffer, and a Python number is a constant.

    >>> params = {"w": torch.ones(2), "base": fz.Frozen({"table": torch.ones(2), "scale": 0.1})}
    >>> list(fz.init(fz.adam(0.1), params).opt_state)
    ['w']
    """

    value: Any


@dataclass(frozen=True, eq=False)
class Buffer:
    """Marks a tensor that the loss may update or replace. It stays whole, and keeps its dtype.

    `merge` says what a step makes of the values of the ranks that had data: their "mean" (the default for
    floats), their "max" (for the rest), the "sum" of their changes, the "first" such rank's, or "none".
    One that is not `persistent` is by default not merged, and checkpoints and exports leave it out.
    Around a subtree, it marks each tensor in it.

    >>> def loss_fn(params, batch):
    ...     params["seen"].add_(len(batch))
    ...     return (params["w"] * batch).sum()
    >>> tx = fz.sgd(0.1)
    >>> state = fz.init(tx, {"w": torch.ones(2), "seen": fz.Buffer(torch.tensor(0))})
    >>> state, _ = fz.make_step(tx, loss_fn)(state, torch.ones(3, 2))
    >>> int(state.params["seen"])
    3
    """

    value: Any
    persistent: bool = True
    merge: Merge | None = None

    def __post_init__(self) -> None:
        if self.merge is not None:
            check_merge("Buffer: merge", self.merge)


def check_merge(owner: str, merge: Any) -> Merge:
    if merge not in get_args(Merge):
        raise FzeroError(f"{owner} must be one of {get_args(Merge)}, not {merge!r}")
    return merge


register_node(Frozen, lambda node: ([node.value], None), lambda _, values: Frozen(*values))
register_node(
    Buffer, lambda node: ([node.value], (node.persistent, node.merge)), lambda how, x: Buffer(*x, *how)
)
MARKS = (Frozen, Buffer)


@dataclass(frozen=True)
class Origin:
    """What a module knows about one of its tensors, beyond the values."""

    name: str = ""
    aliases: tuple[str, ...] = ()  # its other names, if it is tied
    embedding: bool = False
    block: str = ""  # the outermost submodule around it that needs all its weights at once, as a compiled one
    fp32: bool = False  # its layer's kernel wants it in the dtype of its running statistics
    exact: bool = False  # it is a part of a quantised weight, so no precision changes its dtype
    fp32_under: tuple[torch.dtype, ...] = ()  # the 16-bit dtypes in which transformers keeps it in fp32
    apply: Any = None  # its module's `Apply`, if that has a model of transformers or adapters of peft
    initialize: Callable[[Tensor], Tensor] | None = None
    overlaps: tuple[str, ...] = ()  # the names of other tensors that share its memory
    meta_writes: int = 0  # how often construction wrote to it, if it is on the meta device
    set_in_constructor: bool = False  # it is on the meta device, and some `__init__` seems to initialise it
    carried: tuple[
        Carried, ...
    ] = ()  # by the module's tensor, and by the one that `init` got if that differs


class ModuleKey(str):
    """A key of the dict that `from_module` returns. It carries an `Origin` through any map over that dict."""

    origin: Origin

    def __deepcopy__(self, memo: object) -> "ModuleKey":
        return self

    def __reduce__(self) -> tuple[Callable[..., str], tuple[str, str]]:
        # It unpickles as a plain str. `torch.load` refuses to call `str`, but allows `codecs.encode`, and
        # rot13 undoes itself.
        return codecs.encode, (codecs.encode(self, "rot13"), "rot13")


# For callers who make new keys from the old ones, each tensor's origins are also found by its identity.
_by_tensor: Any = WeakTensorKeyDictionary()


def module_key(tensor: Tensor, origin: Origin) -> ModuleKey:
    key = ModuleKey(origin.name)
    key.origin = _by_tensor.setdefault(tensor, {})[origin.name] = origin
    return key


@dataclass(frozen=True)
class Leaf:
    """One tensor of a tree, without its values."""

    path: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    kind: Kind
    aliases: tuple[str, ...] = ()  # the other paths of a tied tensor
    persistent: bool = True
    origin: Origin = field(default=Origin(), compare=False)
    merge: Merge | None = None  # as its `Buffer` asks
    overlaps: tuple[str, ...] = field(default=(), compare=False)  # the leaves that shared memory with it

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def matches(self, pattern: str) -> bool:
        return any(fnmatchcase(name, pattern) for name in (self.path, *self.aliases))


class Position(NamedTuple):
    """What stands at one place of a pytree: the leaf at `path`, or else a constant such as a number."""

    name: str  # its own keys, joined. That differs from `path` at the later places of a tied leaf
    path: str | None
    constant: object = None


@dataclass(frozen=True)
class Tree:
    """The structure of a pytree. A tensor that stands in several positions is one leaf."""

    leaves: tuple[Leaf, ...]
    treespec: optree.PyTreeSpec
    positions: tuple[Position, ...]
    floats: tuple[str, ...] = ()  # the Python floats that nothing marks as constants

    def build(self, tensors: Mapping[str, Any]) -> Any:
        """The caller's pytree, around these tensors by path."""
        values = [constant if path is None else tensors[path] for _, path, constant in self.positions]
        return self.treespec.unflatten(values)

    def by_path(self, tree: Any) -> dict[str, Tensor]:
        """The reverse of `build`."""
        values: list[Any] = self.treespec.flatten_up_to(tree)
        return {each.path: value for each, value in zip(self.positions, values, strict=True) if each.path}

    def in_order(self, paths: Sequence[str]) -> "Tree":
        by_path = {leaf.path: leaf for leaf in self.leaves}
        return replace(self, leaves=tuple(by_path[path] for path in paths))


def path_of(key: Iterable[object]) -> str:
    return dotted(key) or "value"


def describe(params: Any) -> tuple[Tree, dict[str, Tensor]]:
    """Splits a pytree into its description and its tensors by path."""
    found, treespec = unmark(params, MARKS)
    check_static_fields(treespec)
    leaves: dict[int, Leaf] = {}
    tensors: dict[str, Tensor] = {}
    positions = []
    owners: dict[str, int] = {}  # the id of the tensor that each path or alias stands for
    for marked in found:
        path = path_of(marked.key)
        if not isinstance(marked.value, Tensor):
            positions.append(_describe_constant(path, marked))
            continue
        leaf, tensor = _describe_leaf(path, marked), marked.value
        for name in (path, *leaf.aliases):
            if owners.setdefault(name, id(tensor)) != id(tensor):
                first_path = leaves[owners[name]].path
                tied = "" if first_path == path else f" ({first_path!r} and {path!r}, through a tie)"
                raise FzeroError(f"two leaves have the path {name!r}{tied}; rename one of them")
        if first := leaves.get(id(tensor)):
            if (first.kind, first.merge) != (leaf.kind, leaf.merge):
                raise FzeroError(f"{first.path!r} and {path!r} are one tensor; mark both in the same way")
            names = dict.fromkeys((first.path, *first.aliases, path, *leaf.aliases))
            leaf = replace(first, aliases=tuple(names)[1:])
        leaves[id(tensor)], tensors[leaf.path] = leaf, tensor
        positions.append(Position(path, leaf.path))
    if not leaves:
        raise FzeroError("params holds no tensors; pass a pytree of them, such as fz.from_module(model)[0]")
    treespec = rename_keys(treespec, lambda key: str(key) if isinstance(key, ModuleKey) else key)
    floats = tuple(path_of(x.key) for x in found if _is_float(x.value) and not isinstance(x.mark, Frozen))
    return Tree(_with_overlaps(leaves.values(), tensors), treespec, tuple(positions), floats), tensors


def _with_overlaps(leaves: Iterable[Leaf], tensors: Mapping[str, Tensor]) -> tuple[Leaf, ...]:
    """Memory that was shared in a module counts too, as the caller may have cloned the params since."""
    found, marked = overlaps(tensors), []
    for leaf in leaves:
        paths = (*found.get(leaf.path, ()), *_as_paths(leaf.path, leaf.origin, leaf.origin.overlaps))
        others = tuple(path for path in paths if path in tensors and path != leaf.path)
        marked.append(replace(leaf, overlaps=others) if others else leaf)
    return tuple(marked)


def _is_float(value: object) -> bool:
    return isinstance(value, numbers.Complex) and not isinstance(value, numbers.Integral)


def _describe_constant(path: str, marked: Marked) -> Position:
    check_constant(path, marked.value)
    if isinstance(marked.mark, Buffer) and marked.mark.value is marked.value:
        kind = type(marked.value).__name__
        raise FzeroError(f"the buffer {path!r} is a {kind}, not a tensor; convert it with torch.as_tensor")
    return Position(path, None, marked.value)


def _describe_leaf(path: str, marked: Marked) -> Leaf:
    key, tensor, mark = marked.key[-1] if marked.key else None, marked.value, marked.mark
    kind: Kind = "trained" if mark is None else "frozen" if isinstance(mark, Frozen) else "buffer"
    if not path.strip("."):
        raise FzeroError(f"the path {path!r} has no name between its dots; rename that leaf")
    if tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor):
        raise FzeroError(f"leaf {path!r} is sparse or has no shape yet; pass a dense tensor")
    if kind == "trained" and not (tensor.is_floating_point() or tensor.is_complex()):
        raise FzeroError(
            f"leaf {path!r} is {tensor.dtype} and cannot be trained; wrap it in fz.Frozen or fz.Buffer"
        )
    known = sorted(_by_tensor.get(tensor, {}).values(), key=lambda o: path.endswith(o.name) * len(o.name))
    origin = key.origin if isinstance(key, ModuleKey) else known[-1] if known else Origin()
    if not any(each.belongs_to(tensor) for each in origin.carried):
        origin = replace(origin, carried=(*origin.carried, Carried.of(tensor)))
    aliases = _as_paths(path, origin, origin.aliases)
    persistent, merge = (mark.persistent, mark.merge) if kind == "buffer" else (True, None)
    return Leaf(path, tuple(tensor.shape), tensor.dtype, kind, aliases, persistent, origin, merge)


def _as_paths(path: str, origin: Origin, names: Iterable[str]) -> tuple[str, ...]:
    """Other names of the module that has the leaf at `path`. The caller may have nested its dict."""
    prefix = path.removesuffix(origin.name)
    return tuple(prefix + name for name in names) if path.endswith(origin.name) else ()


def as_patterns(owner: str, patterns: str | Iterable[str]) -> tuple[str, ...]:
    several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    listed: tuple[Any, ...] = tuple(patterns) if several else (patterns,)
    if not all(isinstance(pattern, str) for pattern in listed):
        raise FzeroError(f"{owner} takes globs over leaf paths, such as '*.bias', not {patterns!r}")
    return listed


def no_match(owner: str, pattern: str, names: Sequence[str]) -> FzeroError:
    near = get_close_matches(pattern, names, n=3, cutoff=0.3) or list(names[:3])
    return FzeroError(
        f"{owner}: the pattern {pattern!r} matches nothing; it is a glob over whole paths like {near}"
    )


def first_matches(owner: str, patterns: Iterable[str], leaves: Sequence[Leaf]) -> dict[str, str]:
    """Maps each leaf's path to the first pattern that matches it. Every pattern must match some leaf."""
    found: dict[str, str] = {}
    for pattern in patterns:
        matched = [leaf.path for leaf in leaves if leaf.matches(pattern)]
        if not matched:
            raise no_match(owner, pattern, [leaf.path for leaf in leaves])
        for path in matched:
            found.setdefault(path, pattern)
    return found
