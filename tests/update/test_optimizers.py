"""LAMB, parameter groups and the variants of Adam, on ranks."""

import numpy as np
import pytest
import torch

import fzero as fz
import fzero_kernels
from tests import reference as ref


def lamb_reference(weights, all_grads, lr, decay, eps=1e-6, deepspeed=None):
    """optax's formula in float64; or DeepSpeed's, given its bounds and whether it corrects the bias."""
    weights = {name: w.double().numpy().copy() for name, w in weights.items()}
    mu, nu = dict.fromkeys(weights, 0.0), dict.fromkeys(weights, 0.0)
    for t, grads in enumerate(all_grads, 1):
        for name, w in weights.items():
            g = grads[name].double().numpy()
            mu[name], nu[name] = 0.9 * mu[name] + 0.1 * g, 0.999 * nu[name] + 0.001 * g * g
            first, second = (1, 1) if deepspeed else (1 - 0.9**t, 1 - 0.999**t)
            u = mu[name] / first / (np.sqrt(nu[name] / second) + eps) + decay * w
            ratio = np.linalg.norm(w) / np.linalg.norm(u) if w.any() and u.any() else 1.0
            if deepspeed:
                ratio = np.clip(ratio, *deepspeed[0]) if w.any() else 1.0
                ratio *= np.sqrt(1 - 0.999**t) / (1 - 0.9**t) if deepspeed[1] else 1
            w -= lr * ratio * u
    return {name: torch.from_numpy(w).float() for name, w in weights.items()}


def lamb_case():
    torch.manual_seed(0)
    shapes = {"zero": (5,), "one": (7, 9), "hundred": (11,)}
    weights = {name: torch.randn(shape) for name, shape in shapes.items()}
    weights = {
        name: w * norm / w.norm() for (name, w), norm in zip(weights.items(), (0, 1, 100), strict=True)
    }
    return weights, [{name: 5.6 * torch.randn(shape) for name, shape in shapes.items()} for _ in range(4)]


def run_lamb(stage, optimizer):
    weights, all_grads = lamb_case()
    tx = fz.chain(optimizer, fz.shard_optimizer(fz.zero(stage), bucket_size=1000))
    state = fz.init(tx, weights, device="cpu")
    step = fz.make_step(tx, lambda p, grads: sum((p[name] * g).sum() for name, g in grads.items()))
    if stage and fz.world_size() == 3:
        assert 0 < state.params["one"].numel() < 63
    for grads in all_grads:
        state, metrics = step(state, grads)
        assert metrics.grad_norm > 40  # and yet nothing is clipped
    return fz.full_params(state)


@pytest.mark.parametrize("decay", [0.0, 0.01])
@pytest.mark.parametrize(("world", "stage"), [(1, 0), (2, 1), (3, 0), (3, 1), (3, 2), (3, 3)])
def test_lambs_trust_ratio_is_that_of_the_whole_tensor(ranks, world, stage, decay):
    for whole in ranks(world, run_lamb, stage, fz.lamb(0.01, weight_decay=decay)):
        torch.testing.assert_close(whole, lamb_reference(*lamb_case(), 0.01, decay), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("corrected", [True, False])
def test_lamb_can_follow_deepspeeds_formula(ranks, corrected):
    optimizer = fz.lamb(0.01, eps=1e-8, bias_correction=corrected and "lr", trust_bounds=(0.1, 0.3))
    expected = lamb_reference(*lamb_case(), 0.01, 0.0, 1e-8, deepspeed=((0.1, 0.3), corrected))
    torch.testing.assert_close(ranks(3, run_lamb, 2, optimizer)[0], expected, rtol=1e-6, atol=1e-6)


@pytest.mark.peer
def test_lamb_equals_optax(ranks):
    optax = pytest.importorskip("optax")
    weights, all_grads = lamb_case()
    weights = {name: w.numpy() for name, w in weights.items()}
    optimizer = optax.lamb(0.01, weight_decay=0.01)
    state = optimizer.init(weights)
    for grads in all_grads:
        updates, state = optimizer.update({name: g.numpy() for name, g in grads.items()}, state, weights)
        weights = optax.apply_updates(weights, updates)
    expected = {name: torch.from_numpy(np.array(w)) for name, w in weights.items()}
    torch.testing.assert_close(
        ranks(3, run_lamb, 2, fz.lamb(0.01, weight_decay=0.01))[0], expected, rtol=1e-6, atol=1e-6
    )


def check_groups():
    rates = {"2.bias": (0.1, 0.0), "*.bias": (0.01, 0.0), "2.*": (0.1, 0.1), "*": (0.01, 0.1)}
    groups = fz.partition(
        {pattern: fz.adamw(lr, weight_decay=decay) for pattern, (lr, decay) in rates.items()}
    )
    batches = [ref.rows(step) for step in range(5)]
    tx = fz.chain(fz.clip(0.5), groups, fz.shard_optimizer(fz.zero(2)))
    state, history = ref.train(tx, ref.mlp(), ref.mse, map(ref.mine, batches))

    def optimizer(model):
        members = zip(
            (model[2].bias, model[0].bias, model[2].weight, model[0].weight), rates.values(), strict=True
        )
        return torch.optim.AdamW(
            [{"params": [p], "lr": lr, "weight_decay": decay} for p, (lr, decay) in members]
        )

    model, expected = ref.train_reference(ref.mlp(), optimizer, ref.mse, batches, 0.5)
    ref.assert_same_history(history, expected)
    ref.assert_same_weights(state, model)


def test_partition_matches_torchs_parameter_groups(ranks):
    ranks(2, check_groups)


def test_groups_stay_fused_however_many_tensors_they_hold(monkeypatch):
    calls, adam = [], fzero_kernels.adam_
    monkeypatch.setattr(
        fzero_kernels, "adam_", lambda params, *a, **k: (calls.append(len(params)), adam(params, *a, **k))
    )
    params = {f"{i}.{name}": torch.ones(3000) for i in range(50) for name in ("weight", "bias")}
    tx = fz.chain(fz.clip(1.0), fz.partition({"*.bias": fz.adamw(0.1, weight_decay=0), "*": fz.adamw(0.1)}))
    fz.apply_gradients(tx, fz.init(tx, params, device="cpu"), params)
    assert calls == [0, 0, 50, 50]  # the empty launches only check the hyperparameters


def test_a_clip_inside_a_group_sees_only_that_group():
    tx = fz.partition({"a": fz.chain(fz.clip(1.0, eps=0), fz.sgd(1.0)), "b": fz.sgd(1.0)})
    state = fz.init(tx, {"a": torch.zeros(1), "b": torch.zeros(1)}, device="cpu")
    state, metrics = fz.apply_gradients(tx, state, {"a": torch.tensor([3.0]), "b": torch.tensor([4.0])})
    assert (state.params["a"].item(), state.params["b"].item(), metrics.grad_norm.item()) == (-1, -4, 5)


def test_schedules_drive_the_rate_and_the_betas():
    def lr(count):
        return 0.1 / (1 + count)

    def beta(count):
        return 0.9 - 0.1 * count

    tx, weight = fz.adam(lr, betas=(beta, 0.99)), torch.ones(3, requires_grad=True)
    state, optimizer = fz.init(tx, {"w": weight}, device="cpu"), torch.optim.Adam([weight])
    for count in range(4):
        weight.grad = torch.tensor([1.0, -2.0, count])
        optimizer.param_groups[0].update(lr=lr(count), betas=(beta(count), 0.99))
        optimizer.step()
        state, metrics = fz.apply_gradients(tx, state, {"w": weight.grad})
        assert metrics.lr.item() == pytest.approx(lr(count))
    torch.testing.assert_close(state.params["w"], weight.detach())


def test_decay_can_follow_the_update():
    tx = fz.adamw(0.1, weight_decay=0.5, eps=0, decay_after=True)
    state, _ = fz.apply_gradients(
        tx, fz.init(tx, {"w": torch.full((1,), 2.0)}, device="cpu"), {"w": torch.ones(1)}
    )
    assert state.params["w"].item() == pytest.approx((2 - 0.1) * (1 - 0.1 * 0.5))
