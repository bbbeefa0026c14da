"""A thread that looks at a channel once a second. While the job moves on, it does nothing else."""

import logging
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from fzero._torch import abort_group, collectives_started
from fzero.comm import job
from fzero.comm.channel import Channel, hang_up
from fzero.comm.roll_call import interval, name_missing, read_statuses
from fzero.errors import ErrorReport, FzeroError

log = logging.getLogger("fzero")
_LIBRARIES = tuple(
    str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent, threading.__file__)
)
_DEADLOCK = 3  # looks in a row at which a rank is found on one instruction, before it counts as blocked
_REPORTERS = 8  # ranks that report a wait, of all that may be in it


def foreign_collectives(channels: list[Channel]) -> dict[dist.ProcessGroup, int]:
    """How many collectives this process has started in each group that is not fzero's."""
    own = {
        group for c in channels for groups in (c.gloo_groups, c.device_groups) for group in groups.values()
    }
    return collectives_started(skip=own)


class Watchdog:
    """Posts this rank's status when it stands still, reports long waits, and breaks deadlocks."""

    def __init__(self, channel: Channel, channels: list[Channel]) -> None:
        self._channel, self._channels, self._world = channel, channels, dist.group.WORLD
        self.thread = threading.get_ident()  # the one that uses the channel
        self.baseline: dict[dist.ProcessGroup, int] = {}  # `foreign_collectives` when its call began
        self.deferred: ErrorReport | None = None  # an error that is waiting for a vote
        self._shown: ErrorReport | None = None
        self._stop = threading.Event()
        self._runner = threading.Thread(target=self._run, name="fzero-watchdog", daemon=True)
        self._runner.start()

    def stop(self) -> None:
        self._stop.set()
        self._runner.join(1)

    def foreign(self) -> dict[dist.ProcessGroup, int]:
        """The caller's own collectives since the call began, by group."""
        return {g: n - self.baseline.get(g, 0) for g, n in foreign_collectives(self._channels).items()}

    def _run(self) -> None:
        channel, activity, instruction, frozen, next_report = self._channel, -1, None, 0, 0.0
        while not self._stop.wait(interval()) and dist.group.WORLD is self._world:
            if activity != channel.activity:
                activity, frozen, next_report = channel.activity, 0, job.warn_after()
                continue
            frame, before = sys._current_frames().get(self.thread), instruction
            instruction = frame and (id(frame), frame.f_lasti)
            frozen = frozen + 1 if instruction == before else 0
            since, place = channel.waiting_since, _place(traceback.extract_stack(frame)) if frame else ""
            del frame  # it holds the caller's tensors
            with suppress(RuntimeError, ValueError):  # the job is ending
                foreign = {str(group.group_name): count for group, count in self.foreign().items()}
                status = replace(channel.status(), place=place, foreign=foreign, error=self.deferred)
                status.post(channel.store, channel.rank)
                if since is not None and time.monotonic() - since > next_report:
                    self._report(time.monotonic() - since)
                    next_report *= 2
                self._show_deferred()
                if channel.call and since is None and frozen >= _DEADLOCK:
                    self._unblock()

    def _report(self, seconds: float) -> None:
        channel = self._channel
        statuses = read_statuses(channel.store, channel.size)
        if sum(s.waiting and s.recent for rank, s in statuses.items() if rank < channel.rank) < _REPORTERS:
            missing = name_missing(statuses, channel.status(), channel.rank, channel.size)
            log.warning(
                "fzero: rank %d has waited %.0f s in %s: %s", channel.rank, seconds, channel.call, missing
            )

    def _show_deferred(self) -> None:
        if (error := self.deferred) and error is not self._shown:
            self._shown = error
            log.error("fzero: rank %d waits for the others to hear that it raised %s", error.rank, error.text)

    def _unblock(self) -> None:
        """Frees this rank from a collective, outside fzero's own waits, that another rank will never join."""
        channel, foreign = self._channel, {group: count for group, count in self.foreign().items() if count}
        if fault := channel.posted_fault():
            blocked = list(foreign)
            channel.abort(fault.error())
            if channel.issued > fault.issued:  # the device waits in one of fzero's
                blocked += channel.device_groups.values()
        else:
            statuses = read_statuses(channel.store, channel.size) if foreign else {}
            absent = [
                (group, rank)
                for group, count in foreign.items()
                for rank in dist.get_process_group_ranks(group)
                if (s := statuses.get(rank))
                and s.recent
                and s.waiting
                and s.foreign.get(group.group_name, 0) < count
            ]
            if not absent:
                return
            blocked, rank = [group for group, _ in absent], absent[0][1]
            error = FzeroError(
                f"rank {channel.rank} is blocked in a collective of torch.distributed inside {channel.call}, "
                f"which rank {rank} has not joined: it has no batch, took another branch, or needs a weight "
                "first. Use fz.collectives, which allow for that"
            )
            channel.abort(error, report=statuses[rank].error)
        for group in set(blocked):
            hang_up(group)
            abort_group(group)


def _place(stack: traceback.StackSummary) -> str:
    """The innermost line that is not in torch, fzero or the standard library."""
    own = [frame for frame in stack if not frame.filename.startswith(_LIBRARIES)] or stack
    return f"{own[-1].filename}:{own[-1].lineno}"
