"""Rules that treat each element by itself, and keep nothing."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fzero.errors import FzeroError, check_count
from fzero.optim.maths import add_scaled
from fzero.optim.wrappers import masked
from fzero.storage.device import widest_dtype
from fzero.transforms.hyperparams import Scalar, check_scalar
from fzero.transforms.protocol import Rule
from fzero.transforms.recipe import Transform, chain
from fzero.transforms.tile import Tile


@dataclass(frozen=True)
class Scale(Rule):
    name, pure = "scale", True
    factor: Scalar

    def update(self, updates: Tensor, state: Any, tile: Tile) -> tuple[Tensor, Any]:
        return updates * tile.value(self.factor), state


def scale(step_size: Scalar) -> Transform:
    """Multiplies by `step_size`.

    >>> tx = fz.chain(fz.optim.scale_by_adam(), fz.optim.scale(-1e-3))
    """
    return Scale(check_scalar("scale", "step_size", step_size, low=-math.inf))


def scale_by_schedule(step_size_fn: Scalar) -> Transform:
    """Multiplies by a schedule's value.

    >>> tx = fz.chain(fz.optim.scale_by_schedule(fz.schedules.cosine(1.0, 100)), fz.optim.scale(-0.1))
    """
    return Scale(check_scalar("scale_by_schedule", "step_size_fn", step_size_fn, low=-math.inf))


def set_to_zero() -> Transform:
    """Leaves the weights as they are. `fz.Frozen` does that too, and saves the gradient.

    >>> tx = fz.partition({"embed.*": fz.optim.set_to_zero(), "*": fz.optim.adam(1e-3)})
    """
    return Scale(0.0)


@dataclass(frozen=True)
class ScaleByLearningRate(Rule):
    name, pure = "scale_by_learning_rate", True
    lr: Scalar
    sign: float

    def update(self, updates: Tensor, state: Any, tile: Tile) -> tuple[Tensor, Any]:
        return updates * (self.sign * tile.value(self.lr)), state


def scale_by_learning_rate(learning_rate: Scalar | None = None, *, flip_sign: bool = True) -> Transform:
    """Multiplies by minus the rate, which turns a direction of ascent into a step. None does nothing.

    >>> tx = fz.chain(fz.optim.scale_by_adam(), fz.optim.scale_by_learning_rate(1e-3))
    """
    if learning_rate is None:
        return chain()
    rate = check_scalar("scale_by_learning_rate", "learning_rate", learning_rate)
    return ScaleByLearningRate(rate, -1.0 if flip_sign else 1.0)


@dataclass(frozen=True)
class AddDecayedWeights(Rule):
    name, pure = "add_decayed_weights", True
    weight_decay: Scalar

    def update(self, updates: Tensor, state: Any, tile: Tile) -> tuple[Tensor, Any]:
        return add_scaled(updates, tile.params, tile.value(self.weight_decay)), state


def add_decayed_weights(weight_decay: Scalar = 0.0, mask: Any = None) -> Transform:
    """Adds `weight_decay` times the weights, for the leaves that `mask` chooses as in `masked`.

    >>> decay = fz.optim.add_decayed_weights(0.1, mask=lambda path, shape: len(shape) > 1)
    """
    rule = AddDecayedWeights(check_scalar("add_decayed_weights", "weight_decay", weight_decay, low=-math.inf))
    return rule if mask is None else masked(rule, mask)


@dataclass(frozen=True)
class AddNoise(Rule):
    name = "add_noise"
    eta: Scalar
    gamma: Scalar
    seed: int

    def update(self, updates: Tensor, state: Any, tile: Tile) -> tuple[Tensor, Any]:
        number = tile.step.to(widest_dtype(updates.device)) + 1
        variance = tile.value(self.eta) / number ** tile.value(self.gamma)
        return add_scaled(updates, torch.randn_like(updates), variance.sqrt()), state


def add_noise(eta: Scalar, gamma: Scalar, key: int | None = None, *, seed: int | None = None) -> Transform:
    """Adds normal noise of variance eta / (1 + count) ** gamma.

    The draws follow from `key`, the state's seed, the step, the leaf and the element. `seed` is optax's older
    name for `key`.

    >>> tx = fz.chain(fz.optim.add_noise(0.01, 0.55, key=0), fz.optim.sgd(0.1))
    """
    if key is not None and seed is not None:
        raise FzeroError("add_noise: key and seed mean the same; pass one of them")
    number = check_count("add_noise", "key", (seed or 0) if key is None else key, low=0)
    return AddNoise(check_scalar("add_noise", "eta", eta), check_scalar("add_noise", "gamma", gamma), number)
