"""Gives each rank its share of each global batch, and resumes at any world size."""

import itertools
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from fzero.comm import job
from fzero.errors import FzeroError, check_count
from fzero.extras.workers import start_workers
from fzero.grads.batch import Microbatches
from fzero.grads.rows import Splitter
from fzero.storage.device import HOST, seeded
from fzero.transforms.recipe import Transform
from fzero.transforms.sharding import data_shard

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class Loader:
    """Yields this rank's `Microbatches` for each step of an epoch.

    `batch_size` counts the samples of one step over all ranks. The global batches depend only on it, the
    seed and the epoch. A `for` loop runs to the end of the current epoch, and the next loop starts the next.
    Without `drop_last` every sample comes exactly once, so the last batch may be short, and empty on a rank.

    A rank's share is collated in one piece, and the step divides it by the chain's `accumulate(k)`. With
    `accumulation_steps=k`, each microbatch is collated by itself instead. With `micro_batch_size`, the global
    batch is cut into microbatches first, and those are dealt to the ranks in turn: they and their random
    augmentation are then the same at every world size, as `fz.reproducible()` needs.

    `rank` and `world_size` default to the run's, or to `fz.data_shard(layout)`: pass the chain if it has a
    `Split`. `options` go to torch's `DataLoader`, whose workers then survive SIGTERM and SIGUSR1.

    >>> loader = fz.extras.Loader(range(7), 4, accumulation_steps=2, shuffle=False)
    >>> [[micro.tolist() for micro in batch] for batch in loader]
    [[[0, 1], [2, 3]], [[4, 5], [6]]]
    >>> loader.position
    {'epoch': 1, 'sample': 0, 'size': 7, 'shuffle': False, 'seed': 0}
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        accumulation_steps: int | None = None,
        micro_batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        layout: Transform | None = None,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not all(
            hasattr(dataset, method) for method in ("__len__", "__getitem__")
        ):
            raise FzeroError(f"Loader: the dataset needs a length and indexing; got {type(dataset).__name__}")
        if taken := sorted(options.keys() & {"sampler", "batch_sampler", "generator", "in_order"}):
            raise FzeroError(f"Loader: leave out {', '.join(taken)}; shuffle and seed set the order")
        self._batch_size = check_count("Loader", "batch_size", batch_size)
        if None not in (accumulation_steps, micro_batch_size):
            raise FzeroError("Loader: give accumulation_steps or micro_batch_size, not both")
        self._whole, self._deals = accumulation_steps is None, micro_batch_size is not None
        parts = check_count("Loader", "accumulation_steps", 1 if self._whole else accumulation_steps)
        index, count = (job.rank(), job.world_size()) if layout is None else data_shard(layout)
        world_size = count if world_size is None else world_size
        self._world_size = check_count("Loader", "world_size", world_size)
        self._rank = check_count("Loader", "rank", index if rank is None else rank, low=0)
        if self._rank >= self._world_size:
            raise FzeroError(f"Loader: rank must be below world_size ({world_size}), not {self._rank}")
        self._micro_size = -(-self._batch_size // (self._world_size * parts))
        if self._deals:
            self._micro_size = check_count("Loader", "micro_batch_size", micro_batch_size)
        self._size, self._shuffle, self._drop_last = len(dataset), bool(shuffle), drop_last
        self._seed = check_count("Loader", "seed", seed, low=0)
        if not len(self):
            raise FzeroError(
                f"Loader: a dataset of {self._size} samples gives no batch of {batch_size} with "
                f"drop_last={drop_last}; add samples" + (", or turn drop_last off" if self._size else "")
            )
        self._epoch = self._sample = 0
        self._pass: object = None
        # One DataLoader for all epochs keeps persistent workers, and its own generator spares the global one.
        self._indices, self._generator = _Indices(), torch.Generator()
        if self._deals:
            dataset = _Seeded(dataset, options.get("collate_fn") or default_collate)
            options["collate_fn"] = _as_it_is
        self._loader = DataLoader(dataset, batch_sampler=self._indices, generator=self._generator, **options)
        self._worker_init = self._loader.worker_init_fn

    def __len__(self) -> int:
        """Steps in a whole epoch: the same on every rank."""
        return len(self._starts(0))

    @property
    def epoch(self) -> int:
        """The number of epochs finished."""
        return self._epoch

    @property
    def position(self) -> dict[str, Any]:
        """Where the next batch starts, as JSON for a checkpoint's `extra`. The same on every rank."""
        order = {"size": self._size, "shuffle": self._shuffle, "seed": self._seed}
        return {"epoch": self._epoch, "sample": self._sample, **order}

    def seek(self, position: Mapping[str, Any]) -> None:
        """Continues from a saved `position`. The world size and the batch size may differ."""
        if not isinstance(position, Mapping) or position.keys() != self.position.keys():
            raise FzeroError(f"Loader.seek: expected a saved loader.position, not {position!r}")
        for key in ("size", "shuffle", "seed"):
            if position[key] != self.position[key]:
                raise FzeroError(
                    f"Loader.seek: the position was saved with {key}={position[key]!r}, but this loader has "
                    f"{self.position[key]!r}; use the same dataset and order, or start without seek"
                )
        epoch, sample = (check_count("Loader.seek", key, position[key], low=0) for key in ("epoch", "sample"))
        self._pass = None
        self._move_to(epoch, sample)

    def endless(self) -> Iterator[Microbatches]:
        """One epoch after another, from `position` on, for a run that is counted in steps."""
        while True:
            yield from self

    def __iter__(self) -> Iterator[Microbatches]:
        self._pass = this_pass = object()
        epoch, starts, order = self._epoch, self._starts(self._sample), np.arange(self._size)
        if self._shuffle:
            # RandomState's algorithms are frozen, so the order outlives an upgrade of numpy.
            np.random.RandomState(np.random.MT19937([self._seed, epoch])).shuffle(order)
        self._indices.source = (x for start in starts for x in self._requests(order, start, epoch))
        entropy = np.random.SeedSequence([self._seed, epoch, self._sample, self._rank])
        self._generator.manual_seed(int(entropy.generate_state(1)[0]))
        loaded = (
            start_workers(self._loader, self._worker_init) if self._loader.num_workers else iter(self._loader)
        )
        for start in starts:
            if self._pass is not this_pass:
                raise FzeroError("Loader: a seek or a newer loop has moved this loader; start a new loop")
            mine = self._share(order, start)
            batch = list(itertools.islice(loaded, len(mine)))
            self._move_to(epoch, start + self._batch_size)
            if self._deals:
                yield _Dealt(batch)
            elif self._whole and mine:
                stacked = self._loader.collate_fn is default_collate
                yield _Collated(batch[0], len(mine[0]), self._micro_size, stacked)
            else:
                yield _Share(batch)

    def _starts(self, sample: int) -> range:
        return range(sample, self._size - (self._batch_size - 1 if self._drop_last else 0), self._batch_size)

    def _move_to(self, epoch: int, sample: int) -> None:
        self._epoch, self._sample = (epoch, sample) if self._starts(sample) else (epoch + 1, 0)

    def _share(self, order: np.ndarray, start: int) -> list[np.ndarray]:
        samples, size = order[start : start + self._batch_size], self._micro_size
        if self._deals:
            return [
                samples[at : at + size] for at in range(0, len(samples), size)[self._rank :: self._world_size]
            ]
        mine = np.array_split(samples, self._world_size)[self._rank]
        return [mine[at : at + size] for at in range(0, len(mine), size)]

    def _requests(self, order: np.ndarray, start: int, epoch: int) -> list[Any]:
        """What the DataLoader is to fetch."""
        indices = [micro.tolist() for micro in self._share(order, start)]
        return (
            [[_Request(each, (self._seed, epoch, each[0]))] for each in indices] if self._deals else indices
        )


class _Indices:
    """A batch sampler whose contents are set for each pass."""

    source: Iterator[list[int]]

    def __iter__(self) -> Iterator[list[int]]:
        return self.source


class _Request(NamedTuple):
    indices: list[int]
    seed: tuple[int, ...]


@dataclass(frozen=True)
class _Seeded:
    """Reads and collates a microbatch under a seed of its own, whichever rank or worker does it."""

    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, request: _Request) -> Any:
        with seeded(HOST, request.seed):
            fetch = getattr(self.dataset, "__getitems__", None)
            batch = self.collate(
                fetch(request.indices) if fetch else [self.dataset[i] for i in request.indices]
            )
        for owner in (self.dataset, self.collate):
            if any(isinstance(x, _GENERATORS) for x in getattr(owner, "__dict__", {}).values()):
                warnings.warn(
                    f"fzero: {type(owner).__name__} has a random generator of its own, whose draws depend "
                    "on the world size; leave out its seed, so that it uses the global ones",
                    stacklevel=1,
                )
        return batch


def _as_it_is(fetched: list[Any]) -> Any:
    return fetched[0]


class _Dealt(Microbatches):
    """How many of these a rank gets follows from the world size, so the chain's `accumulate` is no limit."""

    def _split(self, k: int) -> list[Any]:
        return list(self)


class _Share(Microbatches):
    """Microbatches that were cut from a rank's share of the samples."""

    _follows_world_size = True


class _Collated(_Share):
    """A rank's part of a loader's batch, collated in one piece, which a step may still divide.

    It has `rows` samples, of the `most` that a rank ever gets. Microbatches are sized for `most`, so a short
    batch gives fewer of them, not smaller ones. It is `stacked` if torch's `default_collate` made it.
    """

    def __init__(self, batch: Any, rows: int, most: int, stacked: bool) -> None:
        super().__init__([batch])
        self.rows, self.most, self.stacked = rows, most, stacked

    def _split(self, k: int) -> list[Any]:
        (batch,), rows, size = self, self.rows, -(-self.most // k)
        if rows <= size:
            return [batch]
        fix = f"give the Loader accumulation_steps={k}, and it collates each microbatch by itself"
        splitter = Splitter(k, fix, rows, self.stacked)
        root = splitter.read(batch)
        if not (columns := root.columns()):
            raise splitter.refuse(f"finds no rows in this {type(batch).__name__}")
        for column in columns:
            if column.rows != rows:
                raise splitter.refuse(
                    f"cannot split {column.name}, of length {column.rows}, among {rows} samples"
                )
        return [root.cut(partial(_piece, at, size)) for at in range(0, rows, size)]


def _piece(start: int, size: int, rows: int) -> slice:
    return slice(start, min(start + size, rows))
