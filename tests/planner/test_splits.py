"""Predictions for chains with a split, against real ranks."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch

import fzero as fz
from benchmarks import meters
from fzero.collectives import all_to_all, axis_index, psum
from tests.planner.jobs import counted, meta, predicted
from tests.ranks import Ranks

SPLIT = {
    "up": fz.Split("tensor", 1),
    "down": fz.Split("tensor", 0),
    "experts": fz.Split("expert", 0, same_batch=False),
}
MESH = {"expert": 2, "tensor": 2}


def weights(width):
    shapes = {"up": (width, 4 * width), "down": (4 * width, width), "experts": (4, width, width)}
    return {name: torch.full(shape, 1 / width) for name, shape in (shapes | {"head": (width, width)}).items()}


def loss_fn(params, x):
    x = psum((x @ params["up"]).relu() @ params["down"], "tensor")
    sizes = [len(x) - 1, 1] if axis_index("expert") == 0 else [1, len(x) - 1]
    x = all_to_all(x, "expert", sizes=sizes) @ params["experts"][0] @ params["experts"][1]
    return (all_to_all(x, "expert", sizes=sizes) @ params["head"]).square().mean()


def chain(stage, *rules):
    layout = fz.shard_optimizer(fz.zero(stage, split=SPLIT), mesh=MESH, replicate_below=0)
    return fz.chain(*rules, layout)


def forecast_of(tx, params, loss_fn, batch):
    options = {"world_size": fz.world_size(), "device": "cpu", "rank": fz.rank()}
    return fz.plan(tx, params, **options, loss_fn=loss_fn, batch=batch)


def assert_predicted(tx, params, loss_fn, batch):
    forecast, (real, store) = forecast_of(tx, params, loss_fn, batch), counted(tx, params, loss_fn, batch)
    assert predicted(forecast) == real
    assert forecast.state_bytes == sum(len(x.span) * x.dtype.itemsize for x in store.slabs.values())
    return forecast


def check_function():
    muon = fz.partition({"experts": fz.adam(1e-3), "*": fz.muon(0.01)})
    rules = [fz.adamw(1e-3), muon, fz.chain(fz.accumulate(5), fz.lamb(1e-3)), fz.sgd(0.1)]
    for stage, rule in enumerate(rules):
        forecast = assert_predicted(chain(stage, rule), weights(8), loss_fn, torch.ones(20, 8))
        assert forecast.parameters == 13 * 8 * 8


def test_a_function_with_sums_and_uneven_all_to_alls(ranks):
    ranks(4, check_function)


def check_model(mesh):
    from fzero import hf
    from tests.hf.parallel import support

    # Each token goes to all experts, so the load is as even as the planner takes it to be.
    model = support.build("mixtral", num_experts_per_tok=4)
    model.activation_checkpointing_enable()
    params, apply = fz.from_module(model)
    apply, split = hf.parallelize(apply, **support.axes_of(mesh))
    tokens = torch.arange(24).view(2, 12)
    inputs = {"attention_mask": None, "use_cache": False}

    def loss_fn(params, tokens):
        return apply(params, tokens, labels=tokens, **inputs).loss

    assert_predicted(support.chain(mesh, split), params, loss_fn, tokens)


@pytest.mark.parametrize(
    "mesh",
    [
        {"data": 2, "experts": 2},
        pytest.param({"experts": 2, "tensor": 2}, marks=pytest.mark.slow),
        pytest.param({"experts": 2, "sequence": 2}, marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_a_parallelized_model(ranks, mesh):
    ranks(4, check_model, mesh)


def check_peak():
    meters.return_freed_memory()
    device, tx = torch.device("cpu"), chain(3, fz.adamw(1e-3))

    def train(params, batch):
        state = fz.init(tx, params, device=device, initializer=lambda path, tensor: tensor.fill_(1e-3))
        step = fz.make_step(tx, loss_fn)
        meters.reset_peak(device)
        for _ in range(2):
            state, _ = step(state, batch)
        return meters.peak(device)

    train(weights(8), torch.ones(4, 8))
    params, batch = meta(**{name: x.shape for name, x in weights(1024).items()}), torch.ones(1024, 1024)
    baseline = meters.reset_peak(device)
    measured = train(params, batch) - baseline
    assert forecast_of(tx, params, loss_fn, batch.to("meta")).peak_bytes == pytest.approx(measured, rel=0.1)


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or not Path("/proc/self/clear_refs").exists(), reason="reads Linux's peak RSS"
)
def test_the_peak_is_near_the_measured_one(monkeypatch):
    monkeypatch.setenv("FZERO_COLLECTIVES", "pairwise")
    with contextlib.closing(Ranks()) as fresh:  # used ranks have holes in their heaps
        fresh(4, check_peak)


def test_a_shared_batch_counts_once_and_an_all_to_all_leaves_the_node():
    def loss_fn(params, x):
        return all_to_all(x * params["w"], "expert").sum()

    split = {"w": (fz.Split("tensor", None), fz.Split("expert", 0, same_batch=False))}
    tx = fz.chain(fz.sgd(0.1), fz.shard_optimizer(fz.zero(0, split=split), mesh={"expert": 8, "tensor": 2}))
    job = {"world_size": 16, "loss_fn": loss_fn, "batch": torch.empty(8, 10**6, device="meta"), "tokens": 8}
    timing = fz.plan(tx, meta(w=(8,)), **job, rates={"network": 1e6}).timing
    assert timing.tokens_per_step == 8 * 8
    # In each pass, four of the eight rows go to the other node.
    assert timing.stalls["all_to_all"] == pytest.approx(2 * 4 * 4e6 / 1e6, rel=1e-3)


def test_the_model_of_a_count_takes_no_split():
    with pytest.raises(fz.FzeroError, match="--meshes"):
        fz.plan(chain(3, fz.sgd(0.1)), 1e4, world_size=4, tokens=8)
