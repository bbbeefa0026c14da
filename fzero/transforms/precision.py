"""Mixed precision and loss scaling."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fzero.errors import FzeroError, check_count, check_number
from fzero.layout.tree import as_patterns
from fzero.transforms.recipe import Setting, Transform

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_SMALLEST_SCALE = 2.0**-100  # "no floor" still has to stay above zero in fp32


@dataclass(frozen=True)
class DynamicScale:
    """A loss scale that doubles after exactly `window` clean steps, and halves on overflow.

    The first `hysteresis - 1` overflows are forgiven. That allowance returns when the scale doubles or,
    with `refill`, after every clean step. The scale stays within `minimum` (0 for no floor) and `maximum`.

    >>> tx = fz.mixed_precision(torch.float16, loss_scale=fz.DynamicScale(initial=2**12, window=500))
    """

    initial: float = 2.0**16
    window: int = 1000
    hysteresis: int = 2
    minimum: float = 1.0
    maximum: float = 2.0**64
    refill: bool = False

    def __post_init__(self) -> None:
        for name in ("initial", "minimum", "maximum"):
            value = check_number(
                "DynamicScale", name, getattr(self, name), high=2.0**127, open_low=name != "minimum"
            )
            object.__setattr__(self, name, value)
        for name in ("window", "hysteresis"):
            object.__setattr__(self, name, check_count("DynamicScale", name, getattr(self, name)))
        if not self.minimum <= self.initial <= self.maximum:
            raise FzeroError(
                f"DynamicScale: initial ({self.initial:g}) must lie between minimum ({self.minimum:g}) "
                f"and maximum ({self.maximum:g})"
            )

    @property
    def floor(self) -> float:
        return max(self.minimum, _SMALLEST_SCALE)

    def advance(self, scale: Tensor, clean: Tensor, grace: Tensor, overflow: Tensor) -> tuple[Tensor, ...]:
        """The next scale, count of clean steps and allowance, computed without leaving the device."""
        halve = overflow & (grace <= 1)
        clean = torch.where(overflow, 0, clean + 1)
        double = clean >= self.window
        scale = torch.where(halve, scale / 2, torch.where(double, scale * 2, scale)).clamp(
            self.floor, self.maximum
        )
        grace = torch.where(overflow, (grace - 1).clamp(min=1), grace)
        grace = torch.where(~overflow if self.refill else double, self.hysteresis, grace)
        return scale, torch.where(double, 0, clean), grace


def static_scale(scale: float) -> DynamicScale:
    return DynamicScale(initial=scale, minimum=scale, maximum=scale)


@dataclass(frozen=True)
class Precision(Setting):
    name = "mixed_precision"
    dtype: torch.dtype | None = None  # None leaves every leaf in its own dtype
    loss_scale: DynamicScale = static_scale(1.0)  # noqa: RUF009 (it is frozen)
    grad_dtype: torch.dtype = torch.float32
    master_dtype: torch.dtype = torch.float32
    keep_fp32: tuple[str, ...] = ()
    autocast: bool = False
    cast_batch: bool = False
    master_bits: int | None = None

    @property
    def batch_dtype(self) -> torch.dtype | None:
        return self.dtype if self.cast_batch else None


def check_dtype(owner: str, name: str, dtype: Any) -> torch.dtype:
    if dtype not in FLOATS:
        raise FzeroError(
            f"{owner}: {name} must be torch.float16, torch.bfloat16 or torch.float32, not {dtype!r}"
        )
    return dtype


def mixed_precision(
    dtype: torch.dtype,
    *,
    loss_scale: DynamicScale | float | None = None,
    grad_dtype: torch.dtype = torch.float32,
    master_dtype: torch.dtype = torch.float32,
    keep_fp32: str | Iterable[str] = (),
    autocast: bool = False,
    cast_batch: bool = False,
    master_bits: int | None = None,
) -> Transform:
    """Computes in `dtype`, updates masters of `master_dtype`, and accumulates gradients in `grad_dtype`.

    `loss_scale` is a number for a static scale; fp16 defaults to `DynamicScale()`. Leaves that match
    `keep_fp32` stay fp32, and buffers keep their dtype. With `autocast` the weights stay as the masters are,
    and the loss runs under `torch.autocast`.

    With `master_bits=24` a master is the bf16 weight and one more byte. Masters of fewer than 32 bits are
    rounded stochastically.

    A module's `apply` casts its float inputs to `dtype`, unless `from_module` got `cast_inputs=False`. The
    batch itself is left alone, so that targets keep their precision, unless `cast_batch` is set.

    >>> tx = fz.chain(fz.mixed_precision(torch.bfloat16, keep_fp32="norm"), fz.adam(1e-3))
    >>> state = fz.init(tx, {"w": torch.ones(2), "norm": torch.ones(2)})
    >>> fz.evaluate(lambda params: (params["w"].dtype, params["norm"].dtype), state)
    (torch.bfloat16, torch.float32)
    """
    owner = "mixed_precision"
    if loss_scale is None:
        loss_scale = DynamicScale() if dtype == torch.float16 else 1.0
    if not isinstance(loss_scale, DynamicScale):
        loss_scale = static_scale(check_number(owner, "loss_scale", loss_scale, high=2.0**127, open_low=True))
    return Precision(
        check_dtype(owner, "dtype", dtype),
        loss_scale,
        check_dtype(owner, "grad_dtype", grad_dtype),
        check_dtype(owner, "master_dtype", master_dtype),
        as_patterns("mixed_precision(keep_fp32=...)", keep_fp32),
        bool(autocast) and dtype != torch.float32,
        bool(cast_batch),
        _check_master_bits(master_bits, dtype, master_dtype, bool(autocast)),
    )


def _check_master_bits(
    bits: Any, dtype: torch.dtype, master_dtype: torch.dtype, autocast: bool
) -> int | None:
    if bits is None or bits == 8 * master_dtype.itemsize:
        return None
    if bits != 24:
        raise FzeroError(
            f"mixed_precision: master_bits must be 24, not {bits!r}; for others, set master_dtype"
        )
    if (dtype, master_dtype, autocast) != (torch.bfloat16, torch.float32, False):
        raise FzeroError(
            f"mixed_precision: master_bits=24 adds a byte to bf16 weights, and cannot serve {dtype} with "
            f"master_dtype={master_dtype} and autocast={autocast}; pass torch.bfloat16, and neither of those"
        )
    return 24
