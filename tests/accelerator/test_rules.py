"""Every rule on the simulated device, with its state there, on the host or on disk."""

import math

import pytest
import torch

import fzero as fz
from tests.accelerator.support import TOLERANCE, cases
from tests.optim import cases as optim_cases
from tests.optim import plain
from tests.optim.test_contract import rules

QUICK = ["lion", "lookahead", "fz.lamb, unfused", "from_torch, by element"]


def check_rules(names, memory, folder):
    offload = {"device": None, "host": fz.Host(), "disk": fz.Disk(folder)}[memory]
    weights, gradients = optim_cases.weights(torch.float32), optim_cases.gradients(torch.float32)[:3]
    for name in names or [
        name for name in rules() if "muon" not in name
    ]:  # whose bf16 products differ by device
        rule, reference = rules()[name]
        tx = fz.chain(rule, fz.shard_optimizer(fz.zero(2, offload_optimizer=offload)))
        state = fz.init(tx, weights)
        for grads in (gradients[0], {path: g * math.nan for path, g in gradients[0].items()}, *gradients[1:]):
            state, _ = fz.apply_gradients(tx, state, grads)
        expected = plain.train(reference(), weights, gradients)
        found = fz.full_params(state, device="cpu")
        torch.testing.assert_close(
            found, expected, rtol=TOLERANCE, atol=TOLERANCE, msg=lambda m, n=name: f"{n}: {m}"
        )


@pytest.mark.parametrize("memory", cases(["device", "host"], ["device", "host", "disk"]))
def test_rules_match_the_cpu_around_a_skipped_step(sim, memory, tmp_path):
    sim(2, check_rules, QUICK, memory, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["device", "host"])
def test_all_rules_match_the_cpu(sim, memory, tmp_path):
    sim(2, check_rules, None, memory, tmp_path, timeout=280)
