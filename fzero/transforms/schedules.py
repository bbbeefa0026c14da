"""Schedules: functions from the count of updates already applied to a learning rate or a beta.

Each takes a 0-d int64 tensor and returns a 0-d float64 tensor on the same device, and never reads
the count on the host. A skipped step does not advance the count.
"""

import dataclasses
import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor

from fzero.errors import FzeroError, check_count, check_number
from fzero.storage.device import widest_dtype

__all__ = [
    "cosine",
    "linear",
    "lr_range_test",
    "one_cycle",
    "one_cycle_momentum",
    "warmup",
    "warmup_cosine_lr",
    "warmup_decay_lr",
    "warmup_lr",
]

_MAX_STEPS = 2**53  # Whole numbers are exact in float64 up to here.


@dataclass(frozen=True, repr=False)
class _Schedule:
    """Checks each field by its type, and prints as the call that builds the schedule."""

    def __post_init__(self) -> None:
        owner = type(self).__name__
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is float:
                value = check_number(owner, name, value, high=field.metadata.get("below", math.inf))
            elif field.type is bool:
                if not isinstance(value, bool):
                    raise FzeroError(f"{owner}: {name} must be True or False, not {value!r}")
            elif name == "shape":
                if value not in ("log", "linear"):
                    raise FzeroError(f"{owner}: shape must be 'log' or 'linear', not {value!r}")
            elif value is not None or field.default is not None:
                # A count that has no default is a length, and cannot be 0.
                value = check_count(owner, name, value, low=int(field.default is dataclasses.MISSING))
                if value > _MAX_STEPS:
                    raise FzeroError(f"{owner}: {name} must be at most 2**53, not {value:g}")
            object.__setattr__(self, name, value)

    def __call__(self, count: Tensor | int) -> Tensor:
        return self._at(real_count(count))

    def _at(self, n: Tensor) -> Tensor:
        raise NotImplementedError

    def __repr__(self) -> str:
        given = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        ordered = sorted(given, key=lambda f: bool(f.kw_only))
        arguments = ", ".join(f"{f.name}={getattr(self, f.name)!r}" for f in ordered)
        return f"fz.schedules.{type(self).__name__}({arguments})"


def real_count(count: Tensor | int) -> Tensor:
    count = torch.as_tensor(count)
    return count.to(widest_dtype(count.device))


def mix(start: float, end: float, weight: Tensor) -> Tensor:
    """Goes from `start` to `end`, and is exact at both."""
    return start * (1 - weight) + end * weight


def half_cosine(progress: Tensor) -> Tensor:
    return (1 + torch.cos(math.pi * progress.clamp(0, 1))) / 2


@dataclass(frozen=True, repr=False)
class warmup(_Schedule):
    """Rises in a line from `start` to `peak` over `warmup_steps`, and stays there.

    >>> [fz.schedules.warmup(1.0, 4)(n).item() for n in (0, 1, 4, 9)]
    [0.0, 0.25, 1.0, 1.0]
    """

    peak: float
    warmup_steps: int
    _: KW_ONLY
    start: float = 0.0

    def _at(self, n: Tensor) -> Tensor:
        return mix(self.start, self.peak, (n / self.warmup_steps).clamp(max=1))


@dataclass(frozen=True, repr=False)
class _Decay(_Schedule):
    peak: float
    total_steps: int
    _: KW_ONLY
    warmup_steps: int = 0
    end: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.warmup_steps >= self.total_steps:
            raise FzeroError(
                f"{type(self).__name__}: warmup_steps ({self.warmup_steps}) must be below total_steps"
                f" ({self.total_steps}), which includes the warmup"
            )

    def _at(self, n: Tensor) -> Tensor:
        progress = (n - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        falling = mix(self.end, self.peak, self._height(progress))
        return torch.where(n < self.warmup_steps, self.peak * n / max(1, self.warmup_steps), falling)

    def _height(self, progress: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class linear(_Decay):
    """Rises from 0 to `peak` over `warmup_steps`, then falls in a line to `end` at `total_steps`.

    >>> [fz.schedules.linear(1.0, 6, warmup_steps=2)(n).item() for n in (1, 2, 3, 6, 9)]
    [0.5, 1.0, 0.75, 0.0, 0.0]
    """

    def _height(self, progress: Tensor) -> Tensor:
        return (1 - progress).clamp(0, 1)


@dataclass(frozen=True, repr=False)
class cosine(_Decay):
    """Rises from 0 to `peak` over `warmup_steps`, then falls by half a cosine to `end` at `total_steps`.

    >>> schedule = fz.schedules.cosine(1.0, 10, warmup_steps=2, end=0.5)
    >>> [schedule(n).item() for n in (1, 2, 6, 10, 99)]
    [0.5, 1.0, 0.75, 0.5, 0.5]
    """

    def _height(self, progress: Tensor) -> Tensor:
        return half_cosine(progress)


@dataclass(frozen=True, repr=False)
class _DeepSpeedWarmup(_Schedule):
    """DeepSpeed's warmups run one update late, and last at least two."""

    _: KW_ONLY
    warmup_steps: int
    shape: Literal["log", "linear"] = "log"

    @property
    def _length(self) -> int:
        return max(2, self.warmup_steps)

    def _rise(self, n: Tensor) -> Tensor:
        k = (n - 1).clamp(min=0)
        rise = torch.log(k + 1) / math.log(self._length) if self.shape == "log" else k / self._length
        return rise.clamp(max=1)


@dataclass(frozen=True, repr=False)
class warmup_lr(_DeepSpeedWarmup):
    """DeepSpeed's WarmupLR: from `min_lr`, which the first two updates use, up to `max_lr`.

    >>> [fz.schedules.warmup_lr(1.0, warmup_steps=4)(n).item() for n in (0, 1, 2, 4, 9)]
    [0.0, 0.0, 0.5, 1.0, 1.0]
    """

    max_lr: float
    _: KW_ONLY
    min_lr: float = 0.0

    def _at(self, n: Tensor) -> Tensor:
        return mix(self.min_lr, self.max_lr, self._rise(n))


@dataclass(frozen=True, repr=False)
class warmup_decay_lr(_DeepSpeedWarmup):
    """DeepSpeed's WarmupDecayLR: `warmup_lr`, then a line back down to `min_lr`.

    >>> [fz.schedules.warmup_decay_lr(1.0, 8, warmup_steps=4)(n).item() for n in (2, 5, 7, 9)]
    [0.5, 1.0, 0.5, 0.0]
    """

    max_lr: float
    total_steps: int
    _: KW_ONLY
    min_lr: float = 0.0

    def _at(self, n: Tensor) -> Tensor:
        fall = ((self.total_steps - n + 1) / max(1, self.total_steps - self._length)).clamp(min=0)
        return mix(self.min_lr, self.max_lr, torch.where(n <= self._length, self._rise(n), fall))


@dataclass(frozen=True, repr=False)
class warmup_cosine_lr(_DeepSpeedWarmup):
    """DeepSpeed's WarmupCosineLR: from `start_ratio` of `max_lr` up to it, then down to `end_ratio` of it.

    As in DeepSpeed, the first update uses 0 whatever `start_ratio` is.

    >>> [fz.schedules.warmup_cosine_lr(1.0, 8, warmup_steps=4)(n).item() for n in (0, 2, 4, 8)]
    [0.0, 0.5, 1.0, 0.0001]
    """

    max_lr: float
    total_steps: int
    _: KW_ONLY
    start_ratio: float = 0.0
    end_ratio: float = 1e-4

    def _at(self, n: Tensor) -> Tensor:
        progress = (n - self._length) / max(1, self.total_steps - self._length)
        rising = mix(self.start_ratio, 1.0, self._rise(n))
        falling = mix(self.end_ratio, 1.0, half_cosine(progress))
        return self.max_lr * torch.where(n <= self._length, rising, falling) * (n > 0)


@dataclass(frozen=True, repr=False)
class lr_range_test(_Schedule):
    """DeepSpeed's LRRangeTest: grows by `rate` times `min_lr` every `step_size` updates, without end.

    >>> [fz.schedules.lr_range_test(1.0, 2, staircase=True)(n).item() for n in range(5)]
    [1.0, 1.0, 2.0, 2.0, 3.0]
    """

    min_lr: float
    step_size: int
    _: KW_ONLY
    rate: float = 1.0
    staircase: bool = False

    def _at(self, n: Tensor) -> Tensor:
        intervals = n // self.step_size if self.staircase else n / self.step_size
        return self.min_lr * (1 + self.rate * intervals)


@dataclass(frozen=True, repr=False)
class _Cycle(_Schedule):
    """One rise and fall. The way down copies the way up, unless it has its own length or stairs."""

    _: KW_ONLY
    up_steps: int
    down_steps: int | None = None
    up_stairs: int = 0
    down_stairs: int | None = None
    decay_steps: int = 0
    decay_rate: float = 0.0

    def _phase(self, n: Tensor) -> tuple[Tensor, Tensor]:
        """The height in the cycle, from 0 to 1, and the factor of decay after it."""

        def half(position: Tensor, steps: int, stairs: int) -> Tensor:
            # Floor division of whole numbers, so that rounding cannot drop a stair.
            return position * stairs // steps / stairs if stairs else position / steps

        down_steps = self.up_steps if self.down_steps is None else self.down_steps
        down_stairs = self.up_stairs if self.down_stairs is None else self.down_stairs
        left = self.up_steps + down_steps - n
        rising = half(n, self.up_steps, self.up_stairs)
        falling = half(left, max(1, down_steps), down_stairs)
        height = torch.where(n <= self.up_steps, rising, falling) * (left > 0)
        rate = self.decay_rate / self.decay_steps if self.decay_steps else 0.0
        return height, 1 + rate * (-left).clamp(min=0)


@dataclass(frozen=True, repr=False)
class one_cycle(_Cycle):
    """DeepSpeed's OneCycle: up to `max_lr` and back; then `min_lr / (1 + decay_rate * later / decay_steps)`.

    >>> [fz.schedules.one_cycle(1.0, 3.0, up_steps=2)(n).item() for n in range(6)]
    [1.0, 2.0, 3.0, 2.0, 1.0, 1.0]
    """

    min_lr: float
    max_lr: float

    def _at(self, n: Tensor) -> Tensor:
        height, decay = self._phase(n)
        return mix(self.min_lr, self.max_lr, height) / decay


@dataclass(frozen=True, repr=False)
class one_cycle_momentum(_Cycle):
    """The first beta of DeepSpeed's OneCycle: from `max_beta` down to `min_beta` and back, then growing.

    As in DeepSpeed, the first update uses `min_beta`.

    >>> [fz.schedules.one_cycle_momentum(0.25, 0.75, up_steps=2)(n).item() for n in range(5)]
    [0.25, 0.5, 0.25, 0.5, 0.75]
    """

    min_beta: float = dataclasses.field(metadata={"below": 1.0})
    max_beta: float = dataclasses.field(metadata={"below": 1.0})

    def _at(self, n: Tensor) -> Tensor:
        height, decay = self._phase(n)
        return mix(self.max_beta, self.min_beta, torch.maximum(height, n == 0)) * decay
