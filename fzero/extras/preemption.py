"""Turns a signal to any rank into a stop that all ranks make at the same step."""

import signal
import threading
from typing import Any, Self

from fzero.comm.team import Team
from fzero.errors import FzeroError


class Preemption:
    """Within its `with` block, `signals` (by default SIGTERM) are noted and do not end the process.

    >>> import signal
    >>> with fz.extras.Preemption() as preemption:
    ...     before = preemption.requested()
    ...     signal.raise_signal(signal.SIGTERM)
    ...     before, preemption.requested()
    (False, True)
    """

    def __init__(self, *signals: int) -> None:
        catchable = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
        for each in signals:
            if not isinstance(each, int) or each not in catchable:
                raise FzeroError(f"Preemption: cannot catch {each!r}; pass signals such as signal.SIGTERM")
        self._signals = set(signals or [signal.SIGTERM])
        self._previous: dict[int, Any] = {}
        self._received = False

    def __enter__(self) -> Self:
        if self._previous or threading.current_thread() is not threading.main_thread():
            raise FzeroError("Preemption: enter it once, on the main thread, where Python handles signals")
        self._previous = {each: signal.signal(each, self._note) for each in self._signals}
        return self

    def __exit__(self, *_: object) -> None:
        while self._previous:
            each, handler = self._previous.popitem()
            # None stands for a handler that was set outside Python, and cannot be put back.
            signal.signal(each, signal.SIG_DFL if handler is None else handler)

    def requested(self) -> bool:
        """Whether a signal has reached any rank. All ranks call it between steps, and get one answer."""
        if not self._previous:
            raise FzeroError("Preemption: no signal is caught outside `with Preemption() as preemption:`")
        _, (anywhere,) = Team().vote("Preemption.requested", self._received)
        return bool(anywhere)

    def _note(self, *_: object) -> None:
        self._received = True
