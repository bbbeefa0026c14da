"""Tiny messages among the processes of one host. A pipe takes a tenth of the time that gloo does."""

import os
import select
import stat
import struct
import time
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from fzero.comm import job

_MESSAGE = struct.Struct("qq")  # the sender's rank, and a number
_HUNG_UP = -1  # in place of a rank


class Signals:
    """Each rank has a pipe, to which all write. A wait ends if a rank hangs up or dies, as gloo's do."""

    def __init__(self, rank: int) -> None:
        self._rank, self._timeout = rank, job.timeout().total_seconds()
        self._inbox, self.fd = os.pipe()  # peers open `fd` through /proc
        self._opened = [self._inbox, self.fd]
        weakref.finalize(self, _close, self._opened).atexit = False
        self._outboxes: list[int] = []  # by rank
        self._received: list[deque[int]] = []
        self._poll = select.poll()
        self._poll.register(self._inbox, select.POLLIN)
        self._hung_up = False

    def connect(self, pids: Sequence[int], fds: Sequence[int]) -> None:
        for pid, fd in zip(pids, fds, strict=True):
            outbox = os.open(f"/proc/{pid}/fd/{fd}", os.O_WRONLY | os.O_NONBLOCK)
            if not stat.S_ISFIFO(os.fstat(outbox).st_mode):  # an interrupted peer may have reused the number
                os.close(outbox)
                raise FileNotFoundError(f"process {pid} has closed its pipe")
            self._opened.append(outbox)
            self._opened.append(process := os.pidfd_open(pid))  # readable once it has ended
            self._outboxes.append(outbox)
            self._received.append(deque())
            self._poll.register(process, select.POLLIN)

    def meet(self, number: int = 0) -> list[int]:
        """Waits until all ranks are here, and returns their numbers. One thread at a time may call it."""
        self._received[self._rank].append(number)
        for rank, outbox in enumerate(self._outboxes):
            # After a failure this rank has skipped meetings, and a peer would take this for one of those.
            if rank != self._rank and not self._hung_up:
                _send(outbox, self._rank, number)
        deadline = time.monotonic() + self._timeout
        while not all(self._received) and not self._hung_up:
            self._receive(max(0, deadline - time.monotonic()))
        if self._hung_up:
            raise RuntimeError("A rank of this host has hung up")
        return [numbers.popleft() for numbers in self._received]

    def hang_up(self) -> None:
        """Makes all meetings fail, on every rank, from now on."""
        for outbox in self._outboxes:
            _send(outbox, _HUNG_UP, 0)

    def _receive(self, seconds: float) -> None:
        ready = dict(self._poll.poll(min(1000 * seconds, 2**31 - 1)))
        if self._inbox not in ready:
            self._hung_up = True
            raise RuntimeError("A process of this host has ended" if ready else "Timed out on this host")
        for rank, number in _MESSAGE.iter_unpack(os.read(self._inbox, 256 * _MESSAGE.size)):
            if rank == _HUNG_UP:
                self._hung_up = True
            else:
                self._received[rank].append(number)


def _send(outbox: int, rank: int, number: int) -> None:
    with suppress(BrokenPipeError, BlockingIOError):  # that rank has died or hung up, which a wait finds
        os.write(outbox, _MESSAGE.pack(rank, number))


def _close(fds: list[int]) -> None:
    for fd in fds:
        os.close(fd)
