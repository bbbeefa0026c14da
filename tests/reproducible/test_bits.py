"""Random models and chains, through random layouts and restarts, have the bits of one process."""

import math
import os
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fzero as fz
from tests import reference as ref
from tests.checkpoint.test_journeys import draw_sharding

STEPS = 2  # of a leg


class Model(nn.Module):
    """Each microbatch has its own size, and its own choice and order of blocks. Shards end inside leaves."""

    def __init__(self, draw):
        super().__init__()
        width = draw.choice([33, 47])
        self.lm = ref.LM(tied=draw.random() < 0.5, dropout=0.2, layers=3, width=width)
        self.norm, self.recomputes = nn.BatchNorm1d(width), draw.random() < 0.5
        self.lm.blocks[1].norm.requires_grad_(False)
        self.register_buffer("seen", torch.zeros(()))
        self.uses = 0

    def forward(self, sample):
        draw = random.Random(sample)
        tokens = ref.tokens(sample, count=draw.randrange(1, 3), length=draw.randrange(3, 7))
        x = self.lm.embed(tokens[:, :-1])
        for block in draw.choices(self.lm.blocks, k=draw.randrange(4)):
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        self.uses += 1  # which must not reach the next microbatch
        logits = self.lm.head(self.norm(x.flatten(0, 1)) / self.uses).float()
        total = F.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="sum")
        self.seen += total.detach()
        aux = {
            "mean": logits.mean(),
            "sum": fz.Aux(logits.sum(), "sum"),
            "largest": fz.Aux(logits.max(), "max"),
            "rows": fz.Aux(logits[:, 0], "concat"),
        }
        return fz.Loss(total * (math.inf if sample == 302 else 1), len(logits) * (sample % 7 != 0), aux)


def is_matrix(path, shape):
    return len(shape) == 2


RULES = [
    lambda: fz.chain(fz.clip(0.5), fz.adamw(0.01)),
    lambda: fz.chain(fz.clip(0.5), fz.lamb(0.01, weight_decay=0.1), fz.ema(0.9)),
    lambda: fz.chain(fz.optim.adafactor(0.01, 5), fz.clip(0.05)),
    lambda: fz.sgd(0.05, momentum=0.9),
    lambda: fz.partition({is_matrix: fz.muon(0.02), "*": fz.adam(0.01, state_dtype=torch.bfloat16)}),
    lambda: fz.chain(fz.optim.add_noise(0.01, 0.55, 3), fz.optim.trace(0.5), fz.lamb(0.01)),
    lambda: fz.optim.lookahead(fz.from_torch(torch.optim.NAdam, lr=0.01), 2, 0.5),
    lambda: fz.chain(fz.clip(0.5), fz.adamw(0.01, state_dtype=torch.int8)),
    lambda: fz.lamb(0.01, state_dtype=torch.int8),
    lambda: fz.chain(fz.optim.trace(0.5), fz.adamw(0.01, state_dtype=torch.int8)),
]
SCALE = fz.DynamicScale(2.0**12, window=2)
PRECISIONS = [
    lambda: fz.chain(),
    lambda: fz.mixed_precision(torch.bfloat16),
    lambda: fz.mixed_precision(torch.float16, loss_scale=SCALE),
    lambda: fz.mixed_precision(torch.bfloat16, grad_dtype=torch.bfloat16),
    lambda: fz.mixed_precision(torch.float16, loss_scale=SCALE, grad_dtype=torch.float16),
    lambda: fz.mixed_precision(torch.bfloat16, autocast=True),
    lambda: fz.mixed_precision(torch.bfloat16, grad_dtype=torch.bfloat16, master_bits=24),
]


def samples(step):
    """Fewer than the ranks in some steps. Step 3 overflows."""
    return range(100 * step + 1, 100 * step + 1 + [5, 2, 7, 4, 1, 6][step % 6])


def run(seed, steps, folder, drawn_layout):
    draw = random.Random(f"{seed} {steps}")
    layout = draw_sharding(draw, fz.world_size(), ["*.bias", "lm.blocks.1.*", "lm.embed.*"], folder)
    tx = fz.chain(
        fz.reproducible(),
        fz.accumulate(7),
        fz.merge_buffers({"seen": "sum"}),
        PRECISIONS[seed % len(PRECISIONS)](),
        RULES[seed % len(RULES)](),
        *[layout] * drawn_layout,
    )
    params, apply = fz.from_module(Model(random.Random(seed)))
    with mock.patch.dict(os.environ, FZERO_COLLECTIVES=draw.choice(["pairwise", "shared", "native"])):
        os.environ["FZERO_COLLECTIVES"] *= fz.world_size() > 1
        state, step, seen = (
            fz.resume(folder, tx, params, seed=seed, device="cpu"),
            fz.make_step(tx, apply),
            {},
        )
        for number in steps:
            batch = fz.Microbatches(samples(number)[fz.rank() :: fz.world_size()])
            state, metrics = step(state, batch)
            seen[number] = [tuple(metrics), metrics.grad_norms]
            if (number + 1) % STEPS == 0:
                whole = fz.aggregate(state)
                seen[number] += [whole.weights(), whole.moments(), fz.mean_loss(apply, state, [batch, batch])]
                seen[number].append(torch.tensor(list(fz.digest(state).encode())))
        fz.check_replicas(state)
        assert fz.digest(state) == fz.digest(fz.save(folder, state, keep=1))
    return seen


def run_all(seeds, steps, root, drawn_layout):
    return {seed: run(seed, steps, root / f"{seed}-{drawn_layout}", drawn_layout) for seed in seeds}


@pytest.mark.parametrize(
    ("worlds", "seeds"),
    [((3, 4), (2, 4, 7)), pytest.param((2, 4, 1, 3, 4), range(20), marks=pytest.mark.slow)],
)
def test_every_run_has_the_bits_of_one_process(ranks, tmp_path, worlds, seeds):
    (expected,) = ranks(1, run_all, seeds, range(STEPS * len(worlds)), tmp_path, False, timeout=600)
    for seen in expected.values():
        skipped = [bool(fz.Metrics(*each[0]).skipped) for each in seen.values()]
        assert skipped[3] and skipped.count(False) >= 2
    for leg, world in enumerate(worlds):
        steps = range(leg * STEPS, (leg + 1) * STEPS)
        for found in ranks(world, run_all, seeds, steps, tmp_path, True, timeout=600):
            wanted = {seed: {number: expected[seed][number] for number in steps} for seed in seeds}
            torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
