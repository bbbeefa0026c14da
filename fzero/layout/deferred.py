"""Tensors that hold a formula in place of values, so that code for whole models can run on no memory.

transformers renames, fuses and casts weights when it loads or saves them, and peft copies, splits and merges
them. Run on deferred tensors, that code leaves a formula for each weight, to be evaluated one at a time.
Operations that turn weights into weights are recorded. All others compute their operands and run at once.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NoReturn

import optree
import torch
from torch import Tensor

from fzero import _torch
from fzero._torch import Operator, written_arguments
from fzero.errors import FzeroError
from fzero.layout.formulas import Formula, Reader, Term, constant, view_like

_COPIES = {"clone", "_to_copy"}
_JOINS = {"cat", "stack"}
_MOVES = {*_COPIES, *_JOINS, "view", "_unsafe_view", "index", "index_select", "repeat", "constant_pad_nd"}
_PRODUCTS = {"mm", "bmm"}


@dataclass(eq=False)
class _Storage:
    """What a tensor shares with its views. A write gives it a new formula."""

    formula: Formula


class Deferred(Tensor):
    """A tensor whose values are computed when something needs them, and are not kept."""

    __slots__ = ("_device", "_storage", "_view")
    __torch_function__ = _torch.no_torch_function  # type: ignore[assignment]
    _device: torch.device
    _storage: _Storage
    _view: Tensor

    @staticmethod
    def __new__(cls, storage: _Storage, view: Tensor, device: torch.device) -> "Deferred":
        # To torch's core it is a meta tensor, so `real.data = deferred` raises and leaves no null pointer.
        self = _torch.make_wrapper_subclass(
            cls,
            view.shape,
            view.stride(),
            view.storage_offset(),
            dtype=view.dtype,
            device=view.device,
            dispatch_device=True,
        )
        self._storage, self._view, self._device = storage, view, device
        return self

    @staticmethod
    def of(formula: Formula, device: torch.device | str = "cpu") -> "Deferred":
        return Deferred(_Storage(formula), formula.layout, torch.device(device))

    @property
    def term(self) -> Term:
        """Its values as they are now."""
        return Term(self._storage.formula, self._view)

    @classmethod
    def __torch_dispatch__(cls, func: Operator, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.prim.device.default:
            return args[0]._device
        return _dispatch(func, args, kwargs or {})

    def _assign(self, value: Tensor) -> None:
        new = value if isinstance(value, Deferred) else Deferred.of(constant(value), value.device)
        vars(Tensor.__base__)["data"].__set__(self, new)
        self._storage, self._view, self._device = new._storage, new._view, new._device

    data = property(lambda self: self.detach(), _assign)  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Deferred":
        twin = Deferred(_Storage(self._storage.formula), self._view, self._device)
        twin.__class__ = type(self)
        vars(twin).update(vars(self))
        return memo.setdefault(id(self), twin.requires_grad_(self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return computed(self).clone().__reduce_ex__(protocol)

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"<deferred, shape {tuple(self.shape)}, {self.dtype}>"

    def data_ptr(self) -> NoReturn:
        raise FzeroError("this weight has no memory yet; pass it to fz.init, and read it from the state")

    def tolist(self) -> Any:
        return computed(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return computed(self).clone().numpy(force=force)


def computed(tensor: Tensor) -> Tensor:
    """The values of any tensor, which the caller must not write to."""
    return tensor.term.evaluate() if isinstance(tensor, Deferred) else tensor


def is_streamed(tensor: Tensor) -> bool:
    """Whether each rank can compute it alone, and gets the same values."""
    return isinstance(tensor, Deferred) and not any(each.local for each in tensor.term.formulas())


class _Call:
    """An operator and its arguments, to be run on other tensors. It keeps none of the first ones."""

    def __init__(self, func: Operator, leaves: list[Any], structure: Any) -> None:
        self.func, self.name, self._structure = func, func.overloadpacket.__name__, structure
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def __call__(self, *tensors: Tensor) -> Any:
        return self._run(tensors, {})

    def argument(self, position: int, name: str, default: Any) -> Any:
        args, kwargs = self._structure.unflatten(self._leaves)
        return args[position] if position < len(args) else kwargs.get(name, default)

    def on_meta(self, tensors: list[Tensor]) -> Any:
        metas = [x._view if isinstance(x, Deferred) else x.to("meta") for x in tensors]
        return self._run(metas, {"device": torch.device("meta")} if self.name == "_to_copy" else {})

    def _run(self, tensors: Any, changes: dict[str, Any]) -> Any:
        given = iter(tensors)
        leaves = [next(given) if leaf is Tensor else leaf for leaf in self._leaves]
        args, kwargs = self._structure.unflatten(leaves)
        return self.func(*args, **kwargs | changes)


def _flatten(tree: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    return optree.tree_flatten(tree)


def _dispatch(func: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    # Under inference mode, composite operations such as `to` and `reshape` arrive whole.
    result = func.decompose(*args, **kwargs) if torch.is_inference_mode_enabled() else NotImplemented
    if result is not NotImplemented:
        return result
    leaves, structure = _flatten((args, kwargs))
    call, tensors = _Call(func, leaves, structure), [x for x in leaves if isinstance(x, Tensor)]
    first = next(x for x in tensors if isinstance(x, Deferred))
    if func.is_view and func is not torch.ops.aten.view.dtype:
        with torch.inference_mode(first.is_inference()):
            views = call.on_meta(tensors)
            return optree.tree_map(lambda view: Deferred(first._storage, view, first._device), views)
    if call.name.endswith("_like") or call.name.startswith("new_"):  # these read no values
        return call(torch.empty_like(first._view, device=first._device), *tensors[1:])
    if written := written_arguments(func):
        targets = [args[at] if at < len(args) else kwargs.get(name) for at, name in written.items()]
        if any(isinstance(x, Deferred) for x in _flatten(targets)[0]):
            return _write(call, tensors, targets)
    elif (meta := _deferrable(call, tensors)) is not None:
        device = torch.device(kwargs.get("device") or first._device)
        return meta if device.type == "meta" else Deferred.of(_record(call, tensors, meta), device)
    return call(*map(computed, tensors))


def _deferrable(call: _Call, tensors: list[Tensor]) -> Tensor | None:
    """The result on the meta device, if the operation makes a weight and gives the same one each time."""
    if not (call.name in _MOVES | _PRODUCTS or torch.Tag.pointwise in call.func.tags):
        return None
    if {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output} & set(call.func.tags):
        return None
    if call.name == "index" and any(x.dtype == torch.bool for x in tensors[1:]):
        return None
    meta = call.on_meta(tensors)
    if not isinstance(meta, Tensor):
        return None
    if call.name in _PRODUCTS:
        return meta if all(isinstance(x, Deferred) for x in tensors) and expands(tensors, meta) else None
    largest = max(x.numel() for x in tensors if isinstance(x, Deferred))
    return meta if call.name in _MOVES or meta.numel() <= largest else None


def expands(factors: list[Tensor], product: Tensor) -> bool:
    """Whether a product is of low rank, so that its factors are the cheaper thing to keep."""
    return product.numel() > sum(x.numel() for x in factors)


def _terms(tensors: list[Tensor]) -> tuple[Term, ...]:
    return tuple((x if isinstance(x, Deferred) else Deferred.of(constant(x))).term for x in tensors)


def _record(call: _Call, tensors: list[Tensor], meta: Tensor) -> Formula:
    terms = _terms(tensors)
    formula = Formula(torch.empty_like(meta), call, terms)
    if call.name in _MOVES:
        formula = replace(formula, codes=next(filter(None, (term.formula.codes for term in terms)), None))
    if call.name in _COPIES and meta.is_contiguous() and (read := terms[0].reader()):
        formula = replace(formula, read=lambda start, stop: read(start, stop).to(meta.dtype))
    if call.name in _JOINS and meta.is_contiguous() and meta.numel():
        formula = replace(formula, read=_joined_reader(terms, meta, call.argument(1, "dim", 0)))
    return formula


def _joined_reader(terms: tuple[Term, ...], joined: Tensor, dim: int) -> Reader | None:
    """Reads of a cat or stack only the inputs that a range touches, so a rank reads only its own experts.

    The result is a matrix with a row for each index before `dim`, and each input is a run of its columns.
    """
    readers = [read for term in terms if (read := term.reader())]
    if len(readers) < len(terms):
        return None
    rows = math.prod(joined.shape[:dim])
    widths = [term.view.numel() // rows for term in terms]
    *firsts, width = accumulate(widths, initial=0)

    def next_part(start: int, stop: int) -> Tensor:
        row, column = divmod(start, width)
        if column == 0 and (count := (stop - start) // width):
            runs = zip(readers, widths, strict=True)
            return torch.cat([read(row * n, (row + count) * n).view(count, n) for read, n in runs], 1).view(
                -1
            )
        index = bisect_right(firsts, column) - 1
        first, end = row * widths[index] + column - firsts[index], (row + 1) * widths[index]
        return readers[index](first, min(end, first + stop - start))

    def read_joined(start: int, stop: int) -> Tensor:
        parts = []
        while start < stop:
            parts.append(next_part(start, stop).to(joined.dtype))
            start += len(parts[-1])
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts) if parts else torch.empty(0, dtype=joined.dtype, device="cpu")

    return read_joined


def _write(call: _Call, tensors: list[Tensor], targets: list[Any]) -> Tensor:
    target = tensors[0]
    if len(targets) > 1 or targets[0] is not target or torch.Tag.inplace_view in call.func.tags:
        raise FzeroError(f"{call.func} cannot write to a weight that is not loaded; use it out of place")
    assert isinstance(target, Deferred)
    old, view = target._storage.formula, target._view

    def compute(base: Tensor, *operands: Tensor) -> Tensor:
        base = base.clone()
        call(view_like(base, view), *operands)
        return base

    formula = Formula(old.layout, compute, (Term(old, old.layout), *_terms(tensors[1:])))
    if torch.Tag.nondeterministic_seeded in call.func.tags:  # it must draw now, and once
        drawn = Term(formula, old.layout).evaluate()
        formula = Formula(old.layout, lambda: drawn, local=True)
    target._storage.formula = formula
    return target
