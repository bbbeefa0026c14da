"""Shares the making of leaves among the ranks: one makes each, and sends the others their parts."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from fzero.layout.spec import Sharded
from fzero.layout.tree import Leaf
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
    """Writes the leaf's masters. All ranks call it, and `maker` brings the flat values, ready to be sent.

    They are scattered in the maker's row of the mesh, and each part is then broadcast to its replicas.
    """
    plan, (unit, segment) = store.plan, store.plan.locations[leaf.path]
    sharded = isinstance(unit.master_placement, Sharded)
    rows = plan.mesh.rows(unit.policy.spec.axis) if sharded else np.arange(plan.world_size)[:, None]
    (row, column), (own_row, own_column) = (np.argwhere(rows == x)[0].tolist() for x in (maker, plan.rank))
    master, part = store.master(unit), segment.within(unit.owned)
    in_place = master.view(part, store.device)
    out = torch.empty(len(part), dtype=master.dtype, device=store.device) if in_place is None else in_place
    if own_row == row:
        edges = (np.arange(rows.shape[1] + 1) * len(unit.owned)).clip(segment.start, segment.stop)
        store.topology.shards(unit).scatter(out, whole, np.diff(edges).tolist(), column)()
    if part:
        replicas = sorted(rows[:, own_column].tolist())
        store.topology.replicas(unit).broadcast(out, replicas.index(rows[row, own_column]))()
    if in_place is None:
        master.put(part, out)
