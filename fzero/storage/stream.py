"""Brings pieces of slabs to where they are worked on, so that reading, work and writing overlap."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from fzero.layout.units import PAGE_NUMEL
from fzero.storage.slab import Slab, Stored, Wait

T = TypeVar("T")


class Access(NamedTuple):
    slab: Slab
    reads: bool
    writes: bool


Jobs = Iterable[tuple[T, range, Mapping[str, Access]]]  # the caller's tag, some elements, and slabs by name


@dataclass
class _Buffer:
    memory: Tensor
    transfers: list[Wait] = field(default_factory=list)  # that are still using it

    def drain(self) -> None:
        while self.transfers:
            self.transfers.pop()()


def tile_numel(buffer_bytes: int, bytes_per_element: int) -> int:
    return buffer_bytes // bytes_per_element // PAGE_NUMEL * PAGE_NUMEL


def stream(jobs: Jobs[T], memories: Sequence[Tensor]) -> Iterator[tuple[T, range, dict[str, Stored]]]:
    """Cuts each job's range into tiles, and yields each tile's tensors on the device of `memories`.

    What was to be written goes back when the caller asks for the next tile. Slabs that already lie on that
    device are lent as views. Each of `memories` must hold a page of elements of every slab in a job.
    """
    buffers = [_Buffer(memory) for memory in memories]
    tiles = (_Tile(*tile, buffer) for tile, buffer in zip(_cut(jobs, len(memories[0])), cycle(buffers)))
    try:
        loading = deque(islice(tiles, max(1, len(buffers) - 1)))  # one buffer is left to the last writes
        while loading:
            tile = loading.popleft()
            tile.buffer.drain()
            yield tile.job, tile.part, tile.tensors
            tile.write_back()
            loading.extend(islice(tiles, 1))
        for buffer in buffers:
            buffer.drain()
    finally:
        # After an error, no transfer may go on using the buffers.
        for wait in (wait for buffer in buffers for wait in buffer.transfers):
            with suppress(Exception):
                wait()


def _cut(jobs: Jobs[T], nbytes: int) -> Jobs[T]:
    for job, span, accesses in jobs:
        size = tile_numel(nbytes, sum(access.slab.dtype.itemsize for access in accesses.values()))
        for start in range(span.start, span.stop, size):
            yield job, range(start, min(start + size, span.stop)), accesses


class _Tile(Generic[T]):
    """As much of a job as one buffer holds. Making one starts its reads."""

    def __init__(self, job: T, part: range, accesses: Mapping[str, Access], buffer: _Buffer) -> None:
        self.job, self.part, self.buffer = job, part, buffer
        self.tensors: dict[str, Stored] = {}
        self._to_write: list[tuple[Slab, range, Tensor]] = []
        buffer.drain()
        free = buffer.memory
        for name, access in accesses.items():
            nbytes = len(part) * access.slab.dtype.itemsize
            self.tensors[name], free = self._bring(access, free[:nbytes]), free[nbytes:]

    def _bring(self, access: Access, room: Tensor) -> Stored:
        tensors = []
        for slab, part in access.slab.layers(self.part):
            if (tensor := slab.view(part, room.device)) is None:
                nbytes = len(part) * slab.dtype.itemsize
                tensor, room = room[:nbytes].view(slab.dtype), room[nbytes:]
                if access.reads:
                    self.buffer.transfers.append(slab.read(part, tensor))
                if access.writes:
                    self._to_write.append((slab, part, tensor))
            tensors.append(tensor)
        return access.slab.join(tensors)

    def write_back(self) -> None:
        for slab, part, tensor in self._to_write:
            self.buffer.transfers.append(slab.write(part, tensor))
