"""Trains two towers to match pairs, as CLIP does, with the negatives of all ranks.

    torchrun --nproc-per-node 2 examples/contrastive.py

Gradients flow back through the gathered embeddings, so the result is that of one process on the global batch,
also where the last batch leaves some ranks fewer rows than others, or none.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import fzero as fz
from fzero.collectives import SyncBatchNorm, all_gather, axis_index

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--pairs", type=int, default=2000)
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()
torch.manual_seed(0)

# Two noisy views of the same hidden vector stand in for an image and its caption.
hidden = torch.randn(args.pairs, 8)
images = (hidden @ torch.randn(8, 24)).tanh() + 0.05 * torch.randn(args.pairs, 24)
texts = (hidden @ torch.randn(8, 16)).tanh() + 0.05 * torch.randn(args.pairs, 16)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            nn.Linear(24, 64, bias=False), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 16)
        )
        self.text = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, images, texts):
        return self.log_scale.exp() * F.normalize(self.image(images)), F.normalize(self.text(texts))


params, apply = fz.from_module(SyncBatchNorm.convert(Towers()))


def loss_fn(params, batch):
    image, text = apply(params, *batch)
    # Each row's own pair stands at its place in the global batch.
    owners = all_gather(torch.full((len(image),), axis_index(), device=image.device))
    labels = (owners < axis_index()).sum() + torch.arange(len(image), device=image.device)
    by_image, by_text = image @ all_gather(text).T, text @ all_gather(image).T
    total = sum(F.cross_entropy(logits, labels, reduction="sum") for logits in (by_image, by_text)) / 2
    return fz.Loss(total, len(image), aux=(by_image.argmax(1) == labels).float().mean())


tx = fz.chain(fz.clip(1.0), fz.adamw(3e-3), fz.shard_optimizer(fz.zero(3)))
state, step = fz.init(tx, params), fz.make_step(tx, loss_fn)
loader = fz.extras.Loader(torch.utils.data.TensorDataset(images, texts), batch_size=64)
for epoch in range(args.epochs):
    accuracies = []
    for batch in loader:
        state, metrics = step(state, batch)
        accuracies.append(metrics.aux)
    if fz.rank() == 0:
        print(
            f"epoch {epoch + 1}: {torch.stack(accuracies).mean():.1%} of images find their text in the batch"
        )
