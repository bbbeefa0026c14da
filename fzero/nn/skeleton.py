"""Copies of a module tree that share its code and settings, but hold other tensors.

Swapping tensors in and out of one module would not do: recomputation runs after the forward has returned.
"""

import copy
import inspect
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fzero._torch import PARAMETERS, compile_like, compiled_inner, is_compiled_function, own_parameters

Memo = dict[int, Any]  # copies, by the id of the original
_CONTAINERS = (dict, OrderedDict, defaultdict, list, tuple, set)
_CALLS = (FunctionType, CellType, MethodType, partial, weakref.ref)
_TABLES = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, _CONTAINERS))


class _Copier:
    """Makes shallow copies of one module quickly, as each step copies every module."""

    def __init__(self, module: nn.Module, copied: set[int]) -> None:
        self._kind, self._state = type(module), dict(vars(module))
        self._empty = {name: each for name, each in self._state.items() if name in _TABLES and not each}
        self._renew()
        self._last: Callable[[], nn.Module | None] = lambda: None
        # The attributes that a copy must not share with the original.
        self.others = [n for n, each in self._state.items() if n not in self._empty and id(each) in copied]
        # For most modules the table of weights is all that differs, so that case has a fast path.
        self.weights: list[tuple[str, int]] | None = None
        table = own_parameters(module)
        if self.others == [PARAMETERS] and all(x is None or id(x) in copied for x in table.values()):
            self.others, self.weights = [], [(name, id(weight)) for name, weight in table.items()]

    def make(self) -> tuple[nn.Module, dict[str, Any]]:
        """A copy and its attributes, of which `others` are still those of the original."""
        # Over a dozen empty tables are most of the cost, so those of a copy that is gone are reused.
        if self._last() is not None or any(self._empty.values()):
            self._renew()
        twin, state = object.__new__(self._kind), self._state.copy()
        object.__setattr__(twin, "__dict__", state)
        self._last = weakref.ref(twin)
        return twin, state

    def _renew(self) -> None:
        self._empty = {name: type(each)() for name, each in self._empty.items()}
        self._state |= self._empty


class Skeleton:
    """A module, and how to copy it with other tensors in the place of `tensors`.

    A copy has its own modules, its own containers in them, and its own version of whatever leads back to
    those: a closure or a helper object that kept the original would silently compute with the old weights.
    """

    def __init__(self, module: nn.Module, tensors: Sequence[Tensor]) -> None:
        self.module, self._ids = module, [id(tensor) for tensor in tensors]
        self._copied = _leading_back(module, self._ids)
        self._copiers: dict[int, _Copier] = {}

    def copy(self, tensors: Sequence[Tensor]) -> tuple[nn.Module, Memo]:
        memo = dict(zip(self._ids, tensors, strict=True))
        return self._copy(self.module, memo), memo

    def _copy(self, value: Any, memo: Memo) -> Any:
        key = id(value)
        if key in memo:
            return memo[key]
        if key in self._copiers:
            return self._shallow(key, value, memo)
        if key not in self._copied:
            return value
        if type(value) is dict:
            memo[key] = items = {}
            for name, each in value.items():
                items[name] = memo[id(each)] if id(each) in memo else self._copy(each, memo)
            return items
        if isinstance(value, nn.Module):
            return self._copy_module(value, memo)
        return memo.setdefault(key, self._copy_other(value, memo))

    def _copy_module(self, module: nn.Module, memo: Memo) -> nn.Module:
        key, inner = id(module), compiled_inner(module)
        if inner is not None:  # the wrapper's forward closes over the original, so it is made anew
            return memo.setdefault(key, compile_like(module, self._copy(inner, memo)))
        self._copiers[key] = _Copier(module, self._copied)
        return self._shallow(key, module, memo)

    def _shallow(self, key: int, module: nn.Module, memo: Memo) -> nn.Module:
        copier = self._copiers[key]
        memo[key], own = copier.make()
        if copier.weights is not None:
            own[PARAMETERS] = {name: memo.get(weight) for name, weight in copier.weights}
        for name in copier.others:
            own[name] = self._copy(vars(module)[name], memo)
        return memo[key]

    def _copy_other(self, value: Any, memo: Memo) -> Any:
        def each(values: Iterable[Any]) -> list[Any]:
            return [self._copy(value, memo) for value in values]

        def named(values: dict[str, Any]) -> dict[str, Any]:
            return dict(zip(values, each(values.values()), strict=True))

        if isinstance(value, Tensor):  # computed from the weights, as weight_norm's hook does at each call
            return torch.empty_like(value, device="meta")
        if isinstance(value, tuple | set):
            make: Any = getattr(value, "_make", type(value))
            return make(each(value))
        if isinstance(value, MethodType):
            return MethodType(*each([value.__func__, value.__self__]))
        if isinstance(value, partial):
            return partial(self._copy(value.func, memo), *each(value.args), **named(value.keywords))
        if isinstance(value, weakref.ref):  # RNNs check their weights against such references
            return weakref.ref(self._copy(value(), memo))
        if is_compiled_function(value):
            context = inspect.getclosurevars(value).nonlocals.get("self", torch.compile)
            return context(self._copy(inspect.unwrap(value), memo))
        # What follows may lead back to itself, so it enters the memo before it is filled.
        if isinstance(value, CellType):
            memo[id(value)] = cell = CellType()
            cell.cell_contents = self._copy(value.cell_contents, memo)
            return cell
        if isinstance(value, FunctionType):
            closure = tuple(each(value.__closure__ or ()))
            function = FunctionType(value.__code__, value.__globals__, value.__name__, None, closure)
            function = memo.setdefault(id(value), function)
            function.__defaults__, function.__kwdefaults__ = each([value.__defaults__, value.__kwdefaults__])
            function.__dict__ = named(vars(value))
            return function
        # An object's own way of being copied may drop what it cannot pickle, so it is the last resort.
        kind: Any = type(value)
        plain = kind is OrderedDict or (kind.__new__ is object.__new__ and not hasattr(kind, "__slots__"))
        memo[id(value)] = twin = kind.__new__(kind) if plain else copy.copy(value)
        if isinstance(value, list):
            twin[:] = each(value)
        if isinstance(value, dict):
            for name, item in named(value).items():
                twin[name] = item
        if hasattr(value, "__dict__"):
            vars(twin).update(named(vars(value)))
        return twin


def _parts(value: Any) -> Iterable[Any]:
    """What `value` holds, as far as a copy can replace it."""
    if isinstance(value, _CONTAINERS):
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, Tensor | type | ModuleType | str | int | float):
        return ()
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, weakref.ref):
        return (value(),)
    if is_compiled_function(value):
        return (inspect.unwrap(value),)
    if isinstance(value, FunctionType):
        return *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__
    if isinstance(value, CellType):
        return () if value == CellType() else (value.cell_contents,)
    inner = compiled_inner(value)
    return getattr(value, "__dict__", {}).values() if inner is None else (inner,)


def _leading_back(module: nn.Module, tensors: Iterable[int]) -> set[int]:
    """The ids of the tensors, of the modules and their containers, and of all that leads back to those.

    The walk marks a value `own` if only modules and plain containers lie between it and `module`, and
    `hooked` if it was reached through a table of hooks.
    """
    owned, holders = set(tensors), defaultdict(list)
    # A hook's own object is not copied: it is there to record things for the caller, and gets the module.
    hooks = {id(x) for m in module.modules() for name, x in vars(m).items() if name.endswith("_hooks")}
    seen: dict[tuple[int, bool, bool], object] = {}  # it keeps the values, so that no id is used twice
    stack: list[tuple[Any, bool, bool]] = [(module, True, False)]
    while stack:
        value, own, hooked = stack.pop()
        recorder = hooked and not isinstance(value, (nn.Module, *_CONTAINERS, *_CALLS))
        if recorder or (id(value), own, hooked) in seen:
            continue
        seen[id(value), own, hooked] = value
        if own and type(value) is not tuple:
            owned.add(id(value))
        hooked = id(value) in hooks or (hooked and not isinstance(value, nn.Module))
        for part in _parts(value):
            if type(part) in _CONTAINERS and not part:  # most are empty tables of hooks, which lead nowhere
                if own and type(part) is not tuple:
                    owned.add(id(part))
                continue
            holders[id(part)].append(id(value))
            derived = isinstance(part, Tensor) and part.grad_fn is not None
            plain = type(part) in _CONTAINERS or isinstance(part, nn.Module)
            stack.append((part, own and (derived or plain), hooked))
    pending = [key for key in owned if key in holders]
    while pending:
        found = set(holders[pending.pop()]) - owned
        owned |= found
        pending += found
    return owned


def is_compiled(module: nn.Module) -> bool:
    held = (*vars(module).values(), type(module).forward)
    return compiled_inner(module) is not None or any(map(is_compiled_function, held))
