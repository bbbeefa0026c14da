"""Runs that move through checkpoints to random layouts, and stay on the course of one process."""

import itertools
import random

import pytest
import torch
from torch import nn

import fzero as fz
from tests import reference as ref
from tests.update.test_optimizers import lamb_reference

STEPS, SAMPLES = 3, 6  # of a leg, and of a step


def draw_mesh(draw, world):
    shapes = [s for s in itertools.product(range(1, world + 1), repeat=3) if s[0] * s[1] * s[2] == world]
    return draw.choice([None, dict(zip("abc", draw.choice(shapes), strict=True))])


def draw_sharding(draw, world, patterns, folder):
    mesh = draw_mesh(draw, world)
    disk = fz.Disk(folder.parent, buffer_bytes=draw.choice([4096, 1 << 16]), threads=1)

    def spec(**overrides):
        axis = draw.choice([None, *(mesh or ())])
        sharded = [fz.Sharded(axis, memory) for memory in (None, None, fz.Host(), disk)]
        parts = [*draw.choices([*sharded, *[fz.Replicated()] * 3], k=2), draw.choice(sharded)]
        return fz.ShardSpec(*parts if draw.random() < 0.85 else (), overrides=overrides)

    return fz.shard_optimizer(
        spec(**{pattern: spec() for pattern in draw.sample(patterns, draw.randrange(3))}),
        mesh=mesh,
        bucket_size=draw.choice([None, 1, 200]),
        overlap=draw.random() < 0.7,
        prefetch_bytes=draw.choice([None, 0, 1 << 20]),
        resident_bytes=draw.choice([None, 0, 1 << 20]),
        replicate_below=draw.choice([None, 0, 20]),
        sparse_grads=draw.sample(patterns, draw.randrange(2)),
    )


def travel(draw, tx, params, loss_fn, leg, folder):
    """Resumes, trains for a leg and saves. Each sample goes to a random rank, so some ranks get none."""
    tx = fz.chain(tx, fz.accumulate(SAMPLES))
    like = fz.init(tx, params, device="cpu")
    state = fz.load(folder, like, missing_ok=leg == 0, donate=draw.random() < 0.5)
    step, history = fz.make_step(tx, loss_fn), []
    for number in range(leg * STEPS, (leg + 1) * STEPS):
        mine = [sample for sample in samples(number) if draw.randrange(fz.world_size()) == fz.rank()]
        state, metrics = step(state, fz.Microbatches(mine))
        history.append((metrics.loss.item(), metrics.grad_norm.item()))
    fz.save(folder, state, keep=1)
    return state, history


def samples(step):
    return range(step * SAMPLES, (step + 1) * SAMPLES)


class Branching(nn.Module):
    """Each sample has its own length, and its own choice and order of blocks."""

    def __init__(self):
        super().__init__()
        self.lm, self.gain = ref.LM(tied=True, layers=3), nn.Parameter(torch.ones(()))
        self.lm.blocks[1].norm.requires_grad_(False)
        self.double()

    def forward(self, sample):
        draw = random.Random(sample)
        tokens = ref.tokens(sample, count=1, length=draw.randrange(2, 7))[0]
        x = self.lm.embed(tokens[None, :-1])
        for index in draw.choices(range(3), k=draw.randrange(4)):
            x = self.lm.blocks[index](x)
        logits = self.gain * self.lm.head(x)[0]
        return nn.functional.cross_entropy(logits, tokens[1:], reduction="sum"), len(logits)


def token_mean(model, step):
    totals, counts = zip(*map(model, samples(step)), strict=True)
    return sum(totals) / sum(counts)


def branching_leg(seed, leg, folder):
    draw = random.Random(f"{seed} {leg} branching")
    sharding = draw_sharding(draw, fz.world_size(), ["*.bias", "lm.blocks.1.*", "lm.embed.*"], folder)
    tx = fz.chain(fz.clip(0.5), fz.adamw(0.01, weight_decay=0.1), sharding)
    params, apply = fz.from_module(Branching())
    state, history = travel(draw, tx, params, lambda p, sample: fz.Loss(*apply(p, sample)), leg, folder)
    model, expected = ref.train_reference(
        Branching(),
        lambda model: torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1),
        token_mean,
        range((leg + 1) * STEPS),
        max_norm=0.5,
    )
    ref.assert_same_history(history, expected[-STEPS:], 1e-9)
    ref.assert_same_weights(state, model, 1e-9)


SHAPES = {"scalar": (), "short": (3,), "matrix": (37, 29), "cube": (5, 7, 3)}


def whole_numbers(seed):
    """As gradients, these lose nothing in 16 bits, so every precision has the same masters."""
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randint(-8, 9, shape, generator=generator).float() for name, shape in SHAPES.items()}


def linear_loss(params, sample):
    return sum((params[name].float() * grad).sum() for name, grad in whole_numbers(sample).items())


def mixed_leg(seed, leg, folder):
    draw = random.Random(f"{seed} {leg} mixed")
    dtype, weights = draw.choice([torch.float32, torch.bfloat16, torch.float16]), whole_numbers(-1)
    scale = fz.DynamicScale(16.0, window=4)
    precision = [] if dtype == torch.float32 else [fz.mixed_precision(dtype, loss_scale=scale)]
    sharding = draw_sharding(draw, fz.world_size(), ["s*", "matrix", "cube"], folder)
    ema = [fz.ema(0.5)] * (seed % 2)  # with it, the update is not fused
    tx = fz.chain(*precision, fz.lamb(0.01, weight_decay=0.1), *ema, sharding)
    state, _ = travel(draw, tx, weights, linear_loss, leg, folder)
    grads = [
        {name: sum(whole_numbers(s)[name].double() for s in samples(step)) / SAMPLES for name in SHAPES}
        for step in range((leg + 1) * STEPS)
    ]
    masters, average = fz.full_params(state), weights
    for done in range(1, len(grads) + 1):
        expected = lamb_reference(weights, grads[:done], 0.01, 0.1)
        average = {name: (average[name] + expected[name]) / 2 for name in SHAPES}
    torch.testing.assert_close(masters, expected, rtol=1e-6, atol=1e-6)
    if ema:
        torch.testing.assert_close(fz.full_params(state, slot="ema"), average, rtol=1e-6, atol=1e-6)
    seen = fz.evaluate(lambda params: {name: w.clone() for name, w in params.items()}, state)
    ref.assert_same_bits(seen, {name: w.to(dtype) for name, w in masters.items()})


def legs(seeds, leg, root):
    for seed, run in itertools.product(seeds, (branching_leg, mixed_leg)):
        folder = root / f"{run.__name__}-{seed}"
        try:
            run(seed, leg, folder)
        except Exception as error:
            error.add_note(f"in {run.__name__} {leg} of seed {seed}")
            raise
    return [fz.aggregate(folder).step for folder in sorted(root.iterdir())]


@pytest.mark.parametrize(
    ("worlds", "seeds"),
    [((4, 1, 3), range(4)), pytest.param((8, 5, 6, 2, 7), range(4, 10), marks=pytest.mark.slow)],
)
def test_a_run_follows_one_process_through_any_series_of_layouts(ranks, tmp_path, worlds, seeds):
    for leg, world in enumerate(worlds):
        steps = ranks(world, legs, seeds, leg, tmp_path, timeout=280)
        assert steps == [[(leg + 1) * STEPS] * 2 * len(seeds)] * world
