"""Brings pieces of slabs to where they are worked on, so that reading, work and writing overlap."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from fzero.layout.units import PAGE_NUMEL
from fzero.storage.slab import Slab, Wait

T = TypeVar("T")


@dataclass(frozen=True)
class Access:
    slab: Slab
    reads: bool
    writes: bool


def stream(
    jobs: Iterable[tuple[T, range, Mapping[str, Access]]], buffers: Sequence[Tensor]
) -> Iterator[tuple[T, range, dict[str, Tensor]]]:
    """Cuts each job's range into tiles, and yields each tile's tensors on the device of `buffers`.

    What was to be written goes back when the caller asks for the next tile. Slabs that already lie on that
    device are lent as views. A buffer must hold a page of elements of every slab in a job.
    """
    device = buffers[0].device
    tiles = _tiles(jobs, len(buffers[0]))
    free: deque[tuple[Tensor, list[Wait]]] = deque((buffer, []) for buffer in buffers)
    loading: deque[tuple[T, range, Mapping[str, Access], dict[str, Tensor], Tensor, list[Wait]]] = deque()
    try:
        while True:
            # One buffer is left to the tile that is being written.
            while len(loading) < max(1, len(buffers) - 1) and (tile := next(tiles, None)):
                _drain(free[0][1])
                buffer, waits = free.popleft()
                tensors: dict[str, Tensor] = {}
                loading.append((*tile, tensors, buffer, waits))
                _load(tile[1], tile[2], buffer, tensors, waits)
            if not loading:
                break
            job, part, accesses, tensors, buffer, waits = loading[0]
            _drain(waits)
            yield job, part, tensors
            for name, access in accesses.items():
                if access.writes and access.slab.view(part, device) is None:
                    waits.append(access.slab.write(part, tensors[name]))
            free.append(loading.popleft()[-2:])
        for _, waits in free:
            _drain(waits)
    finally:
        # After an error, no transfer may go on using the buffers.
        for waits in [each[1] for each in free] + [each[5] for each in loading]:
            for wait in waits:
                with suppress(Exception):
                    wait()


def _tiles(
    jobs: Iterable[tuple[T, range, Mapping[str, Access]]], nbytes: int
) -> Iterator[tuple[T, range, Mapping[str, Access]]]:
    for job, span, accesses in jobs:
        size = (
            nbytes
            // sum(access.slab.dtype.itemsize for access in accesses.values())
            // PAGE_NUMEL
            * PAGE_NUMEL
        )
        for start in range(span.start, span.stop, size):
            yield job, range(start, min(start + size, span.stop)), accesses


def _load(
    part: range, accesses: Mapping[str, Access], buffer: Tensor, tensors: dict[str, Tensor], waits: list[Wait]
) -> None:
    offset = 0
    for name, access in accesses.items():
        tensor = access.slab.view(part, buffer.device)
        if tensor is None:
            nbytes = len(part) * access.slab.dtype.itemsize
            tensor = buffer[offset : offset + nbytes].view(access.slab.dtype)
            offset += nbytes
            if access.reads:
                waits.append(access.slab.read(part, tensor))
        tensors[name] = tensor


def _drain(waits: list[Wait]) -> None:
    while waits:
        waits.pop()()
