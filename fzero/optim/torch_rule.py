"""A `torch.optim` class as a rule. Each call makes an optimizer for one tensor, around the saved state."""

import inspect
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fzero._torch import shares_memory
from fzero.errors import FzeroError
from fzero.layout.nodes import map_tree
from fzero.optim import torch_trial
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
Options = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class TorchRule(Rule):
    """Its state has the optimizer's own tensors under their names, and what else it keeps under "python"."""

    cls: type[torch.optim.Optimizer]
    options: Options  # for the constructor
    varying: Options  # set in the param group before each step, as a torch scheduler does
    lr: Scalar | None
    counters: tuple[torch_trial.Counter, ...]
    scope: Scope
    name: str

    def init(self, tile: Tile) -> Any:
        """Only a first step shows what the state will be. The real first step makes it anew."""
        weight = tile.params.clone()
        state = self.step(weight, torch.ones_like(weight), None, {})
        return map_tree(lambda x: torch.zeros_like(x) if isinstance(x, Tensor) else type(x)(), state)

    def update(self, updates: Tensor, state: Any, tile: Tile) -> tuple[Tensor, Any]:
        if updates.is_meta:  # a dry run, in which no count can be read
            return updates, state
        weight = tile.params.clone()
        values = {name: _numbers(value, tile.clock) for name, value in self.varying}
        state = self.step(weight, updates, state if state["python"]["started"] else None, values)
        return weight.sub_(tile.params), state

    def step(self, weight: Tensor, grad: Tensor, state: Any, values: Mapping[str, Any]) -> Any:
        """Updates `weight` and the tensors of `state` in place, and returns the whole new state."""
        param = torch.nn.Parameter(weight)
        param.grad, optimizer = grad, self.cls([param], **dict(self.options))
        if state is not None:
            python = map_tree(lambda x: x.item() if isinstance(x, Tensor) else x, state["python"])
            optimizer.state[param] = {key: x for key, x in state.items() if key != "python"} | python["state"]
            for counter in self.counters:
                counter.table(optimizer)[counter.key] = python[counter.owner][counter.key]
        optimizer.param_groups[0].update(values)
        optimizer.step()
        if not shares_memory(param, weight):  # it has assigned to `.data`
            weight.copy_(param.detach())
        own = optimizer.state.pop(param, {})
        python = {"started": True, "state": {key: x for key, x in own.items() if isinstance(x, int | float)}}
        for counter in self.counters:
            python.setdefault(counter.owner, {})[counter.key] = counter.kind(
                counter.table(optimizer)[counter.key]
            )
        return {key: x for key, x in own.items() if key not in python["state"]} | {"python": python}


def _numbers(value: Any, clock: Clock) -> Any:
    if isinstance(value, tuple):
        return tuple(_numbers(each, clock) for each in value)
    return float(clock.value(value)) if callable(value) or isinstance(value, Hyperparam) else value


def from_torch(
    cls: type[torch.optim.Optimizer], *, elementwise: bool | None = None, **kwargs: Any
) -> Transform:
    """A rule that runs a `torch.optim` class, or another library's, with its state divided among the ranks.

    `kwargs` go to the constructor. A number among them may be a schedule or a `Hyperparam`. The class must
    treat each tensor by itself: a short trial checks that, and refuses one that does not.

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
    if "lr" in varying and not options["lr"]:
        options["lr"] = 1e-3  # a warm-up starts at 0, which some constructors refuse
    # At the tiny rate with which a warm-up starts, a trial would see nothing.
    tried = options | (
        {"lr": max(options["lr"], 1e-3)}
        if isinstance(options.get("lr"), float) and options["lr"] >= 0
        else {}
    )
    rule = TorchRule(
        cls,
        tuple(options.items()),
        tuple(varying.items()),
        lr if "lr" in varying or isinstance(lr, int | float) else None,
        torch_trial.find_counters(cls, tried, list(varying)),
        "leaf",
        cls.__name__.lower(),
    )
    torch_trial.check(replace(rule, options=tuple(tried.items())), cls, tried, elementwise=elementwise)
    torch_trial.check_zeros(rule, cls, [name for name in varying if options[name] == 0])
    return replace(rule, scope="element") if elementwise else rule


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
