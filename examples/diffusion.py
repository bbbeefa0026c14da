"""A small diffusion model learns points on a ring, and samples from a moving average of its weights."""

import argparse
import math

import torch
from torch import nn

import fzero as fz

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1500)
args = parser.parse_args()

LEVELS = 50
# How much of the signal is left at each level of noise. The rest of the variance is noise.
SIGNAL = torch.linspace(0, 0.98 * math.pi / 2, LEVELS + 1).cos()


class Denoiser(nn.Module):
    """Predicts the clean points from noisy ones."""

    def __init__(self, width=96):
        super().__init__()
        self.points, self.levels = nn.Linear(2, width), nn.Embedding(LEVELS + 1, width)
        self.body = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 2))

    def forward(self, x, level):
        return self.body(self.points(x) + 0.3 * self.levels(level))


def draw(seed, count=256):
    """Points of radius 2, a level for each, and the points with that much noise."""
    generator = torch.Generator().manual_seed(seed)
    clean = 2 * nn.functional.normalize(torch.randn(count, 2, generator=generator))
    level = torch.randint(1, LEVELS + 1, (count,), generator=generator)
    signal, noise = SIGNAL[level, None], torch.randn(count, 2, generator=generator)
    return clean, level, signal * clean + (1 - signal**2).sqrt() * noise


def loss_fn(params, batch):
    clean, level, noisy = batch
    return (apply(params, noisy, level) - clean).square().mean()


def sample(params, x):
    """DDIM: each pass keeps the noise that it infers, and puts less of it on its guess."""
    for level in range(LEVELS, 0, -1):
        now, then = SIGNAL[level].item(), SIGNAL[level - 1].item()
        guess = apply(params, x, torch.full((len(x),), level, device=x.device))
        x = then * guess + (x - now * guess) * math.sqrt((1 - then**2) / (1 - now**2))
    return x


def warm_decay(count):
    """Starts low, so that the average soon forgets the random first weights."""
    return ((1 + count) / (10 + count)).clamp(max=0.999)


torch.manual_seed(0)
model = Denoiser()
params, apply = fz.from_module(model)
tx = fz.chain(fz.clip(1.0), fz.adamw(5e-3), fz.ema(warm_decay), fz.shard_optimizer(fz.zero(3)))
state, step = fz.init(tx, params), fz.make_step(tx, loss_fn)
for index in range(args.steps):
    state, metrics = step(state, draw(index * fz.world_size() + fz.rank()))
    if fz.rank() == 0 and (index % 250 == 0 or index == args.steps - 1):
        print(f"step {index + 1}: loss {metrics.loss:.3f}")

averaged = state.replace(params={path: slots["ema"] for path, slots in state.opt_state.items()})
start = torch.randn(1000, 2)
for name, each in (("latest", state), ("averaged", averaged)):
    error = (fz.evaluate(sample, each, start).norm(dim=1) - 2).abs().mean()
    if fz.rank() == 0:
        print(f"samples from the {name} weights miss the ring by {error:.3f}")
