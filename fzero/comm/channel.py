"""The process groups on which one call at a time communicates, and how they recover from a fault.

A rank that fails where no vote can carry its error posts the error on the board, and hangs up.
That wakes every rank that waits for it. They read the error, hang up too, and raise it. The next call makes
new connections, in a new epoch.
"""

import atexit
import json
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from fzero.comm import job
from fzero.comm.board import board, briefly, posts
from fzero.comm.links import Echo, Links
from fzero.comm.roll_call import Status, name_missing, read_statuses
from fzero.comm.signals import Signals
from fzero.errors import ErrorReport, FzeroError

T = TypeVar("T")
_UNUSED_TAG = 77


class Fault(NamedTuple):
    """Why an epoch ended."""

    call: str | None
    number: int  # of that call in its epoch
    issued: int  # how many tensor transfers the rank had started in it
    report: ErrorReport
    fatal: bool  # no later epoch can mend it

    def error(self) -> Exception:
        if self.fatal:
            return dist.DistNetworkError(self.report.text.removeprefix("DistNetworkError: "))
        return self.report.rebuild()


class _Transfer(NamedTuple):
    work: dist.Work
    outlives_epoch: bool


def hang_up(group: dist.ProcessGroup) -> None:
    """Makes all that any rank awaits of this rank in the group fail at once."""
    if "gloo" in dist.get_backend_config(group):
        _close_connections(group, set(range(group.size())) - {group.rank()})


def _close_connections(gloo: Any, peers: Iterable[int]) -> None:
    # gloo cannot abort, but it closes all connections of a group when a receive times out.
    for peer in peers:
        with suppress(RuntimeError):
            gloo.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


class Channel:
    """Every transfer starts and ends here, so that a failure in one is seen by all that follow."""

    def __init__(self, name: str) -> None:
        self.store, self.rank, self.size = dist.PrefixStore(name, board()), job.rank(), job.world_size()
        self.epoch = self.opened = self.number = 0  # calls that all ranks opened in it; and this call's place
        self.call: str | None = None
        self.fault: Fault | None = None
        self.cause: BaseException | None = None  # what this rank raises for `fault`
        self.issued = 0  # tensor transfers since the ranks last knew that they had all started the same
        self.activity = 0  # grows whenever a transfer starts or ends
        self.waiting_since: float | None = None
        self.gloo_groups: dict[Hashable, dist.ProcessGroup] = {}
        self.device_groups: dict[Hashable, dist.ProcessGroup] = {}  # these outlive an epoch
        self._links: Links | None = None  # this epoch's
        self._last = ""  # the error that ended the epoch before
        self.signals: weakref.WeakSet[Signals] = weakref.WeakSet()  # of ranks that share memory
        self._made = 0  # groups made in this epoch
        self._unfinished: dict[int, _Transfer] = {}
        self._fake = dist.get_backend() == "fake"
        if not self._fake:
            Status(time=0.0).post(self.store, self.rank)  # so that the others know its host, whatever happens

    def begin(self, call: str) -> None:
        # The watchdog may have ended the epoch for this very call, before it got here.
        if not (
            self.cause and self.fault and (self.fault.call, self.fault.number) == (call, self.opened + 1)
        ):
            self.recover()
        self.call, self.number = call, self.opened + 1

    def skip_old_fault(self) -> bool:
        """Begins the call again in a new epoch, if the fault came from a call that is not this one."""
        fault = self.fault
        if (
            not fault
            or fault.fatal
            or not self.call
            or (fault.call, fault.number) == (self.call, self.number)
        ):
            return False
        self.begin(self.call)
        return True

    def links(self, timeout: float | None = None, assemble: Callable[[], object] | None = None) -> Links:
        """The connections for votes. All ranks ask together; the answer is kept.

        Connecting cannot be broken off, so ranks first assemble: on the board, or by `assemble()`.
        """
        if self._links is None:
            if self._fake:
                self._links = Echo(self.rank, self.size)
            else:
                (assemble or partial(self.run, self._assemble, timeout))()
                store = dist.PrefixStore(f"{self.epoch}/links", self.store)
                # Ctrl-C between two connections would leave the remaining peers waiting for theirs.
                connect = partial(Links, store, self.rank, self.size, job.timeout())
                self._links = self.run(self.aside, connect, job.timeout().total_seconds())
        return self._links

    def group(self, rows: list[list[int]], device_type: str, purpose: str) -> dist.ProcessGroup:
        """Like `links`, for the process group of the row that holds this rank."""
        backend = "fake" if self._fake else job.device_backend(device_type)
        groups = self.gloo_groups if backend == "gloo" else self.device_groups
        key = (device_type, purpose, *map(tuple, rows))
        if key not in groups:
            self.run(self._assemble, None)
            for row in rows:
                group: Any = self.run(partial(dist.new_group, row, timeout=job.timeout(), backend=backend))
                if self.rank in row:
                    groups[key] = group
        return groups[key]

    def start(self, group: dist.ProcessGroup, action: Callable[[], Any]) -> dist.Work:
        """Starts a transfer of tensors in `group`."""

        def begin() -> dist.Work:
            self.issued += 1
            work = action()
            self._unfinished[id(work)] = _Transfer(work, group in self.device_groups.values())
            return work

        return self.run(begin)

    def wait(self, work: dist.Work) -> None:
        # A second wait for one of gloo's receives would wait for a second message.
        if self.fault or self._unfinished.pop(id(work), None):
            self.run(work.wait)

    def detach(self, work: dist.Work) -> Callable[[], object]:
        """Lets a transfer that a device has queued run on after this call, and returns the wait for it."""
        if self._unfinished[id(work)].outlives_epoch:
            return self._unfinished.pop(id(work)).work.wait
        self.wait(work)
        return lambda: None

    def settle(self) -> None:
        """Once all ranks have started the same transfers: waits for those that an error has left behind."""
        for transfer in list(self._unfinished.values()):
            self.wait(transfer.work)
        self.issued = 0

    def run(self, action: Callable[..., T], *args: object) -> T:
        """Runs something that involves other ranks. If it fails, nobody knows what they have seen of it."""
        if self.fault:
            raise self.cause or self.fault.error()
        try:
            self.activity, self.waiting_since = self.activity + 1, time.monotonic()
            result = action(*args)
            self.waiting_since = None
            return result
        except BaseException as error:
            own = isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError | FzeroError)
            if isinstance(error, RuntimeError) and not own and not self.fault:
                self.abort(self._lost_peer(error), fatal=True)
            self.abort(error)
            if self.cause is not error and isinstance(error, Exception):
                raise self.cause or error from error
            raise

    def abort(self, error: BaseException, *, fatal: bool = False, victim: Status | None = None) -> None:
        """Ends the epoch. The first error to reach the board is the cause on all ranks.

        `victim` is a rank that waits for this one: the fault is then in its call, and its error is the cause.
        """
        if self.fault is None:
            status, report = victim or self.status(), victim and victim.error
            own = Fault(
                status.call, status.number, self.issued, report or ErrorReport.of(self.rank, error), fatal
            )
            text = json.dumps(own).encode()
            first = briefly(lambda: self.store.compare_set(f"{self.epoch}/fault", "", text.decode())) or text
            fault = _decode(first)
            self.cause = error if first == text and not report else fault.error()
            self.fault, self.waiting_since = fault, None
        if links := self._links:
            _close_connections(links.backend, links.peers)
        for group in list(self.gloo_groups.values()):
            hang_up(group)
        for signals in list(self.signals):
            signals.hang_up()

    def posted_fault(self) -> Fault | None:
        key = f"{self.epoch}/fault"
        return _decode(self.store.get(key)) if self.store.check([key]) else None

    def status(self) -> Status:
        return Status(self.call, self.epoch, self.number, self.waiting_since is not None)

    def missing(self) -> str:
        statuses = briefly(lambda: read_statuses(self.store, self.size))
        return name_missing(statuses, self.status(), self.rank, self.size)

    def pause(self, timeout: float) -> None:
        """Sleeps a little, in a wait that polls. It raises once the wait has taken `timeout` seconds."""
        if (waited := self._waited()) > timeout:
            raise FzeroError(
                f"all ranks must call {self.call}, but some had not after {timeout:g} s: {self.missing()}"
            )
        time.sleep(min(0.05, 0.001 + waited / 20))

    def aside(self, action: Callable[[], T], timeout: float) -> T:
        """Waits for `action` in another thread, which carries on if the wait is broken off."""
        results: list[T] = []
        errors: list[Exception] = []

        def attempt() -> None:
            try:
                results.append(action())
            except Exception as error:
                errors.append(error)
            atexit.unregister(linger)

        # gloo waits for ever for a dead rank to connect, so the thread may hold up an exit only briefly.
        thread = threading.Thread(target=attempt, name="fzero-links", daemon=True)
        linger = atexit.register(partial(thread.join, 5))
        thread.start()
        while not (results or errors):
            self.pause(timeout)
        if errors:
            raise errors.pop()  # a frame that held its own error would make a cycle
        return results.pop()

    def _waited(self) -> float:
        return time.monotonic() - (self.waiting_since or time.monotonic())

    def _lost_peer(self, error: RuntimeError) -> Exception:
        if self._waited() > 0.9 * job.timeout().total_seconds():
            reason = f"FZERO_TIMEOUT ran out, and {self.missing()}"
        else:
            reason = "; ".join(
                briefly(lambda: posts(board(), "exits")) or ["it died, or FZERO_TIMEOUT ran out"]
            )
        return dist.DistNetworkError(f"rank {self.rank} lost a peer in {self.call}: {reason}. {error}")

    def _assemble(self, timeout: float | None) -> None:
        """Waits until all ranks are about to make a group, or one has failed."""
        if self._fake:
            return
        key, self._made = f"{self.epoch}/group {self._made}", self._made + 1
        # NCCL pairs collectives by their order alone, so its groups are sound only if all started the same.
        issued = str(self.issued if self.device_groups else 0)
        if self._made == 1 and self.store.compare_set(f"{key}/issued", "", issued).decode() != issued:
            raise dist.DistNetworkError(
                f"its GPU collectives were left half done by this error: {self._last}"
            )
        self.store.add(key, 1)
        while (arrived := self.store.add(key, 0)) < self.size or self.posted_fault():
            if self.posted_fault() or (arrived < self.size and board().check(["exits"])):
                raise dist.DistNetworkError("it will not reconnect")
            self.pause(timeout or job.timeout().total_seconds())

    def recover(self) -> None:
        """Starts the next epoch, if this one has ended."""
        if not self.fault or self.fault.fatal:
            return
        self._last = f"rank {self.fault.report.rank} raised {self.fault.report.text}"
        self._links = None
        while self.gloo_groups:
            dist.destroy_process_group(self.gloo_groups.popitem()[1])
        self._unfinished = {key: each for key, each in self._unfinished.items() if each.outlives_epoch}
        self.epoch, self.opened, self._made, self.fault, self.cause = self.epoch + 1, 0, 0, None, None


def _decode(text: bytes) -> Fault:
    fault = Fault(*json.loads(text))
    return fault._replace(report=ErrorReport(*fault.report))
