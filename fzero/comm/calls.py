"""The calls that all ranks make together. However one ends on a rank, it ends on all the others too."""

import atexit
import contextvars
import functools
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, ParamSpec, TypeVar, get_args

import torch.distributed as dist

from fzero._torch import abort_all_groups, profiled
from fzero.comm import job
from fzero.comm.board import board, briefly, publish, unanimous
from fzero.comm.channel import Channel
from fzero.comm.roll_call import interval
from fzero.comm.watchdog import Watchdog, foreign_collectives
from fzero.errors import FzeroError

P = ParamSpec("P")
T = TypeVar("T")
E = TypeVar("E", bound=BaseException)
# Every vote says which call it belongs to, so ranks in different calls get an error rather than a hang.
Name = Literal[
    "init",
    "resume",
    "rechain",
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
    "a collective in evaluate",
    "Eigenvalue",
    "digest",
    "check_replicas",
]
NAMES: tuple[Name, ...] = get_args(Name)
_PATIENCE = 5.0  # seconds that a second thread, or a rank that exits, waits to see whether all ranks do so


@dataclass
class _Job:
    """What fzero keeps for as long as torch.distributed stays initialised."""

    thread: threading.Thread = field(default_factory=threading.current_thread)  # the first to communicate
    names: dict[str, Channel] = field(default_factory=dict)
    channels: list[Channel] = field(default_factory=list)
    watchdogs: dict[Channel, Watchdog] = field(default_factory=dict)
    users: dict[Channel, "Call"] = field(default_factory=dict)  # the innermost call on each


_jobs: dict[object, _Job] = {}  # by default process group
_current: contextvars.ContextVar["Call | None"] = contextvars.ContextVar("call", default=None)


def _job() -> _Job:
    world = dist.group.WORLD
    if world not in _jobs:
        # A destroyed process group keeps its threads and sockets for as long as anything refers to it.
        for ended in _jobs.keys() - {world}:
            _jobs.pop(ended, None)
    return _jobs.get(world) or _jobs.setdefault(world, _Job())


def open_channel(name: str | None = None) -> Channel:
    """The channel of that name, or by default of this thread: calls that run side by side need their own.

    A second thread gets a second channel, unless the other ranks make its calls on their first thread.
    """
    shared = _job()
    if name is None:
        first = threading.current_thread() is shared.thread
        name = (
            "first" if first or not unanimous(board(), "threads", job.world_size(), _PATIENCE) else "second"
        )
    if name not in shared.names:
        interval()  # a bad setting must raise here, not in the watchdog's thread
        shared.channels.append(channel := Channel(name))
        shared.names[name], shared.watchdogs[channel] = channel, Watchdog(channel, shared.channels)
        atexit.unregister(leave)
        atexit.register(leave)
    return shared.names[name]


def watchdog_of(channel: Channel) -> Watchdog:
    return _job().watchdogs[channel]


def on_all_ranks(error: E) -> E:
    """Marks an error that every rank raises at the same point, so that none needs to be told."""
    vars(error)["on_all_ranks"] = True
    return error


def is_on_all_ranks(error: BaseException) -> bool:
    return "on_all_ranks" in vars(error)


@dataclass(eq=False)
class Call:
    """One public call on one thread. It takes a channel when it first votes, which it may never do."""

    name: Name
    outer: "Call | None"  # the call from whose loss it was made
    solitary: bool = False  # it has found that it needs no other rank, so its errors are its own
    channel: Channel | None = None
    opened: bool = False  # a vote has shown that all ranks are in it
    close: Callable[[], object] | None = None  # the last vote
    meet: Callable[[str], None] | None = None  # while its loss runs: waits until all ranks make an inner call
    context: Any = None  # the `CallContext` through which it lends weights, while it does
    thread: int = field(default_factory=threading.get_ident)

    @staticmethod
    def innermost() -> "Call | None":
        return _current.get()

    @staticmethod
    def current() -> "Call":
        call = _current.get()
        assert call is not None, "only a function marked with @collective may communicate"
        return call

    @staticmethod
    def using(channel: Channel) -> "Call":
        """This thread's call, now on `channel`. A thread that a loss has started takes part in the loss's."""
        shared = _job()
        user = shared.users.get(channel)
        call = _current.get() or user
        assert call is not None, "only a function marked with @collective may communicate"
        if call.channel is not None:
            return call
        if user and user.thread != call.thread:
            call.solitary = True
            raise FzeroError(
                f"{call.name} cannot run while a third thread is in {user.name}; "
                "make the calls that communicate from at most two threads"
            )
        outer = call.outer if call.outer and call.outer.channel is channel else None
        if outer and outer.meet:
            token = _current.set(outer)  # any vote on the way there is the outer call's
            outer.meet(call.name)
            _current.reset(token)
        if outer:
            channel.call, call.opened = call.name, True
        else:
            watchdog = shared.watchdogs[channel]
            watchdog.thread, watchdog.baseline = call.thread, foreign_collectives(shared.channels)
            channel.begin(call.name)
        call.channel, shared.users[channel] = channel, call
        return call

    def fail(self, error: BaseException, channel: str | None) -> BaseException:
        """Sees to it that the other ranks hear of `error`. Returns what this rank should raise."""
        _current.set(self)  # the error may have come before the call was marked as running
        if self.channel is None:
            # It failed before its first vote. Inside a loss, the outer call's votes carry the error.
            lonely = self.solitary or not job.joined() or job.world_size() == 1
            if lonely or is_on_all_ranks(error):
                return error
            if not channel and (self.outer or _job().thread is not threading.current_thread()):
                return error
            Call.using(open_channel(channel))
        assert self.channel is not None
        if self.channel.fault:
            error = self.channel.cause or error if isinstance(error, Exception) else error
        elif is_on_all_ranks(error):
            self.channel.settle()
            return error
        self.channel.abort(error)
        while not self.opened and self.channel.skip_old_fault():
            self.channel.abort(error)
        return error

    def end(self) -> None:
        _current.set(self.outer)
        if (channel := self.channel) is None or not job.joined():
            return
        if self.outer and self.outer.channel is channel:
            _job().users[channel], channel.call = self.outer, self.outer.name
        else:
            _job().users.pop(channel, None)
            channel.call = channel.cause = watchdog_of(channel).deferred = None


def collective(
    name: Name, *, closes: bool = True, channel: str | None = None
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Marks a function that all ranks call. If it raises on one, at any point, it raises on all.

    It ends with a vote, so that no rank returns before all have succeeded. One whose last act is a vote
    needs none: `closes=False`.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> T:
            call = Call(name, _current.get())
            try:
                _current.set(call)
                with profiled(name):
                    result = function(*args, **kwargs)
                    if call.close and closes:
                        call.close()
                if call.channel:
                    call.channel.settle()
                call.end()  # inside the `try`, so that a Ctrl-C in it cannot leave the call running
                return result
            except BaseException as error:
                cause: BaseException | None
                try:
                    if (cause := call.fail(error, channel)) is error:
                        raise
                    raise cause from error
                finally:
                    call.end()
                    cause = None  # this frame is still running, so the next line cannot clear it
                    _clear_own_frames(error)

        return run

    return decorate


def _clear_own_frames(error: BaseException) -> None:
    """Drops the locals of fzero's frames in a traceback. Those of the caller's code stay, for a debugger.

    A frame that holds its own error makes a cycle, which would keep the states alive until a collection.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith("fzero."):
            with suppress(RuntimeError):  # it is still running
                frame.clear()


def leave() -> None:
    """At exit: tells the other ranks, and shuts torch.distributed down if that cannot wait for them."""
    if not job.joined() or dist.get_backend() == "fake":
        return
    shared, error = _job(), getattr(sys, "last_value", None)
    for watchdog in shared.watchdogs.values():
        watchdog.stop()
    faults = [channel.fault for channel in shared.channels if channel.fault]
    reason = f"{type(error).__name__}: {error}" if error else faults and faults[0].report.text
    briefly(
        lambda: publish(
            board(), "exits", f"rank {job.rank()} has exited" + (f" after {reason}" if reason else "")
        )
    )
    if reason and job.rank() == 0:
        time.sleep(0.5)  # it may hold the board, on which the others are reading why
    # NCCL shuts down collectively, so a rank that leaves alone would wait for peers that wait for it.
    on_devices = any(channel.device_groups for channel in shared.channels)
    if on_devices and reason:
        briefly(abort_all_groups)
    elif on_devices and not briefly(lambda: unanimous(board(), "exit", job.world_size(), 1.0)):
        return
    elif job.started_by_fzero:
        dist.destroy_process_group()
        _jobs.clear()
