"""Sums of squares by leaf. They give the gradient's norm and the overflow check in one pass."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

import fzero_kernels as kernels
from fzero.layout.units import Unit, cut
from fzero.lowering.plan import Plan
from fzero.state.topology import Topology
from fzero.storage.device import widest_dtype
from fzero_kernels.exact import LIMBS
from fzero_kernels.lists import ShardList


def no_squares(topology: Topology) -> Tensor:
    """A zero for each trained leaf, in the order of `plan.leaf_index`."""
    shape = (len(topology.plan.leaf_index), *limbs(topology.plan))
    return torch.zeros(shape, dtype=widest_dtype(topology.device), device=topology.device)


def limbs(plan: Plan) -> tuple[int, ...]:
    """The shape of one sum of squares, until it has been summed over the ranks."""
    return (LIMBS,) if plan.reproducible else ()


def rounded(plan: Plan, squares: Tensor) -> Tensor:
    """One number for each sum, after that."""
    return squares.sum(-1) if plan.reproducible else squares


def shares_of(unit: Unit, owned: Tensor) -> dict[str, Tensor]:
    """Cuts this rank's part of a unit into the shares of its leaves."""
    return {segment.leaf.path: cut(owned, unit.owned, part) for segment, part in unit.pieces(unit.owned)}


class SumOfSquares:
    """Measures shares on the device. Only a primary rank counts its share, so a sum over ranks is right."""

    def __init__(self, topology: Topology, shares: Mapping[str, Tensor]) -> None:
        by_dtype: dict[torch.dtype, dict[str, Tensor]] = defaultdict(dict)
        for path, share in shares.items():
            if topology.primary(topology.plan.locations[path].unit):
                by_dtype[share.dtype][path] = share
        self._lists = [
            (
                topology.leaf_indices(each, topology.device),
                ShardList(each.values(), exact=topology.plan.reproducible),
            )
            for each in by_dtype.values()
        ]

    def into(self, squares: Tensor) -> Tensor:
        """Sets these leaves' entries of `squares` from the shares' present values."""
        for indices, tensors in self._lists:
            squares.index_copy_(0, indices, kernels.sum_squares(tensors).to(squares.dtype))
        return squares
