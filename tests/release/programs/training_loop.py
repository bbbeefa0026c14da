"""The usual loop gives PyTorch's numbers at every stage, with offload, in 16 bits and on uneven data."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fzero as fz

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3))
batches = [{"x": torch.randn(8, 6), "y": torch.randint(3, (8,))} for _ in range(3)]
params, apply = fz.from_module(model)


def mine(batch):
    return {name: rows.chunk(fz.world_size())[fz.rank()] for name, rows in batch.items()}


def loss_fn(params, batch):
    logits = apply(params, batch["x"]).float()
    total = F.cross_entropy(logits, batch["y"], reduction="sum")
    return fz.Loss(total, len(logits), aux={"logit": logits.mean()})


reference, history = copy.deepcopy(model), []
optimizer = torch.optim.AdamW(reference.parameters(), lr=0.01, weight_decay=0.1)
for batch in batches:
    optimizer.zero_grad()
    logits = reference(batch["x"])
    loss = F.cross_entropy(logits, batch["y"])
    loss.backward()
    history.append((loss.detach(), nn.utils.clip_grad_norm_(reference.parameters(), 0.2), logits.mean()))
    optimizer.step()
rules = fz.chain(fz.accumulate(2), fz.clip(0.2), fz.adamw(0.01, weight_decay=0.1))

offloaded = fz.zero(3, offload_optimizer=fz.Disk("."), offload_params=fz.Host())
for spec in [*map(fz.zero, range(4)), offloaded]:
    tx = fz.chain(rules, fz.shard_optimizer(spec))
    state, step = fz.init(tx, params, seed=0), fz.make_step(tx, loss_fn)
    for batch, expected in zip(batches, history, strict=True):
        state, metrics = step(state, mine(batch))
        loss, grad_norm, lr, loss_scale, skipped, aux = metrics
        assert_close((loss, grad_norm, aux["logit"]), expected)
        assert_close((float(lr), float(loss_scale), bool(skipped)), (0.01, 1.0, False))
    assert (int(state.step), state.calls, state.shapes["0.weight"]) == (3, 3, (9, 6))
    assert_close(fz.full_params(state), dict(reference.state_dict()))
    assert_close(fz.evaluate(apply, state, batch["x"]), reference(batch["x"]))
    loss, _ = fz.mean_loss(loss_fn, state, [mine(batch)])
    assert_close(loss, F.cross_entropy(reference(batch["x"]), batch["y"]))

for precision in [
    fz.mixed_precision(torch.bfloat16),
    fz.mixed_precision(torch.float16, loss_scale=fz.DynamicScale(initial=256.0)),
]:
    tx = fz.chain(precision, rules, fz.shard_optimizer(fz.zero(2)))
    state, step = fz.init(tx, params), fz.make_step(tx, loss_fn)
    for batch, (loss, _, _) in zip(batches, history, strict=True):
        state, metrics = step(state, mine(batch))
        assert_close(metrics.loss, loss, atol=0.02, rtol=0)
    before = fz.full_params(state)
    state, metrics = step(state, mine({**batch, "x": batch["x"] * torch.nan}))
    assert metrics.skipped and (int(state.step), state.calls) == (3, 4)
    assert_close(fz.full_params(state), before, atol=0, rtol=0)

# Three batches do not divide between two ranks, so the last step has one rank's rows alone.
reference, world = copy.deepcopy(model), fz.world_size()
optimizer = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9)
for first in range(0, len(batches), world):
    optimizer.zero_grad()
    losses = [F.cross_entropy(reference(each["x"]), each["y"]) for each in batches[first : first + world]]
    torch.stack(losses).mean().backward()
    optimizer.step()
tx = fz.chain(fz.sgd(0.1, momentum=0.9), fz.shard_optimizer(fz.zero(3)))
state, step = fz.init(tx, params), fz.make_step(tx, loss_fn)
for batch in fz.lockstep(batches[fz.rank() :: world]):
    state, _ = step(state, batch)
assert_close(fz.full_params(state), dict(reference.state_dict()))
