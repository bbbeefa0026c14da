"""Sequence parallelism and the tiled loss on a device."""

import pytest

import fzero as fz
from tests.accelerator.support import TOLERANCE


def check_sequence():
    from fzero import hf
    from tests.hf.parallel import support

    model = support.build("llama", num_key_value_heads=1).train()
    model.gradient_checkpointing_enable()
    params, apply = fz.from_module(model)
    apply, split = hf.parallelize(apply, sequence="sequence", tiled_loss=True)
    tx = support.chain({"sequence": 2}, split, 3, fz.accumulate(2), fz.sgd(0.1))
    state = fz.init(tx, params)
    step = fz.make_step(tx, lambda p, batch: support.token_loss(apply.bind(p), batch))
    state, metrics = step(state, fz.Microbatches(support.microbatches(0, 0)))
    [expected] = support.train_alone(model, 1, 1)
    assert state.device.type != "cpu"
    assert (metrics.loss.item(), metrics.grad_norm.item()) == pytest.approx(expected, rel=TOLERANCE)


@pytest.mark.slow
def test_a_split_sequence_matches_the_cpu(device_ranks):
    device_ranks(2, check_sequence)
