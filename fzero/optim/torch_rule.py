"""A `torch.optim` class as a rule."""

import inspect
import math
import numbers
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fzero.errors import FzeroError, check_number
from fzero.layout.nodes import map_tree
from fzero.optim.torch_step import Options, TorchStep
from fzero.optim.torch_trial import keeps_first_rate, try_class
from fzero.transforms.hyperparams import Clock, Hyperparam, Scalar, check_scalar
from fzero.transforms.protocol import Rule, Scope
from fzero.transforms.recipe import Transform
from fzero.transforms.tile import Tile

# torch's own classes that treat each element by itself. A subclass may not.
_ELEMENTWISE = (
    "ASGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
)


@dataclass(frozen=True)
class TorchRule(Rule):
    step: TorchStep
    varying: Options  # set in the param group before each step, as a torch scheduler does
    lr: Scalar | None
    scope: Scope
    name: str

    def init(self, tile: Tile) -> Any:
        """Only a first step shows what the state will be. The real first step makes it anew."""
        weight = torch.linspace(0.5, 1.5, tile.params.numel(), device=tile.params.device)
        weight = weight.to(tile.params.dtype).view(tile.params.shape)
        try:
            state = self.step(weight, weight.flip(list(range(weight.ndim))).clone(), None, {})
        except Exception as error:
            error.add_note(
                f"fzero: this was {self.step.cls.__name__} on {tile.path!r}, of shape {tile.shape}"
            )
            raise
        return map_tree(lambda x: torch.zeros_like(x) if isinstance(x, Tensor) else type(x)(), state)

    def update(self, updates: Tensor, state: Any, tile: Tile) -> tuple[Tensor, Any]:
        if updates.is_meta:  # a dry run, in which no count can be read
            return updates, state
        weight = tile.params.clone()
        group = {name: _numbers(value, tile.clock) for name, value in self.varying}
        state = self.step(weight, updates, state if state["python"]["started"] else None, group)
        return weight.sub_(tile.params), state


def _numbers(value: Any, clock: Clock) -> Any:
    if isinstance(value, tuple):
        return tuple(_numbers(each, clock) for each in value)
    return float(clock.value(value)) if callable(value) or isinstance(value, Hyperparam) else value


def from_torch(
    cls: type[torch.optim.Optimizer],
    *,
    elementwise: bool | None = None,
    initial_lr: float | None = None,
    **kwargs: Any,
) -> Transform:
    """A rule that runs a `torch.optim` class, or another library's, with its state divided among the ranks.

    `kwargs` go to the constructor. A number among them may be a schedule or a `Hyperparam`. The class must
    treat each tensor by itself: a short trial checks that, and refuses one that does not. With a schedule as
    `lr`, the constructor gets `initial_lr`, which only a few classes need.

    Each leaf travels whole to the rank that keeps its state. If the class treats each element by itself, say
    `elementwise=True`, and nothing travels. For torch's own classes that is known.

    >>> tx = fz.from_torch(torch.optim.NAdam, lr=fz.schedules.cosine(1e-3, 100))
    >>> "nadam.exp_avg" in fz.init(tx, {"w": torch.ones(3)}).opt_state["w"]
    True
    """
    if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
        shown = (
            f"an instance of {type(cls).__name__}" if isinstance(cls, torch.optim.Optimizer) else repr(cls)
        )
        raise FzeroError(f"from_torch takes a class such as torch.optim.NAdam, and its keywords, not {shown}")
    if "params" in kwargs:
        raise FzeroError("from_torch takes no params; for parameter groups, use fz.partition")
    if elementwise is None:
        elementwise = any(cls is getattr(torch.optim, name) for name in _ELEMENTWISE)
    defaults = {name: each.default for name, each in inspect.signature(cls).parameters.items()}
    options = {
        name: float(x) if isinstance(x, Tensor) and x.numel() == 1 else x for name, x in kwargs.items()
    }
    varying = {name: _checked(name, x) for name, x in options.items() if _varies(name, x, defaults.get(name))}
    lr = varying.get("lr", options.get("lr", defaults.get("lr")))
    start = Clock(torch.zeros((), dtype=torch.int64, device="cpu"), {})
    options |= {name: _numbers(value, start) for name, value in varying.items()}
    if callable(lr):  # a warm-up starts at 0, which some constructors refuse
        options["lr"] = 1e-3 if initial_lr is None else check_number("from_torch", "initial_lr", initial_lr)
    elif initial_lr is not None:
        raise FzeroError("from_torch: initial_lr goes with a schedule as lr; leave it out")
    step = try_class(cls, options, varying, elementwise)
    if callable(lr) and initial_lr is None and keeps_first_rate(step):
        raise FzeroError(
            f"from_torch: {cls.__name__} keeps the lr that it is made with; pass that as initial_lr=, which "
            "is usually the schedule's peak"
        )
    reported = lr if "lr" in varying or isinstance(lr, int | float) else None
    return TorchRule(
        step, tuple(varying.items()), reported, "element" if elementwise else "leaf", cls.__name__.lower()
    )


def _varies(name: str, value: Any, default: Any) -> bool:
    """A function is a schedule only where the class expects a number."""
    parts = value if isinstance(value, tuple | list) else [value]
    numeric = name == "lr" or isinstance(default, numbers.Real | tuple)
    is_function = numeric and any(callable(x) and not isinstance(x, type) for x in parts)
    return is_function or any(isinstance(x, Hyperparam) for x in parts)


def _checked(name: str, value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(_checked(name, each) for each in value)
    return check_scalar("from_torch", name, value, low=0.0 if name == "lr" else -math.inf)
