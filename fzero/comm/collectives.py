"""Every collective that carries tensors. Each starts at once, and returns a function that waits for it."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fzero.comm.transports import Transport, add_in_order
from fzero.storage.mosaic import Mosaic
from fzero.storage.slab import Wait, no_wait


@dataclass
class Traffic:
    """What this process has issued. Bytes are those that a ring sends from one rank."""

    collectives: int = 0
    sent_bytes: int = 0
    votes: int = 0

    def record(self, collective: str, tensor: Tensor, ranks: int, sent_bytes: int) -> None:
        self.collectives += 1
        self.sent_bytes += sent_bytes


traffic = Traffic()


class Group:
    """Some ranks, in ascending order. Without a transport it is this rank alone, and nothing travels."""

    def __init__(
        self, transport: Transport | None = None, record: Callable[..., None] = traffic.record
    ) -> None:
        self._transport, self._record, self.alone = transport, record, transport is None
        self.rank, self.size = (transport.rank, transport.size) if transport else (0, 1)
        self.arena = transport.arena if transport else None  # set if the ranks read each other's memory

    def all_reduce(self, tensor: Tensor, op: str = "SUM") -> Wait:
        return no_wait if self.alone else self._use("all_reduce", tensor, 2).all_reduce(tensor, op)

    def sum_now(self, tensor: Tensor) -> None:
        """An `all_reduce` with nothing to overlap, for which latency counts."""
        if not self.alone:
            self._use("all_reduce", tensor, 2).sum_now(tensor)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Wait:
        """From the group's rank number `source`."""
        return no_wait if self.alone else self._use("broadcast", tensor).broadcast(tensor, source)

    def scatter(self, out: Tensor, whole: Tensor | None, sizes: list[int], source: int) -> Wait:
        """Fills rank r's `out` with the next `sizes[r]` elements of `whole`, which only `source` has."""
        sent = out.new_empty(0) if whole is None else whole
        if self._transport is None:
            return lambda: out.copy_(sent)
        counts = [out.nbytes * (rank == source) for rank in range(self.size)]
        sent_counts = [size * out.itemsize * (self.rank == source) for size in sizes]
        self._record("scatter", sent, self.size, sent.nbytes - sent_counts[self.rank])
        return self._transport.all_to_all(out.view(torch.uint8), sent.view(torch.uint8), counts, sent_counts)

    def all_gather(self, whole: Tensor, shard: Tensor | None = None) -> Wait:
        """Fills `whole` with every rank's `shard`. By default that is already in its place."""
        if self.alone:
            return no_wait if shard is None else lambda: whole.copy_(shard)
        return self._use("all_gather", whole).all_gather(whole, shard)

    def all_gather_late(self, whole: Tensor) -> Wait:
        """An `all_gather` in place, whose wait may be left to a later call."""
        return no_wait if self.alone else self._use("all_gather", whole).all_gather_late(whole)

    def map_shards(
        self, shards: Mapping[Hashable, Tensor], kept: Mapping[Hashable, Mosaic]
    ) -> dict[Hashable, Mosaic]:
        """Those of `shards` that can be seen beside the other ranks' without a gather. It blocks.

        What is `kept` from an earlier answer is used again, if no shard of it has moved.
        """
        return self._transport.map_shards(shards, kept) if self._transport else {}

    def scratch_size(self, whole: Tensor, in_place: bool) -> int:
        """The elements of scratch that `reduce_scatter` needs for `whole`."""
        nbytes = self._transport.scratch_size(whole.nbytes, in_place) if self._transport else 0
        return nbytes // whole.itemsize

    def reduce_scatter(self, whole: Tensor, out: Tensor | None, scratch: Tensor) -> Wait:
        """Sums this rank's shard of `whole` over the ranks, into `out` or else in place."""
        if self.alone:
            return no_wait if out is None else lambda: out.copy_(whole)
        return self._use("reduce_scatter", whole).reduce_scatter(whole, out, scratch)

    def fold_scratch_size(self, whole: Tensor) -> int:
        return len(whole) if self._transport and self._transport.folds_in_scratch(whole.nbytes) else 0

    def fold(self, whole: Tensor, total: Tensor, scratch: Tensor, add: bool) -> Wait:
        """A `reduce_scatter` that adds in the order of the ranks, with `add` on to what `total` holds."""
        if self.alone:
            return lambda: add_in_order(total, [whole], add)
        return self._use("reduce_scatter", whole).fold(whole, total, scratch, add)

    def all_to_all(self, sent: Tensor, sent_sizes: list[int], sizes: list[int]) -> Tensor:
        """Sends the next `sent_sizes[r]` elements to rank r, and returns `sizes[r]` from each. It blocks."""
        if self._transport is None:
            return sent
        received = sent.new_empty(sum(sizes))
        self._record("all_to_all", sent, self.size, sent.nbytes - sent_sizes[self.rank] * sent.itemsize)
        self._transport.all_to_all(received, sent, sizes, sent_sizes)()
        return received

    def all_reduce_rows(self, matrix: Tensor) -> Wait:
        """Like `all_reduce`, but only the rows that hold something travel. It waits for the device."""
        if self.alone:
            return no_wait
        rows = matrix.ne(0).any(dim=1).nonzero().squeeze(1)
        counts = rows.new_zeros(self.size)
        self.all_gather(counts, rows.new_tensor([len(rows)]))()
        sizes, width = counts.tolist(), matrix.shape[1]
        if sum(sizes) >= len(matrix):
            return self.all_reduce(matrix)
        indices, values = (
            self.all_to_all(x.repeat(self.size), [len(x)] * self.size, lengths).split(lengths)
            for x, lengths in ((rows, sizes), (matrix[rows].flatten(), [size * width for size in sizes]))
        )
        matrix[rows] = 0
        for index, value in zip(indices, values, strict=True):  # in rank order, so all get the same bits
            matrix[index] += value.view(-1, width)
        return no_wait

    def _use(self, collective: str, tensor: Tensor, laps: int = 1) -> Transport:
        """Records a collective that sends `tensor` around a ring `laps` times, and gives the transport."""
        assert self._transport is not None
        self._record(collective, tensor, self.size, laps * tensor.nbytes * (self.size - 1) // self.size)
        return self._transport
