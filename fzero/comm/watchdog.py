"""A thread that looks at a channel once a second. While the job moves on, it does nothing else."""

import logging
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType

import torch
import torch.distributed as dist

from fzero._torch import abort_group, collectives_started
from fzero.comm import job
from fzero.comm.board import briefly
from fzero.comm.channel import Channel, Fault, hang_up
from fzero.comm.roll_call import interval, name_missing, read_statuses
from fzero.errors import ErrorReport, FzeroError

log = logging.getLogger("fzero")
_LIBRARIES = tuple(
    str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent, threading.__file__)
)
_DISTRIBUTED = str(Path(dist.__file__).parent)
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
        self._closed: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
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
            frame = sys._current_frames().get(self.thread)
            before, instruction = instruction, frame and (id(frame), frame.f_lasti)
            if activity != channel.activity or frame is None:
                activity, frozen, next_report, frame = channel.activity, 0, job.warn_after(), None
                continue
            since, stack, named = channel.waiting_since, traceback.extract_stack(frame), _group_of(frame)
            frame = None  # it holds tensors
            frozen = frozen + 1 if instruction == before else 0
            with suppress(RuntimeError, ValueError):  # the job is ending
                blocked = frozen >= _DEADLOCK and since is None and _in_collective(stack[-1])
                counts = foreign_collectives(self._channels)
                foreign = {str(group.group_name): count for group, count in counts.items()}
                status = replace(channel.status(), place=_place(stack), foreign=foreign, error=self.deferred)
                replace(status, blocked=blocked).post(channel.store, channel.rank)
                if since is not None and time.monotonic() - since > next_report:
                    self._report(time.monotonic() - since)
                    next_report *= 2
                self._show_deferred()
                if frozen >= _DEADLOCK and channel.call and (fault := channel.posted_fault()):
                    self._follow(fault, blocked)
                elif blocked:
                    self._break_deadlock({named: counts[named]} if named in counts else counts)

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

    def _follow(self, fault: Fault, blocked: bool) -> None:
        """Another rank has left the call. This frees this one from the waits that hanging up does not end."""
        channel = self._channel
        if (fault.call, fault.number) == (channel.call, channel.number):
            channel.abort(fault.error())
            self._close(group for group, count in self.foreign().items() if count and blocked)
            if channel.issued > fault.issued:
                self._close(channel.device_groups.values())

    def _break_deadlock(self, counts: dict[dist.ProcessGroup, int]) -> None:
        """Ends a collective of the caller's, if its other ranks are blocked too or wait for fzero instead.

        `counts` has the groups that it may be in. Sends between pairs, or an earlier fault, can leave the
        ranks with unlike counts in more than one, so it closes each of those.
        """
        channel = self._channel
        statuses = read_statuses(channel.store, channel.size)
        stuck = {rank: s for rank, s in statuses.items() if s.recent and (s.waiting or s.blocked)}
        absent = {}  # by group, a rank that has not joined
        for group, count in counts.items():
            ranks = dist.get_process_group_ranks(group)
            if group in self._closed or not stuck.keys() >= set(ranks):
                continue
            for rank in ranks:
                if stuck[rank].waiting and stuck[rank].foreign.get(group.group_name, 0) < count:
                    absent[group] = rank
        if not absent:
            return
        rank = min(absent.values())
        error = FzeroError(
            f"rank {channel.rank} is blocked in a collective of torch.distributed, which rank {rank} has not "
            f"joined, as it is waiting in {stuck[rank].call}. In a loss, that rank may have no batch, or "
            "need a weight first; fz.collectives allow for both"
        )
        channel.abort(error, victim=stuck[rank])
        log.error("fzero: ending a collective of torch.distributed: %s", channel.cause)
        self._close(absent)

    def _close(self, groups: Iterable[dist.ProcessGroup]) -> None:
        for group in [group for group in groups if group not in self._closed]:
            self._closed.add(group)
            hang_up(group)
            briefly(partial(abort_group, group))  # one NCCL group may wait for another to be aborted


def _group_of(frame: FrameType) -> dist.ProcessGroup | None:
    """The group that the frame was given, if it belongs to a function of torch.distributed."""
    if not frame.f_code.co_filename.startswith(_DISTRIBUTED):
        return None
    group = frame.f_locals.get("group", "no such argument")
    return dist.group.WORLD if group is None else group if isinstance(group, dist.ProcessGroup) else None


def _in_collective(frame: traceback.FrameSummary) -> bool:
    return frame.filename.startswith(_DISTRIBUTED) or ".wait(" in (frame.line or "")


def _place(stack: traceback.StackSummary) -> str:
    """The innermost line that is not in torch, fzero or the standard library."""
    own = [frame for frame in stack if not frame.filename.startswith(_LIBRARIES)] or stack
    return f"{own[-1].filename}:{own[-1].lineno}"
