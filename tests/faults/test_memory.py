import gc
import sys

import psutil
import pytest
import torch

import fzero as fz
from tests import reference as ref

STEPS, WARM = 2000, 500


def _usage():
    process = psutil.Process()
    gc.collect()
    return {
        "resident": process.memory_info().rss,
        "blocks": sys.getallocatedblocks(),
        "files": process.num_fds(),
        "threads": process.num_threads(),
    }


def _growth(stage):
    tx = fz.chain(
        fz.mixed_precision(torch.bfloat16),
        fz.clip(1.0),
        fz.adamw(1e-3),
        fz.shard_optimizer(fz.zero(stage), replicate_below=0),
    )
    params, apply = fz.from_module(ref.mlp())
    step = fz.make_step(tx, lambda params, batch: ref.mse(lambda x: apply(params, x), batch))
    state, batch = fz.init(tx, params, device="cpu"), ref.mine(ref.rows(0))
    for index in range(STEPS):
        if index == WARM:
            before = _usage()
        state, _ = step(state, batch)
    assert state.step == STEPS
    return {name: value - before[name] for name, value in _usage().items()}


@pytest.mark.slow
@pytest.mark.parametrize("stage", range(4))
def test_memory_is_flat_over_2000_steps(ranks, stage):
    for growth in ranks(2, _growth, stage, timeout=280):
        # One Python object or one of the weight matrices kept in each step would exceed these.
        assert growth["blocks"] < (STEPS - WARM) / 2
        assert growth["resident"] < 512 * 1024
        assert growth["files"] <= 0 and growth["threads"] <= 0
