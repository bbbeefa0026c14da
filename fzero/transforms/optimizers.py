"""The built-in optimizers: their hyperparameters, their state, and the fused kernels that they call."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

import fzero_kernels as kernels
from fzero.errors import FzeroError, check_number
from fzero.storage.device import upload, widest_dtype
from fzero.transforms.precision import check_dtype
from fzero.transforms.recipe import Rule, Transform

Scalar = float | Callable[[Tensor], Tensor]
# Lists of equal length under the names "master", "grad", each slot, and "weights" where those are a copy.
Operands = Mapping[str, Sequence[Tensor]]


def value_at(scalar: Scalar, count: Tensor) -> Any:
    """A number as it is, or a schedule's value after `count` updates."""
    if not callable(scalar):
        return scalar
    value = scalar(count.clone())
    if isinstance(value, int | float):
        return float(value)
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise FzeroError(f"the schedule {scalar!r} must return one number, not {value!r}")
    return upload(value.detach().reshape(()), count.device, widest_dtype(count.device))


@dataclass(frozen=True)
class Optimizer(Rule):
    """`measure`, if `layerwise`, is a first pass whose sums are joined over ranks; `apply` writes."""

    layerwise: ClassVar[bool] = False
    lr: Scalar
    weight_decay: float
    state_dtype: torch.dtype | None
    maximize: bool

    @property
    def slots(self) -> tuple[str, ...]:
        raise NotImplementedError

    def hyper(self, count: Tensor) -> dict[str, Any]:
        """The kernels' keywords for the update that follows `count` others."""
        return {"step": count + 1, "lr": value_at(self.lr, count), "weight_decay": self.weight_decay}

    def measure(self, on: Operands, **hyper: Any) -> Tensor:
        raise NotImplementedError

    def apply(self, on: Operands, squares: Tensor | None, **hyper: Any) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class SGD(Optimizer):
    name = "sgd"
    momentum: Scalar
    dampening: float
    nesterov: bool

    @property
    def slots(self) -> tuple[str, ...]:
        return ("momentum",) if self.momentum else ()

    def hyper(self, count: Tensor) -> dict[str, Any]:
        momentum = value_at(self.momentum, count)
        return super().hyper(count) | {
            "momentum": momentum,
            "dampening": self.dampening,
            "nesterov": self.nesterov,
        }

    def apply(self, on: Operands, squares: Tensor | None, **hyper: Any) -> None:
        kernels.sgd_(on["master"], on["grad"], on.get("momentum"), copies=on.get("weights"), **hyper)


@dataclass(frozen=True)
class Moments(Optimizer):
    betas: tuple[Scalar, Scalar]
    eps: float
    bias_correction: bool | Literal["lr"]

    @property
    def slots(self) -> tuple[str, ...]:
        return ("mu", "nu")

    def hyper(self, count: Tensor) -> dict[str, Any]:
        betas = tuple(value_at(beta, count) for beta in self.betas)
        hyper: dict[str, Any] = super().hyper(count) | {"betas": betas, "eps": self.eps}
        if self.bias_correction == "lr":
            step = hyper["step"].to(widest_dtype(count.device))
            hyper["lr"] = hyper["lr"] * (1 - betas[1] ** step).sqrt() / (1 - betas[0] ** step)
        return hyper | {"bias_correction": self.bias_correction is True}


@dataclass(frozen=True)
class Adam(Moments):
    name = "adam"
    amsgrad: bool
    decay: Literal["gradient", "before", "after"]

    @property
    def slots(self) -> tuple[str, ...]:
        return (*super().slots, "max_nu") if self.amsgrad else super().slots

    def hyper(self, count: Tensor) -> dict[str, Any]:
        hyper = super().hyper(count) | {"decoupled": self.decay != "gradient"}
        if self.decay == "after":
            # (p - lr u)(1 - r) is the usual update with lr (1 - r) and the decay divided by (1 - r).
            keep = 1 - value_at(self.lr, count) * self.weight_decay
            hyper |= {"lr": hyper["lr"] * keep, "weight_decay": _ratio(1 - keep, hyper["lr"] * keep)}
        return hyper

    def apply(self, on: Operands, squares: Tensor | None, **hyper: Any) -> None:
        extra: dict[str, Any] = {"max_nus": on.get("max_nu"), "copies": on.get("weights")}
        kernels.adam_(on["master"], on["grad"], on["mu"], on["nu"], **extra, **hyper)


def _ratio(top: Any, bottom: Any) -> Any:
    if isinstance(bottom, Tensor):
        return torch.where(bottom == 0, 0.0, top / bottom)
    return top / bottom if bottom else 0.0


@dataclass(frozen=True)
class Lamb(Moments):
    name = "lamb"
    layerwise = True
    trust_bounds: tuple[float, float]
    eps_inside_sqrt: bool

    def hyper(self, count: Tensor) -> dict[str, Any]:
        return super().hyper(count) | {"eps_inside_sqrt": self.eps_inside_sqrt}

    def measure(self, on: Operands, **hyper: Any) -> Tensor:
        del hyper["lr"]
        return kernels.lamb_moments_(on["master"], on["grad"], on["mu"], on["nu"], **hyper)

    def apply(self, on: Operands, squares: Tensor | None, **hyper: Any) -> None:
        assert squares is not None
        del hyper["grad_scale"]
        ratios = kernels.trust_ratios(squares, self.trust_bounds)
        kernels.lamb_apply_(on["master"], on["mu"], on["nu"], ratios, copies=on.get("weights"), **hyper)


def check_scalar(owner: str, name: str, value: Any, high: float = math.inf) -> Scalar:
    return value if callable(value) else check_number(owner, name, value, high=high)


def _pair(owner: str, name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise FzeroError(f"{owner}: {name} must be a pair, not {value!r}")
    return value[0], value[1]


def _common(owner: str, lr: Any, weight_decay: Any, state_dtype: Any, maximize: Any) -> tuple[Any, ...]:
    dtype = None if state_dtype is None else check_dtype(owner, "state_dtype", state_dtype)
    return (
        check_scalar(owner, "lr", lr),
        check_number(owner, "weight_decay", weight_decay),
        dtype,
        bool(maximize),
    )


def _moments(owner: str, betas: Any, eps: Any, bias_correction: Any) -> tuple[Any, ...]:
    if not isinstance(bias_correction, bool) and bias_correction != "lr":
        raise FzeroError(f"{owner}: bias_correction must be True, False or 'lr', not {bias_correction!r}")
    pair = enumerate(_pair(owner, "betas", betas))
    checked = tuple(check_scalar(owner, f"betas[{i}]", beta, high=1.0) for i, beta in pair)
    return checked, check_number(owner, "eps", eps), bias_correction


def sgd(
    lr: Scalar = 1e-3,
    momentum: Scalar = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Stochastic gradient descent, as `torch.optim.SGD`. `lr` and `momentum` may be schedules.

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
        check_number("sgd", "dampening", dampening),
        bool(nesterov),
    )
    return SGD(*_common("sgd", lr, weight_decay, state_dtype, maximize), *own)


def adam(
    lr: Scalar = 1e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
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
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    bias_correction: bool | Literal["lr"] = True,
    decay_after: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Adam with decoupled decay, as `torch.optim.AdamW`. `lr` and each beta may be a schedule.

    `bias_correction="lr"` corrects the learning rate instead of the moments, which moves `eps`.
    `decay_after` decays the updated weight instead of the old one. `state_dtype` is the moments' dtype.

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
    eps: float = 1e-6,
    weight_decay: float = 0.0,
    *,
    maximize: bool = False,
    bias_correction: bool | Literal["lr"] = True,
    trust_bounds: tuple[float, float] = (0.0, math.inf),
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
    low = check_number("lamb", "trust_bounds[0]", low)
    high = high if high == math.inf else check_number("lamb", "trust_bounds[1]", high, low=low)
    own = (*_moments("lamb", betas, eps, bias_correction), (low, high), bool(eps_inside_sqrt))
    return Lamb(*_common("lamb", lr, weight_decay, state_dtype, maximize), *own)
