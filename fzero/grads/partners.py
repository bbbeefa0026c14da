"""Keeps the batches of ranks that compute together in step.

Along some axes of a split, ranks must bring the same batch. Along the others they bring their own, but one
that has run out still holds blocks that the rest need. It runs a filler: a microbatch that counts nothing.
"""

import pickle
import warnings
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor

from fzero.comm.calls import on_all_ranks
from fzero.errors import FzeroError
from fzero.grads.batch import to_device
from fzero.grads.containers import map_tensors
from fzero.state.topology import Topology
from fzero.storage.device import HOST


class Aligned(NamedTuple):
    microbatches: list[Any]
    real: int  # the rest are fillers
    counts: list[int]  # how many real ones each rank has


def align(topology: Topology, microbatches: Sequence[Any], *, read_devices: bool) -> Aligned:
    """All ranks call it, after a vote. Without `read_devices`, tensors on a device count by shape alone."""
    plan, control = topology.plan, topology.control
    with control.together():
        digests = [_digest(each, read_devices) for each in microbatches] if plan.shared_axes else []
    table = np.array(control.gather([len(microbatches), hash(tuple(digests))]))
    partners = plan.data_grid.ranks[..., 0]  # a column for each batch
    if len(differing := np.argwhere((table[partners] != table[partners[:1]]).any(-1))):
        row, column = differing[0]
        raise on_all_ranks(_mismatch(plan.shared_axes, partners[0, column], partners[row, column]))
    counts, own = table[:, 0], list(microbatches)
    most = int(counts.max())
    if not plan.serves_blocks or counts.min() == most:
        return Aligned(own, len(own), counts.tolist())
    fillers = own[-1:]
    if counts.min() == 0:
        with control.together():
            offer = pickle.dumps(to_device(own[-1], HOST)) if control.rank == counts.argmax() else b""
        lent = control.exchange(offer)[counts.argmax()]
        fillers = fillers or [pickle.loads(lent)]
    return Aligned(own + fillers * (most - len(own)), len(own), counts.tolist())


def compare_losses(topology: Topology, total: Tensor) -> None:
    """Warns if ranks that share a batch differ in their totals. All call it, and it waits for the device."""
    totals = np.array(topology.control.exchange(total.item()))[topology.plan.data_grid.ranks[..., 0]]
    if np.isfinite(totals).all() and not np.allclose(totals, totals[:1], rtol=1e-4, atol=0):
        warnings.warn(
            f"fzero: ranks along {list(topology.plan.shared_axes)} share a batch, but return different "
            "losses, which the step averages; a term that is computed from a block needs a psum",
            stacklevel=2,
        )


def _digest(batch: Any, read_devices: bool) -> int:
    """A sum of checksums, so that the order of a dict's keys does not matter."""
    parts: list[Any] = []

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and not tensor.is_nested:
            parts.append(repr(tensor.shape).encode())
            if tensor.is_cpu or (read_devices and not tensor.is_meta):
                flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device=HOST)
                parts.append(flat.copy_(tensor.detach().flatten()).view(torch.uint8).numpy())
        return tensor

    map_tensors(note, batch)
    for leaf in optree.tree_leaves(batch):
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object:
            parts.append(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            parts.append(repr(leaf).encode())
    return sum(map(zlib.crc32, parts))


def _mismatch(axes: Sequence[str], first: int, second: int) -> FzeroError:
    return FzeroError(
        f"the ranks {first} and {second} passed different batches, but along {list(axes)} ranks work on one "
        "batch together. Deal the data by fz.data_shard(tx), as Loader(..., layout=tx) does, and seed random "
        "augmentation by it; if they are meant to differ, as for experts, split with same_batch=False"
    )
