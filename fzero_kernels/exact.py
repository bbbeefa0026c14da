"""Sums whose bits do not depend on how their terms are grouped, or on which rank has them.

A term is cut into limbs of 26 bits at fixed places. Up to 2^27 values of one limb add up in float64 without
any rounding, so in any order, also in an all-reduce. The sum of the limbs is then the result.
"""

from functools import cache

import torch
from torch import Tensor

RUN = 1024  # elements of a tensor, counted from its start, whose ordinary sum is one term
_BITS = 26
_LOWEST = -1022  # smaller bits are dropped, as a process may have denormals flushed to zero
LIMBS = 79


def by_owner(terms: Tensor, owners: Tensor, count: int) -> Tensor:
    """Adds rows of float64 `terms`, none negative, for each of `count` owners: [count, columns, LIMBS]."""
    columns, finite = terms.shape[1], terms.isfinite()
    highest = (((terms.view(torch.int64) >> 52) & 0x7FF) - 1) // _BITS  # the limb of its first bit
    first = (owners.long()[:, None] * columns + torch.arange(columns, device=terms.device)) * LIMBS
    limbs, rest = terms.new_zeros(count * columns * LIMBS), terms
    for below in range(3):
        limb = (highest - below).clamp(0, LIMBS - 1)
        unit = _units(terms.device)[limb]
        part = (rest / unit).trunc() * unit
        limbs.index_add_(0, (first + limb).view(-1), part.view(-1))
        rest = torch.where(finite, rest - part, 0.0)
    return limbs.view(count, columns, LIMBS)


@cache
def _units(device: torch.device) -> Tensor:
    """The value of the lowest bit of each limb."""
    units = [2.0 ** (_LOWEST + _BITS * limb) for limb in range(LIMBS)]
    return torch.tensor(units, dtype=torch.float64, device="cpu").to(device)
