"""What a tensor carries besides its values: hooks, attributes and a subclass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fzero._torch import gradient_hooks
from fzero.layout.deferred import Deferred


@dataclass(frozen=True, eq=False)
class Carried:
    """The tensor's own live tables, so later changes show. It does not keep the tensor's memory alive."""

    hooks: dict[int, Callable[[Tensor], Tensor | None]]
    post_accumulate_hooks: dict[int, Callable[[Tensor], None]]
    attributes: dict[str, Any]
    subclass: type | None

    @staticmethod
    def of(tensor: Tensor) -> "Carried":
        subclass = None if type(tensor) in (Tensor, nn.Parameter, Deferred) else type(tensor)
        return Carried(*gradient_hooks(tensor), vars(tensor), subclass)

    def belongs_to(self, value: object) -> bool:
        return isinstance(value, Tensor) and vars(value) is self.attributes
