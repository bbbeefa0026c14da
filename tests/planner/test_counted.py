"""Predictions against real ranks."""

import contextlib
import itertools
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import fzero as fz
from benchmarks import meters  # by this name, ranks that started earlier find it too
from tests import reference as ref
from tests.planner.jobs import counted, language_model, layers, predicted
from tests.ranks import Ranks

BF16, FP16 = torch.bfloat16, torch.float16


def chains(stage, folder):
    def sharded(spec=None, **options):
        return fz.shard_optimizer(spec or fz.zero(stage), bucket_size=200, **options)

    yield fz.chain(fz.clip(1.0), fz.adamw(1e-3), sharded())
    yield fz.chain(fz.mixed_precision(BF16), fz.accumulate(6), fz.lamb(1e-3), sharded(comm_dtype=BF16))
    yield fz.chain(
        fz.mixed_precision(FP16, grad_dtype=FP16), fz.accumulate(2), fz.sgd(0.1), sharded(overlap=False)
    )
    yield fz.chain(fz.partition({"*.up.weight": fz.muon(0.01), "*": fz.adam(1e-3)}), sharded())
    yield fz.chain(fz.reproducible(), fz.accumulate(2), fz.lamb(1e-3), sharded())
    if stage:
        disk = fz.Disk(folder)
        spec = fz.zero(stage, offload_optimizer=disk, offload_params=disk if stage == 3 else None)
        yield fz.chain(fz.lamb(1e-3), sharded(spec))


def _traffic(stage, folder):
    pairs = []
    for number, tx in enumerate(chains(stage, folder)):
        params, loss_fn = language_model(tied=number % 2 == 0)
        # Muon parts weights from their biases, and then the order within a layer decides what stays gathered.
        own = {"loss_fn": loss_fn, "batch": ref.tokens(0)} if (stage, number) == (3, 3) else {}
        forecast = fz.plan(tx, params, world_size=fz.world_size(), device="cpu", rank=fz.rank(), **own)
        real, store = counted(tx, params, loss_fn, ref.tokens(0))
        held = sum(len(slab.span) * slab.dtype.itemsize for slab in store.slabs.values())
        pairs.append(((*predicted(forecast), forecast.state_bytes), (*real, held)))
    return pairs


@pytest.mark.parametrize(
    ("world", "stage"),
    [(2, 1), (2, 3)]
    + [pytest.param(*case, marks=pytest.mark.slow) for case in ((2, 0), (2, 2), (3, 1), (3, 3))],
)
def test_predicted_collectives_bytes_and_votes_equal_the_counted_ones(ranks, tmp_path, world, stage):
    for number, (forecast, real) in itertools.chain(*map(enumerate, ranks(world, _traffic, stage, tmp_path))):
        assert forecast == real, f"chain {number}"
        assert real[1] > 0


def _recomputed():
    tx = fz.chain(fz.accumulate(4), fz.adam(1e-3), fz.shard_optimizer(fz.zero(3), resident_bytes=0))
    params, once = language_model(reentrant=False)

    def loss_fn(params, batch):
        return fz.Loss(once(params, batch) + once(params, batch.flip(0)), aux={"rows": len(batch)})

    options = {"world_size": 2, "device": "cpu", "rank": fz.rank()}
    own = fz.plan(tx, params, **options, loss_fn=loss_fn, batch=ref.tokens(0))
    return (
        predicted(own),
        fz.plan(tx, params, **options).sent_bytes,
        counted(tx, params, loss_fn, ref.tokens(0))[0],
    )


def test_a_given_loss_is_followed_through_recomputation_and_repeated_calls(ranks):
    for own, default, real in ranks(2, _recomputed):
        assert own == real
        assert default < real[1]


def _hybrid():
    sizes = {"replica": 2, "shard": 2}
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=tuple(sizes))
    params, loss_fn = language_model()
    spec = fz.zero(3, axis="shard")
    tx = fz.chain(fz.adam(1e-3), fz.shard_optimizer(spec, mesh=mesh))
    sized = fz.chain(fz.adam(1e-3), fz.shard_optimizer(spec, mesh=sizes))
    options = {
        "world_size": 4,
        "device": "cpu",
        "rank": fz.rank(),
        "loss_fn": loss_fn,
        "batch": ref.tokens(0),
    }
    forecasts = fz.plan(tx, params, **options), fz.plan(sized, params, **options)
    return [predicted(each) for each in forecasts], counted(tx, params, loss_fn, ref.tokens(0))[0]


@pytest.mark.slow
def test_a_mesh_is_planned_from_a_device_mesh_or_from_its_sizes(ranks):
    for forecasts, real in ranks(4, _hybrid):
        assert forecasts == [real, real]


def _peaks():
    meters.return_freed_memory()
    device, rows = torch.device("cpu"), []

    def train(tx, width):
        with torch.device("meta"):
            params, apply = fz.from_module(layers(width=width))
        state = fz.init(tx, params, device=device, initializer=lambda path, tensor: tensor.fill_(1 / width))
        step = fz.make_step(tx, lambda params, x: apply(params, x).square().mean())
        meters.reset_peak(device)
        for _ in range(2):
            state, _ = step(state, torch.ones(1, width))
        return params, meters.peak(device)

    for stage in range(4):
        tx = fz.chain(fz.adamw(1e-3), fz.shard_optimizer(fz.zero(stage), bucket_size=5e8))
        train(tx, 8)
        baseline = meters.reset_peak(device)
        params, peak = train(tx, 768)
        forecast = fz.plan(tx, params, world_size=4, device=device, rank=fz.rank())
        rows.append((peak - baseline, forecast.peak_bytes, max(each.nbytes for each in forecast.collectives)))
    return rows


@pytest.mark.skipif(
    sys.platform != "linux" or not Path("/proc/self/clear_refs").exists(), reason="reads Linux's peak RSS"
)
@pytest.mark.slow
def test_peak_falls_with_the_stage_and_is_near_the_estimate_with_huge_buckets(monkeypatch):
    monkeypatch.setenv("FZERO_COLLECTIVES", "pairwise")
    # Ranks of its own: in used ones, malloc fills old holes in the heap and never gives those pages back.
    with contextlib.closing(Ranks()) as fresh:
        peaks = fresh(4, _peaks)
    for rows in peaks:
        measured, estimates, buckets = zip(*rows, strict=True)
        assert all(more > less for more, less in itertools.pairwise(measured)), measured
        assert estimates == pytest.approx(measured, rel=0.1)
        assert max(buckets) <= 4 * 16 * 768**2
