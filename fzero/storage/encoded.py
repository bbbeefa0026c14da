"""A slab whose floats lie in two other slabs: 24-bit masters, or moments in 8-bit blocks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fzero.layout.units import cut
from fzero.storage.device import HOST
from fzero.storage.slab import Slab, SlabSpec, Stored
from fzero_kernels.lists import FORMATS, Encoded
from fzero_kernels.ops import recode_


def extras_spec(values: SlabSpec) -> SlabSpec:
    """What it takes besides `values` to encode their elements."""
    dtype, block = FORMATS[values.dtype]
    return SlabSpec(_blocks(values.span, block), dtype, values.memory)


def _blocks(part: range, block: int) -> range:
    return range(part.start // block, -(-part.stop // block))


class EncodedSlab(Slab):
    """It has no memory of its own. `get` decodes into a copy, and `put` encodes, to nearest.

    Its dtype holds every value exactly, and to put what `get` gave changes nothing. So checkpoints and
    callers need not know of the encoding.
    """

    def __init__(self, values: Slab, extras: Slab) -> None:
        dtype = torch.float32 if values.dtype == torch.bfloat16 else torch.bfloat16
        super().__init__(SlabSpec(values.span, dtype, None))
        self._values, self._extras, self.block = values, extras, FORMATS[values.dtype][1]
        self._device = HOST if extras.tensor is None else extras.tensor.device

    def layers(self, part: range) -> list[tuple[Slab, range]]:
        return [(self._values, part), (self._extras, _blocks(part, self.block))]

    def join(self, tensors: Sequence[Tensor]) -> Stored:
        return Encoded(*tensors)

    def get(self, part: range) -> Tensor:
        span = range(part.start - part.start % self.block, part.stop) if part else part
        decoded = torch.empty(len(span), dtype=self.dtype, device=self._device)
        if part:
            stored = [slab.get(each).to(self._device) for slab, each in self.layers(span)]
            recode_([decoded], [self.join(stored)])
        return cut(decoded, span, part)

    def put(self, part: range, values: Tensor) -> None:
        """`part` starts between two blocks, and ends there or where a leaf does."""
        if not part:
            return
        assert part.start % self.block == 0
        layers = self.layers(part)
        stored = [torch.empty(len(each), dtype=slab.dtype, device=self._device) for slab, each in layers]
        flat = values.detach().reshape(-1).to(self._device, torch.float32).contiguous()
        recode_([self.join(stored)], [flat])
        for (slab, each), tensor in zip(layers, stored, strict=True):
            slab.put(each, tensor)
