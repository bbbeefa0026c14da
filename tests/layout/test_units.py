"""Properties of packing that hold for any leaves, capacity and number of shards."""

from dataclasses import replace
from itertools import pairwise

import torch
from hypothesis import given
from hypothesis import strategies as st

import fzero as fz
from fzero.layout.tree import Leaf
from fzero.layout.units import PAGE_NUMEL, Location, UnitPolicy, named_units, pack

SPECS = [fz.zero(0), fz.zero(1), fz.zero(3), fz.zero(3, offload_params=fz.Disk("."))]
POLICIES = [
    UnitPolicy("trained", spec, dtype, torch.float32, torch.float32)
    for spec in SPECS
    for dtype in (torch.float32, torch.bfloat16)
]
shapes = st.lists(st.integers(0, 70), max_size=2).map(tuple) | st.just((1100, 1000))
models = st.lists(st.tuples(shapes, st.sampled_from(POLICIES)), min_size=1, max_size=20)
capacities = st.sampled_from([1, 100, 5000, 1 << 26])


def packed(model, capacity, shard=0, shards=1, patterns=(), blocks=()):
    leaves = [
        Leaf(f"blocks.{i // 3}.w{i}", shape, torch.float32, "trained") for i, (shape, _) in enumerate(model)
    ]
    policies = {leaf.path: policy for leaf, (_, policy) in zip(leaves, model, strict=True)}
    names, blocks = named_units(patterns, leaves), named_units(blocks, leaves)
    return (
        leaves,
        policies,
        pack(leaves, policies, names, lambda policy: capacity, lambda axis: (shard, shards), blocks),
    )


@given(models, capacities, st.integers(1, 9))
def test_each_leaf_has_one_aligned_segment_in_a_unit_of_its_policy(model, capacity, shards):
    leaves, policies, units = packed(model, capacity, shards=shards)
    assert sorted(s.leaf.path for unit in units for s in unit.segments) == sorted(x.path for x in leaves)
    assert [unit.index for unit in units] == list(range(len(units)))
    for unit in units:
        order = [leaves.index(segment.leaf) for segment in unit.segments]
        assert order == sorted(order) and unit.segments[-1].stop <= unit.numel
        assert all(left.stop <= right.start for left, right in pairwise(unit.segments))
        for segment in unit.segments:
            assert policies[segment.leaf.path] == unit.policy
            assert segment.stop - segment.start == segment.leaf.numel
            assert segment.start * unit.policy.dtype.itemsize % 16 == 0


@given(models, capacities, st.integers(1, 9))
def test_a_unit_keeps_to_its_capacity_and_has_little_padding(model, capacity, shards):
    for unit in packed(model, capacity, shards=shards)[2]:
        numel = sum(segment.leaf.numel for segment in unit.segments)
        assert numel <= capacity or len(unit.segments) == 1
        step = PAGE_NUMEL if unit.policy.spec == SPECS[-1] else 8
        assert unit.numel % (unit.shards * step) == 0
        assert unit.numel - numel <= 64 * len(unit.segments) + unit.shards * max(step, 64)


@given(models, capacities, st.integers(1, 9))
def test_the_shares_of_all_ranks_cover_each_leaf_once(model, capacity, shards):
    by_rank = [packed(model, capacity, shard, shards)[2] for shard in range(shards)]
    for copies in zip(*by_rank, strict=True):
        assert len({(unit.segments, unit.numel) for unit in copies}) == 1
        for segment in copies[0].segments:
            shares = [Location(unit, segment).share for unit in copies[: copies[0].shards]]
            assert [0, *(share.stop for share in shares)] == [*(s.start for s in shares), segment.leaf.numel]


@given(models, capacities)
def test_named_leaves_of_one_policy_share_a_unit_of_any_size(model, capacity):
    leaves, policies, units = packed(model, capacity, patterns=["blocks.*"])
    assert len(units) == len({(leaf.path.split(".")[1], policies[leaf.path]) for leaf in leaves})
    assert all(len({s.leaf.path.split(".")[1] for s in unit.segments}) == 1 for unit in units)


@given(models, capacities)
def test_a_block_is_never_cut_and_shares_a_unit_only_within_the_capacity(model, capacity):
    units = packed(model, capacity, blocks=["blocks.*"])[2]
    held = [{(s.leaf.path.split(".")[1], unit.policy) for s in unit.segments} for unit in units]
    assert sum(map(len, held)) == len(set().union(*held))
    for unit, blocks in zip(units, held, strict=True):
        assert len(blocks) == 1 or sum(s.leaf.numel for s in unit.segments) <= capacity


@given(models, capacities, st.integers(1, 9), st.sampled_from([32, 4096]))
def test_shards_are_cut_at_multiples_of_the_grain_from_each_leafs_start(model, capacity, shards, grain):
    model = [(shape, replace(policy, grain=grain)) for shape, policy in model]
    for shard in range(shards):
        for unit in packed(model, capacity, shard, shards)[2]:
            for segment, part in unit.pieces(unit.owned):
                assert (part.start - segment.start) % grain == 0
