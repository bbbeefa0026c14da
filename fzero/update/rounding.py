"""State in fewer than 32 bits is rounded stochastically, with random bits that belong to its leaf."""

import math
import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from fzero.layout.units import Segment
from fzero.storage.slab import Stored
from fzero_kernels.encodings import BLOCK
from fzero_kernels.lists import Place, ShardList
from fzero_kernels.ops import recode_


def place_of(seed: int, segment: Segment, start: int) -> Place:
    """Of the elements from `start` on, in this rank's flattened block of a leaf."""
    block, name = segment.block, f"{seed} {segment.leaf.path}"
    dims = [cut.dim for cut in block.cuts if cut.parts > 1]
    runs = {dim: math.prod(block.shape[dim:]) for dim in dims}
    if any(run % BLOCK for run in runs.values()):  # it cuts the leaf's blocks of 32, and so counts its own
        return Place(zlib.crc32(f"{name} {block.index}".encode()), start)
    gaps = [
        (run, (block.whole[dim] - block.shape[dim]) * math.prod(block.whole[dim + 1 :]))
        for dim, run in runs.items()
        if dim > 0
    ]
    return Place(zlib.crc32(name.encode()), start, block.position(0), tuple(gaps))


def widened(stored: Stored, dtype: torch.dtype) -> Tensor:
    """A copy for rules to work on."""
    wide = torch.empty(len(stored), dtype=dtype, device=stored.device)
    recode_([wide], [stored])
    return wide


def round_back(wide: Mapping[str, Tensor], stored: Mapping[str, Stored], place: Place, step: Tensor) -> None:
    """Rounds as the kernels of the update that follows `step` others would. What has not changed stays."""
    for name, tensor in wide.items():
        recode_(ShardList([stored[name]], places=[place]), [tensor], step=step + 1)
