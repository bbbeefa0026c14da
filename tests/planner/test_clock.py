"""The clock's rules, and simulated steps against sums that can be done by hand."""

import json
from itertools import pairwise

import pytest
import torch
from torch import nn

import fzero as fz
from fzero.planner.clock import STALLS, Clock
from fzero.planner.rates import PRESETS
from tests.planner.jobs import layers

WIDTH, COUNT, ROWS = 1024, 8, 4096
FLOPS = 2 * ROWS * WIDTH**2  # of one product
MODEL_BYTES = 4 * COUNT * WIDTH**2
ENDLESS = 1e30
FREE = {"memory": ENDLESS, "host_memory": ENDLESS, "latency": 0, "matmul_fp32": 1e12}  # all but the products


def test_a_transfer_hides_behind_compute_and_a_wait_stalls_for_the_rest():
    clock = Clock()
    first, second = (clock.start("lane", name, {"link": 2.0}, latency=1.0) for name in "ab")
    clock.compute("matmul", "mm", 4.0)
    clock.wait(first)
    assert clock.now == 4.0
    clock.wait(second)
    assert clock.now == pytest.approx(6.0) and clock.totals[STALLS, "b"] == pytest.approx(2.0)


@pytest.mark.parametrize(("other_link", "ends"), [("link", [2.0, 4.0]), ("network", [1.0, 3.0])])
def test_lanes_share_a_link_fairly_and_run_side_by_side_on_two(other_link, ends):
    clock = Clock()
    transfers = [clock.start("a", "a", {"link": 1.0}), clock.start("b", "b", {other_link: 3.0})]
    for transfer, end in zip(transfers, ends, strict=True):
        clock.wait(transfer)
        assert clock.now == pytest.approx(end)


def test_a_transfer_may_follow_one_in_another_lane():
    clock = Clock()
    clock.wait(clock.start("b", "b", {"bus": 1.0}, after=clock.start("a", "a", {"link": 2.0})))
    assert clock.now == pytest.approx(3.0)


def test_a_ring_leaves_a_node_through_all_its_adapters():
    rates = PRESETS["h100"]
    assert rates.ring_seconds(range(8), 0, 360e9) == {"link": 1.0, "network": 0.0}
    assert rates.ring_seconds(range(0, 64, 8), 0, 45e9) == {"link": 0.0, "network": 1.0}
    assert rates.ring_seconds(range(64), 0, 360e9) == {"link": 0.875, "network": 1.0}


def timing(spec, world_size=4, accumulate=1, rates=(), **sharding):
    with torch.device("meta"):
        params, apply = fz.from_module(layers(COUNT, WIDTH))
    return fz.plan(
        fz.chain(fz.accumulate(accumulate), fz.sgd(0.1), fz.shard_optimizer(spec, **sharding)),
        params,
        world_size=world_size,
        loss_fn=lambda params, x: apply(params, x).sum(),
        batch=torch.empty(accumulate * ROWS, WIDTH, device="meta"),
        tokens=accumulate * ROWS,
        rates=FREE | dict(rates),
    ).timing


@pytest.mark.parametrize("accumulate", [1, 7])
def test_without_overlap_a_step_is_its_products_and_then_its_bytes(accumulate):
    found = timing(fz.zero(0), accumulate=accumulate, rates={"link": 1e9}, overlap=False)
    compute = accumulate * (3 * COUNT - 1) * FLOPS / 1e12  # the batch needs no gradient
    stall = 2 * MODEL_BYTES * 3 / 4 / 1e9
    assert found.compute_seconds == pytest.approx(compute)
    assert found.stall_seconds == found.stalls["all_reduce"] == pytest.approx(stall, rel=1e-4)
    assert found.tokens_per_second == pytest.approx(4 * accumulate * ROWS / (compute + stall), rel=1e-4)


def test_with_overlap_only_the_last_reduction_shows():
    found = timing(fz.zero(0), rates={"link": 1e10})
    assert found.stall_seconds == pytest.approx(2 * MODEL_BYTES / COUNT * 3 / 4 / 1e10, rel=1e-3)


def test_a_slow_link_is_busy_for_the_whole_step():
    found = timing(fz.zero(3), rates={"link": 1e5}, resident_bytes=MODEL_BYTES)
    assert found.step_seconds == pytest.approx(2 * MODEL_BYTES * 3 / 4 / 1e5, rel=1e-3)


def test_offload_pays_for_the_bus_in_both_directions():
    found = timing(fz.zero(2, offload_optimizer=fz.Host()), world_size=1, rates={"bus": 1e5})
    assert found.step_seconds == pytest.approx(2 * MODEL_BYTES / 1e5, rel=0.01)
    assert set(found.stalls) >= {"device to host", "host to device"}


def test_attention_costs_half_its_square_if_it_is_causal_and_holds_no_scores():
    def forecast(causal):
        def loss_fn(params, x):
            heads = (x * params["w"]).bfloat16().view(1, 1, ROWS, 64)
            return nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=causal).sum()

        job = {"loss_fn": loss_fn, "batch": torch.empty(ROWS, 64, device="meta")}
        return fz.plan(fz.sgd(0.1), {"w": torch.ones(64)}, world_size=1, rates=FREE, **job)

    full, causal = forecast(False), forecast(True)
    assert full.timing.compute["attention"] == pytest.approx(7 * 2 * ROWS**2 * 64 / PRESETS["h100"].attention)
    assert causal.timing.compute["attention"] == pytest.approx(full.timing.compute["attention"] / 2)
    assert full.peak_bytes < ROWS**2 and full.timing.tokens_per_second is None


def test_a_count_runs_at_six_operations_a_parameter_and_token():
    found = fz.plan(fz.sgd(0.1), 1e8, world_size=1, tokens=512, rates=FREE).timing
    assert found.compute["matmul"] == pytest.approx(6 * 1e8 * 512 / 1e12, rel=0.02)


def test_the_trace_has_a_track_for_each_lane_and_adds_up_to_the_step(tmp_path):
    found = timing(fz.zero(3), rates={"link": 1e9})
    found.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = {each["args"]["name"]: each["tid"] for each in events if each["name"] == "thread_name"}
    tracks = {name: [x for x in events if x["ph"] == "X" and x["tid"] == tid] for name, tid in lanes.items()}
    for name, seconds in (("compute", found.compute_seconds), ("stalls", found.stall_seconds)):
        assert sum(each["dur"] for each in tracks[name]) == pytest.approx(1e6 * seconds, rel=1e-4)
    for track in tracks.values():
        assert all(a["ts"] >= 0 and a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(track))
    transfers = {each["name"] for name in list(tracks)[2:] for each in tracks[name]}
    assert transfers == {"all_gather", "reduce_scatter", "all_reduce"}
    with pytest.raises(fz.FzeroError, match="cannot write the trace"):
        found.write_trace(tmp_path / "absent" / "trace.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rates": "v100"}, r"no rates for 'v100'.*h100"),
        ({"rates": 5}, "or a dict of numbers"),
        ({"rates": {"nvlink": 1}}, "'nvlink' is not a rate; the rates are matmul"),
        *[
            ({"rates": {"link": x}}, "the rate 'link'")
            for x in (0, -1, float("nan"), float("inf"), "fast", None)
        ],
        ({"rates": {"network": 25}}, "'network', in bytes or operations a second"),
        *[({"rates": {"latency": x}}, "the latency, in seconds") for x in (-1, 3)],
        ({"rates": {"node_size": 0.5}}, "node_size"),
        ({"rates": "h100", "device": "cpu"}, "rules of GPUs"),
        ({"rates": "h100", "tokens": None}, "need a model that runs"),
        ({"tokens": 0}, "tokens"),
        ({"tokens": 5000}, "a multiple of 4,096"),
        ({"sequence_length": 2, "loss_fn": lambda params, x: 0}, "sequence_length"),
    ],
)
def test_bad_rates_and_tokens_are_refused_by_name(options, message):
    with pytest.raises(fz.FzeroError, match=message):
        fz.plan(fz.sgd(0.1), 1000, world_size=2, **{"tokens": 8} | options)
