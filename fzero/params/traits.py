"""Gives the tensors that a loss sees the attributes and the subclass of the caller's own."""

from collections.abc import Iterable
from functools import cache

from torch import Tensor

from fzero._torch import no_torch_function
from fzero.layout.carried import Carried
from fzero.state.traits import VIEW_ATTRIBUTES


def copy_traits(sources: Iterable[Carried], tensor: Tensor) -> None:
    for carried in sources:
        for name, value in carried.attributes.items():
            if name not in VIEW_ATTRIBUTES:
                vars(tensor)[name] = value
        if carried.subclass and not isinstance(tensor, carried.subclass):
            tensor.__class__ = _combined(type(tensor), carried.subclass)


@cache
def _combined(view: type, subclass: type) -> type:
    bases = (subclass,) if issubclass(subclass, view) else (view, subclass)
    return type(subclass.__name__, bases, {"__torch_function__": no_torch_function})
