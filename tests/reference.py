"""Small models, and single-process training in plain PyTorch to compare with."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fzero as fz


def mlp(seed=0, dtype=torch.float32):
    """7-13-5 with biases, so that nothing divides evenly."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 5)).to(dtype)


def rows(step, count=24, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1000 + step)
    return {
        "x": torch.randn(count, 7, generator=generator).to(dtype),
        "y": torch.randn(count, 5, generator=generator).to(dtype),
    }


def mse(forward, batch):
    prediction = forward(batch["x"])
    return (prediction.to(batch["y"].dtype) - batch["y"]).square().mean()


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.down, self.drop = nn.Linear(2 * width, width), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(self.down(F.gelu(self.up(self.norm(x + x.cumsum(1) / x.shape[1])))))


class LM(nn.Module):
    """Two blocks, a vocabulary of 17 and a width of 8. `reentrant` turns on activation checkpointing."""

    def __init__(self, *, tied=False, dropout=0.0, reentrant=None, layers=2, width=8, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(17, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.head = nn.Linear(width, 17, bias=False)
        self.reentrant = reentrant
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


def tokens(step, count=12, length=6):
    return torch.randint(17, (count, length), generator=torch.Generator().manual_seed(2000 + step))


def next_token_loss(forward, batch):
    logits = forward(batch[:, :-1])
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def mine(batch):
    """This rank's rows of a global batch."""
    if isinstance(batch, dict):
        return {name: mine(value) for name, value in batch.items()}
    return batch.chunk(fz.world_size())[fz.rank()]


def train_reference(model, optimizer, loss_of, batches, max_norm=None):
    """Trains a copy of `model`. Returns it, and each step's loss and gradient norm."""
    model = copy.deepcopy(model)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer, history = optimizer(model), []
    for batch in batches:
        for p in trained:
            p.grad = torch.zeros_like(p)
        loss = loss_of(model, batch)
        if loss.requires_grad:
            loss.backward()
        norm = nn.utils.clip_grad_norm_(trained, max_norm or float("inf"))
        optimizer.step()
        history.append((loss.item(), norm.item()))
    return model, history


def train(tx, model, loss_of, batches, **options):
    """Trains with fzero on these batches of this rank. Returns the state, and each step's loss and norm."""
    params, apply = fz.from_module(model)
    step = fz.make_step(tx, lambda p, batch: loss_of(lambda *a, **k: apply(p, *a, **k), batch))
    state, history = fz.init(tx, params, **{"device": "cpu"} | options), []
    for batch in batches:
        state, metrics = step(state, batch)
        history.append((metrics.loss.item(), metrics.grad_norm.item()))
    return state, history


def assert_same_weights(state, model, tolerance=1e-6):
    whole = fz.full_params(state, device="cpu")
    expected = {name: p.detach() for name, p in model.named_parameters()}
    torch.testing.assert_close(
        {name: whole[name] for name in expected}, expected, rtol=tolerance, atol=tolerance
    )


def assert_same_history(history, expected, tolerance=1e-6):
    torch.testing.assert_close(history, expected, rtol=tolerance, atol=tolerance)


def snapshot(state):
    return {"params": state.params, "opt_state": state.opt_state, "step": state.step}


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
