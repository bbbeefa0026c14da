"""Tries an optimizer class on two small matrices, to learn whether it can be a rule.

As a rule it sees one tensor at a time, and keeps nothing between steps but tensors and numbers. The trial
checks that this gives what the class gives by itself.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fzero.errors import FzeroError
from fzero.layout.nodes import flatten
from fzero.optim.torch_step import Counter, TorchStep, numbers
from fzero.storage.device import HOST, seeded_torch

_STEPS = 12
_SHAPES = ((12, 10), (9, 16))
_PART = slice(7, 30)
# The caller's rate may be too small to show anything, and methods that find their own rate expect 1.
_RATES = (1e-3, 1.0)


def try_class(
    cls: type[Optimizer], options: Mapping[str, Any], varying: Collection[str], elementwise: bool
) -> TorchStep:
    """`varying` are the options that will be set in the param group before each step."""
    with _refusing(cls, "cannot be made with these keywords"):
        group = cls(_weights(1), **options).param_groups[0]
    if fixed := [name for name in varying if name not in group]:
        raise FzeroError(f"from_torch: {cls.__name__} reads {fixed[0]} only once, so it must be a number")
    trials = [{**options, "lr": rate} for rate in _RATES] if isinstance(group.get("lr"), float) else [options]
    with _refusing(cls):
        counters = {each[:2]: each for trial in trials for each in _counters(cls, trial)}
        step = TorchStep(cls, tuple(options.items()), tuple(counters.values()))
        reasons = [_objection(step, trial, elementwise and trial is trials[0]) for trial in trials]
        reasons += [_zero_objection(step, name) for name in varying if options[name] == 0]
    if reason := next(filter(None, reasons), None):
        raise FzeroError(f"from_torch: {cls.__name__} cannot be a rule, as {reason}")
    return step


def keeps_first_rate(step: TorchStep) -> bool:
    """Whether the rate that the constructor gets still matters once the param group has another."""
    steps = (replace(step, options=(*step.options, ("lr", rate))) for rate in (1e-3, 1e-2))
    with _refusing(step.cls):
        # Some classes treat vectors in a way of their own.
        moves = [[_as_rule(each, part, {"lr": 1e-3}) for part in _forms(step)] for each in steps]
    return not all(map(_agree, *moves))


def _forms(step: TorchStep) -> list[slice | None]:
    try:
        step(_random(0, 0).flatten(), _random(0, 1).flatten(), None, {})
    except (ValueError, RuntimeError, IndexError, AssertionError):  # it takes matrices only
        return [None]
    return [None, _PART]


def _counters(cls: type[Optimizer], options: Mapping[str, Any]) -> Iterator[Counter]:
    optimizer = cls(weights := _weights(1), **options)
    history = [numbers(optimizer), *(numbers(optimizer) for _ in _run(optimizer, weights))]
    for owner, key in history[1]:
        values = [each.get((owner, key)) for each in history]
        if len(set(values)) > 1:
            yield Counter(owner, key, float if float in map(type, values) else type(values[1]))


def _objection(step: TorchStep, options: Mapping[str, Any], elementwise: bool) -> str | None:
    step, alone = replace(step, options=tuple(options.items())), _trained(step.cls, options, 1)
    if not _agree(alone, _trained(step.cls, options, 2)):
        return "its update of one tensor depends on the others. Write it with fz.rule, which sees them all"
    if not _agree(alone, _as_rule(step, None, {})):
        return "it keeps something between steps that is neither a number nor a tensor in its state"
    if elementwise and not _agree(alone.flatten()[_PART], _as_rule(step, _PART, {})):
        return "its update of one element depends on the others. Leave out elementwise=True"
    return None


def _zero_objection(step: TorchStep, name: str) -> str | None:
    """A hyperparameter that starts at 0 must not later call for more state, as SGD's momentum does."""
    keys = [flatten(step(_random(0, 0), _gradient(0, 0), None, group))[0] for group in ({}, {name: 0.5})]
    return None if keys[0] == keys[1] else f"it keeps no state for a {name} of 0; start it above 0"


@contextmanager
def _refusing(
    cls: type[Optimizer], problem: str = "cannot be a rule, which gets a dense gradient and no closure"
) -> Iterator[None]:
    try:
        with torch.inference_mode(False), seeded_torch(HOST, ("trial",)), HOST:
            yield
    except Exception as error:
        raise FzeroError(
            f"from_torch: {cls.__name__} {problem}; a trial on a matrix raised "
            f"{type(error).__name__}: {error}"
        ) from error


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


def _as_rule(step: TorchStep, part: slice | None, group: Mapping[str, Any]) -> Tensor:
    """How far the first matrix moves, or a flat part of it."""

    def cut(x: Tensor) -> Tensor:
        return x.detach() if part is None else x.detach().flatten()[part]

    weight, state, forms = cut(_weights(1)[0]), None, []
    for number in range(_STEPS):
        with seeded_torch(HOST, (number,)):
            keys, values, treespec = flatten(step(weight, cut(_gradient(0, number)), state, group))
        if strangers := [x for x in values if not isinstance(x, Tensor | int | float)]:
            raise ValueError(f"its state holds a {type(strangers[0]).__name__}, which cannot be saved")
        tensors = [torch.as_tensor(x, dtype=torch.float64 if isinstance(x, float) else None) for x in values]
        forms.append({key: tensor.shape for key, tensor in zip(keys, tensors, strict=True)})
        if forms[-1] != forms[0]:
            raise ValueError("its state changes its structure after the first step")
        state = treespec.unflatten(tensors)
    return weight - cut(_weights(1)[0])


def _agree(expected: Tensor, found: Tensor) -> bool:
    """Up to the rounding of the weights, and of a few steps. A trial may diverge, but then both must."""
    tolerance = 1e-4 * float(expected.nan_to_num(0, 0, 0).abs().max()) + 1e-8
    return torch.allclose(expected, found, rtol=0, atol=tolerance, equal_nan=True)
