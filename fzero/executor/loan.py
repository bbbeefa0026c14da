"""Lends a state's leaves to the caller's function for the length of one call."""

from typing import Any

import torch
from torch import Tensor

from fzero.comm.agenda import Agenda
from fzero.executor.gather import Gatherer
from fzero.executor.lazy import Lazy
from fzero.executor.lent import Expired, Lent, Role, shares_memory, written_error
from fzero.executor.reduce import Reducer
from fzero.executor.store import Store, spoiled
from fzero.layout.units import Segment, Unit


class Loan:
    """Buffers are lent as working copies, so that the state stays as it is."""

    def __init__(self, store: Store, agenda: Agenda, *, training: bool) -> None:
        self.store = store
        precision = store.plan.precision
        self.role = Role(training, None if precision.autocast else precision.dtype)
        self.gatherer = Gatherer(store, agenda)
        self.reducer = Reducer(store, agenda) if training else None
        self.buffers: dict[Unit, Tensor] = {}
        # Each such buffer as it is lent, its place, and its part of the working copy.
        self.persistent: list[tuple[Tensor, Unit, Segment, Tensor]] = []
        self._whole: list[Lent] = []
        self._tensors: dict[str, Tensor] = {}
        with torch.inference_mode(False):
            for unit in store.plan.units:
                paths = (segment.leaf.path for segment in unit.segments)
                self._tensors.update(zip(paths, self._lend(unit), strict=True))

    def params(self) -> Any:
        """The caller's tree, in new containers: what one microbatch does to them must not reach the next."""
        return self.store.plan.tree.build(self._tensors)

    def _lend(self, unit: Unit) -> list[Any]:
        if unit.style.kind == "buffer":
            self.buffers[unit] = flat = self.store.slab(unit, "weights").get(range(unit.numel)).clone()
            views = _views(unit, flat)
            if unit.style.persistent:
                self.persistent += [(x, unit, s, x.data) for x, s in zip(views, unit.segments, strict=True)]
            return views
        reducer = self.reducer if unit.style.kind == "trained" else None
        leaves: list[Lent]
        if unit.lazy:
            leaves = [self.gatherer.lazy(unit, segment) for segment in unit.segments]
            for leaf in leaves:
                leaf.role, leaf.requires_grad = self.role, reducer is not None
        else:
            if unit not in self.store.cache:
                self.store.cache[unit] = _views(unit, self.store.slab(unit, "weights").get(range(unit.numel)))
            views, role, trains = self.store.cache[unit], self.role, reducer is not None
            leaves = [
                Lent.of(x, s.leaf.path, role, trains) for x, s in zip(views, unit.segments, strict=True)
            ]
            self._whole += leaves
        if reducer is not None:
            reducer.watch(unit, leaves)
        return leaves

    def check(self) -> None:
        """Finds the writes that a lent tensor cannot refuse: those through a view or a function."""
        written = [leaf.path for leaf in self._whole if leaf._version]
        for path in written:
            unit, self.store.stale = self.store.plan.places[path][0], True
            self.store.cache.pop(unit, None)  # new views count from 0 again
            if not self.store.has_master(unit):
                spoiled[self.store.slab(unit, "weights")] = (
                    f"the only copy of {path!r} was written to inside a call"
                )
        if written:
            raise written_error(written[0])

    def copy_out(self, value: Any) -> Any:
        """`value`, or a copy if it is a tensor that depends on the state's memory."""
        if not isinstance(value, Tensor):
            return value
        whole = (self.store.slab(unit, "weights").tensor for unit in self.store.plan.units if not unit.lazy)
        lent = isinstance(value, Lazy) or any(shares_memory(value, flat) for flat in whole)
        return value.clone() if lent else value

    def close(self) -> None:
        for leaf in self._whole:
            leaf.__class__ = Expired  # type: ignore[assignment]
        self.gatherer.close()
        if self.reducer is not None:
            self.reducer.close()


def _views(unit: Unit, flat: Tensor) -> list[Tensor]:
    # `.data` gives each its own version counter, so a write to one is not blamed on its neighbours.
    return [segment.view(flat).data for segment in unit.segments]
