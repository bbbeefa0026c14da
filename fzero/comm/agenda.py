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
from itertools import islice
from types import TracebackType
from typing import Any

from fzero.comm.control import ControlGroup, Extremes

Order = tuple[int, ...]
Rounds = dict[str, list[Order]]  # for each kind of round, the tasks that the last few of them needed
_DONE = -1
# A branch that was not taken stays on the list for this many rounds, as it costs less than a miss.
_MEMORY = 3


@dataclass(frozen=True)
class Task:
    """One collective. `start` issues it, and returns a ticket for whoever needed it.

    `drop` disposes of the ticket on a rank that only took part for the sake of the others.
    """

    start: Callable[[], Any]
    drop: Callable[[Any], None] = lambda ticket: None
    nbytes: int = 0  # above 0 if the task may start early: what it holds until it is reached
    prepare: Callable[[], None] | None = None  # local work, done when the task is next to start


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
    """The tasks of one call. Every rank adds the same tasks in the same order, so codes agree among ranks.

    A round's list holds codes. The cursor is the position in it up to which this rank has taken part.
    """

    def __init__(self, control: ControlGroup) -> None:
        self.control = control
        self.done = False  # this rank has finished its round without an error, and only serves the others
        self.votes: dict[str, Extremes] = {}  # the last that were cast
        self.budget = 0  # bytes that tasks which started early may hold
        self._tasks: list[Task] = []
        self._deferred: Exception | None = None  # this rank's error, which the next vote carries
        self._raised: BaseException | None = None  # the error that a vote has raised on all ranks
        self._harmless: Exception | None = None  # the last error of a task that had not yet sent anything
        self._tickets: dict[int, Any] = {}  # by position, of the tasks that started early
        self._begin((), ())

    def add(self, task: Task) -> int:
        """Returns the task's code."""
        self._tasks.append(task)
        return len(self._tasks) - 1

    def close(self) -> None:
        """Lets go of what refers back to this object: a cycle would keep tensors alive."""
        self._tasks, self._tickets = [], {}
        self._deferred = self._raised = self._harmless = None

    @contextmanager
    def round(
        self, memory: Rounds, key: str, *, repeats: bool = False, ballot: Callable[[], dict[str, int]] = dict
    ) -> Iterator[None]:
        """Runs a block that may call `need`. An error in it, on any rank, is raised on all.

        `memory[key]` holds the lists of the last rounds. With `repeats` the block may make any number of
        passes, as in decoding: the list then starts empty, and each vote adds the rest of one pass.
        The vote that ends the round also carries `ballot()`, whose results are then in `votes`.
        """
        recent = [order for order in memory.get(key, ()) if max(order, default=0) < len(self._tasks)]
        if repeats:
            self._begin((), merge(recent) or range(len(self._tasks)))
        else:
            self._begin(merge(recent), ())
        try:
            with self.deferring():
                self._guarded(self._look_ahead)
                yield
            trace = one_pass(self._trace) if repeats else tuple(self._trace)
            self._finish(digest=hash(trace) >> 2, **ballot())
        except BaseException as error:
            self.control.abort(error)
            raise
        finally:
            for position, ticket in self._tickets.items():
                self._tasks[self._order[position]].drop(ticket)
        needed = trace if self.votes["digest"].agreed else merge(self.control.exchange(trace))
        memory[key] = [needed] if repeats else [*recent, needed][-_MEMORY:]

    @property
    def failed(self) -> bool:
        """Whether this rank holds back an error."""
        return self._deferred is not None

    def deferring(self) -> "_Deferring":
        """Holds an error back until the next vote, so that this rank keeps its place in the collectives."""
        return _Deferring(self)

    def defer(self, error: Exception) -> None:
        if self._deferred is None:
            self._deferred = error
            self.control.announce(error)

    def vote(self, **values: int) -> dict[str, Extremes]:
        """A vote that carries any error held back."""
        if self._raised is None:
            try:
                return self.control.vote(error=self._deferred, **values)
            except BaseException as error:
                # The others have left the call, so this must stand even if the loss swallows it.
                self._raised = error
        raise self._raised

    def note(self, code: int) -> None:
        """Asks for a task in the next round only."""
        self._trace.append(code)

    def forget(self) -> None:
        """Leaves the task that was last needed out of the next round's list."""
        self._trace.pop()

    def need(self, code: int) -> Any:
        """Starts the task, unless that has happened early, and returns its ticket."""
        return self._guarded(self._reach, code)

    def _reach(self, code: int) -> Any:
        self._trace.append(code)
        if code not in islice(self._order, self._cursor, None):
            self._walk(len(self._order))
            self._ask(code)
        self._walk(self._order.index(code, self._cursor))
        return self._step()

    def _guarded(self, move: Callable[..., Any], *args: int) -> Any:
        """Moves along the list. After an error on the way, this rank no longer knows its place in it."""
        try:
            return move(*args)
        except BaseException as error:
            if error is not self._harmless:
                self.control.abort(error)
            raise

    def _start(self, task: Task) -> Any:
        channel = self.control.channel if self.control.connected else None
        before = channel and channel.activity
        try:
            return task.start()
        except Exception as error:
            # A task that has sent nothing, as when memory ran out, can start again later.
            self._harmless = error if before == (channel and channel.activity) else None
            raise

    def _begin(self, order: Sequence[int], cycle: Sequence[int]) -> None:
        self._order, self._cycle = list(order), list(cycle)
        self._trace: list[int] = []  # the codes that this rank has needed in this round
        self._tickets, self.done = {}, False
        self._cursor = self._ahead = self._booked = 0  # `_booked` is the part of the budget that is in use

    def _finish(self, **ballot: int) -> None:
        """Serves the others until all are done."""
        while True:
            self.done = self._deferred is None
            self._walk(len(self._order))
            if self._ask(_DONE, **ballot):
                return

    def _ask(self, code: int, **ballot: int) -> bool:
        """Extends the list by what any rank asks for, or says that all are done."""
        self.votes = votes = self.vote(code=code, **ballot)
        if votes["code"].high == _DONE:
            return True
        wanted = [code] if votes["code"].agreed else sorted(set(self.control.exchange(code)) - {_DONE})
        guess = self._cycle[self._cycle.index(wanted[0]) + 1 :] if wanted[0] in self._cycle else []
        self._order += [wanted[0], *(other for other in wanted[1:] if other not in guess), *guess]
        return False

    def _walk(self, position: int) -> None:
        """Takes part in the tasks before `position`, for the sake of the other ranks."""
        while self._cursor < position:
            task = self._tasks[self._order[self._cursor]]
            if self.control.alone and self._cursor not in self._tickets:
                self._cursor += 1
            else:
                task.drop(self._step(look_ahead=not self.control.alone))

    def _step(self, look_ahead: bool = True) -> Any:
        """Moves the cursor past one task, and returns its ticket."""
        if look_ahead:
            self._look_ahead()  # if a prefetch raised earlier, it is tried again first, to keep the order
        task = self._tasks[self._order[self._cursor]]
        if self._cursor in self._tickets:
            self._booked -= task.nbytes
            ticket = self._tickets.pop(self._cursor)
        else:
            ticket = self._start(task)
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
                if task.prepare:
                    task.prepare()
                return
            if task.nbytes:
                self._tickets[self._ahead] = self._start(task)
                self._booked += task.nbytes
            self._ahead += 1


@dataclass
class _Deferring:
    agenda: Agenda

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        self.agenda.defer(error)
        if not self.agenda.control.alone:  # its frames hold activations, and serving the others takes memory
            traceback.clear_frames(frames)
        return True
