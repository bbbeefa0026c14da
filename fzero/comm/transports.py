"""The ways in which tensors travel among the ranks of a group. A new one gets a line in `choose`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fzero.comm.job import native_forced, transfer
from fzero.storage.slab import Wait

# Sends between pairs cost the host two calls a peer, so larger groups take gloo's own collectives.
_PAIRWISE_RANKS = 32

# torch 2.13 renamed these two, and warns about the old names.
_all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def _wait(*works: dist.Work) -> Wait:
    return lambda: [transfer(work.wait) for work in works]


class Transport:
    """The backend's own collectives, and the interface of every other transport.

    Each method starts a transfer, and returns a function that waits for it. `Group` says what they compute.
    """

    connections = 1  # how many process groups of the same ranks the constructor takes

    def __init__(self, *groups: dist.ProcessGroup) -> None:
        self._group, self._groups = groups[0], groups
        self.rank, self.size = self._group.rank(), self._group.size()

    def all_reduce(self, tensor: Tensor, op: str) -> Wait:
        return _wait(dist.all_reduce(tensor, getattr(dist.ReduceOp, op), self._group, async_op=True))

    def broadcast(self, tensor: Tensor) -> Wait:
        return _wait(dist.broadcast(tensor.view(torch.uint8), group=self._group, group_src=0, async_op=True))

    def all_gather(self, whole: Tensor, shard: Tensor | None) -> Wait:
        sent = self._shard(whole, self.rank) if shard is None else shard
        # As bytes, because NCCL lacks some integer types.
        return _wait(_all_gather(whole.view(torch.uint8), sent.view(torch.uint8), self._group, async_op=True))

    def scratch_size(self, numel: int, in_place: bool) -> int:
        return 0

    def reduce_scatter(self, whole: Tensor, out: Tensor | None, scratch: Tensor) -> Wait:
        total = self._shard(whole, self.rank) if out is None else out
        return _wait(_reduce_scatter(total, whole, group=self._group, async_op=True))

    def all_to_all(self, received: Tensor, sent: Tensor, sizes: list[int], sent_sizes: list[int]) -> Wait:
        return _wait(dist.all_to_all_single(received, sent, sizes, sent_sizes, self._group, async_op=True))

    def _shard(self, whole: Tensor, rank: int) -> Tensor:
        size = len(whole) // self.size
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

    def scratch_size(self, numel: int, in_place: bool) -> int:
        return numel // self.size * (self.size - 1 if in_place else self.size - 2)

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

    def _peers(self) -> list[int]:
        return [(self.rank + step) % self.size for step in range(1, self.size)]

    def _others(self, whole: Tensor) -> list[Tensor]:
        return [self._shard(whole, peer) for peer in self._peers()]

    def _swap(self, received: Sequence[Tensor], sent: Sequence[Tensor]) -> Wait:
        inward, outward = zip(received, self._peers(), strict=True), zip(sent, self._peers(), strict=True)
        works = [transfer(self._groups[peer < self.rank].recv, [part], peer, 0) for part, peer in inward]
        works += [transfer(self._groups[peer > self.rank].send, [part], peer, 0) for part, peer in outward]
        return _wait(*works)


def choose(device_type: str, ranks: int) -> type[Transport]:
    """The transport for a group of this many ranks. All of them must come to the same answer."""
    pairwise = device_type == "cpu" and ranks <= _PAIRWISE_RANKS and not native_forced()
    return Pairwise if pairwise else Transport
