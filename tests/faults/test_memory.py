"""The collector is off in these runs: a tensor in a cycle fills a GPU long before Python would collect it."""

import gc
import sys
from collections import Counter

import psutil
import pytest
import torch

import fzero as fz
from tests import reference as ref

pytestmark = pytest.mark.slow
STEPS, WARM = 2000, 500


def _usage():
    process = psutil.Process()
    return {
        "resident": process.memory_info().rss,
        "files": process.num_fds(),
        "threads": process.num_threads(),
    }


def _garbage():
    """The types of all that only the collector can free."""
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    kinds = Counter(map(type, gc.garbage))
    gc.garbage.clear()
    return kinds


def _growth(spec, steps=STEPS, warm=WARM, leak=False):
    tx = fz.chain(
        fz.mixed_precision(torch.bfloat16),
        fz.accumulate(2),
        fz.clip(1.0),
        fz.adamw(1e-3),
        fz.shard_optimizer(spec, replicate_below=0),
    )
    params, apply = fz.from_module(ref.mlp())
    step = fz.make_step(tx, lambda params, batch: ref.mse(lambda x: apply(params, x), batch))
    state, batch = fz.init(tx, params, device="cpu"), ref.mine(ref.rows(0))
    for _ in range(warm):
        state, _ = step(state, batch)
    gc.collect()
    gc.disable()
    try:
        before, blocks = _usage(), sys.getallocatedblocks()
        for _ in range(steps - warm):
            state, metrics = step(state, batch)
            if leak:
                cycle = [metrics.loss]
                cycle.append(cycle)
        growth = {name: value - before[name] for name, value in _usage().items()}
        garbage = _garbage()
        growth["objects in cycles"] = garbage.total()
        growth["tensors in cycles"] = sum(n for kind, n in garbage.items() if issubclass(kind, torch.Tensor))
        gc.collect()  # This empties the interpreter's free lists, which count as allocated blocks.
        growth["blocks"] = sys.getallocatedblocks() - blocks
    finally:
        gc.enable()
    assert state.step == steps
    return growth


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("stage", "offloaded"),
    [*((stage, "") for stage in range(4)), (1, "optimizer"), (2, "optimizer"), (3, "optimizer params")],
)
def test_memory_is_flat_over_2000_steps(ranks, transport, tmp_path, stage, offloaded):
    spec = fz.zero(stage, **{f"offload_{part}": fz.Disk(tmp_path) for part in offloaded.split()})
    for growth in ranks(2, _growth, spec, timeout=580):
        # One Python object or one of the weight matrices kept in each step would exceed these.
        assert growth["blocks"] + growth["objects in cycles"] < (STEPS - WARM) / 2, growth
        assert growth["resident"] < 512 * 1024, growth
        assert max(growth["tensors in cycles"], growth["files"], growth["threads"]) <= 0, growth


def test_the_measure_sees_a_tensor_in_a_cycle(ranks):
    for growth in ranks(2, _growth, fz.zero(3), steps=30, warm=10, leak=True):
        assert growth["tensors in cycles"] == 19  # The last one is still in use.
