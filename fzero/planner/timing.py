"""What the clock found: a step's simulated time, and its trace for Perfetto."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fzero.errors import FzeroError
from fzero.planner.clock import COMPUTE, STALLS, Span


@dataclass(frozen=True)
class Timing:
    """The simulated seconds of a steady step: the device's `compute` by kind, and its `stalls` by cause."""

    compute: Mapping[str, float]
    stalls: Mapping[str, float]
    tokens_per_step: int | None  # of all ranks
    spans: tuple[Span, ...] = field(repr=False)

    @property
    def compute_seconds(self) -> float:
        return sum(self.compute.values())

    @property
    def stall_seconds(self) -> float:
        return sum(self.stalls.values())

    @property
    def step_seconds(self) -> float:
        return self.compute_seconds + self.stall_seconds

    @property
    def tokens_per_second(self) -> float | None:
        """Of all ranks together."""
        return None if self.tokens_per_step is None else self.tokens_per_step / self.step_seconds

    def as_dict(self) -> dict[str, Any]:
        names = ("step_seconds", "compute_seconds", "stall_seconds", "tokens_per_second", "compute", "stalls")
        return {name: getattr(self, name) for name in names}

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the step as JSON that ui.perfetto.dev opens, with a track for each lane."""
        write_traces(path, {"simulated step": self})


def write_traces(path: str | os.PathLike[str], timings: Mapping[str, Timing]) -> None:
    """Each timing is a process in Chrome's trace format, which counts in microseconds."""
    events: list[dict[str, Any]] = []
    for pid, (title, timing) in enumerate(timings.items(), 1):
        names = dict.fromkeys([COMPUTE, STALLS, *(span.lane for span in timing.spans)])
        lanes = {lane: tid for tid, lane in enumerate(names, 1)}
        events.append({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": title}})
        for lane, tid in lanes.items():
            events.append({"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": lane}})
        # Perfetto drops what lies before zero, and a transfer may have begun in the step before.
        zero = min((span.start for span in timing.spans), default=0.0)
        for lane, name, start, seconds in timing.spans:
            # Whole nanoseconds, so that neighbours do not overlap by a rounding error.
            begin, end = round((start - zero) * 1e9), round((start + seconds - zero) * 1e9)
            times = {"ts": begin / 1e3, "dur": (end - begin) / 1e3}
            events.append({"ph": "X", "pid": pid, "tid": lanes[lane], "name": name, **times})
    try:
        Path(path).expanduser().write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
    except OSError as error:
        raise FzeroError(f"cannot write the trace to {os.fspath(path)!r} ({error.strerror})") from error
