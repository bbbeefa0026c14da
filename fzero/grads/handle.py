"""What backward hands to the update."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fzero.comm.agenda import Rounds
from fzero.errors import FzeroError
from fzero.grads.norms import SumOfSquares, no_squares
from fzero.layout.named import values_by_path
from fzero.params.merge import Flats
from fzero.state.redistribute import as_share
from fzero.state.store import Store


@dataclass(frozen=True, eq=False)
class Outcome:
    """All that the loss gave for one state, besides gradients. It is the same on every rank."""

    loss: Tensor
    count: Tensor
    aux: Any
    loss_scale: Tensor
    buffers: Flats  # their new values
    rounds: Rounds


@dataclass(frozen=True)
class GradHandle:
    """One state's summed gradients and their norm. They lie in its grad slabs, until its next backward."""

    store: Store
    factor: Tensor  # turns the slabs into the mean gradient: it undoes the loss scale and the counts
    squares: Tensor  # of the slabs, for each trained leaf, summed over all ranks
    outcome: Outcome
    loss: Tensor | None  # for rules that read it

    @property
    def norm(self) -> Tensor:
        return self.squares.sum().sqrt() * self.factor

    def squares_of(self, paths: Iterable[str]) -> Tensor:
        return self.squares[self.store.topology.leaf_indices(paths, self.store.device)].sum()

    def share(self, path: str) -> Tensor:
        """This rank's flat share of a leaf's mean gradient, in new memory on the device."""
        unit, segment = self.store.plan.locations[path]
        flat = self.store.grad(unit).get(segment.within(unit.owned))
        return flat.to(self.store.device, unit.policy.work_dtype) * self.factor


def write_gradients(
    store: Store, grads: object, outcome: Outcome | None, latest: Outcome | None
) -> GradHandle:
    """A handle on a caller's mean gradients. Its squares have yet to be summed over the ranks.

    Gradients that come without an `outcome` take the buffers of the `latest`, and rules take its loss.
    """
    plan, scale, squares = store.plan, store.counters.loss_scale, no_squares(store.topology)
    given = values_by_path(plan.tree, grads, "grads")
    if wrong := (plan.leaf_index.keys() - given.keys()) | (given.keys() - plan.locations.keys()):
        raise FzeroError(
            "grads must have a tensor for each trained leaf, by path or in the structure of the params; "
            f"look at {sorted(wrong)[:5]}"
        )
    one = torch.ones_like(scale)
    # In fp16 slabs, small gradients survive only if they are scaled again.
    gain = scale if any(unit.policy.grad_dtype == torch.float16 for unit in plan.trained) else one
    for path in plan.leaf_index:
        unit, segment = plan.locations[path]
        share = as_share(store.tensors[path, "param"], given[path], f"grads[{path!r}]")
        share = (share.to(store.device, unit.policy.work_dtype) * gain).to(unit.policy.grad_dtype)
        store.grad(unit).put(segment.within(unit.owned), share)
        SumOfSquares(store.topology, {path: share}).into(squares)
    known, buffers = outcome or latest, latest.buffers if latest else {}
    outcome = outcome or Outcome(one * math.nan, one, None, scale, buffers, store.history.rounds)
    return GradHandle(store, 1 / gain, squares, outcome, known.loss if known else None)
