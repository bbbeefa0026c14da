"""Moves logical tensors between the three ways to hold them: in shares, whole everywhere, or on an owner."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fzero.comm.collectives import Group
from fzero.errors import FzeroError
from fzero.layout.blocks import split_by
from fzero.lowering.plan import Plan
from fzero.state.tensors import LogicalTensor
from fzero.state.topology import Topology


class Distribution(NamedTuple):
    """Flat shares, or whole tensors. One whose path is in `owners` is whole on that holder, else empty."""

    whole: bool
    owners: Mapping[str, int] = {}


SHARES, WHOLE = Distribution(whole=False), Distribution(whole=True)


def redistribute(
    topology: Topology, values: Mapping[LogicalTensor, Tensor], source: Distribution, target: Distribution
) -> dict[LogicalTensor, Tensor]:
    """Moves `values` to or from `SHARES`. Each is laid out like its key, and all ranks pass the same keys."""
    moved, owned = {}, defaultdict(list)
    for tensor, value in values.items():
        if tensor.divided and (tensor.path in source.owners or tensor.path in target.owners):
            owned[tensor.divided].append(tensor)
        elif not target.whole:
            moved[tensor] = tensor.pick(value) if source.whole else value
        elif tensor.divided:
            moved[tensor] = _gather(topology.holders(tensor.divided), tensor, value.to(topology.device))
        else:
            moved[tensor] = value.to(topology.device, copy=True).view(tensor.shape)
    for unit, tensors in owned.items():
        before, after = (np.array([_edges(topology, t, how) for t in tensors]) for how in (source, target))
        plan, holders = topology.plan, topology.holders(unit)
        flats = [
            as_shares(plan, t.path, values[t])
            if source.owners.get(t.path) == holders.rank
            else values[t].reshape(-1)
            for t in tensors
        ]
        for tensor, part in zip(tensors, _exchange(holders, flats, before, after), strict=True):
            owns = target.owners.get(tensor.path) == holders.rank
            moved[tensor] = _from_shares(plan, tensor.path, part) if owns else part
    return moved


def share_sizes(plan: Plan, path: str) -> np.ndarray:
    """How many elements of the leaf each of its holders has."""
    unit, segment = plan.locations[path]
    edges = (np.arange(unit.shards + 1) * len(unit.owned)).clip(segment.start, segment.stop)
    return np.diff(edges)[plan.grid(unit).holders % unit.shards]


def as_shares(plan: Plan, path: str, whole: Tensor) -> Tensor:
    """The shares of a whole leaf, end to end in the order of its holders."""
    unit, segment = plan.locations[path]
    if not segment.block.cuts:
        return whole.reshape(-1)
    holders, whole = plan.grid(unit).holders, whole.reshape(segment.block.whole)
    sizes = share_sizes(plan, path)[np.argsort(holders)][: unit.shards].tolist()
    shares = [share for block in segment.block.all() for share in whole[block.slices].flatten().split(sizes)]
    return torch.cat([shares[place] for place in holders])


def _from_shares(plan: Plan, path: str, flat: Tensor) -> Tensor:
    unit, segment = plan.locations[path]
    if not segment.block.cuts:
        return flat.view(segment.block.whole)
    by_holder, whole = flat.split(share_sizes(plan, path).tolist()), flat.new_empty(segment.block.whole)
    holders = np.argsort(plan.grid(unit).holders).reshape(-1, unit.shards)
    for block, row in zip(segment.block.all(), holders, strict=True):
        whole[block.slices] = torch.cat([by_holder[holder] for holder in row]).view(block.shape)
    return whole


def as_share(tensor: LogicalTensor, value: object, what: str) -> Tensor:
    """This rank's flat share of a caller's `value`, which is either that share or the whole tensor."""
    if isinstance(value, Tensor) and value.shape in (tensor.local_shape, tensor.shape):
        return (
            value.detach().reshape(-1) if value.shape == tensor.local_shape else tensor.pick(value.detach())
        )
    found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
    wanted = " or ".join(str(shape) for shape in dict.fromkeys([tensor.local_shape, tensor.shape]))
    raise FzeroError(f"{what} {found}, but must be a tensor of shape {wanted}")


def _gather(group: Group, tensor: LogicalTensor, share: Tensor) -> Tensor:
    whole, spanned = share.new_zeros(tensor.numel), list(tensor.block.boxes(range(tensor.start, tensor.stop)))
    for box, part in zip(spanned, split_by(share.reshape(-1), spanned), strict=True):
        whole.view(tensor.shape)[box] = part
    # Shares are uneven. Each element comes from one rank alone, so a sum of integers keeps its bits.
    group.all_reduce(whole.view(torch.int32 if share.itemsize % 4 == 0 else torch.uint8))()
    return whole.view(tensor.shape)


def _edges(topology: Topology, tensor: LogicalTensor, how: Distribution) -> np.ndarray:
    """Of the tensor's shares end to end, holder i has the elements from `edges[i]` to `edges[i + 1]`."""
    edges = np.append(0, share_sizes(topology.plan, tensor.path).cumsum())
    return np.where(np.arange(len(edges)) > how.owners[tensor.path], tensor.numel, 0) if how.whole else edges


def _exchange(group: Group, flats: list[Tensor], before: np.ndarray, after: np.ndarray) -> list[Tensor]:
    """One all-to-all that moves several tensors. `before` and `after` have a row of edges for each."""
    start, stop = [group.rank], [group.rank + 1]
    sent = np.diff(after.clip(before[:, start], before[:, stop]))  # elements, by tensor and peer
    received = np.diff(before.clip(after[:, start], after[:, stop]))
    outgoing = _by_column(torch.cat(flats), sent)
    flat = group.all_to_all(outgoing, sent.sum(0).tolist(), received.sum(0).tolist())
    return list(_by_column(flat, received.T).split(received.sum(1).tolist()))


def _by_column(flat: Tensor, sizes: np.ndarray) -> Tensor:
    """Reorders blocks of `sizes` elements that lie row by row, so that they lie column by column."""
    filled = sizes.T > 0
    stops = sizes.cumsum().reshape(sizes.shape).T[filled]
    starts = stops - sizes.T[filled]
    # Blocks that stay neighbours move as one, or the work would grow with the number of ranks.
    first = starts != np.append(-1, stops[:-1])
    runs = zip(starts[first], stops[np.roll(first, -1)], strict=True)
    return torch.cat([flat[:0], *(flat[start:stop] for start, stop in runs)])
