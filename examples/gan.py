"""Trains a GAN on points in a plane: two models, each with its own chain, stage and state.

    torchrun --nproc-per-node 2 examples/gan.py

A state that is passed after the batch arrives as read-only params, and gradients flow through them.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import fzero as fz

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=1000)
args = parser.parse_args()
torch.manual_seed(0)
MEAN, SPREAD = torch.tensor([2.0, -1.0]), 0.5

generator = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
critic = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
(g_params, generate), (c_params, judge) = fz.from_module(generator), fz.from_module(critic)


def draw(seed):
    random = torch.Generator().manual_seed(seed)
    real = MEAN + SPREAD * torch.randn(64, 2, generator=random)
    return {"real": real, "noise": torch.randn(64, 4, generator=random)}


def critic_loss(c_params, batch, g_params):
    real, fake = judge(c_params, batch["real"]), judge(c_params, generate(g_params, batch["noise"]))
    return (F.softplus(-real) + F.softplus(fake)).mean()


def generator_loss(g_params, batch, c_params):
    return F.softplus(-judge(c_params, generate(g_params, batch["noise"]))).mean()


g_tx = fz.chain(fz.adam(1e-3, betas=(0.5, 0.999)), fz.shard_optimizer(fz.zero(3)))
c_tx = fz.chain(fz.adam(1e-2, betas=(0.5, 0.999)), fz.shard_optimizer(fz.zero(1)))
g_state, g_step = fz.init(g_tx, g_params), fz.make_step(g_tx, generator_loss)
c_state, c_step = fz.init(c_tx, c_params), fz.make_step(c_tx, critic_loss)
for index in range(args.steps):
    batch = draw(seed=index * fz.world_size() + fz.rank())
    c_state, c_metrics = c_step(c_state, batch, g_state)
    g_state, g_metrics = g_step(g_state, batch, c_state)
    if fz.rank() == 0 and (index + 1) % 200 == 0:
        print(f"step {index + 1}: critic {c_metrics.loss:.3f}, generator {g_metrics.loss:.3f}")

points = fz.evaluate(generate, g_state, torch.randn(1000, 4))
if fz.rank() == 0:
    print(f"real: mean {MEAN}, spread {SPREAD}\nfake: mean {points.mean(0)}, spread {points.std(0)}")
