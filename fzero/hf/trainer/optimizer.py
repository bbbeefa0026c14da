"""The trainer's torch optimizer as rules. It stays, without state, for schedulers and callbacks to set."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.hf.trainer.eight_bit import AdamW8bit, Lion8bit
from fzero.optim.aliases import lion
from fzero.optim.torch_rule import from_torch
from fzero.transforms.hyperparams import Hyperparam
from fzero.transforms.optimizers import adam, adamw, sgd
from fzero.transforms.partition import partition
from fzero.transforms.recipe import Transform

Options = dict[str, Any]
_FUSED: dict[type, Callable[..., Transform]] = {
    torch.optim.AdamW: adamw,
    torch.optim.Adam: adam,
    torch.optim.SGD: sgd,
    AdamW8bit: partial(adamw, state_dtype=torch.int8),
    Lion8bit: lambda lr, betas, weight_decay: lion(lr, betas[0], betas[1], torch.int8, weight_decay),
}
_MECHANICS = ("params", "foreach", "fused", "capturable", "differentiable")  # they do not change the maths
# What torch's schedulers note in a group, and labels.
_NOTES = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr", "name", "param_names")
_PLAIN = (bool, int, float, str, tuple, type(None))
_UNOPTIMIZED = -1  # the label of leaves in no group: they count in the norm, and do not move


class OptimizerRules:
    """`path_of(tensor)` names the leaf behind a parameter, and `trained` are the leaves with gradients."""

    def __init__(self, optimizer: Any, path_of: Callable[[Tensor], str | None], trained: list[str]) -> None:
        kind = type(optimizer).__name__
        if not isinstance(optimizer, torch.optim.Optimizer) or hasattr(optimizer, "eval"):
            raise FzeroError(f"hf.sharded cannot shard the optimizer {kind}; pass a plain torch optimizer")
        if any(float(state.get("step", 1)) for state in optimizer.state.values() if state):
            raise FzeroError(
                f"this {kind} has taken steps, and hf.sharded would lose its state; pass a new optimizer, "
                "and resume with resume_from_checkpoint"
            )
        optimizer.state.clear()
        self.optimizer, self._labels = optimizer, dict.fromkeys(trained, _UNOPTIMIZED)
        for index, group in enumerate(optimizer.param_groups):
            for path in map(path_of, group["params"]):
                if path is None:
                    raise FzeroError(
                        f"group {index} of the optimizer holds a tensor that is not the model's; make it a "
                        "parameter of the model"
                    )
                if path in self._labels:
                    self._labels[path] = index
        self._groups = len(optimizer.param_groups)
        self._used = sorted(set(self._labels.values()) - {_UNOPTIMIZED})
        self._fixed: dict[tuple[int, str], Any] = {}  # by group and option
        self._varying: list[tuple[int, str]] = []

    def rules(self, schedule: Any = None) -> Transform:
        """With a `schedule`, all groups follow that in place of their own rates."""
        groups = {_UNOPTIMIZED: sgd(0.0)} if _UNOPTIMIZED in self._labels.values() else {}
        # A step reports the rate of its last rule, and Trainer that of its first group.
        groups |= {index: self._rule(index, schedule) for index in reversed(self._used)}
        return partition(groups, lambda path, shape: self._labels[path])

    def rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def hyperparams(self) -> dict[str, float]:
        groups = self.optimizer.param_groups
        if len(groups) != self._groups:
            raise FzeroError("the optimizer got another group during training; add it before trainer.train()")
        for (index, name), value in self._fixed.items():
            if groups[index][name] != value:
                raise FzeroError(
                    f"{name} of the optimizer's group {index} went from {value} to {groups[index][name]} "
                    "during training, which hf.sharded cannot follow; keep it constant"
                )
        values: dict[str, float] = {}
        for index, name in self._varying:
            values |= _numbered(index, name, groups[index][name])
        return values

    def _rule(self, index: int, schedule: Any) -> Transform:
        kind, group = type(self.optimizer), self.optimizer.param_groups[index]
        options, make = _keywords(self.optimizer, group), _FUSED.get(kind)
        if not kind.__module__.startswith("torch.optim."):
            _check_alike(self.optimizer, group, options)
        if make is not None and options.pop("decoupled_weight_decay", False):
            make = adamw
        for name, value in options.items():
            if name == "lr" and schedule is not None:
                options[name] = schedule
            elif _may_vary(name, value, fused=make is not None):
                self._varying.append((index, name))
                marks = [Hyperparam(*each) for each in _numbered(index, name, value).items()]
                options[name] = tuple(marks) if name == "betas" else marks[0]
            elif name in group:
                self._fixed[index, name] = value
        return make(**options) if make is not None else from_torch(kind, **options)


def _keywords(optimizer: Any, group: Options) -> Options:
    """For the constructor, from a group and from the attributes that have the names of its arguments."""
    accepted = inspect.signature(type(optimizer)).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in accepted.values())
    found = {name: x for name, x in _attributes(optimizer).items() if name in accepted}
    found |= {name: group[name] for name in optimizer.defaults if takes_any or name in accepted}
    return {name: x for name, x in found.items() if name not in _MECHANICS}


def _attributes(optimizer: Any) -> Options:
    return {n: x for n, x in vars(optimizer).items() if isinstance(x, _PLAIN) and n != "_opt_called"}


def _check_alike(optimizer: Any, group: Options, keywords: Options) -> None:
    """The rule makes optimizers of its own, and a setting that those lack would be lost."""
    kind = type(optimizer)
    try:
        twin = kind([torch.zeros(2, 2, requires_grad=True)], **keywords)
    except Exception as error:
        raise FzeroError(f"hf.sharded cannot make a {kind.__name__} with {keywords}: {error}") from error
    for given, made in ((group, twin.param_groups[0]), (_attributes(optimizer), _attributes(twin))):
        for name, value in given.items():
            if name not in _MECHANICS + _NOTES and (name not in made or made[name] != value):
                raise FzeroError(
                    f"hf.sharded cannot honour {name}={value!r} of this {kind.__name__}; make it an argument "
                    "of the constructor, and keep it in `defaults` under the same name"
                )


def _may_vary(name: str, value: Any, *, fused: bool) -> bool:
    """A momentum or a dampening of 0 stays so, as SGD then needs no state and may be Nesterov's."""
    if name == "lr":
        return value is not None
    if name in ("momentum", "dampening"):
        return fused and value != 0
    return fused and name in ("betas", "eps", "weight_decay")


def _numbered(index: int, name: str, value: Any) -> dict[str, float]:
    if name == "betas":
        return {f"group{index}.beta{number}": float(x) for number, x in enumerate(value, 1)}
    return {f"group{index}.{name}": float(value)}
