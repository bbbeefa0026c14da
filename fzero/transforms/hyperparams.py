"""The three forms of a numeric hyperparameter: a number, a schedule, and a value that the state holds."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

from torch import Tensor

from fzero.errors import FzeroError, check_number
from fzero.storage.device import upload, widest_dtype
from fzero.transforms.recipe import Transform


@dataclass(frozen=True)
class Hyperparam:
    """Stands for a number in a chain, and lets the loop change it. Checkpoints hold what the loop has set.

    >>> tx = fz.sgd(fz.Hyperparam("lr", 0.5))
    >>> state = fz.init(tx, {"w": torch.zeros(1)}).replace(hyperparams={"lr": 0.25}, donate=True)
    >>> state, _ = fz.apply_gradients(tx, state, {"w": torch.ones(1)})
    >>> state.hyperparams, float(state.params["w"])
    ({'lr': 0.25}, -0.25)
    """

    key: str
    initial: float
    # What the argument in whose place it stands allows, as keywords of `check_number`.
    bounds: Mapping[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.key, str):
            raise FzeroError(
                f"Hyperparam takes a key and a number, as in ('lr', 3e-4), not the key {self.key!r}"
            )
        object.__setattr__(self, "initial", self.check(self.initial))

    def check(self, value: object) -> float:
        return check_number("hyperparams", repr(self.key), value, **{"low": -math.inf, **self.bounds})


Schedule = Callable[[Tensor], Tensor | float]
Scalar = float | Schedule | Hyperparam


def check_scalar(owner: str, name: str, value: Any, *, low: float = 0.0, **bounds: Any) -> Scalar:
    """Like `check_number`, for all three forms. A schedule's values stay on the device, unchecked."""
    if isinstance(value, Hyperparam):
        bounded = replace(value, initial=check_number(owner, name, value.initial, low=low, **bounds))
        object.__setattr__(bounded, "bounds", {"low": low, **bounds})
        return bounded
    if callable(value) and not isinstance(value, Transform):
        return value
    return check_number(owner, name, value, low=low, **bounds)


def attributes(rule: object) -> list[Any]:
    """What an object was made of."""
    if is_dataclass(rule):
        return [getattr(rule, each.name) for each in fields(rule)]
    return list(vars(rule).values())


def hyperparams_in(value: object) -> Iterator[Hyperparam]:
    if isinstance(value, Hyperparam):
        yield value
    elif isinstance(value, Transform | tuple | list | Mapping):
        parts = attributes(value) if isinstance(value, Transform) else value
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            yield from hyperparams_in(part)


def initial_values(rules: object) -> dict[str, float]:
    values: dict[str, float] = {}
    for found in hyperparams_in(rules):
        if values.setdefault(found.key, found.initial) != found.initial:
            raise FzeroError(
                f"the Hyperparam {found.key!r} starts at both {values[found.key]} and {found.initial}; "
                "give each its own key"
            )
    return values


def check_values(rules: object, values: object) -> dict[str, float]:
    """New values for some of the `Hyperparam`s in `rules`."""
    if not isinstance(values, Mapping):
        raise FzeroError(f"hyperparams must be a dict such as {{'lr': 1e-4}}, not {values!r}")
    found = list(hyperparams_in(rules)) if values else []
    if unknown := [key for key in values if all(key != each.key for each in found)]:
        raise FzeroError(
            f"the chain has no Hyperparam {unknown[0]!r}, only {sorted({each.key for each in found})}; "
            "mark the argument when you build it, as in fz.adamw(fz.Hyperparam('lr', 3e-4))"
        )
    numbers = {key: x.item() if isinstance(x, Tensor) and x.numel() == 1 else x for key, x in values.items()}
    return {each.key: each.check(numbers[each.key]) for each in found if each.key in values}


class Clock:
    """Gives hyperparameters their values at one moment of a run, after `step` updates."""

    def __init__(self, step: Tensor, hyperparams: Mapping[str, Any], loss: Tensor | None = None) -> None:
        self.step, self.hyperparams, self.loss = step, hyperparams, loss
        self._scheduled: dict[int, tuple[Schedule, Any]] = {}  # it holds each schedule, so ids stay unique
        self._counts = {0: step}

    def value(self, scalar: Scalar) -> Any:
        """A float, or a 0-d tensor on the device."""
        if isinstance(scalar, Hyperparam):
            return self.hyperparams.get(scalar.key, scalar.initial)
        if not callable(scalar):
            return scalar
        if id(scalar) not in self._scheduled:
            self._scheduled[id(scalar)] = scalar, self._evaluate(scalar)
        return self._scheduled[id(scalar)][1]

    def since(self, birth: int) -> Tensor:
        """How many updates a state has seen that was made after `birth` of them."""
        if birth not in self._counts:
            self._counts[birth] = (self.step - birth).clamp(min=0)
        return self._counts[birth]

    def _evaluate(self, schedule: Schedule) -> Any:
        value, device = schedule(self.step.clone()), self.step.device
        if isinstance(value, int | float):
            return float(value)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise FzeroError(f"the schedule {schedule!r} must return one number, not {value!r}")
        return upload(value.detach().reshape(()), device, widest_dtype(device))
