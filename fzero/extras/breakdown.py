"""Where the time and the memory of a step go, phase by phase."""

import itertools
import mmap
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_PHASES = ("forward", "backward", "reduce", "update", "other")


class Timer:
    """A phase observer. Time inside a nested phase counts for the inner one alone.

    On CUDA the marks are events in the stream, so only `report` waits for the device.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._open: list[str | None] = [None]
        self._marks: list[tuple[Any, str | None]] = []

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        self._open.append(phase)
        self._mark()
        try:
            yield
        finally:
            self._open.pop()
            self._mark()

    def _mark(self) -> None:
        now: Any = time.perf_counter()
        if self._device.type == "cuda":
            now = torch.cuda.Event(enable_timing=True)
            now.record(torch.cuda.current_stream(self._device))
        self._marks.append((now, self._open[-1]))

    def report(self, steps: int) -> dict[str, float]:
        """Mean milliseconds a step since the last report."""
        marks, self._marks = self._marks, []
        totals = dict.fromkeys(_PHASES, 0.0)
        for (start, phase), (stop, _) in itertools.pairwise(marks):
            if phase is None:
                continue
            if self._device.type == "cuda":
                stop.synchronize()
                totals[phase] += start.elapsed_time(stop)
            else:
                totals[phase] += (stop - start) * 1e3
        return {phase: total / steps for phase, total in totals.items()}


class Gauge:
    """A phase observer that reads the memory in use as each phase ends: CUDA's, or else the process's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._highest: dict[str, int] = defaultdict(int)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        yield
        cuda = self._device.type == "cuda"
        used = torch.cuda.memory_allocated(self._device) if cuda else _resident()
        self._highest[phase] = max(self._highest[phase], used)

    def report(self) -> dict[str, float]:
        """MiB: the highest reading for each phase since the last report, and the peaks of the run."""
        highest, self._highest = self._highest, defaultdict(int)
        used = {phase: highest[phase] for phase in _PHASES if phase in highest}
        if self._device.type == "cuda":
            used["device_peak"] = torch.cuda.max_memory_allocated(self._device)
        used["host_peak"] = max(_peak_resident(), _resident())
        return {name: nbytes / 2**20 for name, nbytes in used.items()}


def _resident() -> int:
    try:
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE
    except OSError:
        return _peak_resident()


def _peak_resident() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
