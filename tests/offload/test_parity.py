"""Offload changes where the state lies, and never the result."""

import itertools

import pytest
import torch

import fzero as fz
from tests import reference as ref
from tests.offload.cases import spec, wide

PLACEMENTS = [
    *("1 host", "1 disk", "2 host", "2 disk", "2 disk none none", "2 none none disk"),
    *("3 host host", "3 disk disk", "3 disk none", "3 none disk", "3 host disk", "3 disk host host"),
]


class Lamb(torch.optim.Optimizer):
    """The paper's update, on whole tensors."""

    def __init__(self, params, lr, weight_decay):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            t, m, v = self.state[p].get("moments", (0, 0, 0))
            t, m, v = self.state[p]["moments"] = t + 1, 0.9 * m + 0.1 * p.grad, 0.999 * v + 0.001 * p.grad**2
            move = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-6) + group["weight_decay"] * p
            p -= group["lr"] * (p.norm() / move.norm() if p.any() and move.any() else 1) * move


OPTIMIZERS = {
    "sgd": (fz.sgd, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}),
    "adamw": (fz.adamw, torch.optim.AdamW, {"lr": 0.01, "eps": 1e-4}),
    "lamb": (fz.lamb, Lamb, {"lr": 0.01, "weight_decay": 0.1}),
}


def check_against_torch(folder, name):
    ours, theirs, options = OPTIMIZERS[name]
    batches = [ref.rows(step) for step in range(3)]
    model, expected = ref.train_reference(
        wide(), lambda m: theirs(m.parameters(), **options), ref.mse, batches, 0.1
    )
    assert min(norm for _, norm in expected) > 0.1  # every step is clipped
    for placement in ["3 none", *PLACEMENTS]:
        sharding = fz.shard_optimizer(spec(placement, folder))
        tx = fz.chain(fz.accumulate(4), fz.clip(0.1), ours(**options), sharding)
        state, history = ref.train(tx, wide(), ref.mse, map(ref.mine, batches))
        ref.assert_same_history(history, expected, 2e-6)
        ref.assert_same_weights(state, model, 2e-6)


@pytest.mark.parametrize(("world", "name"), list(itertools.product([1, 2], OPTIMIZERS)))
def test_no_offload_host_and_disk_all_match_torch_with_accumulation_and_clipping(
    ranks, tmp_path, world, name
):
    ranks(world, check_against_torch, tmp_path, name)


def check_same_bits(folder, variant):
    def halve(updates, state, params):
        return {path: -0.5 * update for path, update in updates.items()}, state

    precision, rules = {
        "bf16": (fz.mixed_precision(torch.bfloat16), fz.adam(0.01, amsgrad=True)),
        "narrow": (
            fz.mixed_precision(torch.bfloat16, grad_dtype=torch.bfloat16),
            fz.adamw(0.01, state_dtype=torch.bfloat16),
        ),
        "ema": (fz.mixed_precision(torch.bfloat16), fz.chain(fz.adam(0.01), fz.ema(0.9))),
        # Both rules have no state, so fused and unfused leaves share tiles.
        "mixed unit": (
            fz.mixed_precision(torch.bfloat16),
            fz.partition({"*.bias": fz.elementwise(lambda params: {}, halve), "*": fz.sgd(0.1)}),
        ),
    }[variant]
    results = []
    for placement, buffers in [("3 none", 4), ("1 disk", 1), ("3 disk disk", 10**9)]:
        sharding = fz.shard_optimizer(spec(placement, folder, buffer_count=buffers), bucket_size=10**6)
        batches = [ref.mine(ref.rows(step)) for step in range(3)]
        state, _ = ref.train(fz.chain(precision, rules, sharding), wide(), ref.mse, batches)
        results.append(fz.full_params(state))
    assert not torch.equal(results[0]["2.bias"], wide()[2].bias)
    for result in results[1:]:
        ref.assert_same_bits(result, results[0])


@pytest.mark.parametrize("variant", ["bf16", "narrow", "ema", "mixed unit"])
def test_sixteen_bit_weights_and_user_rules_give_the_same_bits_on_disk(ranks, tmp_path, variant):
    ranks(2, check_same_bits, tmp_path, variant)


def check_overflow(folder, placement, name):
    ours, _, options = OPTIMIZERS[name]
    precision = fz.mixed_precision(torch.float16, loss_scale=fz.DynamicScale(initial=8.0, hysteresis=1))
    tx = fz.chain(precision, fz.accumulate(4), ours(**options), fz.shard_optimizer(spec(placement, folder)))
    step = fz.make_step(tx, lambda params, x: (params["w"].float() * x).mean())
    state, good = fz.init(tx, {"w": torch.ones(5000)}, device="cpu"), torch.full((4, 5000), 625.0)
    state, _ = step(state, good)
    before, bad = ref.snapshot(state), good.clone()
    if fz.rank() == 1:
        bad[1, 0] = torch.inf  # it lands in rank 0's shard
    state, metrics = step(state, bad)
    assert metrics.skipped and state.loss_scale == 4
    ref.assert_same_bits(ref.snapshot(state), before)
    state, metrics = step(state, good)
    assert state.step == 2 and metrics.grad_norm.item() == pytest.approx(5000**0.5 / 8)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_overflow_on_one_rank_leaves_the_offloaded_state_as_it_was(ranks, tmp_path, name):
    for placement in ("1 disk", "2 host", "3 disk disk"):
        ranks(2, check_overflow, tmp_path, placement, name)


def check_halves(folder):
    tx = fz.chain(fz.clip(0.1), fz.sgd(0.1, 0.9), fz.shard_optimizer(spec("3 disk disk", folder)))
    params, apply = fz.from_module(wide())
    grads_of = fz.value_and_grad(tx, lambda p, batch: ref.mse(lambda x: apply(p, x), batch))
    first = state = fz.init(tx, params, device="cpu")
    batches = [ref.rows(step) for step in range(2)]
    for batch in batches:
        state, _ = fz.apply_gradients(tx, state, grads_of(state, ref.mine(batch))[1], donate=False)
    model, _ = ref.train_reference(
        wide(), lambda m: torch.optim.SGD(m.parameters(), 0.1, 0.9), ref.mse, batches, 0.1
    )
    ref.assert_same_weights(state, model)
    ref.assert_same_weights(first, wide(), 0)


def test_a_custom_loop_without_donation_leaves_the_old_swap_file_alone(ranks, tmp_path):
    ranks(2, check_halves, tmp_path)


def check_trust_ratios(folder):
    torch.manual_seed(0)
    shapes = {"zero": (0.0, 11), "one": (1.0, 37), "hundred": (100.0, 9001)}  # the last spans the ranks
    start = {
        name: norm * torch.nn.functional.normalize(torch.randn(n), dim=0)
        for name, (norm, n) in shapes.items()
    }
    batches = [{name: torch.randn_like(value) for name, value in start.items()} for _ in range(3)]

    def loss(params, batch):
        return sum((params[name] * batch[name]).sum() for name in batch)

    module = torch.nn.ParameterDict(start)
    module, _ = ref.train_reference(module, lambda m: Lamb(m.parameters(), 0.01, 0.1), loss, batches)
    for placement in ("2 none", "1 host", "1 disk", "2 disk", "3 disk disk"):
        sharding = fz.shard_optimizer(spec(placement, folder), bucket_size=10**6)
        tx = fz.chain(fz.lamb(0.01, weight_decay=0.1), sharding)
        state, step = fz.init(tx, start, device="cpu"), fz.make_step(tx, loss)
        for batch in batches:
            state, _ = step(state, batch)
        assert 0 < len(state.opt_state["hundred"]["mu"]) < 9001
        ref.assert_same_weights(state, module)


def test_lamb_trust_ratios_are_per_tensor_across_tiles_and_ranks(ranks, tmp_path):
    ranks(3, check_trust_ratios, tmp_path)
