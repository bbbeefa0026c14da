"""Joins tensors whose blocks are strided, for a save: a file holds only flat ranges of a whole tensor."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from torch import Tensor

from fzero.checkpoint.contents import CHUNK_BYTES
from fzero.layout.mesh import Grid
from fzero.state.redistribute import SHARES, Distribution, redistribute
from fzero.state.tensors import LogicalTensor
from fzero.state.topology import Topology


class Joiner:
    """Brings each tensor whole to one of its primary holders, in waves of one for each holder.

    So the holders write at the same time, and each needs room for one tensor. All go through the waves in
    one order, as their files ask for them.
    """

    def __init__(self, topology: Topology, tensors: Iterable[LogicalTensor]) -> None:
        self._topology = topology
        self._waves: deque[list[LogicalTensor]] = deque()
        self._joined: dict[LogicalTensor, Tensor] = {}
        self.own: list[LogicalTensor] = []  # those that this rank gets
        by_grid: dict[Grid, list[LogicalTensor]] = defaultdict(list)
        for held in sorted(tensors, key=lambda held: (-held.dtype.itemsize, -held.numel)):
            by_grid[topology.plan.grid(topology.plan.locations[held.path].unit)].append(held)
        for grid, each in by_grid.items():
            size = len(grid.holders)
            if grid.primary:
                self._waves += (each[first : first + size] for first in range(0, len(each), size))
                self.own += each[grid.holder :: size]

    def chunks(self, held: LogicalTensor) -> Iterator[Tensor]:
        while held not in self._joined:
            self._next_wave()
        yield from self._joined.pop(held).split(CHUNK_BYTES // held.dtype.itemsize)

    def finish(self) -> None:
        while self._waves:
            self._next_wave()

    def _next_wave(self) -> None:
        for holder, held in enumerate(self._waves.popleft()):
            share, target = held.share().to(self._topology.device), Distribution(True, {held.path: holder})
            whole = redistribute(self._topology, {held: share}, SHARES, target)[held]
            if whole.numel():
                self._joined[held] = whole.view(-1).cpu()
