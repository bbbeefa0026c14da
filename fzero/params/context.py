"""The context of one call: its agenda, and its views of the states that it was given."""

import operator
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import optree
import torch

from fzero.comm.agenda import Agenda, Rounds
from fzero.comm.calls import Call
from fzero.comm.meetings import Meetings, Wish
from fzero.params.state_view import StateView
from fzero.params.views import BufferSlot
from fzero.state.store import Store
from fzero.state.train_state import TrainState, store_of


def current_context() -> "CallContext | None":
    """That of the innermost call on this thread that is lending weights."""
    call = Call.innermost()
    while call and call.context is None:
        call = call.outer
    return call.context if call else None


def is_state(node: object) -> bool:
    return isinstance(node, TrainState)


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    """Like `tree_map`, but states are leaves, and a tree in which nothing changes stays the same object."""
    leaves, treespec = optree.tree_flatten(tree, is_state)
    mapped = [fn(leaf) for leaf in leaves]
    return tree if all(map(operator.is_, mapped, leaves)) else treespec.unflatten(mapped)


def states_in(tree: Any) -> list[TrainState]:
    return [leaf for leaf in optree.tree_leaves(tree, is_state) if is_state(leaf)]


def stores_in(tree: Any) -> list[Store]:
    return list(map(store_of, states_in(tree)))


class CallContext(ExitStack):
    """Lends weights to the caller's function. Leaving the `with` block ends the loan.

    `views` has first the states that the call works on, and then the read-only ones among its arguments.
    """

    def __init__(self, stores: Sequence[Store], args: tuple[Any, ...], *, training: bool) -> None:
        super().__init__()
        self.agenda, self._args = Agenda(stores[0].topology.control), args
        self.callback(self.agenda.close)
        self.views: list[StateView] = []
        with torch.inference_mode(False):
            for index, store in enumerate([*stores, *stores_in(args)]):
                self.views.append(StateView(store, self.agenda, training=training and index < len(stores)))
                self.callback(self.views[-1].close)
        self._meetings: Meetings | None = None
        self._read_only = self.views[len(stores) :]
        Call.current().context = self
        self.callback(setattr, Call.current(), "context", None)
        # Backward would otherwise run on the device's own thread, where recomputation cannot see this call.
        self.enter_context(torch.autograd.set_multithreading_enabled(False))

    def args(self) -> list[Any]:
        """The caller's arguments, with each state replaced by its params."""
        views = iter(self._read_only)
        return [map_leaves(lambda x: next(views).params() if is_state(x) else x, arg) for arg in self._args]

    @property
    def lazy(self) -> bool:
        return any(unit.lazy for view in self.views for unit in view.store.plan.units)

    @property
    def buffer_slots(self) -> list[BufferSlot]:
        return [slot for view in self.views for slot in view.bindings.buffer_slots]

    def autocast(self) -> AbstractContextManager[object]:
        """Under the first chain that asks for it. A state that is only read has no say in a 16-bit call."""
        lead = self.views[0].bindings
        for view in self.views:
            precision = view.store.plan.precision
            if precision.autocast and (view.bindings.training or not (lead.training or lead.input_dtype)):
                # The cache joins a weight's uses only if it is a leaf, which depends on the stage.
                caches = False if self.views[0].store.plan.reproducible else None
                return torch.autocast(view.store.device.type, precision.dtype, cache_enabled=caches)
        return nullcontext()

    @contextmanager
    def round(self, memory: Rounds, name: str, **options: Any) -> Iterator[Meetings]:
        """A round of the agenda, at whose end no weight is gathered any more."""
        lead, call = self.views[0].store, Call.current()
        self._meetings = meetings = self._meetings or Meetings(self.agenda, lead.plan.mesh, lead.device)
        key = ",".join(f"{v.store.plan.agenda_key:x}{'+' * v.bindings.training}" for v in self.views)
        with self.agenda.round(memory, f"{key}/{name}", **options):
            try:
                call.meet = self._meet
                yield meetings
            finally:
                call.meet = None
                for view in self.views:
                    view.gatherer.release()
                self.check()

    def meetings(self) -> Meetings:
        """For a collective in the loss. An `evaluate` that has needed no other rank so far meets them now."""
        if self._meetings is None:
            self.agenda.control.vote()
            self.enter_context(self.round({}, "")).microbatch = 0
        assert self._meetings is not None
        return self._meetings

    def _meet(self, call: str) -> None:
        self.meetings().join(Wish.CALL, torch.empty(0, 0, device="cpu"), signature=zlib.crc32(call.encode()))

    def check(self) -> None:
        for view in self.views:
            view.check()
