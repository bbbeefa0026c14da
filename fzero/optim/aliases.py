"""Whole optimizers. Those that fzero has a kernel for are fused, and the others are chains."""

from dataclasses import replace
from typing import Any

import torch

from fzero.optim import moments, norms
from fzero.optim.maths import optional_dtype
from fzero.optim.stateless import add_decayed_weights, scale, scale_by_learning_rate
from fzero.optim.wrappers import either, masked
from fzero.transforms.hyperparams import Scalar, check_scalar
from fzero.transforms.optimizers import SGD, Adam, Lion, Optimizer, check_state_dtype
from fzero.transforms.recipe import Transform, chain


def _decaying_only(mask: Any, optimizer: Optimizer) -> Transform:
    return optimizer if mask is None else either(mask, optimizer, replace(optimizer, weight_decay=0.0))


def _rate_and_decay(owner: str, learning_rate: Scalar, weight_decay: Scalar) -> tuple[Scalar, Scalar]:
    return check_scalar(owner, "learning_rate", learning_rate), check_scalar(
        owner, "weight_decay", weight_decay
    )


def sgd(
    learning_rate: Scalar,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    accumulator_dtype: torch.dtype | None = None,
) -> Transform:
    """`fz.sgd` with optax's arguments.

    >>> tx = fz.optim.sgd(0.1, momentum=0.9)
    """
    dtype = optional_dtype("sgd", "accumulator_dtype", accumulator_dtype)
    decay = check_scalar("sgd", "momentum", momentum or 0.0)
    return SGD(*_rate_and_decay("sgd", learning_rate, 0.0), dtype, False, decay, 0.0, bool(nesterov))


def adam(
    learning_rate: Scalar,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    *,
    nesterov: bool = False,
) -> Transform:
    """`adamw` without decay.

    >>> tx = fz.optim.adam(1e-3, b2=0.95)
    """
    return adamw(learning_rate, b1, b2, eps, eps_root, mu_dtype, 0.0, nesterov=nesterov)


def adamw(
    learning_rate: Scalar,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    weight_decay: Scalar = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
) -> Transform:
    """`fz.adamw` with optax's arguments. With `eps_root`, `mu_dtype` or `nesterov` it is not fused.

    >>> tx = fz.optim.adamw(1e-3, weight_decay=0.1, mask=lambda path, shape: len(shape) > 1)
    """
    rate, decay = _rate_and_decay("adamw", learning_rate, weight_decay)
    if eps_root or mu_dtype or nesterov:
        direction = moments.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
        return chain(direction, add_decayed_weights(decay, mask), scale_by_learning_rate(rate))
    betas, eps = moments.check_betas("adamw", b1, b2), check_scalar("adamw", "eps", eps)
    fused = Adam(rate, decay, None, False, betas, eps, bias_correction=True, amsgrad=False, decay="before")
    return _decaying_only(mask, fused)


def lion(
    learning_rate: Scalar,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    mu_dtype: torch.dtype | None = None,
    weight_decay: Scalar = 1e-3,
    mask: Any = None,
) -> Transform:
    """Lion, in one fused kernel. `mask` chooses the leaves that decay.

    >>> tx = fz.optim.lion(0.25, weight_decay=0.0)
    >>> state, _ = fz.apply_gradients(tx, fz.init(tx, {"w": torch.zeros(2)}), {"w": torch.tensor([9.0, -1])})
    >>> state.params["w"].tolist()
    [-0.25, 0.25]
    """
    dtype, betas = check_state_dtype("lion", "mu_dtype", mu_dtype), moments.check_betas("lion", b1, b2)
    return _decaying_only(
        mask, Lion(*_rate_and_decay("lion", learning_rate, weight_decay), dtype, False, betas)
    )


def adagrad(learning_rate: Scalar, initial_accumulator_value: float = 0.1, eps: Scalar = 1e-7) -> Transform:
    """Adagrad. Unlike torch's, it adds `eps` under the root.

    >>> tx = fz.optim.adagrad(0.1)
    """
    return chain(moments.scale_by_rss(initial_accumulator_value, eps), scale_by_learning_rate(learning_rate))


def rmsprop(
    learning_rate: Scalar,
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Transform:
    """Unlike torch's, it adds `eps` under the root by default, and applies momentum after the rate.

    >>> tx = fz.optim.rmsprop(1e-3, centered=True, momentum=0.9)
    """
    direction = moments.scale_by_stddev if centered else moments.scale_by_rms
    rules = [
        direction(decay, eps, initial_scale, eps_in_sqrt, bias_correction),
        scale_by_learning_rate(learning_rate),
    ]
    if momentum is not None:
        rules.append(moments.trace(momentum, nesterov))
    return chain(*rules)


def lars(
    learning_rate: Scalar,
    weight_decay: Scalar = 0.0,
    weight_decay_mask: Any = True,
    trust_coefficient: Scalar = 0.001,
    eps: Scalar = 0.0,
    trust_ratio_mask: Any = True,
    momentum: Scalar = 0.9,
    nesterov: bool = False,
) -> Transform:
    """LARS: SGD with momentum, in which each leaf's step is in proportion to its norm.

    >>> tx = fz.optim.lars(1.0, weight_decay=1e-4, trust_ratio_mask="*.weight")
    """
    return chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        masked(norms.scale_by_trust_ratio(trust_coefficient=trust_coefficient, eps=eps), trust_ratio_mask),
        scale_by_learning_rate(learning_rate),
        moments.trace(momentum, nesterov),
    )


def adafactor(
    learning_rate: Scalar | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: Scalar = 0.8,
    decay_offset: int = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Scalar | None = 1.0,
    momentum: Scalar | None = None,
    dtype_momentum: torch.dtype = torch.float32,
    weight_decay_rate: Scalar | None = None,
    eps: Scalar = 1e-30,
    factored: bool = True,
    weight_decay_mask: Any = None,
) -> Transform:
    """Adafactor, which keeps a row and a column for each large matrix in place of a second moment.

    >>> tx = fz.optim.adafactor(1e-2)
    """
    rules = [norms.scale_by_factored_rms(factored, decay_rate, decay_offset, min_dim_size_to_factor, eps)]
    if clipping_threshold is not None:
        rules.append(norms.clip_by_block_rms(clipping_threshold))
    rules.append(scale_by_learning_rate(learning_rate, flip_sign=False))
    if multiply_by_parameter_scale:
        rules.append(norms.scale_by_param_block_rms())
    if momentum is not None:
        dtype = optional_dtype("adafactor", "dtype_momentum", dtype_momentum)
        rules.append(moments.Smooth(check_scalar("adafactor", "momentum", momentum, high=1.0), dtype))
    if weight_decay_rate is not None:
        rules.append(add_decayed_weights(weight_decay_rate, weight_decay_mask))
    return chain(*rules, scale(-1.0))
