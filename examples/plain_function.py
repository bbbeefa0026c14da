"""Trains an MLP-Mixer that is a dict of tensors and a function, with no nn.Module, at stage 3.

    torchrun --nproc-per-node 2 examples/plain_function.py

It learns which of the 16 columns of a noisy image holds a bright line.
"""

import argparse

import torch
import torch.nn.functional as F
from einops import einsum, rearrange, reduce

import fzero as fz

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--images", type=int, default=2048)
args = parser.parse_args()
torch.manual_seed(0)  # every rank makes the same data, and the loader gives each its share


def make_data(count):
    columns = torch.randint(16, (count,))
    return torch.randn(count, 16, 16) + 2 * F.one_hot(columns, 16)[:, None], columns


def matrix(rows, columns):
    return torch.randn(rows, columns) / rows**0.5


params = {
    "embed": matrix(16, 32),
    "blocks": [{"patches": matrix(16, 16), "up": matrix(32, 64), "down": matrix(64, 32)} for _ in range(2)],
    "head": torch.zeros(32, 16),
}


def mixer(params, images):
    x = rearrange(images, "b (h p) (w q) -> b (h w) (p q)", p=4, q=4) @ params["embed"]
    for block in params["blocks"]:
        x = x + F.gelu(einsum(F.layer_norm(x, (32,)), block["patches"], "b n c, n m -> b m c"))
        x = x + F.gelu(F.layer_norm(x, (32,)) @ block["up"]) @ block["down"]
    return reduce(x, "b n c -> b c", "mean") @ params["head"]


def accuracy(params, images, labels):
    return (mixer(params, images).argmax(-1) == labels).float().mean()


def loss_fn(params, batch):
    images, labels = batch
    return fz.Loss(F.cross_entropy(mixer(params, images), labels, reduction="sum"), len(labels))


tx = fz.chain(fz.clip(1.0), fz.adamw(1e-2), fz.shard_optimizer(fz.zero(3), units="blocks.*"))
state, step = fz.init(tx, params), fz.make_step(tx, loss_fn)
loader = fz.extras.Loader(torch.utils.data.TensorDataset(*make_data(args.images)), batch_size=64)
held_out = make_data(256)
for epoch in range(args.epochs):
    for batch in loader:
        state, metrics = step(state, batch)
    score = fz.evaluate(accuracy, state, *held_out)  # the weights are sharded, so all ranks call it
    if fz.rank() == 0:
        print(f"epoch {epoch + 1}: loss {metrics.loss:.3f}, held-out accuracy {score:.1%}")
