"""Rules that keep running averages or sums for each element."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fzero.errors import FzeroError, check_number
from fzero.optim.maths import add_scaled, filled, moving_average, optional_dtype, square, this_update, zeros
from fzero.transforms.hyperparams import Scalar, check_scalar
from fzero.transforms.protocol import Rule
from fzero.transforms.recipe import Transform
from fzero.transforms.tile import Tile

State = dict[str, Tensor]


@dataclass(frozen=True)
class Trace(Rule):
    name, pure = "trace", True
    decay: Scalar
    nesterov: bool
    dtype: torch.dtype | None

    def init(self, tile: Tile) -> Tensor:
        return zeros(tile, self.dtype)

    def update(self, updates: Tensor, state: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        decay = tile.value(self.decay)
        state = add_scaled(updates, state, decay)
        return add_scaled(updates, state, decay) if self.nesterov else state, state


def trace(decay: Scalar, nesterov: bool = False, accumulator_dtype: torch.dtype | None = None) -> Transform:
    """Momentum: the sum of all updates so far, each decayed once a step.

    >>> tx = fz.chain(fz.optim.trace(0.9, nesterov=True), fz.optim.scale(-0.1))
    """
    dtype = optional_dtype("trace", "accumulator_dtype", accumulator_dtype)
    return Trace(check_scalar("trace", "decay", decay), bool(nesterov), dtype)


@dataclass(frozen=True)
class Smooth(Rule):
    """A moving average of the updates, which is Adafactor's momentum."""

    name, pure = "smoothed", True
    decay: Scalar
    dtype: torch.dtype | None

    def init(self, tile: Tile) -> Tensor:
        return zeros(tile, self.dtype)

    def update(self, updates: Tensor, state: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        state = moving_average(state, updates, tile.value(self.decay))
        return state, state


@dataclass(frozen=True)
class ScaleByAdam(Rule):
    name, pure = "adam", True
    b1: Scalar
    b2: Scalar
    eps: Scalar
    eps_root: Scalar
    mu_dtype: torch.dtype | None
    nesterov: bool

    def init(self, tile: Tile) -> State:
        return {"mu": zeros(tile, self.mu_dtype), "nu": filled(tile, 0.0)}

    def update(self, updates: Tensor, state: State, tile: Tile) -> tuple[Tensor, State]:
        b1, b2, number = tile.value(self.b1), tile.value(self.b2), this_update(tile)
        mu, nu = moving_average(state["mu"], updates, b1), moving_average(state["nu"], square(updates), b2)
        if self.nesterov:
            mean = add_scaled(mu * (b1 / (1 - b1 ** (number + 1))), updates, (1 - b1) / (1 - b1**number))
        else:
            mean = mu * (1 / (1 - b1**number))
        variance = nu * (1 / (1 - b2**number))
        if self.eps_root:
            variance += tile.value(self.eps_root)
        return mean.div_(variance.sqrt_().add_(tile.value(self.eps))), {"mu": mu, "nu": nu}


def scale_by_adam(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    *,
    nesterov: bool = False,
) -> Transform:
    """Adam's direction.

    >>> from fzero import optim
    >>> adamw = optim.chain(optim.scale_by_adam(), optim.add_decayed_weights(0.1), optim.scale(-0.01))
    >>> state, _ = fz.apply_gradients(adamw, fz.init(adamw, {"w": torch.ones(1)}), {"w": torch.tensor([5.0])})
    >>> round(float(state.params["w"]), 5), list(state.opt_state["w"])
    (0.989, ['adam.mu', 'adam.nu'])
    """
    return ScaleByAdam(
        *check_betas("scale_by_adam", b1, b2),
        check_scalar("scale_by_adam", "eps", eps),
        check_scalar("scale_by_adam", "eps_root", eps_root),
        optional_dtype("scale_by_adam", "mu_dtype", mu_dtype),
        bool(nesterov),
    )


def check_betas(owner: str, b1: Scalar, b2: Scalar) -> tuple[Scalar, Scalar]:
    return check_scalar(owner, "b1", b1, high=1.0), check_scalar(owner, "b2", b2, high=1.0)


@dataclass(frozen=True)
class ScaleByRms(Rule):
    name, pure = "rms", True
    decay: Scalar
    eps: Scalar
    initial_scale: float
    eps_in_sqrt: bool
    bias_correction: bool
    centered: bool

    def init(self, tile: Tile) -> State:
        return {"nu": filled(tile, self.initial_scale)} | ({"mu": zeros(tile)} if self.centered else {})

    def update(self, updates: Tensor, state: State, tile: Tile) -> tuple[Tensor, State]:
        decay, eps = tile.value(self.decay), tile.value(self.eps)
        correction = 1 / (1 - decay ** this_update(tile)) if self.bias_correction else 1.0
        new = {"nu": moving_average(state["nu"], square(updates), decay)}
        variance = new["nu"] * correction
        if self.centered:
            new["mu"] = moving_average(state["mu"], updates, decay)
            # For a steady gradient the two are equal, and their rounding must not give a negative variance.
            variance.sub_(square(new["mu"] * correction)).clamp_(min=0)
        return updates / (variance.add_(eps).sqrt_() if self.eps_in_sqrt else variance.sqrt_().add_(eps)), new


def _rms(owner: str, decay: Scalar, eps: Scalar, initial_scale: float, *flags: bool) -> Transform:
    decay, eps = check_scalar(owner, "decay", decay, high=1.0), check_scalar(owner, "eps", eps)
    return ScaleByRms(decay, eps, check_number(owner, "initial_scale", initial_scale), *map(bool, flags))


def scale_by_rms(
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> Transform:
    """Divides by the root of a moving average of the squares.

    >>> tx = fz.chain(fz.optim.scale_by_rms(0.99), fz.optim.scale(-1e-3))
    """
    return _rms("scale_by_rms", decay, eps, initial_scale, eps_in_sqrt, bias_correction, False)


def scale_by_stddev(
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> Transform:
    """Divides by a moving estimate of the standard deviation.

    >>> tx = fz.chain(fz.optim.scale_by_stddev(0.99), fz.optim.scale(-1e-3))
    """
    return _rms("scale_by_stddev", decay, eps, initial_scale, eps_in_sqrt, bias_correction, True)


@dataclass(frozen=True)
class ScaleByRss(Rule):
    name, pure = "rss", True
    initial: float
    eps: Scalar

    def init(self, tile: Tile) -> Tensor:
        return filled(tile, self.initial)

    def update(self, updates: Tensor, state: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        state = state + square(updates)
        return updates * torch.where(state > 0, (state + tile.value(self.eps)).rsqrt_(), 0.0), state


def scale_by_rss(initial_accumulator_value: float = 0.1, eps: Scalar = 1e-7) -> Transform:
    """Divides by the root of the sum of all squares so far.

    >>> tx = fz.chain(fz.optim.scale_by_rss(), fz.optim.scale(-0.1))
    """
    initial = check_number("scale_by_rss", "initial_accumulator_value", initial_accumulator_value)
    return ScaleByRss(initial, check_scalar("scale_by_rss", "eps", eps))


@dataclass(frozen=True)
class ScaleByLion(Rule):
    name, pure = "lion", True
    b1: Scalar
    b2: Scalar
    mu_dtype: torch.dtype | None
    mode: str
    smooth_beta: Scalar

    def init(self, tile: Tile) -> State:
        return {"mu": zeros(tile, self.mu_dtype)}

    def update(self, updates: Tensor, state: State, tile: Tile) -> tuple[Tensor, State]:
        blend = moving_average(state["mu"], updates, tile.value(self.b1))
        if self.mode == "smooth":
            direction = (blend * tile.value(self.smooth_beta)).tanh()
        else:
            direction = blend.sgn() if self.mode == "hard" else blend / blend.abs().clamp(min=1.0)
        return direction, {"mu": moving_average(state["mu"], updates, tile.value(self.b2))}


def scale_by_lion(
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    mu_dtype: torch.dtype | None = None,
    *,
    mode: Literal["hard", "smooth", "refined"] = "hard",
    smooth_beta: Scalar = 1.0,
) -> Transform:
    """Lion's direction: the sign of a blend of the update and its moving average, or a softer form.

    >>> tx = fz.chain(fz.optim.scale_by_lion(mode="smooth"), fz.optim.scale(-1e-4))
    """
    if mode not in ("hard", "smooth", "refined"):
        raise FzeroError(f"scale_by_lion: mode must be 'hard', 'smooth' or 'refined', not {mode!r}")
    dtype = optional_dtype("scale_by_lion", "mu_dtype", mu_dtype)
    sharpness = check_scalar("scale_by_lion", "smooth_beta", smooth_beta)
    return ScaleByLion(*check_betas("scale_by_lion", b1, b2), dtype, mode, sharpness)
