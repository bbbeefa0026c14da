"""Sharded parameters as the loss sees them: tensors without storage, which gather themselves when used.

They are ordinary autograd leaves. Views and casts of one stay lazy; any other operation runs on the gathered
values. Autograd saves the lazy tensor, so backward and recomputation gather again by themselves.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from fzero import _torch
from fzero._torch import Operator, shares_memory, untraced, written_arguments
from fzero.errors import FzeroError
from fzero.layout.nodes import map_tree
from fzero.params.views import ParamView

aten = torch.ops.aten
# Returns the values. Its argument holds the units that the running operation needs, which must stay gathered.
Fetch = Callable[[set[Hashable]], Tensor]


class _Cast:
    """A copy in another dtype. It is made anew for each use, until something writes to it."""

    def __init__(self, source: Fetch, meta: Tensor) -> None:
        self.source, self.meta = source, meta
        self.written = False
        self.kept: Tensor | None = None

    def __call__(self, needed: set[Hashable]) -> Tensor:
        if self.kept is not None:
            return self.kept
        values = self.source(needed)
        copy = torch.empty_like(self.meta, device=values.device).copy_(values)
        if self.written:
            self.kept = copy
        return copy


@dataclass(frozen=True)
class Source:
    """Where a lazy tensor gets its values. If it is a cast or a view of one, `cast` is that copy."""

    path: str
    unit: Hashable
    fetch: Fetch
    cast: _Cast | None = None


class Lazy(ParamView):
    """A sharded weight, or a view or cast of one. It has a shape and a dtype, but no memory."""

    source: Source
    meta: Tensor  # the same view of a meta tensor, on which further views are tried

    @staticmethod
    def __new__(cls, source: Source, meta: Tensor, device: torch.device) -> "Lazy":
        lazy = _torch.make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
        )
        _torch.forbid_data_ptr(lazy)  # C++ extensions then raise, and do not get a null pointer
        lazy.source, lazy.meta, lazy.path = source, meta, source.path
        return lazy

    @classmethod
    def __torch_dispatch__(cls, func: Operator, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"<sharded {self.path!r}, shape {tuple(self.shape)}, {self.dtype}>"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def data_ptr(self) -> NoReturn:
        raise FzeroError(
            f"{self.path!r} is sharded and has no memory of its own; give this code fz.materialize(weight), "
            "or name its module in fz.from_module(model, materialize=...)"
        )

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self.clone().__dlpack__(**options)

    def check_writable(self) -> None:
        if self.source.cast is None:
            super().check_writable()
        else:
            self.source.cast.written = True

    def _alias(self) -> Tensor:
        return self.detach()


@untraced
def _dispatch(func: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    # Under inference mode, composite operations such as `to` and `reshape` arrive whole.
    result = func.decompose(*args, **kwargs) if torch.is_inference_mode_enabled() else NotImplemented
    if result is not NotImplemented:
        return result
    first = args[0] if args else None
    if isinstance(first, Lazy):
        if func.is_view and func not in _EAGER_VIEWS:
            return _view(func, first, args[1:], kwargs)
        # A cast may be written to later, so a copy of one cannot wait.
        if func is aten._to_copy.default and first.source.cast is None and _only_casts(first, kwargs):
            meta = _meta_like(first.meta, kwargs["dtype"])
            cast = _Cast(first.source.fetch, meta)
            return Lazy(Source(first.source.path, first.source.unit, cast, cast), meta, first.device)
    return _run(func, args, kwargs)


# These set a flag on the view that a wrapper cannot carry.
_EAGER_VIEWS = (aten._conj.default, aten._neg_view.default)


def _meta_like(meta: Tensor, dtype: torch.dtype) -> Tensor:
    if meta.is_contiguous():
        return torch.empty(meta.shape, dtype=dtype, device="meta")
    return torch.empty_like(meta, dtype=dtype)


def _only_casts(lazy: Lazy, kwargs: dict[str, Any]) -> bool:
    return (
        kwargs.get("dtype") not in (None, lazy.dtype)
        and kwargs.get("device") in (None, lazy.device)
        and kwargs.get("layout") in (None, torch.strided)
        and kwargs.get("memory_format") in (None, torch.preserve_format)
    )


def _view(func: Operator, base: Lazy, args: Any, kwargs: dict[str, Any]) -> Any:
    source = base.source

    def wrap(meta: Tensor, index: int | None) -> Lazy:
        def fetch(needed: set[Hashable]) -> Tensor:
            values = source.fetch(needed)
            if func is aten.as_strided.default:  # its offset counts from the start of the storage
                offset = values.storage_offset() - origin + meta.storage_offset()
                return values.as_strided(meta.shape, meta.stride(), offset)
            view = func(values, *args, **kwargs)
            return view if index is None else view[index]

        return Lazy(Source(source.path, source.unit, fetch, source.cast), meta, base.device)

    origin = base.storage_offset()
    # A view is an inference tensor exactly if its base is.
    inference = base.is_inference()
    with nullcontext() if inference == torch.is_inference_mode_enabled() else torch.inference_mode(inference):
        metas = func(base.meta, *args, **kwargs)
        return wrap(metas, None) if isinstance(metas, Tensor) else [wrap(x, i) for i, x in enumerate(metas)]


def _lazies(values: Any) -> Iterator[Lazy]:
    for value in values:
        if isinstance(value, Lazy):
            yield value
        elif isinstance(value, list | tuple):
            yield from _lazies(value)


def _run(func: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator on the gathered values of its lazy arguments."""
    for index, name in written_arguments(func).items():
        for lazy in _lazies([args[index] if index < len(args) else kwargs.get(name)]):
            lazy.check_writable()
            if torch.Tag.inplace_view in func.tags:
                raise FzeroError(
                    f"a cast of the sharded {lazy.path!r} cannot change its shape in place; use the form of "
                    f"{func.__name__.partition('.')[0]} without the underscore, or fz.materialize it first"
                )
    lazies = list(_lazies((*args, *kwargs.values())))
    needed = {lazy.source.unit for lazy in lazies}
    real = {id(lazy): lazy.source.fetch(needed) for lazy in lazies}
    result = func(*_unwrap(args, real), **{name: _unwrap(value, real) for name, value in kwargs.items()})
    return _own(result, lazies, real, bool(written_arguments(func)))


# These two are not closures: a recursive one is a cycle, and would keep the gathered values alive.
def _unwrap(value: Any, real: dict[int, Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return [_unwrap(each, real) for each in value]
    return real.get(id(value), value)


def _own(value: Any, lazies: list[Lazy], real: dict[int, Tensor], writes: bool) -> Any:
    """An operator's result, with no reference to gathered memory left in it."""
    if isinstance(value, list | tuple):
        return type(value)([_own(each, lazies, real, writes) for each in value])
    if not isinstance(value, Tensor):
        return value
    for lazy in lazies:
        if writes and value is real[id(lazy)]:
            return lazy
        # A few operations return a view without saying so, and the gathered memory will be reused.
        if shares_memory(value, real[id(lazy)]):
            return value.clone()
    return value


def materialize(tree: Any) -> Any:
    """Gives the sharded parameters in `tree` memory of their own, for code that needs a real pointer.

    Gradients flow through the copies. They live as long as anything holds them, autograd included, so
    call this inside an activation checkpoint to free them before backward. Other leaves pass as they are.

    >>> tx = fz.shard_optimizer(fz.zero(3))
    >>> state = fz.init(tx, {"w": torch.ones(4)})
    >>> fz.evaluate(lambda params: fz.materialize(params["w"]).data_ptr() > 0, state)
    True
    """
    return map_tree(lambda leaf: leaf.clone() if isinstance(leaf, Lazy) else leaf, tree)


@contextmanager
def materialized(lazies: list[Lazy]) -> Iterator[list[Tensor]]:
    """Like `materialize`, but autograd saves the lazy tensors in place of the copies, which frees them."""
    copies = [lazy.clone() for lazy in lazies]
    # An activation checkpoint has hooks of its own, and frees the copies anyway. torch.func allows none.
    if not _torch.can_hook_saved_tensors():
        yield copies
        return
    by_memory = {copy.data_ptr(): lazy for lazy, copy in zip(lazies, copies, strict=True) if copy.numel()}
    with torch.autograd.graph.saved_tensors_hooks(partial(_pack, by_memory), _unpack):
        yield copies


# Autograd calls these two from within a compiled block, and torch.compile would compile them for each tensor.
@untraced
def _pack(by_memory: dict[int, Lazy], tensor: Tensor) -> Callable[[], Tensor]:
    plain = type(tensor) is Tensor and tensor.layout == torch.strided
    lazy = by_memory.get(tensor.untyped_storage().data_ptr()) if plain else None
    if lazy is None or lazy.dtype != tensor.dtype:
        kept = tensor.detach()
        return lambda: kept
    shape, stride, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
    return lambda: lazy.detach().clone().as_strided(shape, stride, offset)


@untraced
def _unpack(packed: Callable[[], Tensor]) -> Tensor:
    return packed()
