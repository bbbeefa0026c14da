"""Agreement among ranks. Votes run on the host, so they never wait for a device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch.distributed as dist

from fzero._torch import abort_group, profiled
from fzero.comm import job, transports
from fzero.comm.board import briefly
from fzero.comm.calls import NAMES, Call, is_on_all_ranks, on_all_ranks, open_channel, watchdog_of
from fzero.comm.channel import Channel
from fzero.comm.collectives import Group, traffic
from fzero.comm.shared_memory import SharedMemory, least_shared
from fzero.errors import ErrorReport, FzeroError

T = TypeVar("T")
_BALLOT = 12  # numbers in a vote. All votes have one size, so that any two can meet


class Extremes(NamedTuple):
    """The least and the greatest value that the ranks gave in a vote."""

    low: int
    high: int

    @property
    def agreed(self) -> bool:
        return self.low == self.high


class ControlGroup:
    """All ranks of the job, or with `alone` just this one, as one thread talks to them.

    Its methods work inside a function that is marked with `@collective`. `channel` is as in `open_channel`.
    """

    def __init__(self, channel: str | None = None, *, alone: bool = False) -> None:
        self.alone, self._name = alone or not job.join(), channel
        self.connected = not self.alone  # whether the other ranks are real
        self.rank, self.size = (0, 1) if alone else (job.rank(), job.world_size())

    @cached_property
    def channel(self) -> Channel:
        return open_channel(self._name)

    @property
    def epoch(self) -> int:
        """When this changes, what `group` has returned is of no more use."""
        return self.channel.epoch if self.connected else 0

    def connect(self, beside: "ControlGroup") -> None:
        """Makes the connections for votes now, during a call on `beside`, for a thread to use later."""
        if self.connected:
            self.channel.recover()
            self.channel.links(assemble=beside.vote)

    def group(
        self, rows: list[list[int]], device_type: str, purpose: str = "tensors", largest: int = 0
    ) -> Group:
        """Splits the ranks into `rows`, for collectives on tensors, and gives the row of this one.

        Each `purpose` has a communicator of its own, so its collectives do not queue behind the others.
        If the `largest` tensor has enough bytes, ranks of one host share memory.
        """
        # A job of one rank is not `alone` if it asked for real collectives.
        if self.alone or len(rows[0]) == 1 < self.size:
            return Group()
        kind = transports.choose(device_type, len(rows[0]))
        groups = [self.channel.group(rows, device_type, f"{purpose} {i}") for i in range(kind.connections)]
        may_share = kind is transports.Pairwise and largest >= least_shared()
        if may_share and (shared := SharedMemory(self.channel, *groups)).connect():
            return Group(shared)
        return Group(kind(self.channel, *groups))

    def vote(
        self, *, error: Exception | None = None, timeout: float | None = None, **values: int
    ) -> dict[str, Extremes]:
        """The extremes of each of `values` over the ranks. If any rank brings an error, all raise.

        The first vote of a call also checks that all ranks are in that call, within `timeout` seconds.
        """
        if self.alone:
            if error is not None:
                raise error
            return {name: Extremes(value, value) for name, value in values.items()}
        call = Call.using(self.channel)
        if error is not None:
            self.announce(error)
        ballot = [NAMES.index(call.name), error is not None, *values.values()]
        _, failed, *rest = self._tally(ballot) if call.opened else self._open(call, ballot, timeout, error)
        call.close = self.vote
        if failed.high:
            reports = self.exchange(None if error is None else ErrorReport.of(self.rank, error))
            watchdog_of(self.channel).deferred = None
            self.abort_unmatched()
            raise on_all_ranks(next(report for report in reports if report).rebuild()) from error
        return dict(zip(values, rest, strict=True))

    @contextmanager
    def together(self) -> Iterator[None]:
        """Runs a block that holds no collectives. If it raises on any rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.vote(error=error)
        else:
            self.vote()

    def announce(self, error: Exception) -> None:
        """Has an error shown soon, even if the vote that is to carry it cannot take place."""
        if self.connected and not is_on_all_ranks(error):
            watchdog = watchdog_of(self.channel)
            watchdog.deferred = watchdog.deferred or ErrorReport.of(self.rank, error)

    def abort(self, error: BaseException) -> None:
        """For an error after which this rank cannot keep its place in the collectives."""
        # The collector closes a generator that an error has left behind, perhaps during a later call.
        if self.connected and not is_on_all_ranks(error) and not isinstance(error, GeneratorExit):
            self.channel.abort(error)

    def foreign_collectives(self) -> dict[dist.ProcessGroup, int]:
        """How many collectives the caller's own code has started since this call began, by group."""
        return watchdog_of(self.channel).foreign() if self.connected else {}

    def abort_unmatched(self) -> bool:
        """Aborts the caller's device groups in which ranks have started unlike numbers of collectives.

        NCCL does not block the host, so it would hang the device, or pair them with those of the next step.
        All ranks call it, and all learn whether there was such a group.
        """
        if not self.connected:
            return False
        own = {group: count for group, count in self.foreign_collectives().items() if job.queues(group)}
        counts = self.exchange({group.group_name: count for group, count in own.items()})
        unmatched = {
            name for each in counts for name in each if len({c[name] for c in counts if name in c}) > 1
        }
        for group in own:
            if group.group_name in unmatched:
                briefly(partial(abort_group, group))
        return bool(unmatched)

    def gather(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's `numbers`, by rank. This and the next three may run only after a vote."""
        if self.alone:
            return [list(numbers)]
        traffic.votes += 1
        return self.channel.run(self.channel.links().all_gather, np.array(numbers, np.int64)).tolist()

    def exchange(self, value: T) -> list[T]:
        """Every rank's `value`, by rank."""
        if self.alone:
            return [value]
        traffic.votes += 1
        return self.channel.run(self.channel.links().exchange, value)

    def collect(self, value: T) -> list[T]:
        """Like `exchange`, for values that are large: the other ranks get an empty list."""
        return [value] if self.alone else self.channel.run(self.channel.links().collect, value)

    def first(self, value: T) -> T:
        """Rank 0's `value`."""
        return value if self.alone else self.channel.run(self.channel.links().first, value)

    def _open(
        self, call: Call, ballot: list[int], timeout: float | None, own: Exception | None
    ) -> list[Extremes]:
        while True:
            try:
                names, *rest = self._tally(ballot, timeout)
                if not names.agreed:
                    self._tally([])  # a rank with a pending Ctrl-C leaves its call now, and may join this one
                break
            except Exception:
                if not self.channel.skip_old_fault():
                    raise
        call.opened, self.channel.opened = True, self.channel.number
        if not names.agreed:
            error = FzeroError(
                f"some ranks are in {NAMES[names.low]} while others are in {NAMES[names.high]}; all ranks "
                "must make the same calls in the same order (for uneven data, loop over fz.lockstep(loader))"
            )
            raise on_all_ranks(error) from own
        self.channel.settle()
        return [names, *rest]

    def _tally(self, ballot: list[int], timeout: float | None = None) -> list[Extremes]:
        assert len(ballot) <= _BALLOT
        # The maximum of the negated values gives the minimum, in the same hops.
        pairs = [[-value, value] for value in ballot] + [[0, 0]] * (_BALLOT - len(ballot))
        count = partial(self.channel.links(timeout).maximum, np.array(pairs, np.int64))
        traffic.votes += 1
        with profiled("vote"):
            tally = self.channel.run(count if timeout is None else partial(self._within, timeout, count))
        return [Extremes(-negated, high) for negated, high in tally[: len(ballot)].tolist()]

    def _within(self, timeout: float, action: Callable[[], T]) -> T:
        """gloo's own timeout would close the connections before the reason was on the board."""
        self.channel.status().post(self.channel.store, self.rank)
        return self.channel.aside(action, timeout)
