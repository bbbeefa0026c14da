"""The transport for CPU ranks of one host, which read each other's tensors where they lie."""

import math
import weakref
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from fzero.comm import job
from fzero.comm.channel import Channel
from fzero.comm.reader import Reader
from fzero.comm.signals import Signals
from fzero.comm.transports import Pairwise, add_in_order
from fzero.errors import FzeroError
from fzero.storage.arena import Address, PeerArena, PeerOffset, open_peer, own_arena
from fzero.storage.device import HOST
from fzero.storage.mosaic import Mosaic
from fzero.storage.slab import Wait
from fzero.storage.swap import PAGE_BYTES

_SMALL = 1 << 18  # bytes, below which sending a tensor is as quick as signalling that it can be read
# One thread reads for all groups of a channel, in the order in which the collectives were started.
_readers: weakref.WeakKeyDictionary[Channel, Reader] = weakref.WeakKeyDictionary()


def least_shared() -> float:
    """The bytes of the smallest tensor that is shared rather than sent."""
    forced = job.forced_transport()
    if forced == "pairwise" or dist.get_backend() == "fake":
        return math.inf
    return 1 if forced == "shared" else _SMALL


class _Work(NamedTuple):
    wait: Wait


class SharedMemory(Pairwise):
    """A collective is three moves: the ranks say where their tensors lie, read, and say that they are done.

    A tensor outside the arena is first copied into it. Small ones, and the other collectives, are sent.
    """

    def __init__(self, channel: Channel, *groups: dist.ProcessGroup) -> None:
        super().__init__(channel, *groups)
        if channel not in _readers:
            _readers[channel] = Reader()
        self._reader, self._least = _readers[channel], least_shared()
        self._arenas: list[PeerArena] = []  # by rank

    def connect(self) -> bool:
        """Whether every rank of the group can read every other's memory. All get the same answer."""
        self._submit(lambda: None)()  # what an error has left with the reader must be over
        problem, own, ready = "another rank cannot share memory", [0, 0, 0, 0], False
        try:
            address, self._signals = _tried_arena(), Signals(self.rank)
            own = [*address, self._signals.fd]
        except (OSError, AttributeError, FzeroError) as error:  # only Linux has `os.memfd_create`
            problem = str(error)
        rows = self._exchange(own)
        addresses, pipes = [Address(*row[:-1]) for row in rows], [row[-1] for row in rows]
        if all(each.pid for each in addresses):
            try:
                self._arenas = [open_peer(each) for each in addresses]  # this proves that the pids are theirs
                self._signals.connect([each.pid for each in addresses], pipes)
                self._channel.signals.add(self._signals)
                ready = True
            except (OSError, AttributeError) as error:
                problem = f"the ranks may not be of one host, user and container ({error})"
        if all(each for (each,) in self._exchange([ready])):
            self.arena = own_arena()
        elif job.forced_transport() == "shared":
            raise FzeroError(f"FZERO_COLLECTIVES is 'shared', but {problem}; unset it")
        return self.arena is not None

    def map_shards(
        self, shards: Mapping[Hashable, Tensor], kept: Mapping[Hashable, Mosaic]
    ) -> dict[Hashable, Mosaic]:
        large = {key: shard for key, shard in shards.items() if shard.nbytes * self.size >= self._least}
        if not large:
            return {}
        offsets = [own_arena().offset_of(shard) for shard in large.values()]
        by_rank = self._exchange([-1 if offset is None else offset for offset in offsets])
        mosaics = {}
        for (key, shard), column in zip(large.items(), zip(*by_rank, strict=True), strict=True):
            if min(column) >= 0:
                places = tuple(map(PeerOffset, self._arenas, column))
                same = key in kept and kept[key].shards == places
                mosaics[key] = kept[key] if same else Mosaic(places, len(shard), shard.dtype)
                mosaics[key].refresh()
        return mosaics

    def all_gather(self, whole: Tensor, shard: Tensor | None) -> Wait:
        if whole.nbytes < self._least:
            return super().all_gather(whole, shard)

        def read(own: Tensor, others: list[Tensor]) -> None:
            for part, other in zip(self._others(whole), others, strict=True):
                part.copy_(other)
            if shard is not None:
                self._shard(whole, self.rank).copy_(shard)

        return self._share(self._shard(whole, self.rank) if shard is None else shard, read)

    def scratch_size(self, nbytes: int, in_place: bool) -> int:
        return 0 if nbytes >= self._least else super().scratch_size(nbytes, in_place)

    def reduce_scatter(self, whole: Tensor, out: Tensor | None, scratch: Tensor) -> Wait:
        if whole.nbytes < self._least:
            return super().reduce_scatter(whole, out, scratch)

        def read(own: Tensor, others: list[Tensor]) -> None:
            total = self._shard(whole, self.rank)
            target = total if out is None else out
            for other in others:
                total = torch.add(total, self._shard(other, self.rank), out=target)

        return self._share(whole, read)

    def folds_in_scratch(self, nbytes: int) -> bool:
        return nbytes < self._least

    def fold(self, whole: Tensor, total: Tensor, scratch: Tensor, add: bool) -> Wait:
        if whole.nbytes < self._least:
            return super().fold(whole, total, scratch, add)

        def read(own: Tensor, others: list[Tensor]) -> None:
            by_rank = dict(zip([self.rank, *self._peers()], [own, *others], strict=True))
            add_in_order(total, [self._shard(by_rank[rank], self.rank) for rank in range(self.size)], add)

        return self._share(whole, read)

    def all_reduce(self, tensor: Tensor, op: str) -> Wait:
        sums_floats = op == "SUM" and tensor.is_floating_point() and tensor.is_contiguous()
        if not sums_floats or tensor.nbytes < self._least:
            return super().all_reduce(tensor, op)
        flat = tensor.view(-1)

        def add(own: Tensor, others: list[Tensor]) -> None:
            total = own.tensor_split(self.size)[self.rank]
            for other in others:
                total += other.tensor_split(self.size)[self.rank]

        def collect(own: Tensor, others: list[Tensor]) -> None:
            parts = flat.tensor_split(self.size)
            parts[self.rank].copy_(own.tensor_split(self.size)[self.rank])
            for peer, other in zip(self._peers(), others, strict=True):
                parts[peer].copy_(other.tensor_split(self.size)[peer])

        return self._share(flat, add, collect)

    def _share(self, tensor: Tensor, *passes: Callable[[Tensor, list[Tensor]], None]) -> Wait:
        """Runs each pass on this rank's `tensor` and on its peers', and waits until they have done so too."""
        arena = own_arena()
        if arena.offset_of(tensor) is None:
            tensor = arena.allocate(len(tensor), tensor.dtype).copy_(tensor)

        def run() -> None:
            offsets = self._signals.meet(cast(int, arena.offset_of(tensor)))
            places = [PeerOffset(self._arenas[peer], offsets[peer]) for peer in self._peers()]
            meetings = len(passes)
            try:
                others = arena.counterparts(tensor, places)
                for read in passes:
                    with torch.inference_mode():
                        read(tensor, others)
                    meetings -= 1
                    self._signals.meet()
            finally:
                for _ in range(meetings):  # after an error, or later messages would pair up wrongly
                    self._signals.meet()

        return self._submit(run)

    def _submit(self, task: Callable[[], None]) -> Wait:
        work = self._channel.start(self._group, lambda: _Work(self._reader.submit(task).result))
        return partial(self._channel.wait, work)

    def _exchange(self, numbers: list[int]) -> list[list[int]]:
        """Every rank's `numbers`."""
        table = torch.tensor([numbers] * self.size, dtype=torch.int64, device=HOST)
        self._swap([table[peer] for peer in self._peers()], [table[self.rank]] * (self.size - 1))()
        return table.tolist()


def _tried_arena() -> Address:
    """This rank's, if private mappings follow their file and show writes. Some sandboxes' do not."""
    arena = own_arena()
    page = arena.allocate(PAGE_BYTES, torch.uint8)
    mosaic = Mosaic(
        [PeerOffset(open_peer(arena.address), cast(int, arena.offset_of(page)))], len(page), page.dtype
    )
    before = int(mosaic.flat[0])
    page[0] = 1
    follows = (before, int(mosaic.flat[0])) == (0, 1) and not mosaic.undo_writes()
    mosaic.flat[0] = 2
    if not (follows and mosaic.undo_writes() and mosaic.flat[0] == 1):
        raise OSError("this system's memory mappings do not behave as Linux's do")
    return arena.address
