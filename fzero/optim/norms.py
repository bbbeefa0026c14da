"""Rules that need norms of leaves, rows or columns. Each rank sums its share, and only sums travel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fzero_kernels as kernels
from fzero.errors import FzeroError, check_count
from fzero.optim.maths import filled, moving_average, square
from fzero.storage.device import widest_dtype
from fzero.transforms.hyperparams import Scalar, check_scalar
from fzero.transforms.protocol import Rule
from fzero.transforms.recipe import Transform
from fzero.transforms.rules import Clip
from fzero.transforms.tile import Tile


def _squares(*tensors: Tensor) -> Sequence[Tensor]:
    return kernels.sum_squares(tensors).unbind()


def _rms(tile: Tile) -> Tensor:
    return (tile.totals[0] / math.prod(tile.shape)).sqrt()


def clip_by_global_norm(max_norm: Scalar) -> Transform:
    """`fz.clip` with nothing added to the norm.

    >>> tx = fz.chain(fz.optim.clip_by_global_norm(1.0), fz.optim.adam(1e-3))
    """
    return Clip(check_scalar("clip_by_global_norm", "max_norm", max_norm, open_low=True), 0.0)


@dataclass(frozen=True)
class ClipByBlockRms(Rule):
    name, pure = "clip_by_block_rms", True
    threshold: Scalar

    def measure(self, updates: Tensor, state: Any, tile: Tile) -> Sequence[Tensor]:
        return _squares(updates)

    def update(self, updates: Tensor, state: Any, tile: Tile) -> tuple[Tensor, Any]:
        return updates / (_rms(tile) / tile.value(self.threshold)).clamp(min=1.0), state


def clip_by_block_rms(threshold: Scalar) -> Transform:
    """Scales each leaf's update down to a root mean square of at most `threshold`.

    >>> tx = fz.chain(fz.optim.scale_by_adam(), fz.optim.clip_by_block_rms(1.0), fz.optim.scale(-1e-3))
    """
    return ClipByBlockRms(check_scalar("clip_by_block_rms", "threshold", threshold, open_low=True))


@dataclass(frozen=True)
class ScaleByParamBlockRms(Rule):
    name, pure = "scale_by_param_block_rms", True
    min_scale: Scalar

    def measure(self, updates: Tensor, state: Any, tile: Tile) -> Sequence[Tensor]:
        return _squares(tile.params)

    def update(self, updates: Tensor, state: Any, tile: Tile) -> tuple[Tensor, Any]:
        return updates * _rms(tile).clamp(min=tile.value(self.min_scale)), state


def scale_by_param_block_rms(min_scale: Scalar = 1e-3) -> Transform:
    """Multiplies by the root mean square of the leaf, or by `min_scale` if that is more.

    >>> tx = fz.chain(fz.optim.scale_by_adam(), fz.optim.scale_by_param_block_rms(), fz.optim.scale(-0.01))
    """
    return ScaleByParamBlockRms(check_scalar("scale_by_param_block_rms", "min_scale", min_scale))


@dataclass(frozen=True)
class ScaleByTrustRatio(Rule):
    name, pure = "scale_by_trust_ratio", True
    min_norm: Scalar
    trust_coefficient: Scalar
    eps: Scalar

    def measure(self, updates: Tensor, state: Any, tile: Tile) -> Sequence[Tensor]:
        return _squares(tile.params, updates)

    def update(self, updates: Tensor, state: Any, tile: Tile) -> tuple[Tensor, Any]:
        weight, update = (total.sqrt().clamp(min=tile.value(self.min_norm)) for total in tile.totals)
        ratio = tile.value(self.trust_coefficient) * weight / (update + tile.value(self.eps))
        return updates * torch.where((weight == 0) | (update == 0), 1.0, ratio), state


def scale_by_trust_ratio(
    min_norm: Scalar = 0.0, trust_coefficient: Scalar = 1.0, eps: Scalar = 0.0
) -> Transform:
    """Gives each leaf's update the norm of its weights, times `trust_coefficient`, as LARS and LAMB do.

    >>> lamb = fz.chain(fz.optim.scale_by_adam(), fz.optim.scale_by_trust_ratio(), fz.optim.scale(-0.01))
    """
    named = {"min_norm": min_norm, "trust_coefficient": trust_coefficient, "eps": eps}
    return ScaleByTrustRatio(*(check_scalar("scale_by_trust_ratio", *item) for item in named.items()))


@dataclass(frozen=True)
class AdaptiveGradClip(Rule):
    name, pure = "adaptive_grad_clip", True
    clipping: Scalar
    eps: Scalar
    axes: tuple[int, ...] | None

    def init(self, tile: Tile) -> Any:
        self._dims(tile)
        return {}

    def measure(self, updates: Tensor, state: Any, tile: Tile) -> Sequence[Tensor]:
        return [tile.sum(square(x), self._dims(tile)) for x in (updates, tile.params)]

    def update(self, updates: Tensor, state: Any, tile: Tile) -> tuple[Tensor, Any]:
        norm, weight = (total.sqrt() for total in tile.totals)
        limit = tile.value(self.clipping) * weight.clamp(min=tile.value(self.eps))
        return updates * tile.spread(torch.where(norm < limit, 1.0, limit / norm.clamp(min=1e-6))), state

    def _dims(self, tile: Tile) -> Sequence[int] | None:
        """Those that one unit spans."""
        ndim = len(tile.shape)
        if self.axes is not None and all(-ndim <= axis < ndim for axis in self.axes):
            return self.axes
        if self.axes is None and sum(size != 1 for size in tile.shape) <= 1:
            return None
        if self.axes is None and ndim <= 5:
            return (0,) if ndim <= 3 else range(ndim - 1)
        raise FzeroError(
            f"adaptive_grad_clip: axis={self.axes} does not fit {tile.path!r} of shape {tile.shape}; "
            "give each kind of leaf its own axis, with fz.partition"
        )


def adaptive_grad_clip(
    clipping: Scalar, eps: Scalar = 1e-3, axis: int | Sequence[int] | None = None
) -> Transform:
    """Clips each unit's gradient to `clipping` times the norm of its weights. `axis` is what a unit spans.

    The default is optax's, which suits Flax's layout, with the outputs last. torch's layers have them first,
    so there a unit spans `axis=1` of a linear layer, and `(1, 2, 3)` of a convolution.

    >>> clip = fz.optim.masked(fz.optim.adaptive_grad_clip(0.01, axis=1), lambda _, shape: len(shape) == 2)
    """
    owner, axes = "adaptive_grad_clip", [axis] if isinstance(axis, int) else axis
    if axes is not None and not (
        isinstance(axes, Sequence) and axes and all(isinstance(x, int) for x in axes)
    ):
        raise FzeroError(f"{owner}: axis must be a dimension, several, or None, not {axis!r}")
    checked = check_scalar(owner, "clipping", clipping), check_scalar(owner, "eps", eps)
    return AdaptiveGradClip(*checked, None if axes is None else tuple(axes))


def _power_decay(count: Tensor, exponent: Any) -> Tensor:
    return 1 - (count.to(widest_dtype(count.device)) + 1) ** -exponent


@dataclass(frozen=True)
class ScaleByFactoredRms(Rule):
    """A factored leaf keeps the means of the squares along its two longest dimensions, on every rank."""

    name, pure = "factored_rms", True
    factored: bool
    decay_rate: Scalar
    step_offset: int
    min_size: int
    epsilon: Scalar
    decay_rate_fn: Callable[[Tensor, Any], Any]

    def init(self, tile: Tile) -> dict[str, Tensor]:
        if not (dims := self._dims(tile)):
            return {"v": filled(tile, 0.0)}
        shapes = ([1 if i == dim else size for i, size in enumerate(tile.shape)] for dim in dims)
        return dict(zip(("v_row", "v_col"), map(tile.params.real.new_zeros, shapes), strict=True))

    def measure(self, updates: Tensor, state: Any, tile: Tile) -> Sequence[Tensor]:
        squares = square(updates)
        return [tile.sum(squares, [dim]) for dim in self._dims(tile)]

    def update(self, updates: Tensor, state: Any, tile: Tile) -> tuple[Tensor, Any]:
        epsilon = tile.value(self.epsilon)
        decay = self.decay_rate_fn(tile.count - self.step_offset, tile.value(self.decay_rate))
        if not (dims := self._dims(tile)):
            v = moving_average(state["v"], square(updates).add_(epsilon), decay)
            return updates * v.rsqrt(), {"v": v}
        means = (total / tile.shape[dim] + epsilon for total, dim in zip(tile.totals, dims, strict=True))
        row, column = (
            moving_average(state[key], x, decay) for key, x in zip(("v_row", "v_col"), means, strict=True)
        )
        factors = (row / row.mean(dims[1], keepdim=True)).rsqrt(), column.rsqrt()
        return updates * tile.spread(factors[0]) * tile.spread(factors[1]), {"v_row": row, "v_col": column}

    def _dims(self, tile: Tile) -> list[int]:
        """The longest dimension and the second longest, or none if the leaf is not factored."""
        longest = sorted(range(len(tile.shape)), key=tile.shape.__getitem__)[::-1][:2]
        return (
            longest if self.factored and len(longest) == 2 and tile.shape[longest[1]] >= self.min_size else []
        )


def scale_by_factored_rms(
    factored: bool = True,
    decay_rate: Scalar = 0.8,
    step_offset: int = 0,
    min_dim_size_to_factor: int = 128,
    epsilon: Scalar = 1e-30,
    decay_rate_fn: Callable[[Tensor, Any], Any] = _power_decay,
) -> Transform:
    """Adafactor's direction: divides by a root mean square that it estimates from rows and columns.

    >>> tx = fz.chain(fz.optim.scale_by_factored_rms(), fz.optim.scale(-1e-3))
    """
    owner = "scale_by_factored_rms"
    if not callable(decay_rate_fn):
        raise FzeroError(
            f"{owner}: decay_rate_fn must be a function of (count, decay_rate), not {decay_rate_fn!r}"
        )
    return ScaleByFactoredRms(
        bool(factored),
        check_scalar(owner, "decay_rate", decay_rate),
        check_count(owner, "step_offset", step_offset, low=-(2**62)),
        check_count(owner, "min_dim_size_to_factor", min_dim_size_to_factor, low=0),
        check_scalar(owner, "epsilon", epsilon),
        decay_rate_fn,
    )
