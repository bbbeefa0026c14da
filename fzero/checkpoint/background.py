"""Runs one save at a time beside training, and sees to it that its error is not lost."""

import atexit
import threading
from collections.abc import Callable
from pathlib import Path

_unfinished: list["PendingSave"] = []


class PendingSave:
    """A save that runs in the background. The interpreter waits for it before it exits."""

    def __init__(self, finish: Callable[[], Path]) -> None:
        self._outcome: Path | BaseException
        self._thread = threading.Thread(target=self._run, args=(finish,), name="fzero-save", daemon=False)
        self._thread.start()
        _unfinished.append(self)
        atexit.unregister(wait)
        atexit.register(wait)

    def done(self) -> bool:
        return not self._thread.is_alive()

    def result(self) -> Path:
        """Waits until the checkpoint is complete and returns its path, or raises what went wrong."""
        self._thread.join()
        if self in _unfinished:
            _unfinished.remove(self)
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def _run(self, finish: Callable[[], Path]) -> None:
        try:
            self._outcome = finish()
        except BaseException as error:
            error.add_note("fzero: this error comes from a save that ran in the background")
            self._outcome = error


def wait() -> None:
    """Waits for the save in the background, and raises its error unless the caller has seen it."""
    for pending in list(_unfinished):
        pending.result()
