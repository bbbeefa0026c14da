"""Makes peft's `disable_adapter`, `set_adapter` and `merge_adapter` work inside a loss."""

import copy
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from torch import nn

from fzero import _peft
from fzero._torch import own_parameters
from fzero.errors import FzeroError
from fzero.params.views import ParamView


class Switch(NamedTuple):
    """The position of one switch: the module in the skeleton, the attribute and its value."""

    module: nn.Module
    name: str
    value: Any


# The active adapters at each `from_module`. If those differ, each `apply` is meant to keep its own.
_taken: weakref.WeakKeyDictionary[nn.Module, list[Any]] = weakref.WeakKeyDictionary()


class Switches:
    """Follows the switches of the caller's module, for as long as that lives."""

    names = (*_peft.DISABLED, *_peft.ACTIVE)

    def __init__(self, module: nn.Module, skeleton: nn.Module) -> None:
        pairs = list(zip(module.modules(), skeleton.modules(), strict=True))
        self._layers = [own for _, own in pairs if isinstance(own, _peft.LAYERS)]
        self._pairs = [(weakref.ref(theirs), own) for theirs, own in pairs if vars(own).keys() & self.names]
        for theirs, own in pairs:
            if vars(own).keys() & self.names:
                _taken.setdefault(theirs, []).append(_active(own))

    def for_copy(self, twins: Mapping[nn.Module, Any]) -> "Switches":
        """The same for a copy of the skeleton."""
        new = copy.copy(self)
        new._layers = [twins[own] for own in self._layers]
        new._pairs = [(theirs, twins[own]) for theirs, own in self._pairs]
        return new

    def moved(self) -> tuple[Switch, ...]:
        """The switches that stand otherwise than in the skeleton. What was disabled there stays so."""
        moved = []
        for reference, own in self._pairs:
            if (theirs := reference()) is None:
                continue
            now, then = vars(theirs), vars(own)
            moved += [
                Switch(own, name, True) for name in _peft.DISABLED if now.get(name) and not then.get(name)
            ]
            if (active := _active(theirs)) == _active(own):
                continue
            if all(each == _taken[theirs][0] for each in _taken[theirs]):
                moved += [Switch(own, name, now[name]) for name in _peft.ACTIVE if name in now]
            elif active != _taken[theirs][-1]:
                warnings.warn(
                    "fzero: from_module took this model with several active adapters, so each apply keeps "
                    "its own; to choose another, call set_adapter on apply.bind(params)",
                    stacklevel=2,
                )
        if not all(_peft.switches_layers(switch.module) for switch in moved):
            raise FzeroError(
                "apply cannot follow disable_adapter or set_adapter for prompts; call them on the module "
                "that apply.bind(params) returns, and run that"
            )
        return tuple(moved)

    def protect(self, copies: dict[int, Any], modules: Sequence[nn.Module]) -> None:
        """Keeps the layers of a bound module from changing the state's weights."""
        tables = [own_parameters(copies[id(each)]) for each in modules]
        for layer in (copies[id(each)] for each in self._layers):
            vars(layer)["_all_tables"] = tables
            object.__setattr__(layer, "__class__", _protected(layer.__class__))


def _active(module: nn.Module) -> list[str]:
    values = (vars(module).get(name) or [] for name in _peft.ACTIVE)
    return [name for value in values for name in ([value] if isinstance(value, str) else value)]


@contextmanager
def _still_trained(layer: nn.Module) -> Iterator[None]:
    """The state decides what is trained. A switch that froze a weight would lose its gradient."""
    flags = [(weight, weight.requires_grad) for weight in layer.parameters() if weight.is_leaf]
    try:
        yield
    finally:
        for weight, flag in flags:
            weight.requires_grad_(flag)


def _copy_base_weights(layer: Any) -> None:
    """A merge writes to the base weights, so the module gets its own, with the same ties."""
    if not all(x.is_floating_point() for x in layer.get_base_layer().parameters()):
        raise FzeroError(
            f"the quantised {type(layer.get_base_layer()).__name__} cannot take a merge; run it unmerged"
        )
    copies = {id(x): x.clone() for x in layer.get_base_layer().parameters() if isinstance(x, ParamView)}
    for table in layer._all_tables:
        table.update({name: copies[id(x)] for name, x in table.items() if id(x) in copies})


@cache
def _protected(kind: Any) -> type:
    def set_adapter(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        with _still_trained(self):
            kind.set_adapter(self, *args, **kwargs)

    def enable_adapters(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        with _still_trained(self):
            kind.enable_adapters(self, *args, **kwargs)

    def merge(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        _copy_base_weights(self)
        kind.merge(self, *args, **kwargs)

    def unmerge(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        _copy_base_weights(self)
        kind.unmerge(self, *args, **kwargs)

    methods = [
        each for each in (set_adapter, enable_adapters, merge, unmerge) if hasattr(kind, each.__name__)
    ]
    return type(
        kind.__name__, (kind,), {each.__name__: each for each in methods} | {"__module__": kind.__module__}
    )
