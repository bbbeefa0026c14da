"""Streams that run as late as they may: a piece of work runs only once something waits for it.

So a missing wait gives stale or poisoned values every time, with no sleeps and no luck.
"""

import threading
import time
import traceback
from collections import deque

import torch

from tests.accelerator.simulator.state import PATIENCE, record, settings

_current = threading.local()
_streams = []
_lock = threading.RLock()  # one for all: the garbage collector may launch work while any stream holds it
_faults = deque()  # errors of queued work, which surface at the next wait or query, as on a GPU


class Stream:
    """Stands in for `torch.Stream`. A position is a count of the pieces of work launched so far."""

    def __init__(self, device=None, *, priority=0):
        self.device = torch.device("sim", 0)
        self.launched = self.finished = self._wanted = 0
        self._queue, self._entered = deque(), []
        self._awaited = set()  # the positions at which some thread must be woken
        self._changed = threading.Condition(_lock)
        _streams.append(self)
        threading.Thread(target=self._serve, name="sim-stream", daemon=True).start()

    def launch(self, work):
        with self._changed:
            self._queue.append(work)
            self.launched += 1

    def hurry(self, position):
        """Lets the work up to `position` run, without waiting for it."""
        with self._changed:
            self._wanted = max(self._wanted, position)
            self._awaited.add(position)
            self._changed.notify_all()

    def reach(self, position):
        """Runs the work up to `position`, and waits for it."""
        if self.finished >= position:
            return
        self.hurry(position)
        with self._changed:
            if not self._changed.wait_for(lambda: self.finished >= position, 2 * PATIENCE):
                raise RuntimeError("the simulated device hangs")

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        if event.stream is not None:
            # An event may be recorded again, which does not change what earlier waits wait for.
            other, position = event.stream, event.position
            self.launch(lambda: other.reach(position))

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        self.record_event().synchronize()

    def is_capturing(self):
        return False

    def __enter__(self):
        # torch keeps the previous stream in this object too, whatever thread enters it.
        if any(thread is not threading.current_thread() for thread, _ in self._entered):
            raise RuntimeError("two threads are inside `with stream` for one stream")
        self._entered.append((threading.current_thread(), current_stream()))
        set_stream(self)
        return self

    def __exit__(self, *error):
        set_stream(self._entered.pop()[1])

    def _serve(self):
        # Work runs on a thread of its own, so that the modes of the thread that waits do not reach it.
        with torch.inference_mode():
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self.finished < self._wanted)
                self._run_next()

    def _run_next(self):
        try:
            self._queue.popleft()()
        except Exception:
            _faults.append(traceback.format_exc())
        with self._changed:
            self.finished += 1
            if self.finished in self._awaited:
                self._awaited.remove(self.finished)
                self._changed.notify_all()


class Event:
    """Stands in for `torch.Event`."""

    def __init__(self, device=None, *, enable_timing=False, blocking=False, interprocess=False):
        self.stream, self.position = None, 0
        self._timed, self._time = enable_timing, None

    @property
    def done(self):
        return self.stream is None or self.stream.finished >= self.position

    def record(self, stream=None):
        self.stream = stream or current_stream()
        if self._timed:
            self.stream.launch(self._read_clock)
        self.position = self.stream.launched

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        """A first query of unfinished work says no, and lets it run, so that a polling loop ends."""
        if self.done:
            _raise_faults()
            return True
        self.stream.hurry(self.position)
        return False

    def synchronize(self):
        record.note_sync()
        self.finish()

    def finish(self):
        """`synchronize` for tests, which does not count as a host sync."""
        if self.stream is not None:
            self.stream.reach(self.position)
        _raise_faults()

    def elapsed_time(self, end):
        if self._time is None or end._time is None:
            raise RuntimeError("both events must be timed and completed before calculating elapsed time")
        return (end._time - self._time) * 1e3

    def _read_clock(self):
        self._time = time.perf_counter()


def default_stream():
    return _streams[0] if _streams else Stream()


def current_stream(device=None):
    return getattr(_current, "stream", None) or default_stream()


def set_stream(stream):
    _current.stream = stream


def launch_copy(work):
    """With `early_copies`, a side stream runs ahead of the default one, which exposes the opposite races."""
    stream = current_stream()
    stream.launch(work)
    if settings.early_copies and stream is not default_stream():
        stream.reach(stream.launched)


def synchronize(device=None):
    record.note_sync()
    for stream in list(_streams):
        stream.reach(stream.launched)
    _raise_faults()


def _raise_faults():
    if _faults:
        first = _faults[0]
        _faults.clear()
        raise RuntimeError(f"queued work failed on the simulated device:\n{first}")
