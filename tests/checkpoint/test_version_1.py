"""Samples that two ranks wrote at stage 3. Every release must open them, so they are never written again."""

from pathlib import Path

import pytest
import torch

import fzero as fz
from fzero import optim
from tests.checkpoint.runs import chain
from tests.reference import assert_same_bits

SAMPLES = Path(__file__).parent / "data/v1"
W = torch.arange(20.0).view(4, 5)
# The slot at place i of a leaf holds W / (i + 2).
SLOTS = {
    "sgd": ["momentum", "ema"],
    "adam": ["mu", "nu", "max_nu", "ema"],
    "lamb": ["mu", "nu", "ema"],
    "muon": ["muon.momentum", "ema"],
}


def test_a_run_with_adam_and_a_loss_scale_loads():
    params = {"w": torch.zeros(4, 5), "f": fz.Frozen(torch.zeros(3)), "n": fz.Buffer(torch.tensor(0))}
    params["tied"] = params["w"]
    state = fz.load(SAMPLES, fz.init(chain(None, torch.float16), params), tag="step12")
    assert_same_bits(state.params, {"w": W, "f": torch.tensor([1.0, 2, 3]).half(), "n": torch.tensor(7)})
    assert_same_bits(state.opt_state, {"w": {"mu": W / 2, "nu": W / 4}})
    assert state.extra == {"epoch": 1}
    counters = {"step": 12, "calls": 1, "seed": 5, "streak": 0, "loss_scale": 512.0, "clean": 1, "grace": 2}
    assert fz.aggregate(state).counters == counters


def with_every_rule(base, *more):
    rules = {"sgd": fz.sgd(momentum=0.9), "adam": fz.adam(amsgrad=True), "lamb": fz.lamb(), "muon": fz.muon()}
    params = {name: torch.zeros(4, 5) for name in rules} | {"base": fz.Frozen(base)}
    return fz.init(fz.chain(fz.partition(rules), fz.ema(0.5), *more), params)


def test_an_adapter_with_every_built_in_rule_loads():
    """It lacks its frozen leaf, and its checksums cover blocks of 32 bytes."""
    state = fz.load(SAMPLES, with_every_rule(-W), tag="rules")
    assert_same_bits(state.params, dict.fromkeys(SLOTS, W) | {"base": -W})
    expected = {path: {slot: W / (i + 2) for i, slot in enumerate(slots)} for path, slots in SLOTS.items()}
    expected["muon"]["muon.count"] = torch.tensor(3)
    assert_same_bits(state.opt_state, expected)
    with pytest.raises(fz.FzeroError, match="other values for 'base'"):
        fz.load(SAMPLES, with_every_rule(W), tag="rules")


LATER_SLOTS = {
    "int8": ["mu", "nu"],
    "lion": ["mu"],
    "adam": ["adam.mu", "adam.nu"],
    "adafactor": ["smoothed", "factored_rms.v_row", "factored_rms.v_col"],
    "rmsprop": ["rms.nu", "rms.mu", "trace"],
    "rms": ["rms.nu"],
    "adagrad": ["rss"],
    "lookahead": ["lookahead.slow", "lion.mu"],
    "schedule_free": [f"schedule_free.{name}" for name in ("z", "b1", "max_lr", "weight_sum")],
    "torch": [f"nadam.{name}" for name in ("exp_avg", "exp_avg_sq", "step", "mu_product", "python.started")],
}


def later_rules():
    """Those of 0.2.0 that keep a state. The names of their slots are a part of the format."""
    return {
        "int8": fz.adamw(fz.Hyperparam("lr", 0.1), state_dtype=torch.int8),
        "lion": optim.lion(0.1),
        "adam": optim.adam(0.1, nesterov=True),
        "adafactor": optim.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.9),
        "rmsprop": optim.rmsprop(0.1, centered=True, momentum=0.9),
        "rms": optim.rmsprop(0.1),
        "adagrad": optim.adagrad(0.1),
        "lookahead": optim.lookahead(optim.scale_by_lion(), 2, 0.5),
        "schedule_free": optim.schedule_free(fz.sgd(0.1), 0.1),
        "torch": fz.from_torch(torch.optim.NAdam, lr=0.1),
    }


def dict_of(weight):
    return {name: weight.clone() for name in later_rules()}


def later_chain(*more):
    return fz.chain(fz.mixed_precision(torch.bfloat16, master_bits=24), fz.partition(later_rules()), *more)


def test_split_leaves_in_few_bits_load_with_the_rules_of_0_2():
    """It was cut along its columns. Each slot is full of 2 ** its place."""
    state = fz.resume(SAMPLES.with_name("0.2.0"), later_chain(), dict_of(torch.zeros(4, 6)))
    assert_same_bits(state.params, dict_of(1 + torch.arange(24.0).view(4, 6) / 2**12))
    assert state.hyperparams == {"lr": 0.5} and state.step == 3
    assert {path: list(slots) for path, slots in state.opt_state.items()} == LATER_SLOTS
    for slots in state.opt_state.values():
        for place, values in enumerate(slots.values()):
            assert torch.equal(values, torch.full_like(values, 2**place))
