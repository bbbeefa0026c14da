"""Shares the making of leaves among the ranks: one makes each, and sends the others their parts."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fzero.layout.tree import Leaf
from fzero.state.redistribute import share_sizes
from fzero.state.store import Store


def waves(leaves: Iterable[Leaf], ranks: int) -> Iterator[dict[int, Leaf]]:
    """Leaves that are made at the same time, by their maker. Those of a wave are alike in size."""
    by_size, elements = sorted(leaves, key=lambda leaf: -leaf.numel), [0] * ranks
    for first in range(0, len(by_size), ranks):
        idlest = sorted(range(ranks), key=elements.__getitem__)
        wave = dict(zip(idlest, by_size[first : first + ranks], strict=False))
        for rank, leaf in wave.items():
            elements[rank] += leaf.numel
        yield wave


def scatter(store: Store, leaf: Leaf, maker: int, whole: Tensor | None) -> None:
    """Writes the leaf's masters. All ranks call it, and `maker` brings its shares, ready to be sent.

    They are scattered among the holders to which the maker belongs, and then broadcast to their replicas.
    """
    plan, (unit, segment) = store.plan, store.plan.locations[leaf.path]
    grid, master, part = plan.grid(unit), store.master(unit), segment.within(unit.owned)
    _, replica, _ = grid.find(maker)
    in_place = master.view(part, store.device)
    out = torch.empty(len(part), dtype=master.dtype, device=store.device) if in_place is None else in_place
    if grid.replica == replica:
        source = int((grid.ranks[:, replica] < maker).sum())
        store.topology.holders(unit).scatter(out, whole, share_sizes(plan, leaf.path).tolist(), source)()
    if part:
        replicas = grid.ranks[grid.block, :, grid.shard]
        store.topology.replicas(unit).broadcast(out, int((replicas < replicas[replica]).sum()))()
    if in_place is None:
        master.put(part, out)
