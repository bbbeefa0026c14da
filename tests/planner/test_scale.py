"""One rank of a large job, on torch's fake process group."""

import pytest
import torch
from predict import TOKENS, gpt, one_rank, python_calls

import fzero as fz
from tests.planner.jobs import meta


@pytest.mark.parametrize(
    ("stage", "rule"), [(0, "adamw"), (1, "adamw"), (2, "lamb"), (3, "adamw"), (3, "muon")]
)
def test_a_step_at_1024_ranks_is_no_more_work_than_at_8(stage, rule):
    rules = {"*.up.weight": getattr(fz, rule)(1e-3), "*": fz.adamw(1e-3)}
    tx = fz.chain(fz.mixed_precision(torch.bfloat16), fz.partition(rules), fz.shard_optimizer(fz.zero(stage)))
    params, loss_fn = gpt(8192, 2)
    few, many = (
        one_rank(tx, params, loss_fn, torch.arange(TOKENS)[None], world, steps=1) for world in (8, 1024)
    )
    assert many["calls"] <= 1.02 * few["calls"]
    assert (many["collectives"], many["votes"]) == (few["collectives"], few["votes"])
    assert many["sent_bytes"] == fz.plan(tx, params, world_size=1024).sent_bytes


def test_a_step_on_gloo_at_1024_ranks_is_no_more_work_than_at_64():
    tx, params = fz.chain(fz.adam(1e-3), fz.shard_optimizer(fz.zero(3))), meta(a=(1 << 20,), b=(1 << 20,))
    fz.plan(tx, params, world_size=2)
    few, many = (
        python_calls(lambda w=w: fz.plan(tx, params, world_size=w, device="cpu")) for w in (64, 1024)
    )
    assert many <= 1.02 * few
