"""Trains a transformer that is a dict and a function, on a mesh of data and tensor parallelism.

    torchrun --nproc-per-node 4 examples/tensor_parallel.py --tensor 2

Each rank of the tensor axis holds some heads and a part of each MLP, and stage 3 shards those blocks over the
data axis. The model learns to repeat a string of digits.
"""

import argparse

import torch
import torch.nn.functional as F
from einops import einsum

import fzero as fz
from fzero.collectives import psum

DIGITS, LENGTH, WIDTH, HEADS, HEAD_WIDTH, HIDDEN = 10, 8, 64, 4, 16, 128

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--tensor", type=int, help="ranks that share a batch; by default 2, if that divides")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--strings", type=int, default=4096)
args = parser.parse_args()
tensor = 2 - fz.world_size() % 2 if args.tensor is None else args.tensor
if tensor < 1 or fz.world_size() % tensor:
    parser.error(f"--tensor must divide the number of ranks, {fz.world_size()}")
torch.manual_seed(0)  # every rank makes the same data, and the loader gives each its share


def make_data(count):
    return torch.randint(DIGITS, (count, LENGTH)).repeat(1, 2)


def weights(*shape):
    return torch.randn(shape) / WIDTH**0.5


def make_block():
    return {
        "qkv": weights(3, HEADS, WIDTH, HEAD_WIDTH),
        "out": weights(HEADS, HEAD_WIDTH, WIDTH),
        "up": weights(WIDTH, HIDDEN),
        "down": weights(HIDDEN, WIDTH),
    }


params = {
    "embed": torch.randn(DIGITS, WIDTH),
    "positions": torch.randn(2 * LENGTH, WIDTH),
    "blocks": [make_block() for _ in range(2)],
    "head": weights(WIDTH, DIGITS),
}
split = {
    "blocks.*.qkv": fz.Split("tensor", 1),
    "blocks.*.out": fz.Split("tensor", 0),
    "blocks.*.up": fz.Split("tensor", 1),
    "blocks.*.down": fz.Split("tensor", 0),
}


def transformer(params, tokens):
    """It gets this rank's blocks. A product that sums over a split dimension is followed by a `psum`."""
    x = params["embed"][tokens] + params["positions"][: tokens.shape[1]]
    for block in params["blocks"]:
        query, key, value = einsum(F.rms_norm(x, (WIDTH,)), block["qkv"], "b t c, n h c d -> n b h t d")
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + psum(einsum(mixed, block["out"], "b h t d, h d c -> b t c"), "tensor")
        x = x + psum(F.gelu(F.rms_norm(x, (WIDTH,)) @ block["up"]) @ block["down"], "tensor")
    return F.rms_norm(x, (WIDTH,)) @ params["head"]


def loss_fn(params, tokens):
    logits = transformer(params, tokens[:, :-1])[:, LENGTH - 1 :].flatten(0, 1)
    targets = tokens[:, LENGTH:].flatten()
    accuracy = (logits.argmax(-1) == targets).float().mean()
    return fz.Loss(F.cross_entropy(logits, targets, reduction="sum"), len(targets), accuracy)


mesh = {"data": fz.world_size() // tensor, "tensor": tensor}
tx = fz.chain(fz.clip(1.0), fz.adamw(3e-3), fz.shard_optimizer(fz.zero(3, split=split), mesh=mesh))
state, step = fz.init(tx, params), fz.make_step(tx, loss_fn)
# With the layout, a loader gives the ranks of a tensor axis the same rows.
loader = fz.extras.Loader(make_data(args.strings), batch_size=64, layout=tx)
held_out = fz.extras.Loader(make_data(256), batch_size=128, layout=tx)
for epoch in range(args.epochs):
    for batch in loader:
        state, metrics = step(state, batch)
    _, score = fz.mean_loss(loss_fn, state, held_out)
    if fz.rank() == 0:
        print(f"epoch {epoch + 1} on {mesh}: loss {metrics.loss:.3f}, held-out accuracy {score:.1%}")
