"""Properties of the sizes that lowering chooses, for any model."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fzero as fz
from fzero.layout.tree import describe
from fzero.lowering.budgets import replicate_below
from fzero.lowering.plan import Plan
from fzero.transforms.recipe import recipe_of

models = st.lists(st.integers(1, 300) | st.integers(1, 10**8), min_size=1, max_size=40)
worlds = st.sampled_from([1, 2, 3, 64])


def lower(sizes, world, spec, rank=0, **options):
    params = {f"blocks.{i // 4}.w{i}": torch.empty(size, device="meta") for i, size in enumerate(sizes)}
    tx = fz.chain(fz.mixed_precision(torch.bfloat16), fz.adam(0.1), fz.shard_optimizer(spec, **options))
    return Plan(recipe_of(tx), describe(params)[0], rank, world, "cuda")


@given(models)
def test_small_leaves_that_stay_whole_are_at_most_a_hundredth_of_the_model(sizes):
    limit = replicate_below(lower(sizes, 2, fz.zero(3)).tree.leaves)
    whole = [size for size in sizes if size < limit]
    assert sum(whole) <= sum(sizes) / 100 and max(whole, default=0) < 1 << 16
    # It is the largest such limit, unless leaves of that size are too large to be worth it.
    assert limit >= 1 << 16 or sum(size for size in sizes if size <= limit) > sum(sizes) // 100


@given(models, worlds)
def test_every_unit_can_be_prefetched_and_the_budgets_stay_a_few_units(sizes, world):
    plan = lower(sizes, world, fz.zero(3))
    nbytes = [unit.nbytes for unit in plan.units if unit.lazy]
    assert max(nbytes) <= plan.budgets.prefetch_bytes <= 2 * max(nbytes)
    assert min(nbytes) <= plan.budgets.resident_bytes <= max(3 * max(nbytes), sum(nbytes) / 4)
    assert plan.budgets.bucket_numel >= 2 * max(unit.numel for unit in plan.units)
    for unit in plan.units:
        numel = sum(segment.leaf.numel for segment in unit.segments)
        assert len(unit.segments) == 1 or numel <= max(sum(sizes) / 32, 0 if unit.lazy else 1 << 16)


@given(models, st.integers(0, 10**9), st.integers(0, 10**9), st.booleans())
def test_given_budgets_are_kept_and_nothing_is_prefetched_without_overlap(sizes, ahead, resident, overlap):
    budgets = lower(
        sizes, 2, fz.zero(3), prefetch_bytes=ahead, resident_bytes=resident, overlap=overlap
    ).budgets
    assert (budgets.prefetch_bytes, budgets.resident_bytes) == (ahead if overlap else 0, resident)


@given(models, worlds, st.integers(0, 3))
def test_all_ranks_choose_the_same_collectives(sizes, world, stage):
    first, last = (lower(sizes, world, fz.zero(stage), rank) for rank in (0, world - 1))
    assert (first.budgets, first.digest) == (last.budgets, last.digest)
    assert list(first.reductions.values()) == list(last.reductions.values())
    assert {how.collective for how in first.reductions.values()} == {
        "reduce_scatter" if stage else "all_reduce"
    }


@given(models, worlds, st.integers(0, 10**9))
def test_a_disks_cache_stays_within_its_bytes(sizes, world, cache_bytes):
    disk = fz.Disk(".", cache_bytes=cache_bytes)
    plan = lower(sizes, world, fz.zero(3, offload_optimizer=disk, offload_params=disk))
    cached = sum(slab.nbytes for slab in plan.slabs.values() if plan.tier(slab) == "host")
    on_disk = [slab.nbytes for slab in plan.slabs.values() if plan.tier(slab) == "disk"]
    assert cached <= cache_bytes and all(cached + nbytes > cache_bytes for nbytes in on_disk)


def leaves_by_unit(spec, materialize="?", nested=False, **options):
    """Eight blocks of three matrices, each of which would fill a unit."""
    with torch.device("meta"):
        blocks = [nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(3))) for _ in range(8)]
    params = fz.from_module(nn.Sequential(*blocks), materialize=materialize)[0]
    if nested:
        params = {"a": params, "b": {name: x.clone() for name, x in params.items()}}
    tx = fz.chain(fz.adam(0.1), fz.shard_optimizer(spec, **options))
    return [len(unit.segments) for unit in Plan(recipe_of(tx), describe(params)[0], 0, 2, "cuda").units]


def test_blocks_that_need_all_their_weights_at_once_get_a_unit_each():
    assert leaves_by_unit(fz.zero(2)) == leaves_by_unit(fz.zero(3)) == [3] * 8
    assert leaves_by_unit(fz.zero(3), materialize=["?", "0.1"]) == [3] * 8
    assert leaves_by_unit(fz.zero(3), materialize="0", nested=True) == [3, *[1] * 21] * 2


def test_blocks_are_cut_for_a_given_size_or_a_disk_and_so_is_a_whole_model():
    assert leaves_by_unit(fz.zero(3), bucket_size=1 << 16) == [1] * 24
    assert leaves_by_unit(fz.zero(3, offload_optimizer=fz.Disk("."))) == [1] * 24
    assert leaves_by_unit(fz.zero(3), materialize="") == leaves_by_unit(fz.zero(3), ()) == [1] * 24
