"""Sharded parameters as the loss sees them: tensors without storage, which gather themselves when used.

They are ordinary autograd leaves. Views and casts of one stay lazy; any other operation runs on the gathered
values. Autograd saves the lazy tensor, so backward and recomputation gather again by themselves.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fzero import _torch
from fzero._torch import Operator, never_compiled, shares_memory, times_written, written_arguments
from fzero.errors import FzeroError
from fzero.layout.nodes import map_tree
from fzero.params.views import ParamView, written_error

aten = torch.ops.aten
# Returns memory. Its argument holds the units that the running operation needs, which must stay gathered.
Fetch = Callable[[set[Hashable]], Tensor]


class _Cast:
    """A copy in another dtype. It is made anew for each use, until something writes to it."""

    def __init__(self, original: Fetch, meta: Tensor) -> None:
        self.original, self.meta = original, meta
        self.written = False
        self.kept: Tensor | None = None

    def __call__(self, needed: set[Hashable]) -> Tensor:
        if self.kept is not None:
            return self.kept
        values = self.original(needed)
        copy = torch.empty_like(self.meta, device=values.device).copy_(values)
        if self.written:
            self.kept = copy
        return copy


@dataclass(eq=False)
class Source:
    """The memory behind a lazy tensor and all its views. If that is a cast, `cast` is the copy."""

    path: str
    unit: Hashable
    fetch: Fetch
    start: int = 0  # the place in what `fetch` returns that stands for a lazy tensor's storage offset of 0
    # Says whether the caller may keep what `fetch` has just returned, and sees to it that it stays valid.
    lend: Callable[[], bool] = lambda: False
    cast: _Cast | None = None
    lending: bool = False  # a clone is then the memory itself, if that can be lent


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
    @never_compiled
    def __torch_dispatch__(cls, func: Operator, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        # Under inference mode, composite operations such as `to` and `reshape` arrive whole.
        result = func.decompose(*args, **kwargs) if torch.is_inference_mode_enabled() else NotImplemented
        if result is not NotImplemented:
            return result
        if isinstance(first, Lazy):
            if func.is_view and func not in _EAGER_VIEWS:
                return _view(func, first, args[1:], kwargs)
            # A cast may be written to later, so a copy of one cannot wait.
            if func is _TO_COPY and first.source.cast is None and _only_casts(first, kwargs):
                return _cast(first, kwargs["dtype"])
            if func is _CLONE and first.source.lending:
                return _borrow(first)
        return _run(func, args, kwargs)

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


_TO_COPY, _CLONE = aten._to_copy.default, aten.clone.default
# These set a flag on the view that a wrapper cannot carry.
_EAGER_VIEWS = (aten._conj.default, aten._neg_view.default)


def _values(source: Source, meta: Tensor, needed: set[Hashable]) -> Tensor:
    """The view `meta` of the real memory, in one step however many views led to it."""
    memory = source.fetch(needed)
    offset = memory.storage_offset() + source.start + meta.storage_offset()
    return memory.as_strided(meta.shape, meta.stride(), offset)


def _cast(lazy: Lazy, dtype: torch.dtype) -> Lazy:
    if lazy.meta.is_contiguous():
        meta = torch.empty(lazy.shape, dtype=dtype, device="meta")
    else:
        meta = torch.empty_like(lazy.meta, dtype=dtype)
    cast = _Cast(partial(_values, lazy.source, lazy.meta), meta)
    return Lazy(Source(lazy.path, lazy.source.unit, cast, cast=cast), meta, lazy.device)


def _only_casts(lazy: Lazy, kwargs: dict[str, Any]) -> bool:
    return (
        kwargs.get("dtype") not in (None, lazy.dtype)
        and kwargs.get("device") in (None, lazy.device)
        and kwargs.get("layout") in (None, torch.strided)
        and kwargs.get("memory_format") in (None, torch.preserve_format)
    )


def _view(func: Operator, base: Lazy, args: Any, kwargs: dict[str, Any]) -> Any:
    if base.is_inference() != torch.is_inference_mode_enabled():
        # A view is an inference tensor exactly if its base is.
        with torch.inference_mode(base.is_inference()):
            return _view(func, base, args, kwargs)
    source, original = base.source, base.meta
    meta = _torch.native(func)(original, *args, **kwargs)
    if not isinstance(meta, Tensor):
        return [Lazy(source, each, base.device) for each in meta]
    if meta.dtype != original.dtype:  # its offsets and strides count other elements

        def fetch(needed: set[Hashable], source: Source = source) -> Tensor:
            return func(_values(source, original, needed), *args, **kwargs)

        source = Source(source.path, source.unit, fetch, -int(meta.storage_offset()), cast=source.cast)
    return Lazy(source, meta, base.device)


def _lazies(values: Iterable[Any]) -> list[Lazy]:
    found = []
    for value in values:
        if isinstance(value, Lazy):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _lazies(value)
    return found


def _run(func: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator on the gathered values of its lazy arguments."""
    written = written_arguments(func) if _torch.is_mutating(func) else {}
    for index, name in written.items():
        for lazy in _lazies([args[index] if index < len(args) else kwargs.get(name)]):
            lazy.check_writable()
            if torch.Tag.inplace_view in func.tags:
                raise FzeroError(
                    f"a cast of the sharded {lazy.path!r} cannot change its shape in place; use the form of "
                    f"{func.__name__.partition('.')[0]} without the underscore, or fz.materialize it first"
                )
    lazies, needed, real = _lazies((*args, *kwargs.values())), set(), {}
    for lazy in lazies:
        needed.add(lazy.source.unit)
    for lazy in lazies:
        real[id(lazy)] = _values(lazy.source, lazy.meta, needed)
    if kwargs:
        kwargs = dict(zip(kwargs, _unwrap(kwargs.values(), real), strict=True))
    return _own(_torch.native(func)(*_unwrap(args, real), **kwargs), lazies, real, bool(written))


# These two are not closures: a recursive one is a cycle, and would keep the gathered values alive.
def _unwrap(values: Iterable[Any], real: dict[int, Tensor]) -> list[Any]:
    unwrapped = []
    for each in values:
        unwrapped.append(_unwrap(each, real) if isinstance(each, list | tuple) else real.get(id(each), each))
    return unwrapped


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
    """Like `materialize`, but it lends the gathered memory itself, and so refuses writes.

    Autograd saves the lazy tensors in the place of the real ones, so the memory is free until backward.
    """
    weights = [_real_twin(lazy) for lazy in lazies]
    # An activation checkpoint has hooks of its own, and frees the weights anyway. torch.func allows none.
    if _torch.can_hook_saved_tensors():
        storages = [x.untyped_storage() for x in weights]  # while these live, nothing else has their ids
        loans = {
            id(storage): _Loan(lazy, int(weight.storage_offset()))
            for storage, lazy, weight in zip(storages, lazies, weights, strict=True)
        }
        with torch.autograd.graph.saved_tensors_hooks(partial(_pack, loans), _unpack):
            yield weights
    else:
        yield weights
    for lazy, weight in zip(lazies, weights, strict=True):
        if not weight.is_inference() and times_written(weight):
            raise written_error(lazy.path)


def _real_twin(lazy: Lazy) -> Tensor:
    """Every kind of differentiation takes it for a clone."""
    lazy.source.lending = True
    try:
        return lazy.clone()
    finally:
        lazy.source.lending = False


def _borrow(lazy: Lazy) -> Tensor:
    values = _values(lazy.source, lazy.meta, {lazy.source.unit})
    return values.data if lazy.source.lend() else values.clone()  # `.data` has its own count of writes


class _Loan(NamedTuple):
    """A way back to some lent memory: any lazy tensor that lies in it, and the place where it does."""

    lazy: Lazy
    offset: int


@never_compiled  # autograd calls it from within a compiled block
def _pack(loans: dict[int, _Loan], tensor: Tensor) -> Callable[[], Tensor]:
    plain = type(tensor) is Tensor and tensor.layout == torch.strided
    loan = loans.get(id(tensor.untyped_storage())) if plain else None
    if loan is None or loan.lazy.dtype != tensor.dtype or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().detach
    return partial(
        _borrow_again, loan.lazy, tensor.shape, tensor.stride(), int(tensor.storage_offset()) - loan.offset
    )


def _borrow_again(lazy: Lazy, shape: torch.Size, stride: tuple[int, ...], shift: int) -> Tensor:
    weight = _borrow(lazy)
    return weight.as_strided(shape, stride, weight.storage_offset() + shift)


@never_compiled
def _unpack(packed: Callable[[], Tensor]) -> Tensor:
    return packed()
