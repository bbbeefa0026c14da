"""Every rule sees whole tensors through any split, random draws included."""

from unittest import mock

import pytest
import torch

import fzero as fz
from fzero.update import pieces
from tests.optim import cases
from tests.optim.test_contract import noisy, rules

SPLIT = {
    "matrix": fz.Split("b", 1),
    "conv": fz.Split("a", 1),
    "cube": (fz.Split("a", 2), fz.Split("b", 0)),
    "zeros": fz.Split("b", 0),
}
QUICK = ["fz.lamb", "fz.lamb, unfused", "fz.muon, wrapped", "fz.rule", "adafactor", "noise", "positions"]


class ByPosition(fz.Rule):
    def update(self, updates, state, tile):
        return -updates / (1 + tile.positions), state


def everything():
    return {name: rule for name, (rule, _) in rules().items()} | {"noise": noisy(), "positions": ByPosition()}


def advance(names, folder, steps, stage=0, mesh=None):
    results, spec = {}, fz.zero(stage, split=SPLIT if mesh else None)
    with mock.patch.object(pieces, "CPU_WINDOW", 50):
        for name in names:
            tx = fz.chain(everything()[name], fz.shard_optimizer(spec, mesh=mesh, replicate_below=0))
            state = fz.resume(folder / name, tx, cases.weights(), device="cpu")
            for step in steps:
                state, _ = fz.apply_gradients(tx, state, cases.gradients()[step])
            fz.save(folder / name, state)
            results[name] = fz.full_params(state)
    return results


@pytest.mark.parametrize("names", [QUICK, pytest.param(None, marks=pytest.mark.slow)])
def test_rules_give_the_weights_of_one_process(ranks, tmp_path, names):
    """tests/optim holds the run in one process to references."""
    names = names or list(everything())
    expected = advance(names, tmp_path / "alone", range(4))
    ranks(4, advance, names, tmp_path, range(2), 0, {"a": 2, "b": 2}, timeout=280)
    for found in ranks(4, advance, names, tmp_path, range(2, 4), 3, {"c": 2, "b": 2, "a": 1}, timeout=280):
        torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)
