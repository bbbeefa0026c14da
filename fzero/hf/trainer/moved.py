"""Makes a parameter that sharding has emptied stand for its successor.

A subclass or a callback may have kept it, and a sum over an empty tensor would be 0 without a word.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import optree
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_successors = WeakIdKeyDictionary()  # not an attribute, which the state would copy to the loss's tensors


def forward_to(old: Tensor, successor: Callable[[], Tensor]) -> None:
    _successors[old] = successor
    old.__class__ = _forwarding(type(old))


@cache
def _forwarding(kind: type) -> type:
    def run(cls: type, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = optree.tree_map(_successor, (args, kwargs or {}))  # type: ignore[arg-type]
        return func(*args, **kwargs)

    members = {
        "__slots__": (),
        "__torch_function__": classmethod(run),
        "data": property(
            lambda old: _successor(old).data, lambda old, x: setattr(_successor(old), "data", x)
        ),
    }
    return type(kind.__name__, (kind,), members)


def _successor(value: Any) -> Any:
    return _successors[value]() if isinstance(value, Tensor) and value in _successors else value
