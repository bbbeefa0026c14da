"""Numbers the microbatches of a reproducible step, and runs each as if no other had been on its rank."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.grads.batch import Microbatches
from fzero.grads.containers import map_tensors
from fzero.params.context import CallContext


class Numbering:
    """Microbatch i of rank r is number i·W + r, less those that are missing before it.

    Attributes:
        own: the numbers of this rank's microbatches.
        places: for each number, its place in a table that has a row of `most` places for each rank.
    """

    def __init__(self, counts: Sequence[int], rank: int) -> None:
        self.most, self.total = max(counts), sum(counts)
        indices, ranks = np.nonzero(np.arange(self.most)[:, None] < np.array(counts))
        self.own: list[int] = np.flatnonzero(ranks == rank).tolist()
        self.places: list[int] = (ranks * self.most + indices).tolist()


def check_fixed(batch: Any) -> None:
    if isinstance(batch, Microbatches) and batch._follows_world_size:
        raise FzeroError(
            "fz.reproducible() needs the same microbatches at every world size, but this Loader's depend on "
            "it; give the Loader a micro_batch_size"
        )


@contextmanager
def isolated(context: CallContext, batch: Any) -> Iterator[Any]:
    """Gives the batch, or if the call is reproducible a copy: rounding may depend on its alignment."""
    if not context.views[0].store.plan.reproducible:
        yield batch
        return
    for view in context.views:  # what a forward leaves in attributes and buffers must not reach the next
        view.bindings.modules.clear()
        view.buffers.reset()
    with _deterministic():
        yield map_tensors(Tensor.clone, batch)


@contextmanager
def _deterministic() -> Iterator[None]:
    """torch then refuses, by name, an operation for which it has no deterministic kernel."""
    options: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), options.fill_uninitialized_memory
    tunes, fuses = torch.backends.cudnn.benchmark, torch.backends.mha.get_fastpath_enabled()
    try:
        torch.set_deterministic_debug_mode(mode or "error")
        options.fill_uninitialized_memory = fills and mode > 0
        torch.backends.cudnn.benchmark = False
        torch.backends.mha.set_fastpath_enabled(False)  # it rounds differently on sharded weights
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        options.fill_uninitialized_memory, torch.backends.cudnn.benchmark = fills, tunes
        torch.backends.mha.set_fastpath_enabled(fuses)
