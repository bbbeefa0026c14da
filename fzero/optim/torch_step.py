"""A step of a `torch.optim` class as a function of one tensor and a pytree of state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fzero._torch import shares_memory
from fzero.errors import FzeroError
from fzero.layout.nodes import map_tree

Owner = Literal["group", "optimizer"]
Options = tuple[tuple[str, Any], ...]


class Counter(NamedTuple):
    """A number that an optimizer changes outside its `state`, such as a step count in its param group."""

    owner: Owner
    key: str
    kind: type


def tables(optimizer: Optimizer) -> dict[Owner, dict[str, Any]]:
    return {"group": optimizer.param_groups[0], "optimizer": vars(optimizer)}


def numbers(optimizer: Optimizer) -> dict[tuple[Owner, str], int | float]:
    """All that could be counters."""
    found = tables(optimizer).items()
    return {
        (owner, key): x for owner, table in found for key, x in table.items() if isinstance(x, int | float)
    }


@dataclass(frozen=True)
class TorchStep:
    """Each call makes a new optimizer, and hands it the state.

    That state has the tensor's entries of `optimizer.state` under their names, and under "shared" those that
    belong to no tensor. Python's numbers stand apart, under "python", so that they come back as numbers.
    """

    cls: type[Optimizer]
    options: Options
    counters: tuple[Counter, ...]

    def __call__(self, weight: Tensor, grad: Tensor, state: Any, group: Mapping[str, Any]) -> Any:
        """Updates `weight` and `state`, which at first is None, in place. Returns the whole new state."""
        param = torch.nn.Parameter(weight)
        param.grad, optimizer = grad, self.cls([param], **dict(self.options))
        if state is not None:
            self._restore(optimizer, param, state)
        optimizer.param_groups[0].update(group)
        before = numbers(optimizer)
        optimizer.step()
        after, known = numbers(optimizer), {counter[:2] for counter in self.counters}
        if lost := [key for key, x in before.items() if key not in known and after.get(key, x) != x == x]:
            raise FzeroError(
                f"from_torch: {self.cls.__name__} has changed {lost[0][1]!r} in its {lost[0][0]}, which "
                "it did not do in its trial, so the state has no place for that"
            )
        if not shares_memory(param, weight):  # it has assigned to `.data`
            weight.copy_(param.detach())
        return self._collect(optimizer, param)

    def _restore(self, optimizer: Any, param: Tensor, state: Any) -> None:
        python = map_tree(lambda x: x.item() if isinstance(x, Tensor) else x, state["python"])
        own = {key: x for key, x in state.items() if key not in ("shared", "python")}
        optimizer.state.update({param: own | python["state"], **state["shared"], **python["shared"]})
        for owner, key, _ in self.counters:
            tables(optimizer)[owner][key] = python[owner][key]

    def _collect(self, optimizer: Optimizer, param: Tensor) -> Any:
        own, own_numbers = _split(optimizer.state.pop(param, {}))
        shared, shared_numbers = _split(
            {key: x for key, x in optimizer.state.items() if isinstance(key, str)}
        )
        python: dict[str, Any] = {"started": True, "state": own_numbers, "shared": shared_numbers}
        for owner, key, kind in self.counters:
            python.setdefault(owner, {})[key] = kind(tables(optimizer)[owner][key])
        return own | {"shared": shared, "python": python}


def _split(entries: Mapping[Any, Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
    plain = {key: x for key, x in entries.items() if isinstance(x, int | float)}
    return {key: x for key, x in entries.items() if key not in plain}, plain
