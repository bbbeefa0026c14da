"""Prints and logs what a step returns, from outside the step."""

import atexit
import contextlib
import functools
import math
import os
import pprint
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any, Self

import torch

from fzero.comm import job
from fzero.errors import FzeroError, check_count
from fzero.extras.breakdown import Gauge, Timer
from fzero.extras.logs import PREFIX, Csv, TensorBoard, writable
from fzero.extras.throughput import Throughput, Tokens
from fzero.grads import phases
from fzero.layout.nodes import dotted, flatten
from fzero.layout.tree import Leaf
from fzero.state.train_state import TrainState, store_of
from fzero.storage.device import is_idle
from fzero.update.commit import Metrics

# Metrics wait on the device for a printed step, or until this many steps or seconds have passed.
_MOST_STEPS, _MOST_SECONDS = 100, 30.0
# After an exception, the device gets this many seconds to finish its work.
_PATIENCE = 2.0
_RATES = {
    "samples_per_second": "samples/s {:.1f}",
    "tokens_per_second": "tokens/s {:.0f}",
    "mfu": "MFU {:.1%}",
}


class Monitor:
    """Reports on training from rank 0. Metrics are read in batches, so most steps wait for no device.

    `steps_per_print` prints the loss and its companions. `wall_clock_breakdown` and `memory_breakdown` add
    time and memory by phase. `dump_state` prints the set-up once, with `config` if given. `tensorboard` and
    `csv` are directories that get every step; a resumed run continues them from its checkpoint. With
    `batch_size` (global), logs count samples rather than steps, and prints give samples a second.

    `tokens_per_step` (global, or a function of a step's metrics) adds tokens a second, and `peak_flops` (of
    one device) adds MFU. `flops_per_token` is by default 6 for each trained weight and 4 for each frozen one.
    `callback(scalars, step)` gets a dict for each step, in order, as `wandb.log` takes it.

    >>> tx = fz.sgd(0.25)
    >>> state = fz.init(tx, {"w": torch.ones(1)})
    >>> with fz.extras.Monitor(steps_per_print=2, csv="logs") as monitor:
    ...     step = monitor.watch(fz.make_step(tx, lambda params, x: (params["w"] * x).square().sum()))
    ...     for _ in range(3):
    ...         state, metrics = step(state, torch.ones(1))
    ...     monitor.log(state, {"validation_loss": 0.5})
    step 2: loss 0.25, grad_norm 1, lr 0.25, loss_scale 1, skipped 0
    step 3: validation_loss 0.5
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
        batch_size: int | None = None,
        config: Any = None,
        tokens_per_step: Tokens | None = None,
        flops_per_token: float | None = None,
        peak_flops: float | None = None,
        callback: Callable[[dict[str, float], int], object] | None = None,
    ) -> None:
        if not (callback is None or callable(callback)):
            raise FzeroError(f"Monitor: callback must be a function of scalars and step, not {callback!r}")
        if steps_per_print is not None:
            steps_per_print = check_count("Monitor", "steps_per_print", steps_per_print)
        for name, directory in (("tensorboard", tensorboard), ("csv", csv)):
            if not isinstance(directory, str | os.PathLike | None):
                raise FzeroError(f"Monitor: {name} must be a directory or None, not {directory!r}")
        self.steps_per_print, self.dump_state, self.config = steps_per_print, dump_state, config
        self.wall_clock_breakdown, self.memory_breakdown = wall_clock_breakdown, memory_breakdown
        self.tensorboard, self.csv = tensorboard, csv
        self.batch_size = None if batch_size is None else check_count("Monitor", "batch_size", batch_size)
        self.callback = callback
        self._throughput = Throughput(self.batch_size, tokens_per_step, flops_per_token, peak_flops)
        self._started = self._writes = False
        self._device = torch.device("cpu")
        self._timer: Timer | None = None
        self._gauge: Gauge | None = None
        self._writers: list[Csv | TensorBoard] = []
        self._waiting: list[tuple[int, Metrics]] = []
        self._reached = math.inf  # the last step that the logs may hold
        self._leaves: tuple[Leaf, ...] = ()  # of the state that was last watched
        self._watched_at = -1
        self._flushed_at = 0.0

    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """`step`, reported on. It takes a state first and returns `(state, metrics)`."""

        @functools.wraps(step)
        def watched(state: Any, *args: Any, **kwargs: Any) -> Any:
            # Before the step, so that a bad directory is reported while the caller's state is still whole.
            self._start(_first(state))
            self._check_one_run(_first(state))
            self._rewind(_first(state).calls)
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

    def log(self, state: TrainState, scalars: Mapping[str, float | torch.Tensor]) -> None:
        """Writes rank 0's `scalars` at the step of `state`, and prints them if `steps_per_print` is set."""
        if not isinstance(scalars, Mapping):
            raise FzeroError(f'Monitor.log takes a dict such as {{"validation_loss": 0.5}}, not {scalars!r}')
        for name, value in scalars.items():
            single = value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, Real)
            if not isinstance(name, str) or not single:
                raise FzeroError(f"Monitor.log: expected a name and one number, not {name!r}: {value!r}")
        self._start(state := _first(state))
        if not self._writes or not scalars:
            return
        if not state.calls and self._reached == math.inf:  # a new run that validates before its first step
            self._rewind(0)
        rows = [(name, _number(value), self._samples(state.calls)) for name, value in scalars.items()]
        if self.steps_per_print:
            print(f"step {state.calls}: " + ", ".join(f"{k} {v:.5g}" for k, v, _ in rows), flush=True)
        self._tell_writers(state.calls, lambda writer: writer.write(rows))
        if self.callback:
            self.flush()  # a logger drops a step that comes after a later one
            self._call_back(state.calls, {name: value for name, value, _ in rows})

    def flush(self) -> None:
        """Writes what is waiting. This waits for the device."""
        self._flush(None)

    def close(self) -> None:
        """Flushes and closes the logs. It also runs at exit, and a later step opens them again."""
        self.flush()
        for writer in self._writers:
            writer.close()
        self._writers, self._started, self._watched_at = [], False, -1
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Reading a metric behind a stuck collective would hold back the traceback.
        if kind is not None and self._waiting and not _falls_idle(self._device):
            self._waiting = []
        self.close()

    def _start(self, state: TrainState) -> None:
        if self._started and isinstance(state, TrainState):
            return
        store_of(state)  # Raises if it is not a usable state.
        self._writes, self._device = job.rank() == 0, state.device
        if self._writes:
            wanted = ((Csv, self.csv), (TensorBoard, self.tensorboard))
            self._writers = [kind(writable(path)) for kind, path in wanted if path is not None]
            self._timer = Timer(state.device) if self.wall_clock_breakdown else None
            self._gauge = Gauge(state.device) if self.memory_breakdown else None
            if self.dump_state:
                print(_describe(state, self.config), flush=True)
            atexit.register(self.close)
        self._throughput.start(store_of(state).plan)
        self._started, self._flushed_at = True, time.monotonic()

    def _check_one_run(self, state: TrainState) -> None:
        """A second model's steps would look like a resume, and clear the logs. Every rank checks."""
        leaves = store_of(state).plan.tree.leaves
        if (self.csv or self.tensorboard) and state.calls <= self._watched_at and leaves != self._leaves:
            raise FzeroError("Monitor: its logs follow one state; give each model a monitor and a directory")
        self._leaves, self._watched_at = leaves, state.calls

    def _rewind(self, calls: int) -> None:
        """Clears the logs of what came after step `calls`, if the run has gone back to it."""
        if (self._writers or self.callback) and calls < self._reached:
            self.flush()
            self._tell_writers(calls, lambda writer: writer.rewind(self._samples(calls)))
        self._reached = calls

    def _samples(self, calls: int) -> int:
        return calls * (self.batch_size or 1)

    def _record(self, state: TrainState, metrics: Metrics) -> None:
        if not (self.steps_per_print or self._writers or self.callback or self._timer or self._gauge):
            return
        self._waiting.append((state.calls, metrics))
        self._reached = state.calls
        if self.steps_per_print and state.calls % self.steps_per_print == 0:
            self._flush(skipped=state.calls - int(state.step))
        elif len(self._waiting) >= _MOST_STEPS or time.monotonic() - self._flushed_at > _MOST_SECONDS:
            self._flush(None)

    def _flush(self, skipped: int | None) -> None:
        """Writes the waiting steps, and prints the last one if given the count of skips so far."""
        waiting, self._waiting, self._flushed_at = self._waiting, [], time.monotonic()
        if not waiting:
            return
        last, wanted = waiting[-1][0], waiting if self._writers or self.callback else waiting[-1:]
        scalars = {calls: dict(_scalars(metrics)) for calls, metrics in wanted}
        with _warning(f"count the tokens up to step {last}"):
            self._throughput.add([metrics for _, metrics in waiting])
        due = skipped is not None or not self.steps_per_print
        rates = self._throughput.report() if due else {}  # reading the metrics has waited for the device
        lines = [] if skipped is None else [_line(scalars[last], skipped, rates)]
        scalars[last] |= rates
        reports = {
            "elapsed_time_ms": self._timer.report(len(waiting)) if self._timer else {},
            "memory_mib": self._gauge.report() if self._gauge else {},
        }
        for title, report in reports.items():
            scalars[last] |= {f"{title}_{name}": value for name, value in report.items()}
            if report and due:
                lines.append(f"{title}: " + ", ".join(f"{k} {v:.1f}" for k, v in report.items()))
        for line in lines:
            print(f"step {last}: {line}", flush=True)
        rows = [
            (PREFIX + ("train_loss" if name == "loss" else name), value, self._samples(calls))
            for calls, values in scalars.items()
            for name, value in values.items()
        ]
        self._tell_writers(last, lambda writer: writer.write(rows))
        for calls, values in scalars.items():
            self._call_back(calls, values)

    def _call_back(self, calls: int, scalars: dict[str, float]) -> None:
        if self.callback:
            with _warning(f"pass step {calls} to its callback"):
                self.callback(scalars, calls)

    def _tell_writers(self, calls: int, action: Callable[[Csv | TensorBoard], None]) -> None:
        for writer in self._writers:
            with _warning(f"log up to step {calls}", OSError):
                action(writer)


@contextlib.contextmanager
def _warning(doing: str, kind: type[Exception] = Exception) -> Iterator[None]:
    """Turns an error into a warning, as raising would lose the state that the step just made."""
    try:
        yield
    except kind as error:
        warnings.warn(f"Monitor: could not {doing}: {type(error).__name__}: {error}", stacklevel=1)


def _line(scalars: dict[str, float], skipped: int, rates: dict[str, float]) -> str:
    shown = [f"{name} {value:.5g}" for name, value in scalars.items() if name != "skipped"]
    return ", ".join([*shown, f"skipped {skipped}", *(_RATES[k].format(v) for k, v in rates.items())])


def _falls_idle(device: torch.device) -> bool:
    """Whether the device finishes its work soon. Asking never blocks."""
    deadline = time.monotonic() + _PATIENCE
    try:
        while not is_idle(device):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    except RuntimeError:  # After a fault in a kernel, every call raises.
        return False
    return True


def _first(value: Any) -> Any:
    """A step over several models takes and returns tuples."""
    return value[0] if type(value) in (tuple, list) else value


def _number(value: float | torch.Tensor) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


def _scalars(metrics: Metrics) -> Iterator[tuple[str, float]]:
    keys, leaves, _ = flatten(metrics)
    for key, leaf in zip(keys, leaves, strict=True):
        if leaf.numel() == 1:
            yield dotted(key), float(leaf)


def _describe(state: TrainState, config: Any) -> str:
    lines = [f"torch {torch.__version__}", repr(state), *store_of(state).plan.recipe.lines()]
    return "\n".join(lines if config is None else [*lines, pprint.pformat(config, sort_dicts=False)])
