"""Prints and logs what a step returns, from outside the step."""

import atexit
import contextlib
import csv
import functools
import os
import pprint
import re
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import torch

from fzero.comm import groups
from fzero.errors import FzeroError, check_count
from fzero.executor import phases
from fzero.executor.state import TrainState, store_of
from fzero.executor.update import Metrics
from fzero.extras.breakdown import Gauge, Timer
from fzero.layout.tree import dotted, flatten

# Metrics wait on the device for a printed step, or until this many steps or seconds have passed.
_MOST_STEPS, _MOST_SECONDS = 100, 30.0

_Row = tuple[str, float, int]  # tag, value, samples seen


class Monitor:
    """Reports on training from rank 0. Metrics are read in batches, so most steps wait for no device.

    `steps_per_print` prints the loss and its companions. `wall_clock_breakdown` and `memory_breakdown` add
    time and memory by phase. `dump_state` prints the set-up once, with `config` if given. `tensorboard` and
    `csv` are directories; they get every step, against samples seen if `batch_size` (global) is given.

    >>> tx = fz.sgd(0.25)
    >>> state = fz.init(tx, {"w": torch.ones(1)})
    >>> with fz.extras.Monitor(steps_per_print=2, csv="logs") as monitor:
    ...     step = monitor.watch(fz.make_step(tx, lambda params, x: (params["w"] * x).square().sum()))
    ...     for _ in range(3):
    ...         state, metrics = step(state, torch.ones(1))
    step 2: loss 0.25, grad_norm 1, lr 0.25, loss_scale 1, skipped 0
    """

    def __init__(
        self,
        *,
        steps_per_print: int | None = None,
        wall_clock_breakdown: bool = False,
        memory_breakdown: bool = False,
        dump_state: bool = False,
        tensorboard: str | os.PathLike[str] | None = None,
        csv: str | os.PathLike[str] | None = None,
        batch_size: int = 1,
        config: Any = None,
    ) -> None:
        if steps_per_print is not None:
            steps_per_print = check_count("Monitor", "steps_per_print", steps_per_print)
        for name, directory in (("tensorboard", tensorboard), ("csv", csv)):
            if not isinstance(directory, str | os.PathLike | None):
                raise FzeroError(f"Monitor: {name} must be a directory or None, not {directory!r}")
        self.steps_per_print, self.dump_state, self.config = steps_per_print, dump_state, config
        self.wall_clock_breakdown, self.memory_breakdown = wall_clock_breakdown, memory_breakdown
        self.tensorboard, self.csv = tensorboard, csv
        self.batch_size = check_count("Monitor", "batch_size", batch_size)
        self._started = self._writes = False
        self._timer: Timer | None = None
        self._gauge: Gauge | None = None
        self._writers: list[_Csv | _TensorBoard] = []
        self._waiting: list[tuple[int, Metrics]] = []
        self._flushed_at = 0.0

    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """`step`, reported on. It takes a state first and returns `(state, metrics)`."""

        @functools.wraps(step)
        def watched(state: Any, *args: Any, **kwargs: Any) -> Any:
            # Before the step, so that a bad directory is reported while the caller's state is still whole.
            self._start(_first(state))
            observers = [observer for observer in (self._timer, self._gauge) if observer is not None]
            phases.observers.extend(observers)
            try:
                with self._timer("other") if self._timer else contextlib.nullcontext():
                    state, metrics = step(state, *args, **kwargs)
            finally:
                for observer in observers:
                    phases.observers.remove(observer)
            if self._writes:
                self._record(_first(state), _first(metrics))
            return state, metrics

        return watched

    def flush(self) -> None:
        """Writes what is waiting. This waits for the device."""
        self._flush(None)

    def close(self) -> None:
        """Flushes and closes the logs. It also runs at exit, and a later step opens them again."""
        self.flush()
        for writer in self._writers:
            writer.close()
        self._writers, self._started = [], False
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _start(self, state: TrainState) -> None:
        if self._started:
            return
        store_of(state)  # Raises if it is not a usable state.
        self._writes = groups.rank() == 0
        if self._writes:
            wanted = ((_Csv, self.csv), (_TensorBoard, self.tensorboard))
            self._writers = [kind(_directory(path)) for kind, path in wanted if path is not None]
            self._timer = Timer(state.device) if self.wall_clock_breakdown else None
            self._gauge = Gauge(state.device) if self.memory_breakdown else None
            if self.dump_state:
                print(_describe(state, self.config), flush=True)
            atexit.register(self.close)
        self._started, self._flushed_at = True, time.monotonic()

    def _record(self, state: TrainState, metrics: Metrics) -> None:
        if not (self.steps_per_print or self._writers or self._timer or self._gauge):
            return
        self._waiting.append((state.calls, metrics))
        if self.steps_per_print and state.calls % self.steps_per_print == 0:
            self._flush(skipped=state.calls - int(state.step))
        elif len(self._waiting) >= _MOST_STEPS or time.monotonic() - self._flushed_at > _MOST_SECONDS:
            self._flush(None)

    def _flush(self, skipped: int | None) -> None:
        """Writes the waiting steps, and prints the last one if given the count of skips so far."""
        waiting, self._waiting, self._flushed_at = self._waiting, [], time.monotonic()
        if not waiting:
            return
        last, metrics = waiting[-1]
        rows = [
            (f"Train/Samples/{'train_loss' if name == 'loss' else name}", value, calls * self.batch_size)
            for calls, metrics in (waiting if self._writers else ())
            for name, value in _scalars(metrics)
        ]
        lines = []
        if skipped is not None:
            shown = [f"{name} {value:.5g}" for name, value in _scalars(metrics) if name != "skipped"]
            lines.append(", ".join([*shown, f"skipped {skipped}"]))
        reports = {
            "elapsed_time_ms": self._timer.report(len(waiting)) if self._timer else {},
            "memory_mib": self._gauge.report() if self._gauge else {},
        }
        for title, report in reports.items():
            rows += [(f"Train/Samples/{title}_{k}", v, last * self.batch_size) for k, v in report.items()]
            if report and (skipped is not None or not self.steps_per_print):
                lines.append(f"{title}: " + ", ".join(f"{k} {v:.1f}" for k, v in report.items()))
        for line in lines:
            print(f"step {last}: {line}", flush=True)
        for writer in self._writers:
            try:
                writer.write(rows)
            except OSError as error:  # Raising here would lose the state that the step just made.
                warnings.warn(f"Monitor: could not log up to step {last}: {error}", stacklevel=1)


class _Csv:
    """A file for each tag, appended to, so that a resumed run continues it."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def write(self, rows: list[_Row]) -> None:
        by_tag = defaultdict(list)
        for tag, value, samples in rows:
            by_tag[tag].append((samples, value))
        for tag, points in by_tag.items():
            name = re.sub(r"[^\w.-]", "_", tag)
            with open(self._directory / f"{name}.csv", "a", newline="", encoding="utf-8") as file:
                header = [] if file.tell() else [("step", tag.removeprefix("Train/Samples/"))]
                csv.writer(file).writerows([*header, *points])

    def close(self) -> None:
        """No file stays open between writes."""


class _TensorBoard:
    def __init__(self, directory: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise FzeroError("Monitor: tensorboard is missing; run `pip install tensorboard`") from error
        self._writer = SummaryWriter(str(directory))

    def write(self, rows: list[_Row]) -> None:
        for row in rows:
            self._writer.add_scalar(*row)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _directory(path: str | os.PathLike[str]) -> Path:
    directory = Path(path).expanduser().absolute()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except (OSError, ValueError) as error:
        raise FzeroError(f"Monitor: cannot write logs in {str(path)!r} ({error}); choose another") from error
    return directory


def _first(value: Any) -> Any:
    """A step over several models takes and returns tuples."""
    return value[0] if type(value) in (tuple, list) else value


def _scalars(metrics: Metrics) -> Iterator[tuple[str, float]]:
    keys, leaves, _ = flatten(metrics)
    for key, leaf in zip(keys, leaves, strict=True):
        if leaf.numel() == 1:
            yield dotted(key), float(leaf)


def _describe(state: TrainState, config: Any) -> str:
    lines = [f"torch {torch.__version__}", repr(state), *store_of(state).plan.recipe.lines()]
    return "\n".join(lines if config is None else [*lines, pprint.pformat(config, sort_dicts=False)])
