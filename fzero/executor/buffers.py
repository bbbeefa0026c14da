"""Buffers in a step: each rank updates a working copy, and the copies are merged at the end."""

import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.executor.call import Lending
from fzero.executor.loan import Loan
from fzero.layout.units import Unit

Snapshot = dict[tuple[Loan, Unit], Tensor]


def snapshot(lending: Lending) -> Snapshot:
    """The trained states' buffers as the loss has left them. It writes nothing: backward reads them."""
    loans = [loan for loan in lending.loans if loan.reducer]
    copies = {(loan, unit): flat.clone() for loan in loans for unit, flat in loan.buffers.items()}
    # `self.buffer = ...` and `self.buffer.data = ...` are updates too.
    assigned = {id(lent): table[name] for table, name, lent in lending.tables if table.get(name) is not lent}
    for loan in loans:
        for lent, unit, segment, view in loan.persistent:
            new = assigned.get(id(lent), lent)
            if new is None or new.shape != view.shape:
                raise FzeroError(
                    f"the buffer {segment.leaf.path!r} must keep its shape {segment.leaf.shape}; "
                    "register a cache that changes its shape with persistent=False"
                )
            if new is not lent or new.data_ptr() != view.data_ptr():
                segment.view(copies[loan, unit]).copy_(new.detach())
    return copies


def restore(lending: Lending, count: Tensor | float, after: Snapshot, before: Snapshot) -> None:
    """Keeps what the forward did, unless its microbatch counted for nothing."""
    for (loan, unit), new in after.items():
        old = before[loan, unit]
        kept = torch.where(count > 0, new, old) if isinstance(count, Tensor) else new if count else old
        loan.buffers[unit].copy_(kept)
    places = {
        id(lent): (lent, view) for loan in lending.loans if loan.reducer for lent, *_, view in loan.persistent
    }
    for lent, view in places.values():
        lent.data = view
    for table, name, lent in lending.tables:
        if id(lent) in places:
            table[name] = lent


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
