"""A block's arithmetic, against slicing a tensor of positions."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fzero.layout.blocks import Block, Cut


@st.composite
def blocks(draw):
    factors = draw(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=3))
    dims = draw(st.permutations(range(len(factors))))
    cuts = tuple(Cut(f"axis{dim}", dim, factors[dim][0]) for dim in dims if factors[dim][0] > 1)
    whole = tuple(parts * size for parts, size in factors)
    return Block(whole, cuts, draw(st.integers(0, math.prod(cut.parts for cut in cuts) - 1)))


@settings(max_examples=150)
@given(blocks(), st.data())
def test_a_block_knows_its_place_in_the_whole(block, data):
    whole = torch.arange(math.prod(block.whole)).view(block.whole)
    parts = [whole]
    for cut in block.cuts:
        parts = [piece for part in parts for piece in part.chunk(cut.parts, cut.dim)]
    assert [whole[each.slices].tolist() for each in block.all()] == [part.tolist() for part in parts]
    own = parts[block.index].flatten().tolist()
    assert block.position(torch.arange(block.numel)).tolist() == own
    assert block.strided == (own != list(range(own[0], own[-1] + 1)))
    for position in range(whole.numel() + 1):
        assert block.offset(position) == sum(each < position for each in own)
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, whole.numel())] * 2)))
    assert block.pick(whole.flatten()[start:stop], start).tolist() == [x for x in own if start <= x < stop]
    offsets = range(block.offset(start), block.offset(stop))
    spanned = [x for box in block.boxes(offsets) for x in whole[box].flatten().tolist()]
    assert spanned == own[offsets.start : offsets.stop]
