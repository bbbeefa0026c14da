"""Expert parallelism on an accelerator, against plain torch on the CPU."""

import copy

import pytest

import fzero as fz
from tests.accelerator.support import TOLERANCE, advance, device, fall_behind


def check_experts():
    from fzero import hf
    from tests.hf.parallel.support import build, chain, microbatches, token_loss, train_alone

    model = build("mixtral", experts_implementation="batched_mm", attn_implementation="eager")
    params, apply = fz.from_module(model)
    apply, split = hf.parallelize(apply, experts="experts")
    tx = fz.chain(fz.accumulate(2), chain({"experts": 2}, split))

    def loss_fn(params, batch):
        fall_behind()
        return token_loss(apply.bind(params), batch)

    state, batches = fz.init(tx, params), [fz.Microbatches(microbatches(n, fz.rank())) for n in range(2)]
    assert state.device == device()
    _, history = advance(state, fz.make_step(tx, loss_fn), batches)
    for ours, theirs in zip(history, train_alone(copy.deepcopy(model), 2, 2), strict=True):
        assert ours == pytest.approx(theirs, rel=TOLERANCE)


@pytest.mark.slow
def test_tokens_travel_between_devices(device_ranks):
    device_ranks(2, check_experts, timeout=280)
