"""What each rank is doing, as it posts it when it stands still, and so who is holding the others up."""

import json
import socket
import time
from dataclasses import asdict, dataclass, field

import torch.distributed as dist

from fzero.comm import job
from fzero.errors import ErrorReport

_MOST_NAMED = 8


@dataclass(frozen=True)
class Status:
    call: str | None = None  # the call of fzero that the rank is in
    epoch: int = 0
    number: int = 0  # of that call in its epoch
    waiting: bool = False  # for other ranks
    blocked: bool = False  # in a collective of the caller's own
    place: str = ""  # the line of the caller's code that it is at
    foreign: dict[str, int] = field(default_factory=dict)  # the caller's own collectives so far, by group
    error: ErrorReport | None = None  # what its loss has raised, and no vote has carried yet
    host: str = field(default_factory=socket.gethostname)
    time: float = field(default_factory=time.time)

    def post(self, store: dist.Store, rank: int) -> None:
        store.set(f"status/{rank}", json.dumps(asdict(self)))

    @property
    def recent(self) -> bool:
        return time.time() - self.time < 3 * interval()


def interval() -> float:
    """The seconds between two posts of a rank that stands still."""
    return min(1.0, job.warn_after() / 4, job.timeout().total_seconds() / 4)


def read_statuses(store: dist.Store, size: int) -> dict[int, Status]:
    """The last status of each rank that has ever posted one."""
    keys = {rank: f"status/{rank}" for rank in range(size)}
    if not store.check(list(keys.values())):
        keys = {rank: key for rank, key in keys.items() if store.check([key])}
    records = map(json.loads, store.multi_get(list(keys.values())) if keys else ())
    return {
        rank: Status(**record | {"error": record["error"] and ErrorReport(*record["error"])})
        for rank, record in zip(keys, records, strict=True)
    }


def name_missing(statuses: dict[int, Status] | None, own: Status, rank: int, size: int) -> str:
    """Says which ranks `rank` is waiting for, as in "rank 2 has not reached step"."""
    if statuses is None:
        return "the job's store does not answer; without torchrun, rank 0 holds it"
    lines = []
    for other in range(size):
        if other != rank and (line := _whereabouts(statuses.get(other), own)):
            lines.append(f"rank {other} {line}")
    more = [f"and {len(lines) - _MOST_NAMED} more"] if len(lines) > _MOST_NAMED else []
    return "; ".join(lines[:_MOST_NAMED] + more) or "all ranks are waiting, so the network may be at fault"


def _whereabouts(status: Status | None, own: Status) -> str | None:
    call = own.call or "this call"
    if status is None:
        return f"has not reached {call}"
    if not status.recent:
        return f"has not reached {call}, or has stopped in it (on {status.host}, and silent)"
    where = f"(on {status.host}, at {status.place})" if status.place else f"(on {status.host})"
    if (status.call, status.epoch, status.number) == (own.call, own.epoch, own.number):
        return None if status.waiting else f"is still at work in {call} {where}"
    elsewhere = "" if status.call in (None, call) else f", but is in {status.call}"
    return f"has not reached {call}{elsewhere} {where}"
