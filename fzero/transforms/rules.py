"""Clipping, the moving average of the weights, and Muon."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

import fzero_kernels as kernels
from fzero.errors import FzeroError, check_count, check_number
from fzero.transforms.functions import check_name
from fzero.transforms.hyperparams import Clock, Scalar, check_scalar
from fzero.transforms.protocol import FusedRule, NormRule, Operands, Rule
from fzero.transforms.recipe import Transform
from fzero.transforms.tile import Tile


@dataclass(frozen=True)
class Clip(NormRule):
    name = "clip"
    max_norm: Scalar
    eps: Scalar

    def gain(self, norm: Tensor, clock: Clock) -> Tensor:
        return (clock.value(self.max_norm) / (norm + clock.value(self.eps))).clamp(max=1.0)

    def measure(self, updates: Tensor, state: Any, tile: Tile) -> Sequence[Tensor]:
        return kernels.sum_squares([updates]).unbind()

    def update(self, updates: Tensor, state: Any, tile: Tile) -> tuple[Tensor, Any]:
        return updates * self.gain(tile.totals[0].sqrt(), tile.clock), state


def clip(max_norm: Scalar, *, eps: Scalar = 1e-6) -> Transform:
    """Multiplies by min(1, max_norm / (norm + eps)), for the L2 norm over all leaves and ranks.

    >>> tx = fz.chain(fz.clip(1.0), fz.sgd(1.0))
    >>> state = fz.init(tx, {"w": torch.zeros(1)})
    >>> state, metrics = fz.apply_gradients(tx, state, {"w": torch.tensor([50.0])})
    >>> float(metrics.grad_norm), round(float(state.params["w"]), 4)
    (50.0, -1.0)
    """
    return Clip(check_scalar("clip", "max_norm", max_norm, open_low=True), check_scalar("clip", "eps", eps))


@dataclass(frozen=True)
class Ema(FusedRule):
    watches = True
    decay: Scalar
    name: str

    def init(self, tile: Tile) -> Tensor:
        return tile.params

    def update(self, updates: Tensor, state: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        return updates, state + (tile.params + updates - state) * (1 - tile.value(self.decay))

    def keywords(self, clock: Clock, count: Tensor, grad_scale: Tensor | float) -> dict[str, Any]:
        return {"decay": clock.value(self.decay)}

    def apply(self, on: Operands, state: Sequence[Tensor], squares: Tensor | None, **keywords: Any) -> None:
        kernels.average_(state, on["master"], **keywords)


def ema(decay: Scalar, *, name: str = "ema") -> Transform:
    """Keeps a moving average of the weights, as `opt_state[path][name]`. It goes last in a chain.

    >>> tx = fz.chain(fz.sgd(1.0), fz.ema(0.75))
    >>> state, _ = fz.apply_gradients(tx, fz.init(tx, {"w": torch.zeros(1)}), {"w": torch.ones(1)})
    >>> float(fz.full_params(state, slot="ema")["w"])
    -0.25
    """
    return Ema(check_scalar("ema", "decay", decay, high=1.0), check_name(name))


@dataclass(frozen=True)
class Muon(Rule):
    name, scope, pure = "muon", "leaf", True
    learning_rate: Scalar  # not `lr`: `metrics.lr` is that of the optimizer beside it
    weight_decay: Scalar
    momentum: Scalar
    nesterov: bool
    ns_coefficients: tuple[float, ...]
    eps: Scalar
    ns_steps: int
    adjust_lr_fn: str

    def init(self, tile: Tile) -> dict[str, Any]:
        if len(tile.shape) != 2 or tile.params.is_complex():
            raise FzeroError(
                f"muon takes matrices, but {tile.path!r} has shape {tile.shape} in {tile.params.dtype}; "
                "give it another optimizer with fz.partition"
            )
        return {"count": 0, "momentum": torch.zeros_like(tile.params)}

    def update(self, updates: Tensor, state: Any, tile: Tile) -> tuple[Tensor, Any]:
        lr, decay, momentum = map(tile.value, (self.learning_rate, self.weight_decay, self.momentum))
        average = state["momentum"].lerp(updates, 1 - momentum)
        blend = updates.lerp(average, momentum) if self.nesterov else average
        direction = self._orthogonalise(blend, tile.value(self.eps)).to(updates.dtype)
        rows, columns = tile.shape
        original = self.adjust_lr_fn == "original"
        gain = math.sqrt(max(1, rows / columns)) if original else 0.2 * math.sqrt(max(rows, columns))
        return -lr * (gain * direction + decay * tile.params), {
            "count": state["count"] + 1,
            "momentum": average,
        }

    def _orthogonalise(self, matrix: Tensor, eps: Tensor | float) -> Tensor:
        """Newton-Schulz iterations in bf16, on the side that gives the smaller Gram matrix."""
        linear, cubic, quintic = self.ns_coefficients
        tall = matrix.shape[0] > matrix.shape[1]
        x = matrix.bfloat16().T if tall else matrix.bfloat16()
        x = x / x.norm().clamp(min=eps)
        for _ in range(self.ns_steps):
            gram = x @ x.T
            x = x.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
        return x.T if tall else x


def muon(
    lr: Scalar = 1e-3,
    weight_decay: Scalar = 0.1,
    momentum: Scalar = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
    eps: Scalar = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
) -> Transform:
    """Muon, as `torch.optim.Muon`, for matrices. One rank orthogonalises each, and keeps its momentum.

    >>> tx = fz.partition({"blocks.*.weight": fz.muon(0.02), "*": fz.adamw(3e-4)})
    """
    if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
        raise FzeroError(f"muon: adjust_lr_fn must be 'original' or 'match_rms_adamw', not {adjust_lr_fn!r}")
    if not isinstance(ns_coefficients, tuple | list) or len(ns_coefficients) != 3:
        raise FzeroError(f"muon: ns_coefficients must be three numbers, not {ns_coefficients!r}")
    return Muon(
        check_scalar("muon", "lr", lr),
        check_scalar("muon", "weight_decay", weight_decay),
        check_scalar("muon", "momentum", momentum, high=1.0),
        bool(nesterov),
        tuple(check_number("muon", "ns_coefficients", c, low=-math.inf) for c in ns_coefficients),
        check_scalar("muon", "eps", eps),
        check_count("muon", "ns_steps", ns_steps),
        adjust_lr_fn or "original",
    )
