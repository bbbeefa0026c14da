"""Buffers in a step: each rank updates a working copy, and the copies are merged at the end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fzero.executor.loan import Loan
from fzero.layout.units import Unit


def _flats(loans: Sequence[Loan]) -> list[Tensor]:
    return [flat for loan in loans for flat in loan.buffers.values()]


def snapshot(loans: Sequence[Loan]) -> list[Tensor]:
    return [flat.clone() for flat in _flats(loans)]


def restore(loans: Sequence[Loan], count: Tensor | float, after: list[Tensor], before: list[Tensor]) -> None:
    """Keeps what the forward did, unless its microbatch counted for nothing."""
    for flat, new, old in zip(_flats(loans), after, before, strict=True):
        flat.copy_(torch.where(count > 0, new, old) if isinstance(count, Tensor) else new if count else old)


def merge(loan: Loan, had_data: Tensor, ranks: Tensor) -> dict[Unit, Tensor]:
    """The mean of float buffers over the `ranks` that had data, and the maximum of the others."""
    group, merged = loan.store.site.everyone, {}
    for unit, new in loan.buffers.items():
        old = loan.store.slab(unit, "weights").get(range(unit.numel))
        if group.alone or not unit.style.persistent:
            merged[unit] = new
        elif new.is_floating_point() or new.is_complex():
            # Averaging the change, not the value, leaves a constant buffer bit for bit as it was.
            dtype = torch.promote_types(new.dtype, torch.float32)
            start = torch.where(old.isfinite(), old, 0).to(dtype)
            change = torch.where(had_data, new.to(dtype) - start, 0)
            group.all_reduce(change)()
            merged[unit] = (start + change / ranks).to(new.dtype)
        else:
            wire = new.to(
                new.dtype
                if new.dtype in (torch.int32, torch.int64)
                else torch.uint8
                if new.dtype == torch.bool
                else torch.int32
            )
            wire = torch.where(had_data, wire, torch.iinfo(wire.dtype).min)
            group.all_reduce(wire, "MAX")()
            merged[unit] = wire.to(new.dtype)
    return merged
