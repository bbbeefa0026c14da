"""Encoded state on an accelerator, where a master's two halves may lie in different memories."""

from itertools import product

import pytest
import torch

import fzero as fz
from tests.accelerator import support
from tests.accelerator.simulator import record
from tests.accelerator.support import cases
from tests.update.test_low_bit import CHAINS, advance, assert_same, everything, tensors


def check_bits(chain, where, folder):
    """Against a run on the device that is neither sharded nor offloaded."""
    host, disk = fz.Host(), fz.Disk(folder)
    spec = {
        "device": fz.zero(3),
        "optimizer on host": fz.zero(1, offload_optimizer=host),
        "weights on host": fz.zero(3, offload_params=host),
        "disk": fz.zero(3, offload_params=host, offload_optimizer=disk),
    }[where]
    results = []
    for tx in (fz.chain(*CHAINS[chain]), fz.chain(*CHAINS[chain], fz.shard_optimizer(spec))):
        state = advance(tx, fz.init(tx, tensors(0)), [0])
        state = advance(tx, state.replace(params=state.params, opt_state=state.opt_state), [1])
        assert state.device == support.device()
        results.append(everything(state) | {"seen": fz.evaluate(lambda p: p["w"].float(), state).cpu()})
    assert_same(*results)


@pytest.mark.parametrize(
    ("chain", "where"),
    cases(
        [],
        product(["adamw", "a rule before"], ["device", "optimizer on host", "weights on host", "disk"]),
    ),
)
def test_the_bits_do_not_depend_on_where_the_state_lies(device_ranks, tmp_path, chain, where):
    device_ranks(2, check_bits, chain, where, str(tmp_path))


def check_no_syncs(chain):
    tx, ends = fz.chain(*CHAINS[chain]), []
    state, step = fz.init(tx, {"w": torch.ones(40)}), fz.make_step(tx, lambda p, x: p["w"].sum() * x)
    for number, factor in enumerate((1.0, torch.inf, 1.0)):
        support.stay_one_step_behind(ends)
        record.clear()
        state, _ = step(state, factor)
        assert not (number and record.syncs)
    # Two steps of 0.01, and as many of the decay of 1e-4.
    assert state.params["w"].mean().item() == pytest.approx(0.9798, abs=2e-4)


@pytest.mark.parametrize("chain", cases(["a rule before"], ["adamw", "a rule before"]))
def test_a_step_never_waits_for_the_device_even_to_skip(sim, chain):
    sim(1, check_no_syncs, chain)


@pytest.mark.slow
def test_a_device_without_float64_or_triton_updates_encoded_state(basic_sim):
    basic_sim(1, check_no_syncs, "adamw")
