"""The ways in which tensors travel among the ranks of a group. A new one gets a line in `choose`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fzero.comm.channel import Channel
from fzero.comm.job import native_forced
from fzero.storage.arena import Arena
from fzero.storage.mosaic import Mosaic
from fzero.storage.slab import Wait, no_wait

# Sends between pairs cost the host two calls a peer, so larger groups take gloo's own collectives.
_PAIRWISE_RANKS = 32

# torch 2.13 renamed these two, and warns about the old names.
_all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Transport:
    """The backend's own collectives, and the interface of every other transport.

    Each method starts a transfer, and returns a function that waits for it. `Group` says what they compute.
    """

    connections = 1  # how many process groups of the same ranks the constructor takes
    arena: Arena | None = None  # where tensors travel fastest from

    def __init__(self, channel: Channel, *groups: dist.ProcessGroup) -> None:
        self._channel, self._group, self._groups = channel, groups[0], groups
        self.rank, self.size = self._group.rank(), self._group.size()

    def all_reduce(self, tensor: Tensor, op: str) -> Wait:
        return self._start(dist.all_reduce, tensor, getattr(dist.ReduceOp, op))

    def broadcast(self, tensor: Tensor, source: int) -> Wait:
        return self._start(partial(dist.broadcast, group_src=source), tensor.view(torch.uint8))

    def all_gather(self, whole: Tensor, shard: Tensor | None) -> Wait:
        sent = self._shard(whole, self.rank) if shard is None else shard
        # As bytes, because NCCL lacks some integer types.
        return self._start(_all_gather, whole.view(torch.uint8), sent.view(torch.uint8))

    def all_gather_late(self, whole: Tensor) -> Wait:
        sent = self._shard(whole, self.rank)
        work = self._work(_all_gather, whole.view(torch.uint8), sent.view(torch.uint8))
        return self._channel.detach(work)

    def map_shards(
        self, shards: Mapping[Hashable, Tensor], kept: Mapping[Hashable, Mosaic]
    ) -> dict[Hashable, Mosaic]:
        return {}

    def scratch_size(self, nbytes: int, in_place: bool) -> int:
        return 0

    def reduce_scatter(self, whole: Tensor, out: Tensor | None, scratch: Tensor) -> Wait:
        return self._start(_reduce_scatter, self._shard(whole, self.rank) if out is None else out, whole)

    def all_to_all(self, received: Tensor, sent: Tensor, sizes: list[int], sent_sizes: list[int]) -> Wait:
        if not sent.numel() and dist.is_initialized() and dist.get_backend() == "fake":
            return no_wait  # that backend makes up what arrives from what is sent
        return self._start(dist.all_to_all_single, received, sent, sizes, sent_sizes)

    def folds_in_scratch(self, nbytes: int) -> bool:
        return True

    def fold(self, whole: Tensor, total: Tensor, scratch: Tensor, add: bool) -> Wait:
        sizes = [len(total)] * self.size
        arrived = self.all_to_all(scratch, whole, sizes, sizes)
        return partial(_add_on_arrival, arrived, total, scratch.split(sizes), add)

    def sum_now(self, tensor: Tensor) -> None:
        self.all_reduce(tensor, "SUM")()

    def _start(self, collective: Callable[..., object], *args: object) -> Wait:
        return partial(self._channel.wait, self._work(collective, *args))

    def _work(self, collective: Callable[..., object], *args: object) -> dist.Work:
        return self._channel.start(self._group, partial(collective, *args, group=self._group, async_op=True))

    def _shard(self, whole: Tensor, rank: int) -> Tensor:
        size = whole.shape[0] // self.size
        return whole[rank * size : (rank + 1) * size]


class Pairwise(Transport):
    """Sends between pairs of CPU ranks. gloo's own all-gather and reduce-scatter take four times as long."""

    connections = 2  # gloo locks a connection while it writes, so each direction gets its own

    def all_gather(self, whole: Tensor, shard: Tensor | None) -> Wait:
        own = self._shard(whole, self.rank)
        wait = self._swap(self._others(whole), [own if shard is None else shard] * (self.size - 1))
        if shard is not None:
            own.copy_(shard)
        return wait

    def scratch_size(self, nbytes: int, in_place: bool) -> int:
        return nbytes // self.size * (self.size - 1 if in_place else self.size - 2)

    def reduce_scatter(self, whole: Tensor, out: Tensor | None, scratch: Tensor) -> Wait:
        own = self._shard(whole, self.rank)
        spare = list(scratch.view(-1, len(own)))
        # The first peer's part lands straight in `out`, which saves a pass over it.
        total, received, terms = (own, spare, spare) if out is None else (out, [out, *spare], [own, *spare])
        swapped = self._swap(received, self._others(whole))

        def wait() -> None:
            swapped()
            for term in terms:
                total.add_(term)

        return wait

    def all_to_all(self, received: Tensor, sent: Tensor, sizes: list[int], sent_sizes: list[int]) -> Wait:
        # gloo's own runs on a thread, which may keep `sent` alive past the wait and so raise the peak.
        into, parts, peers = received.split(sizes), sent.split(sent_sizes), self._peers()
        wait = self._swap([into[peer] for peer in peers], [parts[peer] for peer in peers])
        into[self.rank].copy_(parts[self.rank])
        return wait

    def fold(self, whole: Tensor, total: Tensor, scratch: Tensor, add: bool) -> Wait:
        terms = list(scratch.view(self.size, -1))
        terms[self.rank] = self._shard(whole, self.rank)
        arrived = self._swap([terms[peer] for peer in self._peers()], self._others(whole))
        return partial(_add_on_arrival, arrived, total, terms, add)

    def sum_now(self, tensor: Tensor) -> None:
        if self.size > 2:
            return super().sum_now(tensor)
        other = torch.empty_like(tensor)  # one hop, where a ring takes two and a thread
        self._swap([other], [tensor])()
        tensor.add_(other)

    def _peers(self) -> list[int]:
        return [(self.rank + step) % self.size for step in range(1, self.size)]

    def _others(self, whole: Tensor) -> list[Tensor]:
        return [self._shard(whole, peer) for peer in self._peers()]

    def _swap(self, received: Sequence[Tensor], sent: Sequence[Tensor]) -> Wait:
        works = []
        for part, peer in zip(received, self._peers(), strict=True):
            group = self._groups[peer < self.rank]
            works.append(self._channel.start(group, partial(group.recv, [part], peer, 0)))
        for part, peer in zip(sent, self._peers(), strict=True):
            group = self._groups[peer > self.rank]
            works.append(self._channel.start(group, partial(group.send, [part], peer, 0)))
        return lambda: list(map(self._channel.wait, works))


def _add_on_arrival(arrived: Wait, total: Tensor, terms: Sequence[Tensor], add: bool) -> None:
    arrived()
    add_in_order(total, terms, add)


def add_in_order(total: Tensor, terms: Sequence[Tensor], add: bool) -> None:
    """Rounds to the dtype of `total` after each term."""
    if not add and len(terms) > 1 and terms[0].dtype == total.dtype:
        torch.add(terms[0], terms[1], out=total)  # which saves a pass
        terms = terms[2:]
    elif not add:
        total.copy_(terms[0])
        terms = terms[1:]
    for term in terms:
        total.add_(term)


def choose(device_type: str, ranks: int) -> type[Transport]:
    """The transport for a group of this many ranks. All of them must come to the same answer."""
    pairwise = device_type == "cpu" and ranks <= _PAIRWISE_RANKS and not native_forced()
    return Pairwise if pairwise else Transport
