"""A run changes its chain or its trainable leaves, live or through a checkpoint."""

import pytest
import torch

import fzero as fz
from tests import reference as ref
from tests.support import chain

BATCHES = [ref.rows(step, dtype=torch.float64) for step in range(6)]
RULES = {
    "fused": lambda: fz.adamw(0.05),
    "primitives": lambda: fz.optim.adamw(0.05, weight_decay=0.01, eps_root=1e-300),
    "torch": lambda: fz.from_torch(torch.optim.AdamW, lr=0.05),
}


def check_unfreezing(name, route, folder):
    model = ref.mlp(dtype=torch.float64)
    thawed, apply = fz.from_module(model)
    params = {path: fz.Frozen(x) if path.startswith("0.") else x for path, x in thawed.items()}
    before, after = chain(3, RULES[name]()), chain(1, RULES[name](), fz.ema(0.5))

    def run(tx, state, batches):
        step = fz.make_step(tx, lambda p, batch: ref.mse(lambda x: apply(p, x), batch))
        for batch in batches:
            state, _ = step(state, ref.mine(batch))
        return state

    state = run(before, fz.init(before, params, device="cpu"), BATCHES[:3])
    if route == "live":
        state = fz.rechain(after, state, trainable=lambda path, shape: True)
    else:
        fz.save(folder, state)
        state = fz.load(folder, fz.init(after, thawed, device="cpu"), strict=False)
    ref.assert_same_bits(fz.full_params(state, slot="ema"), fz.full_params(state))
    fz.save(folder, run(after, state, BATCHES[3:4]))
    state = run(after, fz.load(folder, fz.init(after, thawed, device="cpu")), BATCHES[4:])
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    for number, batch in enumerate(BATCHES):
        model[0].requires_grad_(number >= 3)
        optimizer.zero_grad()
        ref.mse(model, batch).backward()
        optimizer.step()
    ref.assert_same_weights(state, model, 1e-9)
    assert state.step == 6


@pytest.mark.parametrize("route", ["live", "checkpoint"])
@pytest.mark.parametrize("name", RULES)
def test_a_leaf_that_is_unfrozen_late_counts_its_own_updates_as_in_torch(ranks, tmp_path, name, route):
    ranks(2, check_unfreezing, name, route, tmp_path)


def check_switch():
    ones = {"w": torch.ones(4, 3), "v": torch.ones(5)}
    groups = fz.partition({"w": fz.muon(), "v": fz.adam(fz.Hyperparam("lr", 0.5))})
    first = chain(3, groups, replicate_below=0)
    state = fz.init(first, ones | {"n": fz.Buffer(torch.tensor(7))}, device="cpu")
    state, _ = fz.apply_gradients(first, state.replace(hyperparams={"lr": 0.25}), ones)
    weights = fz.full_params(state)
    whole = fz.rechain(fz.chain(groups, fz.mixed_precision(torch.bfloat16)), state)
    assert whole.hyperparams == {"lr": 0.25}
    for slot in ("param", "nu", "muon.momentum"):
        ref.assert_same_bits(fz.full_params(whole, slot=slot), fz.full_params(state, slot=slot))
    lion = chain(2, fz.optim.lion(0.5, weight_decay=0.0))
    other = fz.rechain(lion, fz.rechain(fz.chain(), state), trainable="v")
    assert list(other.opt_state) == ["v"] and not fz.rechain(lion, state).opt_state["v"]["mu"].any()
    other, _ = fz.apply_gradients(lion, other, {"v": -ones["v"]})
    ref.assert_same_bits(fz.full_params(other), weights | {"v": weights["v"] + 0.5})
    with pytest.raises(fz.FzeroError, match="the ranks differ in leaf"):
        fz.rechain(lion, state, trainable="wv"[fz.rank()])
    with pytest.raises(fz.FzeroError, match="the pattern 'n' matches nothing"):
        fz.rechain(lion, state, trainable="n")
    ref.assert_same_bits(fz.full_params(state), weights)


def test_a_state_moves_between_optimizers_layouts_and_precisions(ranks):
    ranks(2, check_switch)


def test_of_two_rules_with_one_name_each_keeps_its_own_state():
    tx, ones = fz.chain(fz.sgd(1.0), fz.ema(0.5), fz.ema(0.9)), {"w": torch.ones(())}
    state, _ = fz.apply_gradients(tx, fz.init(tx, ones), ones)
    moved = fz.rechain(fz.chain(fz.sgd(1.0), fz.ema(0.9)), state)
    assert moved.opt_state["w"]["ema"] == pytest.approx(0.9)


def test_leaves_that_share_memory_cannot_both_be_unfrozen():
    whole = torch.ones(4)
    state = fz.init(fz.sgd(1.0), {"w": torch.ones(1), "a": fz.Frozen(whole), "b": fz.Frozen(whole[:2])})
    with pytest.raises(fz.FzeroError, match="share memory"):
        fz.rechain(fz.sgd(1.0), state, trainable="*")
