"""The built-in optimizers: their hyperparameters, their state, and the fused kernels that they call."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

import fzero_kernels as kernels
from fzero.errors import FzeroError
from fzero.storage.device import widest_dtype
from fzero.transforms.hyperparams import Clock, Scalar, check_scalar
from fzero.transforms.precision import FLOATS
from fzero.transforms.protocol import FusedRule, Operands
from fzero.transforms.recipe import Transform
from fzero.transforms.tile import Tile

SLOTS = ("mu", "nu", "max_nu", "momentum")  # they stand in `opt_state` without their optimizer's name


@dataclass(frozen=True)
class Optimizer(FusedRule):
    """Its state starts as zeros. Among rules that have no kernel, its own runs on a copy of each tile."""

    lr: Scalar
    weight_decay: Scalar
    state_dtype: torch.dtype | None
    maximize: bool

    @property
    def slots(self) -> tuple[str, ...]:
        raise NotImplementedError

    def init(self, tile: Tile) -> dict[str, Tensor]:
        return {slot: torch.zeros_like(tile.params) for slot in self.slots}

    def stored_as(self, slot: str, dtype: torch.dtype) -> torch.dtype:
        """How state is kept that is `dtype` in `update`. Codes that need no sign have twice the range."""
        if self.state_dtype is None or dtype.is_complex:
            return dtype
        return (
            torch.uint8 if self.state_dtype == torch.int8 and slot in ("nu", "max_nu") else self.state_dtype
        )

    @property
    def decays_gradient(self) -> bool:
        """Whether the decay is added to the gradient, rather than taken from the weights."""
        return False

    def update(self, updates: Tensor, state: Any, tile: Tile) -> tuple[Tensor, Any]:
        # The kernel moves zeros, as a small update would be rounded away on the weights themselves.
        keywords, moved = self.keywords(tile.clock, tile.count, 1.0), torch.zeros_like(tile.params)
        decay, lists = tile.params * keywords["weight_decay"], _copied(state)
        grad = updates + decay * keywords["grad_scale"] if self.decays_gradient else updates
        self.apply({"master": [moved], "grad": [grad]}, lists, None, **keywords)
        return moved if self.decays_gradient else moved - decay * keywords["lr"], _unlisted(lists)

    def keywords(self, clock: Clock, count: Tensor, grad_scale: Tensor | float) -> dict[str, Any]:
        return {
            "step": count + 1,
            "lr": clock.value(self.lr),
            "weight_decay": clock.value(self.weight_decay),
            "grad_scale": -grad_scale if self.maximize else grad_scale,
        }


def _copied(state: Mapping[str, Tensor]) -> Operands:
    return {slot: [tensor.clone()] for slot, tensor in state.items()}


def _unlisted(lists: Operands) -> dict[str, Tensor]:
    return {slot: tensors[0] for slot, tensors in lists.items()}


@dataclass(frozen=True)
class SGD(Optimizer):
    name = "sgd"
    momentum: Scalar
    dampening: Scalar
    nesterov: bool

    @property
    def slots(self) -> tuple[str, ...]:
        return ("momentum",) if self.momentum else ()

    @property
    def decays_gradient(self) -> bool:
        return True

    def keywords(self, clock: Clock, count: Tensor, grad_scale: Tensor | float) -> dict[str, Any]:
        own = {"momentum": clock.value(self.momentum), "dampening": clock.value(self.dampening)}
        return super().keywords(clock, count, grad_scale) | own | {"nesterov": self.nesterov}

    def apply(self, on: Operands, state: Operands, squares: Tensor | None, **keywords: Any) -> None:
        kernels.sgd_(on["master"], on["grad"], state.get("momentum"), copies=on.get("weights"), **keywords)


@dataclass(frozen=True)
class Lion(Optimizer):
    name = "lion"
    betas: tuple[Scalar, Scalar]

    @property
    def slots(self) -> tuple[str, ...]:
        return ("mu",)

    def keywords(self, clock: Clock, count: Tensor, grad_scale: Tensor | float) -> dict[str, Any]:
        return super().keywords(clock, count, grad_scale) | {"betas": tuple(map(clock.value, self.betas))}

    def apply(self, on: Operands, state: Operands, squares: Tensor | None, **keywords: Any) -> None:
        kernels.lion_(on["master"], on["grad"], state["mu"], copies=on.get("weights"), **keywords)


@dataclass(frozen=True)
class Moments(Optimizer):
    betas: tuple[Scalar, Scalar]
    eps: Scalar
    bias_correction: bool | Literal["lr"]

    @property
    def slots(self) -> tuple[str, ...]:
        return ("mu", "nu")

    def keywords(self, clock: Clock, count: Tensor, grad_scale: Tensor | float) -> dict[str, Any]:
        betas, found = tuple(map(clock.value, self.betas)), super().keywords(clock, count, grad_scale)
        if self.bias_correction == "lr":
            step = found["step"].to(widest_dtype(count.device))
            found["lr"] = found["lr"] * (1 - betas[1] ** step).sqrt() / (1 - betas[0] ** step)
        own = {"betas": betas, "eps": clock.value(self.eps), "bias_correction": self.bias_correction is True}
        return found | own


@dataclass(frozen=True)
class Adam(Moments):
    name = "adam"
    amsgrad: bool
    decay: Literal["gradient", "before", "after"]

    @property
    def slots(self) -> tuple[str, ...]:
        return (*super().slots, "max_nu") if self.amsgrad else super().slots

    @property
    def decays_gradient(self) -> bool:
        return self.decay == "gradient"

    def keywords(self, clock: Clock, count: Tensor, grad_scale: Tensor | float) -> dict[str, Any]:
        found = super().keywords(clock, count, grad_scale) | {"decoupled": self.decay != "gradient"}
        if self.decay == "after":
            # (p - lr u)(1 - r) is the usual update with lr (1 - r) and the decay divided by (1 - r).
            keep = 1 - clock.value(self.lr) * found["weight_decay"]
            found |= {"lr": found["lr"] * keep, "weight_decay": _ratio(1 - keep, found["lr"] * keep)}
        return found

    def apply(self, on: Operands, state: Operands, squares: Tensor | None, **keywords: Any) -> None:
        extra: dict[str, Any] = {"max_nus": state.get("max_nu"), "copies": on.get("weights")}
        kernels.adam_(on["master"], on["grad"], state["mu"], state["nu"], **extra, **keywords)


def _ratio(top: Any, bottom: Any) -> Any:
    if isinstance(bottom, Tensor):
        return torch.where(bottom == 0, 0.0, top / bottom)
    return top / bottom if bottom else 0.0


@dataclass(frozen=True)
class Lamb(Moments):
    name = "lamb"
    layerwise = True
    trust_bounds: tuple[Scalar, Scalar]
    eps_inside_sqrt: bool

    def measure(self, updates: Tensor, state: Any, tile: Tile) -> Sequence[Tensor]:
        on = {"master": [tile.params], "grad": [updates]}
        return [self.moments(on, _copied(state), **self.keywords(tile.clock, tile.count, 1.0))]

    def update(self, updates: Tensor, state: Any, tile: Tile) -> tuple[Tensor, Any]:
        on, lists = {"master": [tile.params.clone()], "grad": [updates]}, _copied(state)
        keywords = self.keywords(tile.clock, tile.count, 1.0)
        self.moments(on, lists, **keywords)
        self.apply(on, lists, tile.totals[0], **keywords)
        return on["master"][0].sub_(tile.params), _unlisted(lists)

    def keywords(self, clock: Clock, count: Tensor, grad_scale: Tensor | float) -> dict[str, Any]:
        own = {"eps_inside_sqrt": self.eps_inside_sqrt, "bounds": tuple(map(clock.value, self.trust_bounds))}
        return super().keywords(clock, count, grad_scale) | own

    def moments(self, on: Operands, state: Operands, **keywords: Any) -> Tensor:
        del keywords["lr"], keywords["bounds"]
        return kernels.lamb_moments_(on["master"], on["grad"], state["mu"], state["nu"], **keywords)

    def apply(self, on: Operands, state: Operands, squares: Tensor | None, **keywords: Any) -> None:
        assert squares is not None
        del keywords["grad_scale"]
        ratios = kernels.trust_ratios(squares, keywords.pop("bounds"))
        kernels.lamb_apply_(
            on["master"], state["mu"], state["nu"], ratios, copies=on.get("weights"), **keywords
        )


def _pair(owner: str, name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise FzeroError(f"{owner}: {name} must be a pair, not {value!r}")
    return value[0], value[1]


def check_state_dtype(owner: str, name: str, dtype: Any) -> torch.dtype | None:
    if dtype is not None and dtype not in (*FLOATS, torch.int8):
        raise FzeroError(
            f"{owner}: {name} must be torch.float16, torch.bfloat16, torch.float32 or torch.int8, "
            f"not {dtype!r}"
        )
    return dtype


def _common(owner: str, lr: Any, weight_decay: Any, state_dtype: Any, maximize: Any) -> tuple[Any, ...]:
    return (
        check_scalar(owner, "lr", lr),
        check_scalar(owner, "weight_decay", weight_decay),
        check_state_dtype(owner, "state_dtype", state_dtype),
        bool(maximize),
    )


def _moments(owner: str, betas: Any, eps: Any, bias_correction: Any) -> tuple[Any, ...]:
    if not isinstance(bias_correction, bool) and bias_correction != "lr":
        raise FzeroError(f"{owner}: bias_correction must be True, False or 'lr', not {bias_correction!r}")
    pair = enumerate(_pair(owner, "betas", betas))
    checked = tuple(check_scalar(owner, f"betas[{i}]", beta, high=1.0) for i, beta in pair)
    return checked, check_scalar(owner, "eps", eps), bias_correction


def sgd(
    lr: Scalar = 1e-3,
    momentum: Scalar = 0.0,
    dampening: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Stochastic gradient descent, as `torch.optim.SGD`.

    >>> tx = fz.sgd(0.5)
    >>> state, _ = fz.apply_gradients(tx, fz.init(tx, {"w": torch.zeros(1)}), {"w": torch.ones(1)})
    >>> float(state.params["w"])
    -0.5
    """
    if nesterov and (not momentum or dampening):
        raise FzeroError(
            f"sgd: nesterov needs a momentum and no dampening, not {momentum!r} and {dampening!r}"
        )
    own: tuple[Any, ...] = (
        check_scalar("sgd", "momentum", momentum),
        check_scalar("sgd", "dampening", dampening),
        bool(nesterov),
    )
    return SGD(*_common("sgd", lr, weight_decay, state_dtype, maximize), *own)


def adam(
    lr: Scalar = 1e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    bias_correction: bool | Literal["lr"] = True,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Adam, as `torch.optim.Adam`: the decay is added to the gradient. The other keywords are as in `adamw`.

    >>> list(fz.init(fz.adam(1e-3), {"w": torch.zeros(1)}).opt_state["w"])
    ['mu', 'nu']
    """
    common = _common("adam", lr, weight_decay, state_dtype, maximize)
    own = (*_moments("adam", betas, eps, bias_correction), bool(amsgrad), "gradient")
    return Adam(*common, *own)


def adamw(
    lr: Scalar = 1e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    bias_correction: bool | Literal["lr"] = True,
    decay_after: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Adam with decoupled decay, as `torch.optim.AdamW`.

    `bias_correction="lr"` corrects the learning rate instead of the moments, which moves `eps`.
    `decay_after` decays the updated weight instead of the old one. `state_dtype` is the moments' dtype:
    `torch.int8` keeps them in 8-bit blocks. With fewer than 32 bits they are rounded stochastically.

    >>> tx = fz.adamw(lambda count: 1e-3 / (1 + count), betas=(0.9, 0.95), weight_decay=0.1)
    """
    common = _common("adamw", lr, weight_decay, state_dtype, maximize)
    own = (
        *_moments("adamw", betas, eps, bias_correction),
        bool(amsgrad),
        "after" if decay_after else "before",
    )
    return Adam(*common, *own)


def lamb(
    lr: Scalar = 1e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-6,
    weight_decay: Scalar = 0.0,
    *,
    maximize: bool = False,
    bias_correction: bool | Literal["lr"] = True,
    trust_bounds: tuple[Scalar, Scalar] = (0.0, math.inf),
    eps_inside_sqrt: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """LAMB, as `optax.lamb`. The trust ratio is that of each whole tensor, at every world size.

    It never clips. DeepSpeed's variant is `eps=1e-8, bias_correction="lr", trust_bounds=(0.01, 10)`.

    >>> tx = fz.lamb(0.1)
    >>> state, _ = fz.apply_gradients(tx, fz.init(tx, {"w": torch.tensor([20.0])}), {"w": torch.ones(1)})
    >>> round(float(state.params["w"]), 4)
    18.0
    """
    low, high = _pair("lamb", "trust_bounds", trust_bounds)
    low = check_scalar("lamb", "trust_bounds[0]", low)
    if high != math.inf:
        high = check_scalar("lamb", "trust_bounds[1]", high, low=low if isinstance(low, float) else 0.0)
    own = (*_moments("lamb", betas, eps, bias_correction), (low, high), bool(eps_inside_sqrt))
    return Lamb(*_common("lamb", lr, weight_decay, state_dtype, maximize), *own)
