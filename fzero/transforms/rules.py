"""Rules that users write, in the style of optax, and two that are built on those hooks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from fzero.errors import FzeroError, check_count, check_number
from fzero.transforms.optimizers import Scalar, check_scalar, value_at
from fzero.transforms.recipe import Rule, Transform

Tensors = dict[str, Tensor]
Init = Callable[[Tensors], Any]
Update = Callable[[Tensors, Any, Tensors], tuple[Tensors, Any]]


@dataclass(frozen=True)
class UserRule(Rule):
    name = "rule"
    init: Init
    update: Update
    sees: Literal["tree", "leaf", "shard"]
    label: str
    watches: bool = False  # it reads the final updates, and passes them on as they are

    def __post_init__(self) -> None:
        if not (callable(self.init) and callable(self.update)):
            raise FzeroError("a rule takes two functions: init(params) and update(updates, state, params)")
        if not (isinstance(self.label, str) and self.label.isidentifier()):
            raise FzeroError(f"a rule's name must be an identifier such as 'lion', not {self.label!r}")


def rule(init: Init, update: Update, *, per_leaf: bool = False, name: str = "rule") -> Transform:
    """A rule that sees whole tensors, in dicts by path.

    `init(params)` returns the rule's state: a pytree of tensors and numbers, whose shapes never change.
    `update(updates, state, params)` returns new updates and a new state. What leaves the last rule of a chain
    is added to the weights. The state appears in `opt_state` under `name`.

    Every rank runs the rule on all leaves. If it treats each leaf by itself, say `per_leaf=True`: it is then
    called with one leaf at a time, and its work and state are divided among the ranks.

    >>> def normalise(updates, state, params):
    ...     return {path: g / g.norm() for path, g in updates.items()}, state
    >>> tx = fz.chain(fz.rule(lambda params: (), normalise, per_leaf=True), fz.sgd(1.0))
    >>> state, _ = fz.apply_gradients(tx, fz.init(tx, {"w": torch.zeros(2)}), {"w": torch.tensor([0.0, 5.0])})
    >>> state.params["w"].tolist()
    [0.0, -1.0]
    """
    return UserRule(init, update, "leaf" if per_leaf else "tree", name)


def elementwise(init: Init, update: Update, *, name: str = "rule") -> Transform:
    """Like `rule`, for maths that treats each element by itself. It needs no communication.

    It is called with one leaf at a time, and sees this rank's share of it: flat, and perhaps empty.
    Its state holds tensors of that shape, and scalars that do not depend on the elements.

    >>> def sign(updates, state, params):
    ...     return {path: -0.5 * g.sign() for path, g in updates.items()}, state
    >>> tx = fz.elementwise(lambda params: (), sign)
    >>> state, _ = fz.apply_gradients(tx, fz.init(tx, {"w": torch.zeros(1)}), {"w": torch.tensor([7.0])})
    >>> float(state.params["w"])
    -0.5
    """
    return UserRule(init, update, "shard", name)


# The two rules below are dataclasses rather than closures, so that equal arguments give equal chains.
@dataclass(frozen=True)
class _Average:
    decay: float

    def __call__(self, updates: Tensors, average: Tensors, params: Tensors) -> tuple[Tensors, Tensors]:
        return updates, {
            path: average[path].lerp(params[path] + u, 1 - self.decay) for path, u in updates.items()
        }


def ema(decay: float, *, name: str = "ema") -> Transform:
    """Keeps a moving average of the weights, as `opt_state[path][name]`. It goes last in a chain.

    >>> tx = fz.chain(fz.sgd(1.0), fz.ema(0.75))
    >>> state, _ = fz.apply_gradients(tx, fz.init(tx, {"w": torch.zeros(1)}), {"w": torch.ones(1)})
    >>> float(fz.full_params(state, slot="ema")["w"])
    -0.25
    """
    average = _Average(check_number("ema", "decay", decay, high=1.0))
    return replace(elementwise(dict, average, name=name), watches=True)  # type: ignore[type-var]


def _muon_init(params: Tensors) -> dict[str, Any]:
    for path, weight in params.items():
        if weight.ndim != 2:
            raise FzeroError(
                f"muon takes matrices, but {path!r} has shape {tuple(weight.shape)}; "
                "give it another optimizer with fz.partition"
            )
    return {"count": 0, "momentum": {path: torch.zeros_like(weight) for path, weight in params.items()}}


@dataclass(frozen=True)
class _Muon:
    lr: Scalar
    weight_decay: float
    momentum: float
    nesterov: bool
    ns_coefficients: tuple[float, ...]
    eps: float
    ns_steps: int
    adjust_lr_fn: str

    def __call__(self, grads: Tensors, state: dict[str, Any], params: Tensors) -> tuple[Tensors, Any]:
        lr = value_at(self.lr, state["count"])
        updates, averages = {}, {}
        for path, grad in grads.items():
            averages[path] = average = state["momentum"][path].lerp(grad, 1 - self.momentum)
            direction = self._orthogonalise(grad.lerp(average, self.momentum) if self.nesterov else average)
            rows, columns = grad.shape
            original = self.adjust_lr_fn == "original"
            gain = math.sqrt(max(1, rows / columns)) if original else 0.2 * math.sqrt(max(rows, columns))
            updates[path] = -lr * (gain * direction.to(grad.dtype) + self.weight_decay * params[path])
        return updates, {"count": state["count"] + 1, "momentum": averages}

    def _orthogonalise(self, matrix: Tensor) -> Tensor:
        """Newton-Schulz iterations in bf16, on the side that gives the smaller Gram matrix."""
        linear, cubic, quintic = self.ns_coefficients
        tall = matrix.shape[0] > matrix.shape[1]
        x = matrix.bfloat16().T if tall else matrix.bfloat16()
        x = x / x.norm().clamp(min=self.eps)
        for _ in range(self.ns_steps):
            gram = x @ x.T
            x = x.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
        return x.T if tall else x


def muon(
    lr: Scalar = 1e-3,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
    eps: float = 1e-7,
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
    update = _Muon(
        check_scalar("muon", "lr", lr),
        check_number("muon", "weight_decay", weight_decay),
        check_number("muon", "momentum", momentum, high=1.0),
        bool(nesterov),
        tuple(check_number("muon", "ns_coefficients", c, low=-math.inf) for c in ns_coefficients),
        check_number("muon", "eps", eps),
        check_count("muon", "ns_steps", ns_steps),
        adjust_lr_fn or "original",
    )
    return rule(_muon_init, update, per_leaf=True, name="muon")
