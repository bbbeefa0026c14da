"""Keeps ranks in one order of collectives, whatever each rank's loss function does.

All ranks walk one list of tasks. A rank that passes a task it has no use for still takes part in it.
A rank that needs a task which is not ahead of it walks to the end and asks for it in a vote, and the vote
extends everyone's list. A round ends when all ranks vote that they are done. What they needed in this round
is the list for the next, so a steady round costs one vote. Prefetching is reading ahead in the list.
"""

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import reduce
from typing import Any

from fzero.comm.team import Team

Order = tuple[int, ...]
_DONE = -1
# A branch that was not taken stays on the list for this many rounds, as it costs less than a miss.
_MEMORY = 3


@dataclass(frozen=True)
class Task:
    """`start` issues a collective, and returns a ticket. `drop` disposes of a ticket that was not needed."""

    start: Callable[[], Any]
    drop: Callable[[Any], None] = lambda ticket: None
    nbytes: int = 0  # above 0 if the task may start early: what it holds until it is reached
    prepare: Callable[[], None] = lambda: None  # local work, done when the task is next to start


def merge(orders: Iterable[Sequence[int]]) -> Order:
    """A short list that holds each of `orders` as a subsequence."""

    def pair(left: Order, right: Order) -> Order:
        merged: list[int] = []
        for kind, a, b, c, d in SequenceMatcher(None, left, right).get_opcodes():
            merged += left[a:b] if kind == "equal" else left[a:b] + right[c:d]
        return tuple(merged)

    distinct = list(dict.fromkeys(map(tuple, orders)))
    return reduce(pair, distinct) if distinct else ()


def one_pass(trace: Sequence[int]) -> Order:
    """The start of `trace`, up to where it begins to repeat. A tied weight may both open and close a pass."""
    first: dict[int, None] = {}
    for code in trace:
        if code in first:
            return (*first, code) if code == trace[0] and len(first) > 1 else tuple(first)
        first[code] = None
    return tuple(first)


class Agenda:
    """The tasks of one call. Every rank adds the same tasks in the same order."""

    def __init__(self, team: Team, call: str) -> None:
        self.team, self.call = team, call
        self.budget = 0  # bytes that tasks which started early may hold
        self._tasks: list[Task] = []
        self._fault: Exception | None = None
        self._failure: BaseException | None = None
        self._tickets: dict[int, Any] = {}  # by position, of the tasks that started early
        self._begin((), ())

    def add(self, task: Task) -> int:
        self._tasks.append(task)
        return len(self._tasks) - 1

    def close(self) -> None:
        """Lets go of what refers back to this object: a cycle would keep tensors alive."""
        self._tasks, self._tickets, self._fault, self._failure = [], {}, None, None

    @contextmanager
    def round(self, memory: dict[str, Any], key: str, *, repeats: bool = False) -> Iterator[None]:
        """Runs a block that may call `need`. An error in it, on any rank, is raised on all.

        `memory[key]` holds the lists of the last rounds. With `repeats` the block may make any number of
        passes, as in decoding: the list then starts empty, and each vote adds the rest of one pass.
        """
        recent = [
            order for order in memory.get(key, ()) if all(0 <= code < len(self._tasks) for code in order)
        ]
        if repeats:
            self._begin((), merge(recent) or range(len(self._tasks)))
        else:
            self._begin(merge(recent), ())
        try:
            with self.deferring():
                self._look_ahead()
                yield
            trace = one_pass(self._trace) if repeats else tuple(self._trace)
            agreed = self._finish(trace)
        finally:
            for position, ticket in self._tickets.items():
                self._tasks[self._order[position]].drop(ticket)
        memory[key] = [*recent, trace if agreed else merge(self.team.exchange(trace))][
            -1 if repeats else -_MEMORY :
        ]

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Holds an error back until the next vote, so that this rank keeps its place in the collectives."""
        try:
            yield
        except Exception as error:
            self._fault = self._fault or error
            if not self.team.alone:  # its frames hold activations, and serving the others takes memory
                traceback.clear_frames(error.__traceback__)

    def settle(self, *values: int) -> tuple[list[int], list[int]]:
        """A vote that carries any error held back."""
        if self._failure is None:
            try:
                return self.team.vote(self.call, *values, error=self._fault)
            except BaseException as error:
                # The others have left the call, so this must stand even if the loss swallows it.
                self._failure = error
        raise self._failure

    def note(self, code: int) -> None:
        """Asks for a task in the next round only."""
        self._trace.append(code)

    def need(self, code: int) -> Any:
        """Starts the task, unless that has happened early, and returns its ticket."""
        self.note(code)
        try:
            position = self._order.index(code, self._cursor)
        except ValueError:
            position = -1
        if position < 0:
            self._walk(len(self._order))
            self._ask(code, 0)
            position = self._order.index(code, self._cursor)
        self._walk(position)
        return self._step()

    def _begin(self, order: Sequence[int], cycle: Sequence[int]) -> None:
        self._order, self._cycle = list(order), list(cycle)
        self._trace: list[int] = []
        self._tickets = {}
        self._cursor = self._ahead = self._booked = 0

    def _finish(self, trace: Order) -> bool:
        """Serves the others until all are done. Says whether all needed the same tasks."""
        while True:
            self._walk(len(self._order))
            if (agreed := self._ask(_DONE, hash(trace) >> 2)) is not None:
                return agreed

    def _ask(self, code: int, digest: int) -> bool | None:
        lows, highs = self.settle(code, digest)
        if highs[0] == _DONE:
            return lows[1] == highs[1]
        wanted = [code] if lows[0] == highs[0] else sorted(set(self.team.exchange(code)) - {_DONE})
        guess = self._cycle[self._cycle.index(wanted[0]) + 1 :] if wanted[0] in self._cycle else []
        self._order += [wanted[0], *(other for other in wanted[1:] if other not in guess), *guess]
        return None

    def _walk(self, position: int) -> None:
        """Takes part in the tasks before `position`, for the sake of the other ranks."""
        while self._cursor < position:
            task = self._tasks[self._order[self._cursor]]
            if self.team.alone and self._cursor not in self._tickets:
                self._cursor += 1
            else:
                task.drop(self._step(look_ahead=not self.team.alone))

    def _step(self, look_ahead: bool = True) -> Any:
        if look_ahead:
            self._look_ahead()  # an early start that failed is made up for first, so the order holds
        task = self._tasks[self._order[self._cursor]]
        if self._cursor in self._tickets:
            self._booked -= task.nbytes
            ticket = self._tickets.pop(self._cursor)
        else:
            ticket = task.start()
        self._cursor += 1
        try:
            if look_ahead:
                self._look_ahead()
        except Exception:
            task.drop(ticket)
            raise
        return ticket

    def _look_ahead(self) -> None:
        # This depends on the list and the cursor alone, so every rank starts tasks in the same order.
        self._ahead = max(self._ahead, self._cursor)
        while self.budget and self._ahead < len(self._order):
            task = self._tasks[self._order[self._ahead]]
            if self._booked + task.nbytes > self.budget:
                task.prepare()
                return
            if task.nbytes:
                self._tickets[self._ahead] = task.start()
                self._booked += task.nbytes
            self._ahead += 1
