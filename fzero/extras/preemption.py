"""Turns a signal to any rank into a stop that all ranks make at the same step."""

import signal
import threading
from typing import Any, Self

from fzero.comm.calls import collective
from fzero.comm.control import ControlGroup
from fzero.errors import FzeroError


class Preemption:
    """Within its `with` block, `signals` are noted and do not end the process.

    The default is SIGTERM and SIGUSR1. After the block, `requested()` says whether the run was cut short.

    >>> import signal
    >>> with fz.extras.Preemption() as preemption:
    ...     before = preemption.requested()
    ...     signal.raise_signal(signal.SIGTERM)
    ...     before, preemption.requested()
    (False, True)
    >>> preemption.requested()
    True
    """

    def __init__(self, *signals: int) -> None:
        catchable = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
        for each in signals:
            if not isinstance(each, int) or each not in catchable:
                raise FzeroError(f"Preemption: cannot catch {each!r}; pass signals such as signal.SIGTERM")
        self._signals = set(signals or [signal.SIGTERM, signal.SIGUSR1])
        self._previous: dict[int, Any] = {}
        self._received = False
        self._agreed: bool | None = None  # None until the block is entered

    def __enter__(self) -> Self:
        if self._previous or threading.current_thread() is not threading.main_thread():
            raise FzeroError("Preemption: enter it once, on the main thread, where Python handles signals")
        self._previous = {each: signal.signal(each, self._note) for each in self._signals}
        self._agreed = bool(self._agreed)
        return self

    def __exit__(self, *_: object) -> None:
        while self._previous:
            each, handler = self._previous.popitem()
            # None stands for a handler that was set outside Python, and cannot be put back.
            signal.signal(each, signal.SIG_DFL if handler is None else handler)

    @collective("Preemption.requested", closes=False)
    def requested(self) -> bool:
        """Whether a signal has reached any rank. All ranks call it between steps, and get one answer.

        After the block it repeats the last answer, and waits for no other rank.
        """
        if self._agreed is None:
            raise FzeroError("Preemption: no signal is caught outside `with Preemption() as preemption:`")
        if self._previous:
            anywhere = ControlGroup().vote(received=self._received)["received"].high
            self._agreed = bool(anywhere)
        return self._agreed

    def _note(self, *_: object) -> None:
        self._received = True
