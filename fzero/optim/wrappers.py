"""Rules that wrap another."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fzero.errors import FzeroError, check_count
from fzero.optim.maths import optional_dtype, zeros
from fzero.state.train_state import TrainState
from fzero.storage.device import widest_dtype
from fzero.transforms.hyperparams import Scalar, Schedule, check_scalar
from fzero.transforms.partition import Partition, as_mask
from fzero.transforms.partition import partition as partition_groups
from fzero.transforms.protocol import Rule, rules_of
from fzero.transforms.recipe import Transform, chain
from fzero.transforms.tile import Tile


def masked(inner: Transform, mask: Any) -> Transform:
    """Applies `inner` to the leaves that `mask` chooses. The updates of the others pass unchanged.

    `mask` is a function of a leaf's path and shape, one glob or several, or a pytree of booleans.

    >>> decay = fz.optim.masked(fz.optim.add_decayed_weights(0.1), lambda path, shape: len(shape) > 1)
    """
    return either(mask, inner, chain())


def partition(
    transforms: Mapping[Any, Transform], param_labels: Any, *, allow_empty: bool = False
) -> Transform:
    """`fz.partition` with optax's arguments. The labels are a pytree, or a function of a path and a shape.

    >>> tx = fz.optim.partition({"fast": fz.sgd(1.0), "slow": fz.sgd(0.1)}, {"a": "slow", "b": "fast"})
    """
    return partition_groups(transforms, param_labels, allow_empty=allow_empty)


def either(mask: Any, chosen: Transform, others: Transform) -> Transform:
    return Partition(((as_mask("mask", mask), rules_of("masked", chosen)),), rules_of("masked", others))


@dataclass(frozen=True)
class Lookahead(Rule):
    name, pure = "lookahead", True
    fast_optimizer: Transform
    sync_period: int
    slow_step_size: Scalar
    reset_state: bool

    def init(self, tile: Tile) -> dict[str, Tensor]:
        return {"slow": tile.params}

    def update(self, updates: Tensor, state: Any, tile: Tile) -> tuple[Tensor, Any]:
        since_sync = tile.count % self.sync_period
        updates = tile.apply(self.fast_optimizer, updates, count=since_sync if self.reset_state else None)
        lead = (tile.params + updates - state["slow"]) * (since_sync == self.sync_period - 1)
        moved = lead * tile.value(self.slow_step_size)
        return updates - (lead - moved), {"slow": state["slow"] + moved}


def lookahead(
    fast_optimizer: Transform, sync_period: int, slow_step_size: Scalar, reset_state: bool = False
) -> Transform:
    """Every `sync_period` updates, slow weights move part of the way to the fast ones, which then join them.

    The state's params are the fast weights. The slow ones are `fz.full_params(state, slot="lookahead.slow")`.

    >>> tx = fz.optim.lookahead(fz.optim.adam(1e-3), sync_period=5, slow_step_size=0.5)
    """
    rules_of("lookahead", fast_optimizer)
    period = check_count("lookahead", "sync_period", sync_period)
    return Lookahead(
        fast_optimizer, period, check_scalar("lookahead", "slow_step_size", slow_step_size), bool(reset_state)
    )


@dataclass(frozen=True)
class _FromOne:
    """A schedule that is read with a count that starts at 1, as optax's `schedule_free` reads its rate."""

    schedule: Schedule

    def __call__(self, count: Tensor) -> Tensor | float:
        return self.schedule(count + 1)


@dataclass(frozen=True)
class ScheduleFree(Rule):
    """The weights are y = b1 x + (1 - b1) z. The base optimizer moves z, and x is a weighted mean of z."""

    name, pure = "schedule_free", True
    base_optimizer: Transform
    learning_rate: Scalar
    b1: Scalar
    weight_lr_power: Scalar
    state_dtype: torch.dtype | None

    def init(self, tile: Tile) -> dict[str, Tensor]:
        zero = tile.count.new_zeros((), dtype=widest_dtype(tile.count.device))
        z = zeros(tile, self.state_dtype).copy_(tile.params)
        return {"z": z, "b1": zero + tile.value(self.b1), "max_lr": zero, "weight_sum": zero}

    def update(self, updates: Tensor, state: Any, tile: Tile) -> tuple[Tensor, Any]:
        max_lr = state["max_lr"].clamp(min=tile.value(self.learning_rate))
        weight = max_lr ** tile.value(self.weight_lr_power)
        weight_sum, b1 = state["weight_sum"] + weight, torch.zeros_like(weight) + tile.value(self.b1)
        z = (state["z"] + tile.apply(self.base_optimizer, updates)).to(state["z"].dtype)
        wide = z.to(updates.dtype)
        x = _mean(tile.params, state["z"], state["b1"]).lerp(
            wide, torch.where(weight_sum > 0, weight / weight_sum, 0.0)
        )
        return wide.lerp(x, b1) - tile.params, {"z": z, "b1": b1, "max_lr": max_lr, "weight_sum": weight_sum}


def _mean(y: Tensor, z: Tensor, b1: Tensor) -> Tensor:
    return y + (y - z) * (1 / b1 - 1)


def schedule_free(
    base_optimizer: Transform,
    learning_rate: Scalar,
    b1: Scalar = 0.9,
    weight_lr_power: Scalar = 2.0,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Averages the iterates of an optimizer without momentum, in place of a decaying rate.

    `learning_rate` is that of `base_optimizer`. Evaluate on `schedule_free_eval_params`.

    >>> tx = fz.optim.schedule_free(fz.optim.rmsprop(1e-3, 0.999, bias_correction=True), 1e-3)
    """
    owner = "schedule_free"
    rules_of(owner, base_optimizer)
    rate = check_scalar(owner, "learning_rate", learning_rate)
    return ScheduleFree(
        base_optimizer,
        _FromOne(rate) if callable(rate) else rate,
        check_scalar(owner, "b1", b1, open_low=True),
        check_scalar(owner, "weight_lr_power", weight_lr_power),
        optional_dtype(owner, "state_dtype", state_dtype),
    )


def schedule_free_eval_params(state: TrainState) -> dict[str, Tensor]:
    """This rank's share of the averaged weights, by path, for `state.replace(params=...)`.

    >>> state = fz.init(fz.optim.schedule_free(fz.optim.sgd(0.1), 0.1), {"w": torch.ones(2)})
    >>> averaged = state.replace(params=fz.optim.schedule_free_eval_params(state))
    """
    params = state.params
    served = {path: slots for path, slots in state.opt_state.items() if "schedule_free.z" in slots}
    if not served:
        raise FzeroError("schedule_free_eval_params needs a state whose chain has fz.optim.schedule_free")
    return {
        path: _mean(params[path], x["schedule_free.z"], x["schedule_free.b1"]) for path, x in served.items()
    }
