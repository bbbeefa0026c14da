"""Tries an optimizer class on two small matrices, to learn whether it can be a rule.

As a rule it sees one tensor at a time, and keeps nothing between steps but tensors and numbers. The trial
checks that this gives what the class gives by itself.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fzero.errors import FzeroError
from fzero.lowering.rule_state import flatten_state
from fzero.storage.device import HOST, seeded_torch

_STEPS = 12
_SHAPES = ((12, 10), (9, 16))


class Counter(NamedTuple):
    """A number that an optimizer changes outside its `state`, such as a step count in its param group."""

    owner: Literal["group", "optimizer"]
    key: str
    kind: type

    def table(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer.param_groups[0] if self.owner == "group" else vars(optimizer)


def find_counters(
    cls: type[Optimizer], options: Mapping[str, Any], varying: Sequence[str]
) -> tuple[Counter, ...]:
    with _refusing(cls):
        weights = _weights(1)
        optimizer = cls(weights, **options)
    if fixed := [name for name in varying if name not in optimizer.param_groups[0]]:
        raise FzeroError(f"from_torch: {cls.__name__} reads {fixed[0]} only once, so it must be a number")
    history = [_numbers(optimizer)]
    with _refusing(cls):
        history += [_numbers(optimizer) for _ in _run(optimizer, weights)]
    counters = []
    for owner, key in history[1]:
        values = [numbers.get((owner, key)) for numbers in history]
        if len(set(values)) > 1:
            counters.append(Counter(owner, key, float if float in map(type, values) else type(values[1])))
    return tuple(counters)


def check(rule: Any, cls: type[Optimizer], options: Mapping[str, Any], *, elementwise: bool) -> None:
    with _refusing(cls):
        alone, together = (_trained(cls, options, count) for count in (1, 2))
        as_rule = _as_rule(rule, slice(None), whole=True)
        by_parts = _as_rule(rule, slice(7, 30), whole=False) if elementwise else None
    if not _agree(alone, together):
        reason = "its update of one tensor depends on the others. Write it with fz.rule, which sees them all"
    elif not _agree(alone, as_rule):
        reason = "it keeps something between steps that is neither a tensor nor a number in its state"
    elif by_parts is not None and not _agree(alone.flatten()[7:30], by_parts):
        reason = "its update of one element depends on the others. Leave out elementwise=True"
    else:
        return
    raise FzeroError(f"from_torch: {cls.__name__} cannot be a rule, as {reason}")


def check_zeros(rule: Any, cls: type[Optimizer], names: Sequence[str]) -> None:
    """A hyperparameter that starts at 0 must not later call for more state, as SGD's momentum does."""

    def keys(values: Mapping[str, float]) -> set[object]:
        with _refusing(cls):
            return set(
                flatten_state(rule, rule.step(_weights(1)[0].detach(), _gradient(0, 0), None, values))[0]
            )

    for name in names:
        if keys({name: 0.5}) != keys({}):
            raise FzeroError(
                f"from_torch: {cls.__name__} keeps no state for a {name} of 0, so start it above 0"
            )


@contextmanager
def _refusing(cls: type[Optimizer]) -> Iterator[None]:
    try:
        with torch.inference_mode(False), seeded_torch(HOST, ("trial",)), HOST:
            yield
    except Exception as error:
        raise FzeroError(
            f"from_torch: {cls.__name__} cannot be a rule with these keywords. A rule gets one dense "
            f"gradient a step, and no closure; a trial of that raised {type(error).__name__}: {error}"
        ) from error


def _numbers(optimizer: Optimizer) -> dict[tuple[Any, str], int | float]:
    tables = {"group": optimizer.param_groups[0], "optimizer": vars(optimizer)}
    return {
        (owner, key): x for owner in tables for key, x in tables[owner].items() if isinstance(x, int | float)
    }


def _random(index: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(2 * seed + index)
    return torch.randn(_SHAPES[index], generator=generator, dtype=torch.float32)


def _weights(count: int) -> list[Tensor]:
    return [torch.nn.Parameter(0.02 * _random(index, 0)) for index in range(count)]


def _gradient(index: int, step: int) -> Tensor:
    """It has a steady part, which adaptive rates follow. The second is large, to show shared norms."""
    return (_random(index, 1) + _random(index, 2 + step)) * (100.0 if index else 0.01)


def _run(optimizer: Optimizer, weights: Sequence[Tensor]) -> Iterator[None]:
    for step in range(_STEPS):
        for index, weight in enumerate(weights):
            weight.grad = _gradient(index, step)
        with seeded_torch(HOST, (step,)):
            optimizer.step()
        yield


def _trained(cls: type[Optimizer], options: Mapping[str, Any], count: int) -> Tensor:
    """How far the first of `count` matrices moves."""
    weights = _weights(count)
    list(_run(cls(weights, **options), weights))
    return (weights[0] - _weights(1)[0]).detach()


def _as_rule(rule: Any, part: slice, *, whole: bool) -> Tensor:
    def cut(x: Tensor) -> Tensor:
        return x.detach() if whole else x.detach().flatten()[part]

    weight, state, first = cut(_weights(1)[0]), None, None
    for step in range(_STEPS):
        with seeded_torch(HOST, (step,)):
            tensors, treespec = flatten_state(rule, rule.step(weight, cut(_gradient(0, step)), state, {}))
        form = {key: tensor.shape for key, tensor in tensors.items()}
        if form != (first := first or form):
            raise ValueError("its state changes its structure after the first step")
        state = treespec.unflatten(tensors.values())
    return weight - cut(_weights(1)[0])


def _agree(expected: Tensor, found: Tensor) -> bool:
    """Up to the rounding of the weights, and of a few steps."""
    return bool((expected - found).abs().max() <= 1e-4 * expected.abs().max() + 1e-8)
