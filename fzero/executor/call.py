"""What every public call does first: check its states, meet the other ranks, and borrow the weights."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import optree
import torch

from fzero.comm.agenda import Agenda
from fzero.comm.team import Team
from fzero.errors import FzeroError
from fzero.executor.loan import Loan
from fzero.executor.state import TrainState, store_of
from fzero.executor.store import Store
from fzero.transforms.recipe import Recipe


@dataclass
class Lending:
    """The loans of one call: first those of the states that it works on, then those among its arguments."""

    agenda: Agenda
    loans: list[Loan]
    _args: list[tuple[Any, bool]]  # each argument, and whether it holds loans in the place of states
    bindings: dict[Any, Any] = field(default_factory=dict)  # modules bound to these loans
    tables: list[tuple[dict[str, Any], str, Any]] = field(default_factory=list)  # where those hold buffers

    def args(self) -> list[Any]:
        def params(node: Any) -> Any:
            return node.params() if isinstance(node, Loan) else node

        return [optree.tree_map(params, arg) if loans else arg for arg, loans in self._args]

    @property
    def key(self) -> str:
        return ",".join(f"{loan.store.plan.digest:x}{'+' * loan.role.training}" for loan in self.loans)

    def autocast(self) -> torch.autocast | ExitStack:
        for store in (loan.store for loan in self.loans if loan.role == self.loans[0].role or loan.reducer):
            if store.plan.precision.autocast:
                return torch.autocast(store.device.type, store.plan.precision.dtype)
        return ExitStack()

    @contextmanager
    def round(self, memory: dict[str, Any], key: str, *, repeats: bool = False) -> Iterator[None]:
        with self.agenda.round(memory, f"{self.key}/{key}", repeats=repeats):
            try:
                yield
            finally:
                for loan in self.loans:
                    loan.gatherer.release()
                self.check()

    def check(self) -> None:
        for loan in self.loans:
            loan.check()


# Not a context variable: on a GPU, backward recomputes in another thread.
running: list[Lending] = []


def team_of(states: Sequence[Any]) -> Team:
    return next((state._frame.site.team for state in states if isinstance(state, TrainState)), None) or Team()


def checked(recipe: Recipe, state: TrainState) -> Store:
    """The store of a state that this chain made and can train."""
    store = store_of(state)
    if store.plan.recipe != recipe:
        made, given = store.plan.recipe.lines(), recipe.lines()
        only = [
            [line for line in ours if line not in theirs] for ours, theirs in ((made, given), (given, made))
        ]
        detail = f"only its own has {only[0]}, and only this one has {only[1]}"
        if not any(only):
            detail = "they differ in the order of rules, or hold different function objects"
        raise FzeroError(
            f"this state was made by another chain: {detail}. Use one chain for fz.init and for the step; "
            "to change the chain in mid-run, save the state and load it into one that the new chain made"
        )
    if not store.plan.trained:
        raise FzeroError(
            "this chain has no optimizer, so its state serves inference only; add one, such as fz.adamw"
        )
    return store


def _is_state(node: Any) -> bool:
    return isinstance(node, TrainState)


def stores_in(args: Any) -> list[Store]:
    return [store_of(leaf) for leaf in optree.tree_leaves(args, _is_state) if _is_state(leaf)]


def meet(
    team: Team, call: str, stores: Sequence[Store], value: int = 0, error: Exception | None = None
) -> int:
    """Opens a collective call, and returns the greatest `value`. An `error` of any rank is raised on all."""
    if running and not team.alone:
        raise FzeroError(
            f"{call} communicates, so it cannot run inside a loss; pass the state as an argument of the step"
        )
    digest = hash(tuple((store.plan.digest, store.history.calls) for store in stores)) >> 2
    lows, highs = team.vote(call, value, digest, any(store.stale for store in stores), error=error)
    if lows[1] != highs[1]:
        raise FzeroError(
            f"the ranks gave {call} different states, or states of different steps; pass the same on all"
        )
    if highs[2]:
        with team.together(call):
            for store in stores:
                store.cast_weights()
        for store in stores:
            store.share_weights()
            store.stale = False
    return highs[0]


@contextmanager
def lending(
    call: str, stores: Sequence[Store], args: tuple[Any, ...], *, training: bool
) -> Iterator[Lending]:
    agenda, loans = Agenda(stores[0].team, call), []
    with ExitStack() as stack:
        stack.callback(agenda.close)

        def borrow(store: Store, training: bool = False) -> Any:
            loans.append(Loan(store, agenda, training=training))
            stack.callback(loans[-1].close)
            return loans[-1]

        def unwrap(arg: Any) -> tuple[Any, bool]:
            if not stores_in((arg,)):
                return arg, False
            lent = optree.tree_map(
                lambda x: borrow(store_of(x)) if _is_state(x) else x, arg, is_leaf=_is_state
            )
            return lent, True

        for store in stores:
            borrow(store, training)
        running.append(Lending(agenda, loans, [unwrap(arg) for arg in args]))
        stack.callback(running.pop)
        yield running[-1]
