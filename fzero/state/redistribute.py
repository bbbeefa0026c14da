"""Moves logical tensors between the three ways to hold them: in shares, whole everywhere, or on an owner."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fzero.comm.collectives import Group
from fzero.errors import FzeroError
from fzero.state.tensors import LogicalTensor
from fzero.state.topology import Topology


class Distribution(NamedTuple):
    """Flat shares, or whole tensors. One whose path is in `owners` is whole on that shard, and else empty."""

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
            moved[tensor] = value.reshape(-1)[tensor.start : tensor.stop] if source.whole else value
        elif tensor.divided:
            moved[tensor] = _gather(topology.shards(tensor.divided), tensor, value.to(topology.device))
        else:
            moved[tensor] = value.to(topology.device, copy=True).view(tensor.shape)
    for unit, tensors in owned.items():
        before, after = (np.array([_edges(topology, t, how) for t in tensors]) for how in (source, target))
        parts = _exchange(topology.shards(unit), [values[t].reshape(-1) for t in tensors], before, after)
        for tensor, part in zip(tensors, parts, strict=True):
            moved[tensor] = part.view(tensor.shape) if target.owners.get(tensor.path) == unit.shard else part
    return moved


def as_share(tensor: LogicalTensor, value: object, what: str) -> Tensor:
    """This rank's flat share of a caller's `value`, which is either that share or the whole tensor."""
    if isinstance(value, Tensor) and value.shape in (tensor.local_shape, tensor.shape):
        flat = value.detach().reshape(-1)
        return flat if value.shape == tensor.local_shape else flat[tensor.start : tensor.stop]
    found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
    wanted = " or ".join(str(shape) for shape in dict.fromkeys([tensor.local_shape, tensor.shape]))
    raise FzeroError(f"{what} {found}, but must be a tensor of shape {wanted}")


def _gather(group: Group, tensor: LogicalTensor, share: Tensor) -> Tensor:
    whole = share.new_zeros(tensor.numel)
    whole[tensor.start : tensor.stop] = share
    # Shares are uneven. Each element comes from one rank alone, so a sum of integers keeps its bits.
    group.all_reduce(whole.view(torch.int32 if share.itemsize % 4 == 0 else torch.uint8))()
    return whole.view(tensor.shape)


def _edges(topology: Topology, tensor: LogicalTensor, how: Distribution) -> np.ndarray:
    """Shard i holds the tensor's elements from `edges[i]` to `edges[i + 1]`."""
    unit, segment = topology.plan.locations[tensor.path]
    shards = np.arange(unit.shards + 1)
    if how.whole:
        return np.where(shards > how.owners[tensor.path], tensor.numel, 0)
    return (shards * len(unit.owned) - segment.start).clip(0, tensor.numel)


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
