"""Buffers in a call: each rank updates a working copy, and a step merges the copies at its end."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.layout.units import Location, Unit
from fzero.params.views import BufferSlot
from fzero.state.store import Store

Flats = dict[Unit, Tensor]


class _Persistent(NamedTuple):
    buffer: Tensor  # what the loss was given
    location: Location
    memory: Tensor  # its part of the working copy, even after the loss has assigned to `buffer.data`


class Buffers:
    """The working copies of one state's buffers. The state itself stays as it is."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._flats: Flats = {}
        self._persistent: list[_Persistent] = []

    def lend(self, unit: Unit) -> list[Tensor]:
        self._flats[unit] = flat = self._store.weights(unit).get(range(unit.numel)).clone()
        buffers = [segment.view(flat).data for segment in unit.segments]
        if unit.policy.persistent:
            pairs = zip(buffers, unit.segments, strict=True)
            self._persistent += [_Persistent(x, Location(unit, segment), x.data) for x, segment in pairs]
        return buffers

    def snapshot(self, slots: Sequence[BufferSlot]) -> Flats:
        """The values as the loss has left them. It writes nothing, because backward still reads them."""
        copies = {unit: flat.clone() for unit, flat in self._flats.items()}
        # `self.buffer = ...` and `self.buffer.data = ...` are updates too.
        assigned = {id(old): table.get(name) for table, name, old in slots if table.get(name) is not old}
        for buffer, (unit, segment), memory in self._persistent:
            new = assigned.get(id(buffer), buffer)
            if new is None or new.shape != memory.shape:
                raise FzeroError(
                    f"the buffer {segment.leaf.path!r} must keep its shape {segment.leaf.shape}; "
                    "register a cache that changes its shape with persistent=False"
                )
            if new is not buffer or new.data_ptr() != memory.data_ptr():
                segment.view(copies[unit]).copy_(new.detach())
        return copies

    def keep(self, slots: Sequence[BufferSlot], count: Tensor | float, after: Flats, before: Flats) -> None:
        """Ends a microbatch with the values `after` its forward, or those `before` if it counted nothing."""
        for unit, new in after.items():
            old = before[unit]
            kept = torch.where(count > 0, new, old) if isinstance(count, Tensor) else new if count else old
            self._flats[unit].copy_(kept)
        for buffer, _, memory in self._persistent:
            buffer.data = memory
        own = {id(each.buffer) for each in self._persistent}
        for table, name, buffer in slots:
            if id(buffer) in own:
                table[name] = buffer

    def merge(self, had_data: Tensor, ranks: Tensor) -> Flats:
        """The mean of float buffers over the `ranks` that had data, and the maximum of the others."""
        group, merged = self._store.topology.data, {}
        for unit, new in self._flats.items():
            if group.alone or not unit.policy.persistent:
                merged[unit] = new
            elif new.is_floating_point() or new.is_complex():
                # Averaging the change, not the value, leaves a constant buffer bit for bit as it was.
                old = self._store.weights(unit).get(range(unit.numel))
                start = torch.where(old.isfinite(), old, 0).to(torch.promote_types(new.dtype, torch.float32))
                change = torch.where(had_data, new - start, 0)
                group.all_reduce(change)()
                merged[unit] = (start + change / ranks).to(new.dtype)
            else:
                wire = torch.where(had_data, new.long(), torch.iinfo(torch.int64).min)
                group.all_reduce(wire, "MAX")()
                merged[unit] = wire.to(new.dtype)
        return merged
