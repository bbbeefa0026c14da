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

from fzero.storage.device import allocated_bytes, is_accelerator, record_event

_PHASES = ("forward", "backward", "reduce", "update", "other")


class Timer:
    """A phase observer. Time inside a nested phase counts for the inner one alone.

    On an accelerator the marks are events in the stream, so only `report` waits for the device.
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
        now = record_event(self._device, timed=True) if is_accelerator(self._device) else time.perf_counter()
        self._marks.append((now, self._open[-1]))

    def report(self, steps: int) -> dict[str, float]:
        """Mean milliseconds a step since the last report."""
        marks, self._marks = self._marks, []
        totals = dict.fromkeys(_PHASES, 0.0)
        for (start, phase), (stop, _) in itertools.pairwise(marks):
            if phase is None:
                continue
            if is_accelerator(self._device):
                stop.synchronize()
                totals[phase] += start.elapsed_time(stop)
            else:
                totals[phase] += (stop - start) * 1e3
        return {phase: total / steps for phase, total in totals.items()}


class Gauge:
    """A phase observer that reads the memory in use as each phase ends: the device's, or the process's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._highest: dict[str, int] = defaultdict(int)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        yield
        used = allocated_bytes(self._device) if is_accelerator(self._device) else _resident()
        self._highest[phase] = max(self._highest[phase], used)

    def report(self) -> dict[str, float]:
        """MiB: the highest reading for each phase since the last report, and the peaks of the run."""
        highest, self._highest = self._highest, defaultdict(int)
        used = {phase: highest[phase] for phase in _PHASES if phase in highest}
        if is_accelerator(self._device):
            used["device_peak"] = allocated_bytes(self._device, peak=True)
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
