"""The ranks' shards of a unit side by side in one mapping, so that gathering it copies next to nothing."""

import mmap
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from fzero.layout.units import round_up
from fzero.storage.arena import READ_WRITE, PeerOffset, adopt, libc, map_pages
from fzero.storage.swap import PAGE_BYTES

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
# What /proc/self/pagemap says of a page, in the three highest of its 64 bits.
_PRESENT, _SWAPPED = 0b100, 0b010  # the lowest is set if it still belongs to a file


class _Edge(NamedTuple):
    """Bytes of a mosaic that are a copy of those at `offset` in an arena."""

    part: slice
    fd: int
    offset: int


class Mosaic:
    """`flat` shows the shards as they are now, except in the pages where two meet, which `refresh` copies.

    The mapping is private. A stray write to it gives this rank a copy of the page and reaches no other rank,
    and `undo_writes` finds it.
    """

    def __init__(self, shards: Sequence[PeerOffset], numel: int, dtype: torch.dtype) -> None:
        self.shards, size = tuple(shards), numel * dtype.itemsize
        flags, total = mmap.MAP_PRIVATE | _MAP_NORESERVE, size * len(shards)
        self._address = map_pages(total, READ_WRITE, flags | mmap.MAP_ANONYMOUS)
        memory = adopt(self._address, total)
        with torch.inference_mode(False):
            self.flat = memory.view(dtype)
        self._mapped = np.zeros(round_up(total, PAGE_BYTES) // PAGE_BYTES, bool)  # by page
        self._bytes = memory.numpy().data
        self._edges: list[_Edge] = []
        for index, (arena, offset) in enumerate(shards):
            start, stop = index * size, (index + 1) * size
            first, last = round_up(start, PAGE_BYTES), stop // PAGE_BYTES * PAGE_BYTES
            origin = offset - start  # where the unit would begin in this arena
            if first < last and origin % PAGE_BYTES == 0:
                at = self._address + first
                map_pages(last - first, READ_WRITE, flags | _MAP_FIXED, arena.fd, origin + first, at)
                self._mapped[first // PAGE_BYTES : last // PAGE_BYTES] = True
                edges = [(start, first), (last, stop)]
            else:
                edges = [(start, stop)]
            self._edges += [_Edge(slice(a, b), arena.fd, origin + a) for a, b in edges if a < b]

    def refresh(self) -> None:
        for edge in self._edges:
            os.preadv(edge.fd, [self._bytes[edge.part]], edge.offset)

    def undo_writes(self) -> range:
        """Makes pages that were written to show the shards again. Returns the elements of the first."""
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            entries = os.pread(file.fileno(), 8 * len(self._mapped), self._address // PAGE_BYTES * 8)
        flags = np.frombuffer(entries, np.uint64) >> 61
        written = list(np.flatnonzero(self._mapped & ((flags == _PRESENT) | (flags == _SWAPPED))))
        for edge in self._edges:
            copy = self._bytes[edge.part].tobytes()
            if copy != os.pread(edge.fd, len(copy), edge.offset):
                written.append(edge.part.start // PAGE_BYTES)
        if not written:
            return range(0)
        libc().madvise(self._address, self.flat.nbytes, mmap.MADV_DONTNEED)
        self.refresh()
        page_numel = PAGE_BYTES // self.flat.itemsize
        return range(written[0] * page_numel, (written[0] + 1) * page_numel)
