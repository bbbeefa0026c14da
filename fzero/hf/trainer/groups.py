"""Has an `Accelerator` take the ranks that share a batch for one process.

Trainers then deal data, count tokens, scale losses and gather predictions as under DDP with one rank a group.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import recursively_apply
from torch import Tensor

from fzero.comm import job


class GroupedAccelerator(Accelerator):
    leaders: list[int]  # the first rank of each group
    own_leader: int

    @property
    def num_processes(self) -> int:
        return len(self.leaders)

    @property
    def process_index(self) -> int:
        return self.leaders.index(self.own_leader)

    def gather(self, tensor: Any) -> Any:
        def of_leaders(x: Tensor) -> Tensor:
            by_rank = x.unflatten(0, (job.world_size(), len(x) // job.world_size()))
            return torch.cat([by_rank[rank] for rank in self.leaders])

        return recursively_apply(of_leaders, super().gather(tensor))

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        try:
            recursively_apply(lambda x: x, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        # Objects travel as lists, which are joined.
        repeats = use_gather_object and job.rank() != self.own_leader
        return super().gather_for_metrics([] if repeats else input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        if reduction == "sum" and job.rank() != self.own_leader:
            tensor = recursively_apply(torch.zeros_like, tensor)
        return super().reduce(tensor, reduction, scale)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        seeding = getattr(data_loader, "worker_init_fn", None)
        if isinstance(seeding, partial) and "rank" in seeding.keywords:  # a group's workers must draw alike
            data_loader.worker_init_fn = partial(seeding, rank=self.process_index)
        return self.regrouped(super().prepare_data_loader(data_loader, *args, **kwargs))

    def regrouped(self, loader: Any) -> Any:
        """Rank 0 reads an iterable dataset, and sends all ranks one batch for each group."""
        if type(loader) is DataLoaderDispatcher and not isinstance(loader.state, SimpleNamespace):
            # Its index says both who reads and which rows a rank takes. Here it only says the former.
            reads = job.rank() == 0
            loader.state = SimpleNamespace(
                num_processes=self.num_processes, process_index=0 if reads else 1, device=loader.state.device
            )
            if not reads and getattr(loader.slice_fn, "func", None) is not _own_rows:
                loader.slice_fn = partial(_own_rows, loader.slice_fn, self.process_index)
        return loader


def _own_rows(take: Callable[..., Any], index: int, batch: Any, rows: slice, **place: int) -> Any:
    """Rows from the start are those with which the last batch is filled up."""
    if rows.start:
        rows = slice(index * rows.start, (index + 1) * rows.start)
    return take(batch, rows, **place | {"process_index": index})


def regroup(accelerator: Any, leaders: list[int]) -> None:
    """`leaders` has, for each rank, the first of those that share its batch."""
    accelerator.__class__ = GroupedAccelerator
    accelerator.leaders, accelerator.own_leader = sorted(set(leaders)), leaders[job.rank()]
