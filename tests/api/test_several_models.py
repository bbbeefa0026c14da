"""Several states train together or by turns, each with its own chain and spec."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fzero as fz
from fzero.state.train_state import store_of
from tests import reference as ref
from tests.support import TIGHT, chain, noise

SCALE, K = 64.0, 2


def layer(seed):
    torch.manual_seed(seed)
    return nn.Linear(3, 3)


def through(forwards, x):
    for forward in forwards:
        x = forward(x).tanh()
    return x.float().square().mean()


def rows(step, rank):
    return noise(step, rank, 2 * K, 3, dtype=torch.float32)


def train_by_hand(models, rates, groups, dtype):
    """fp32 masters and sums, around a 16-bit forward and backward on each microbatch of each rank."""
    for step, group in itertools.product(range(2), groups):
        narrow = [copy.deepcopy(models[index]).to(dtype) for index in group]
        weights = [weight for model in narrow for weight in model.parameters()]
        parts = [part.to(dtype) for rank in range(2) for part in rows(step, rank).chunk(K)]
        grads = [torch.autograd.grad(through(narrow, part) * SCALE, weights) for part in parts]
        masters = [(rates[index], weight) for index in group for weight in models[index].parameters()]
        for (rate, master), *terms in zip(masters, *grads, strict=True):
            master.data -= rate * torch.stack(terms).float().mean(0) / SCALE


def check_case(count, shared, stage, dtype, grad_dtype, overlap):
    models, rates = [layer(seed) for seed in range(count)], [0.5, 0.25, 1.0]
    chains = [
        chain(
            stage if index < 2 else stage % 3 + 1,  # the third model has another spec
            fz.mixed_precision(dtype, loss_scale=SCALE, grad_dtype=grad_dtype),
            fz.accumulate(K),
            fz.sgd(rates[index]),
            overlap=overlap,
            **TIGHT,
        )
        for index in range(count)
    ]
    trees, applies = zip(*map(fz.from_module, models), strict=True)
    states = [fz.init(tx, tree, device="cpu") for tx, tree in zip(chains, trees, strict=True)]
    groups = [range(count)] if shared else [[index] for index in range(count)]
    for number, group in itertools.product(range(2), groups):

        def loss_fn(params, x, group=group):
            return through([applies[i].bind(p) for i, p in zip(group, params, strict=True)], x.to(dtype))

        step = fz.make_step(tuple(chains[index] for index in group), loss_fn)
        new, metrics = step(tuple(states[index] for index in group), rows(number, fz.rank()))
        assert not any(each.skipped for each in metrics)
        states[group[0] : group[-1] + 1] = new
    start = copy.deepcopy(models)
    train_by_hand(models, rates, groups, dtype)
    for state, model, first in zip(states, models, start, strict=True):
        # Sums in 16 bits round; the bound is relative to how far the weights have moved.
        moved = (model.weight - first.weight).abs().max().item()
        tolerance = 1e-6 if grad_dtype == torch.float32 else 4 * torch.finfo(dtype).eps * moved
        torch.testing.assert_close(fz.full_params(state), model.state_dict(), rtol=0, atol=tolerance)


def check_matrix(count, shared, stage):
    for dtype, narrow, overlap in itertools.product([torch.float16, torch.bfloat16], *[[False, True]] * 2):
        check_case(count, shared, stage, dtype, dtype if narrow else torch.float32, overlap)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("shared", [True, False], ids=["shared", "independent"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_models_match_in_every_precision_with_and_without_overlap(ranks, count, shared, stage):
    ranks(2, check_matrix, count, shared, stage)


def critic_loss(critic, generator, step, rank):
    real, fake = noise(step, rank, 4, 5), generator(noise(step + 50, rank, 4, 7)).detach()
    between = ((real + fake) / 2).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    return critic(fake).mean() - critic(real).mean() + (slope.norm(dim=1) - 1).square().mean()


def generator_loss(generator, critic, step, rank):
    return -critic(generator(noise(step + 50, rank, 4, 7))).mean()


def check_gan(stages):
    models = [ref.mlp(1, torch.float64), nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 1)).double()]
    chains, losses = [chain(stage, **TIGHT) for stage in stages], [generator_loss, critic_loss]
    trees, applies = zip(*map(fz.from_module, models), strict=True)
    states = [fz.init(tx, tree, device="cpu") for tx, tree in zip(chains, trees, strict=True)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9) for model in models]
    for number, own in enumerate([1, 1, 0] * 2):

        def loss_fn(p, number, other, own=own):
            return losses[own](applies[own].bind(p), applies[1 - own].bind(other), number, fz.rank())

        before = ref.snapshot(states[1 - own].replace())
        states[own], _ = fz.make_step(chains[own], loss_fn)(states[own], number, states[1 - own])
        ref.assert_same_bits(ref.snapshot(states[1 - own].replace()), before)
        optimizers[own].zero_grad()
        (sum(losses[own](models[own], models[1 - own], number, rank) for rank in range(2)) / 2).backward()
        optimizers[own].step()
    for state, model in zip(states, models, strict=True):
        ref.assert_same_weights(state, model, 1e-9)


@pytest.mark.parametrize("stages", [(3, 3), (1, 3), (3, 2)])
def test_a_gan_with_a_gradient_penalty_matches(ranks, stages):
    ranks(2, check_gan, stages)


def check_distillation():
    teacher, student = ref.LM(width=48, dropout=0.5, seed=1).double(), ref.LM().double()
    (big, teach), (small, learn) = fz.from_module(teacher), fz.from_module(student)
    frozen, tx = fz.init(fz.shard_optimizer(fz.zero(3)), big, device="cpu"), chain(2)
    held = sum(slab.tensor.nbytes for slab in store_of(frozen).slabs.values())
    assert held < 1.03 * sum(weight.nbytes for weight in big.values()) / fz.world_size()

    def loss_of(student, teacher, batch):
        return F.cross_entropy(student(batch).flatten(0, 1), teacher(batch).flatten(0, 1).softmax(-1))

    step = fz.make_step(tx, lambda p, batch, other: loss_of(learn.bind(p), teach.bind(other), batch))
    state, batches = fz.init(tx, small, device="cpu"), [ref.tokens(number) for number in range(3)]
    for batch in batches:
        state, _ = step(state, ref.mine(batch), frozen)
    optimizer = lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)  # noqa: E731
    trained, _ = ref.train_reference(student, optimizer, lambda m, b: loss_of(m, teacher.eval(), b), batches)
    ref.assert_same_weights(state, trained, 1e-9)


def test_a_frozen_teacher_is_sharded_and_teaches(ranks):
    ranks(2, check_distillation)
