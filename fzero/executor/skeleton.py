"""Copies of a module tree that share its code and settings, but hold other tensors."""

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

_ATOMS = frozenset({bool, int, float, str, type(None), torch.dtype})


def rewire(value: Any, memo: dict[int, Any]) -> Any:
    """A copy of `value` in which whatever `memo` knows by id is replaced, and modules are copied in turn.

    Swapping tensors in and out of one module would not do: recomputation runs after the forward has returned.
    """
    kind = type(value)
    if kind in _ATOMS:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if kind is dict or kind is OrderedDict:
        memo[id(value)] = items = kind()
        for key, each in value.items():
            items[key] = rewire(each, memo)
        return items
    if kind is list or kind is tuple or kind is set:
        return kind([rewire(each, memo) for each in value])
    if isinstance(value, nn.Module):
        return _rewire_module(value, memo)
    if kind is MethodType:
        return MethodType(value.__func__, rewire(value.__self__, memo))
    if kind is partial:
        return partial(rewire(value.func, memo), *rewire(value.args, memo), **rewire(value.keywords, memo))
    if kind is weakref.ref and id(value()) in memo:  # RNNs check their weights against such references
        return weakref.ref(memo[id(value())])
    if _is_compiled(value) and isinstance(original := inspect.unwrap(value), MethodType):
        context = inspect.getclosurevars(value).nonlocals.get("self", torch.compile)
        return context(rewire(original, memo))
    return value


def _rewire_module(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    state = vars(module)
    if "dynamo_ctx" in state:  # the wrapper from torch.compile, whose forward closes over the original
        memo[id(module)] = type(module)(rewire(module._orig_mod, memo), state["dynamo_ctx"])  # type: ignore[call-arg]
        return memo[id(module)]
    memo[id(module)] = twin = object.__new__(type(module))
    # Most attributes are constants or empty tables of hooks; this loop runs for every module in every step.
    vars(twin).update(
        {
            name: value
            if (kind := type(value)) in _ATOMS
            else kind()
            if kind is OrderedDict and not value
            else rewire(value, memo)
            for name, value in state.items()
        }
    )
    return twin


def _is_compiled(value: Any) -> bool:
    return type(value) is FunctionType and hasattr(value, "_torchdynamo_orig_callable")


def is_compiled(module: nn.Module) -> bool:
    return "dynamo_ctx" in vars(module) or any(_is_compiled(value) for value in vars(module).values())


def tensor_tables(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Every place in the module's tree that holds a parameter or a buffer."""
    for each in module.modules():
        for table in (each._parameters, each._buffers):
            yield from ((table, name) for name, tensor in table.items() if tensor is not None)


def initializer(skeleton: Callable[[], nn.Module], name: str) -> Callable[[Tensor], Tensor]:
    """Runs the model's own initialisation on one real tensor. The rest stays on the meta device."""

    def initialize(tensor: Tensor) -> Tensor:
        *steps, attribute = name.split(".")
        modules = [skeleton()]
        for step in steps:
            modules.append(modules[-1].get_submodule(step))
        table: Any = modules[-1]._buffers if attribute in modules[-1]._buffers else modules[-1]._parameters
        meta = table[attribute]
        table[attribute] = (
            tensor if table is modules[-1]._buffers else nn.Parameter(tensor, requires_grad=False)
        )
        try:
            # As in construction: layers reset themselves, inner ones first, and then the model has its say.
            for module in reversed(modules):
                if reset := getattr(module, "reset_parameters", None) or getattr(
                    module, "_reset_parameters", None
                ):
                    reset()
            for depth in reversed(range(len(modules))):
                if model := next((m for m in modules[depth::-1] if hasattr(m, "_init_weights")), None):
                    model._init_weights(modules[depth])  # type: ignore[operator]
            return table[attribute].detach()
        finally:
            table[attribute] = meta

    return initialize
