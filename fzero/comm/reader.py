"""A thread that runs tasks in order. Unlike an executor's, it also works once the main thread has ended."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

_Task = tuple[Callable[[], None], Future[None]]


class Reader:
    def __init__(self) -> None:
        self._queue: SimpleQueue[_Task | None] = SimpleQueue()
        threading.Thread(target=_serve, args=(self._queue,), name="fzero-reader", daemon=True).start()
        weakref.finalize(self, self._queue.put, None).atexit = False

    def submit(self, task: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._queue.put((task, future))
        return future


def _serve(queue: SimpleQueue[_Task | None]) -> None:
    while _run(queue.get()):  # no variable here keeps a finished task's tensors alive
        pass


def _run(item: _Task | None) -> bool:
    if item is None:
        return False
    task, future = item
    try:
        task()
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(None)
    return True
