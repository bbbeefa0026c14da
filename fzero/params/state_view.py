"""A state's leaves as the caller's function sees them, for the length of one call."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

from torch import Tensor

from fzero._torch import shares_memory, times_written
from fzero.comm.agenda import Agenda
from fzero.errors import FzeroError
from fzero.layout.carried import Carried
from fzero.layout.tree import Leaf
from fzero.layout.units import Unit
from fzero.params.arrivals import Arrivals
from fzero.params.buffers import Buffers
from fzero.params.gather import Gatherer
from fzero.params.lazy import Lazy
from fzero.params.traits import copy_traits
from fzero.params.views import Bindings, Expired, ParamView, written_error
from fzero.state.store import Store


class StateView:
    """Replicated weights as `ParamView`s, sharded ones as lazy tensors, and buffers as working copies.

    With `training`, the trained leaves require gradients.
    """

    def __init__(self, store: Store, agenda: Agenda, *, training: bool) -> None:
        precision = store.plan.precision
        self.store, self.bindings = store, Bindings(training, None if precision.autocast else precision.dtype)
        self.gatherer, self.buffers = Gatherer(store, agenda), Buffers(store)
        self._replicated: list[ParamView] = []
        self.leaves = {unit: self._view(unit) for unit in store.plan.units}  # in the order of its segments
        paths = (segment.leaf.path for unit in self.leaves for segment in unit.segments)
        self._by_path = dict(zip(paths, chain(*self.leaves.values()), strict=True))
        self._copy_traits()
        if not training:
            for unit in store.gathered_late:
                store.weights(unit).settle()

    def first_forward(self) -> AbstractContextManager[None]:
        """Surrounds the first forward of a step, during which weights may still be arriving."""
        return Arrivals(self.store, self.leaves).watching() if self.store.gathered_late else nullcontext()

    def params(self) -> Any:
        """The caller's tree, in new containers: what one microbatch does to them must not reach the next."""
        return self.store.plan.tree.build(self._by_path)

    def _copy_traits(self) -> None:
        for path, carried in self.store.derived(_carried):
            if carried.attributes or carried.subclass:
                copy_traits([carried], tensor := self._by_path[path])
                if isinstance(tensor, Lazy):
                    tensor.carried += (carried,)

    def _view(self, unit: Unit) -> Sequence[Tensor]:
        if unit.policy.kind == "buffer":
            return self.buffers.lend(unit)
        bindings, trains = self.bindings, self.bindings.training and unit.policy.kind == "trained"
        if unit.lazy:
            lazies = [self.gatherer.lazy(unit, segment) for segment in unit.segments]
            for lazy in lazies:
                lazy.bindings, lazy.requires_grad = bindings, trains
            return lazies
        weights = self.store.derived(_replicated_weights)
        views = [ParamView.of(weights[s.leaf.path], s.leaf.path, bindings, trains) for s in unit.segments]
        self._replicated += views
        return views

    def check(self) -> None:
        """Finds the writes that a `ParamView` cannot refuse, such as through a view, and those to modules."""
        store, written = self.store, [view.path for view in self._replicated if times_written(view)]
        for path in written:
            weights, unit = store.derived(_replicated_weights), store.plan.locations[path].unit
            weights[path], store.stale = weights[path].data, True  # `.data` counts writes from 0 again
            if not store.plan.has_master(unit):
                store.weights(unit).damage = f"the only copy of {path!r} was written to inside a call"
        if written:
            raise written_error(written[0])
        for check in self.bindings.checks.values():
            check()
        for leaf in store.derived(_overlapping_buffers):
            if self.bindings.training and times_written(self._by_path[leaf.path]):
                raise FzeroError(
                    f"the buffer {leaf.path!r} was written to, and {leaf.overlaps[0]!r}, which shared its "
                    "memory, cannot follow; keep one of them, and take the view in the forward"
                )

    def owns(self, tensor: Tensor) -> bool:
        """Whether `tensor` depends on the state's memory, and so must not outlive the call."""
        flats = (self.store.weights(unit).tensor for unit in self.store.plan.units if not unit.lazy)
        return isinstance(tensor, Lazy) or any(x is not None and shares_memory(tensor, x) for x in flats)

    def close(self) -> None:
        for view in self._replicated:
            view.__class__ = Expired  # type: ignore[assignment]
        self.bindings.close()
        self.gatherer.close()


def _carried(store: Store) -> list[tuple[str, Carried]]:
    return [(leaf.path, carried) for leaf in store.plan.tree.leaves for carried in leaf.origin.carried]


def _overlapping_buffers(store: Store) -> list[Leaf]:
    return [leaf for leaf in store.plan.tree.leaves if leaf.kind == "buffer" and leaf.overlaps]


def _replicated_weights(store: Store) -> dict[str, Tensor]:
    flats = {unit: store.weights(unit).get(range(unit.numel)) for unit in store.plan.units if not unit.lazy}
    # `.data` gives each its own count of writes, so a write to one is not blamed on its neighbours.
    return {s.leaf.path: s.view(flat).data for unit, flat in flats.items() for s in unit.segments}
