"""optax's schedules. They are values, so that two chains built alike are equal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fzero.errors import FzeroError, check_count, check_number
from fzero.transforms.hyperparams import Schedule
from fzero.transforms.schedules import half_cosine, mix, real_count


@dataclass(frozen=True)
class Linear:
    start: float
    end: float
    steps: int
    begin: int = 0

    def __call__(self, count: Tensor | int) -> Tensor:
        progress = ((real_count(count) - self.begin) / self.steps).clamp(0, 1)
        return mix(self.start, self.end, progress)


@dataclass(frozen=True)
class Cosine:
    start: float
    end: float
    steps: int
    exponent: float

    def __call__(self, count: Tensor | int) -> Tensor:
        return mix(self.end, self.start, half_cosine(real_count(count) / self.steps) ** self.exponent)


@dataclass(frozen=True)
class Exponential:
    start: float
    rate: float
    steps: int
    begin: int
    staircase: bool
    end: float | None

    def __call__(self, count: Tensor | int) -> Tensor:
        elapsed = (real_count(count) - self.begin).clamp(min=0)
        # A GPU divides by multiplying with the reciprocal, so the floor of a quotient could miss a stair.
        value = self.start * self.rate ** (elapsed // self.steps if self.staircase else elapsed / self.steps)
        if self.end is None:
            return value
        return value.clamp(min=self.end) if self.rate < 1 else value.clamp(max=self.end)


@dataclass(frozen=True)
class Joined:
    schedules: tuple[Schedule, ...]
    boundaries: tuple[int, ...]

    def __call__(self, count: Tensor | int) -> Tensor:
        count = torch.as_tensor(count)
        value = torch.zeros_like(real_count(count)) + self.schedules[0](count)
        for schedule, start in zip(self.schedules[1:], self.boundaries, strict=True):
            value = torch.where(count < start, value, schedule(count - start))
        return value


def _finite(owner: str, name: str, value: float) -> float:
    """optax's schedules may be negative, for `scale_by_schedule`."""
    return check_number(owner, name, value, low=-math.inf, open_low=True)


def constant_schedule(value: float) -> Schedule:
    """Always `value`.

    >>> fz.optim.constant_schedule(0.5)(7).item()
    0.5
    """
    return linear_schedule(_finite("constant_schedule", "value", value), value, 0)


def linear_schedule(
    init_value: float, end_value: float, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """Goes in a line to `end_value` over `transition_steps`. With none, it stays at `init_value`.

    >>> [fz.optim.linear_schedule(1.0, 0.0, 4, 2)(n).item() for n in (2, 3, 9)]
    [1.0, 0.75, 0.0]
    """
    owner = "linear_schedule"
    start, end = _finite(owner, "init_value", init_value), _finite(owner, "end_value", end_value)
    steps = check_count(owner, "transition_steps", transition_steps, low=0)
    begin = check_count(owner, "transition_begin", transition_begin, low=0)
    return Linear(start, end, steps, begin) if steps else Linear(start, start, 1)


def cosine_decay_schedule(
    init_value: float, decay_steps: int, alpha: float = 0.0, exponent: float = 1.0
) -> Schedule:
    """Falls by half a cosine to `alpha * init_value`.

    >>> [fz.optim.cosine_decay_schedule(2.0, 4, alpha=0.5)(n).item() for n in (0, 2, 9)]
    [2.0, 1.5, 1.0]
    """
    owner = "cosine_decay_schedule"
    start, steps = _finite(owner, "init_value", init_value), check_count(owner, "decay_steps", decay_steps)
    end = start * _finite(owner, "alpha", alpha)
    return Cosine(start, end, steps, check_number(owner, "exponent", exponent))


def warmup_cosine_decay_schedule(
    init_value: float,
    peak_value: float,
    warmup_steps: int,
    decay_steps: int,
    end_value: float = 0.0,
    exponent: float = 1.0,
) -> Schedule:
    """A line to `peak_value`, then half a cosine to `end_value`. `decay_steps` includes the warm-up.

    >>> [fz.optim.warmup_cosine_decay_schedule(0.5, 1.0, 2, 6)(n).item() for n in (0, 2, 4, 9)]
    [0.5, 1.0, 0.5, 0.0]
    """
    owner = "warmup_cosine_decay_schedule"
    peak, end = _finite(owner, "peak_value", peak_value), _finite(owner, "end_value", end_value)
    warmup = check_count(owner, "warmup_steps", warmup_steps, low=0)
    total = check_count(owner, "decay_steps, which includes the warm-up,", decay_steps, low=warmup + 1)
    rising = Linear(_finite(owner, "init_value", init_value), peak, max(warmup, 1))
    return Joined(
        (rising, Cosine(peak, end, total - warmup, check_number(owner, "exponent", exponent))), (warmup,)
    )


def exponential_decay(
    init_value: float,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: float | None = None,
) -> Schedule:
    """Multiplies by `decay_rate` every `transition_steps`, smoothly or in stairs, as far as `end_value`.

    >>> [fz.optim.exponential_decay(1.0, 2, 0.5, staircase=True, end_value=0.2)(n).item() for n in (1, 3, 9)]
    [1.0, 0.5, 0.2]
    """
    owner = "exponential_decay"
    return Exponential(
        _finite(owner, "init_value", init_value),
        check_number(owner, "decay_rate", decay_rate, open_low=True),
        check_count(owner, "transition_steps", transition_steps),
        check_count(owner, "transition_begin", transition_begin, low=0),
        bool(staircase),
        None if end_value is None else _finite(owner, "end_value", end_value),
    )


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Goes on to the next schedule at each boundary, from which that one counts.

    >>> parts = [fz.optim.constant_schedule(1.0), fz.optim.linear_schedule(0.5, 0.0, 2)]
    >>> [fz.optim.join_schedules(parts, [3])(n).item() for n in (2, 3, 4)]
    [1.0, 0.5, 0.25]
    """
    if len(schedules) != len(boundaries) + 1:
        raise FzeroError(
            f"join_schedules got {len(schedules)} schedules and {len(boundaries)} boundaries; give one "
            "boundary between each two"
        )
    for schedule in schedules:
        if not callable(schedule):
            raise FzeroError(f"join_schedules got {schedule!r}; put a number in fz.optim.constant_schedule")
    starts = (check_count("join_schedules", "a boundary", each, low=0) for each in boundaries)
    return Joined(tuple(schedules), tuple(starts))
