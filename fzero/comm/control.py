"""Agreement among ranks. Votes run on the host, so they never wait for a device."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from fzero.comm import job, transports
from fzero.comm.collectives import Group, traffic
from fzero.errors import ErrorReport, FzeroError, RankError
from fzero.storage.device import HOST

T = TypeVar("T")
# Every vote says which call it belongs to, so ranks in different calls get an error rather than a hang.
CALLS = (
    "init",
    "step",
    "value_and_grad",
    "apply_gradients",
    "evaluate",
    "mean_loss",
    "unshard",
    "lockstep",
    "save",
    "load",
    "Preemption.requested",
)
_BALLOT = 7  # numbers in a vote. All votes have one size, so that any two can meet


class Extremes(NamedTuple):
    """The least and the greatest value that the ranks gave in a vote."""

    low: int
    high: int

    @property
    def agreed(self) -> bool:
        return self.low == self.high


class ControlGroup:
    """All ranks of the job, or with `alone` just this one, as one thread talks to them.

    Groups on different channels can communicate at the same time. By default the channel is the thread's.
    """

    def __init__(self, channel: str | None = None, *, alone: bool = False) -> None:
        self.alone, self._channel = alone or not job.join(), channel
        self.rank, self.size = (0, 1) if alone else (job.rank(), job.world_size())

    @cached_property
    def channel(self) -> str:
        return self._channel or job.thread_channel()

    @cached_property
    def _host(self) -> dist.ProcessGroup:
        return job.process_group([list(range(self.size))], "cpu", f"{self.channel} votes")

    def group(self, rows: list[list[int]], device_type: str) -> Group:
        """Splits the ranks into `rows`, for collectives on tensors, and gives the row of this one."""
        # A job of one rank is not `alone` if it asked for real collectives.
        if self.alone or len(rows[0]) == 1 < self.size:
            return Group()
        kind = transports.choose(device_type, len(rows[0]))
        purposes = (f"{self.channel} tensors {number}" for number in range(kind.connections))
        return Group(kind(*(job.process_group(rows, device_type, purpose) for purpose in purposes)))

    def vote(
        self, call: str, *, error: Exception | None = None, timeout: float | None = None, **values: int
    ) -> dict[str, Extremes]:
        """The extremes of each of `values` over the ranks. If any rank brings an error, all raise.

        A rank gives up after `timeout` seconds. Its ballot still meets the others' next vote.
        """
        if self.alone:
            if error is not None:
                raise error
            return {name: Extremes(value, value) for name, value in values.items()}
        ballot = [CALLS.index(call), error is not None, *values.values()]
        calls, failed, *rest = self._count(call, ballot + [0] * (_BALLOT - len(ballot)), timeout)
        if not calls.agreed:
            raise FzeroError(
                f"some ranks are in {CALLS[calls.low]} while others are in {CALLS[calls.high]}; all ranks "
                "must make the same calls in the same order (for uneven data, loop over fz.lockstep(loader))"
            ) from error
        if failed.high:
            raise self._shared(error) from error
        return dict(zip(values, rest, strict=False))

    def _count(self, call: str, ballot: list[int], timeout: float | None) -> list[Extremes]:
        # The maximum of the negated values gives the minimum, in the same all-reduce.
        tally = torch.tensor([[-value, value] for value in ballot], dtype=torch.int64, device=HOST)
        traffic.votes += 1
        work = job.transfer(lambda: dist.all_reduce(tally, dist.ReduceOp.MAX, self._host, async_op=True))
        deadline = None if timeout is None else time.monotonic() + timeout
        while deadline is not None and not work.is_completed():
            if time.monotonic() > deadline:
                raise FzeroError(f"all ranks must call {call}, but some had not after {timeout:g} s")
            time.sleep(0.001)
        job.transfer(work.wait)
        return [Extremes(-negated, high) for negated, high in tally.tolist()]

    @contextmanager
    def together(self, call: str) -> Iterator[None]:
        """Runs a block that holds no collectives. If it raises on any rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.vote(call, error=error)
        else:
            self.vote(call)

    def exchange(self, value: T) -> list[T]:
        """Every rank's `value`, by rank. Call it only where a vote has shown that all ranks are."""
        values = [value] * self.size
        if not self.alone:
            traffic.votes += 1
            job.transfer(dist.all_gather_object, values, value, self._host)
        return values

    def collect(self, value: T) -> list[T]:
        """Like `exchange`, for values that are large: the other ranks get an empty list."""
        values = [value] * self.size if self.rank == 0 else []
        if not self.alone:
            job.transfer(dist.gather_object, value, values or None, 0, self._host)
        return values

    def first(self, value: T) -> T:
        """Rank 0's `value`."""
        box = [value]
        if not self.alone:
            job.transfer(dist.broadcast_object_list, box, 0, self._host, HOST)
        return box[0]

    def _shared(self, error: Exception | None) -> RankError:
        """The error of the lowest rank that has one, rebuilt so that it is the same on all ranks."""
        reports = self.exchange(None if error is None else ErrorReport.of(self.rank, error))
        return next(report for report in reports if report).rebuild()
