"""Says how to compute a tensor's values, without holding them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Reader = Callable[[int, int], Tensor]  # of the flat elements from `start` to `stop`


@dataclass(frozen=True, eq=False)
class Formula:
    """The contents of one storage. `compute` takes the values of `inputs`, and must not write to them."""

    layout: Tensor  # a dense meta tensor
    compute: Callable[..., Tensor]
    inputs: tuple["Term", ...] = ()
    read: Reader | None = None  # set if a part costs less than the whole
    local: bool = False  # it holds values of this process, so another rank's formula may give others
    codes: str | None = None  # the quantised tensor in a file of which this is a mere cast or rearrangement


class Term(NamedTuple):
    """A view of a formula's result."""

    formula: Formula
    view: Tensor  # on the meta device

    def evaluate(self, known: dict[Formula, Tensor] | None = None) -> Tensor:
        """The values, which may be shared. With `known`, it uses and keeps the results of all steps."""
        formula = self.formula
        base = None if known is None else known.get(formula)
        if base is None:
            base = formula.compute(*[term.evaluate(known) for term in formula.inputs])
            if base.stride() != formula.layout.stride():
                base = torch.empty_like(formula.layout, device=base.device).copy_(base)
            if known is not None:
                known[formula] = base
        return view_like(base, self.view)

    def reader(self) -> Reader | None:
        read, offset = self.formula.read, int(self.view.storage_offset())
        if read is None or not self.view.is_contiguous():
            return None
        return lambda start, stop: read(offset + start, offset + stop)

    def formulas(self) -> Iterator[Formula]:
        """Its own, and all that it depends on."""
        pending, seen = [self.formula], {self.formula}
        while pending:
            yield (formula := pending.pop())
            fresh = [term.formula for term in formula.inputs if term.formula not in seen]
            seen.update(fresh)
            pending += fresh


def view_like(base: Tensor, view: Tensor) -> Tensor:
    return base.as_strided(view.shape, view.stride(), base.storage_offset() + view.storage_offset())


def dense_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def constant(tensor: Tensor) -> Formula:
    """It takes a copy, as the caller may write to the tensor later."""
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    return Formula(dense_meta(copy), lambda: copy, local=True)
