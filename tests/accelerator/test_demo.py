"""The demo's GPT at stage 3, with all four transforms, on two ranks with an accelerator."""

import copy

import pytest
import torch
import torch.nn.functional as F

import fzero as fz
from fzero.demo.gpt import GPT
from fzero.demo.text import read_text, windows
from fzero.demo.train import CONTEXT
from tests import reference as ref
from tests.accelerator import simulator, support
from tests.accelerator.simulator import record

ROWS, LR, BETAS = 8, 3e-3, (0.9, 0.95)
# One rounding to bf16 errs by up to this share of a value. Here it bounds the gap between losses of 3 to 6.
TOLERANCE = 2**-8


def gpt():
    torch.manual_seed(0)
    return GPT(context=CONTEXT)


def loss_of(forward, rows):
    return F.cross_entropy(forward(rows[:, :-1]).flatten(0, 1).float(), rows[:, 1:].flatten())


def batches(steps):
    return [windows(read_text(), ROWS, CONTEXT + 1, seed=step) for step in range(steps)]


def train_on_ranks(steps):
    tx = fz.chain(
        fz.mixed_precision(torch.bfloat16),
        fz.accumulate(2),
        fz.clip(1.0),
        fz.adamw(LR, betas=BETAS),
        fz.shard_optimizer(fz.zero(3)),
    )
    _, history = support.train(tx, gpt(), loss_of, map(ref.mine, batches(steps)))
    return history, dict(record.kernels), dict(record.collectives)


def train_on_the_cpu(steps):
    """Plain torch in one process: fp32 masters, and four microbatches on a bf16 copy."""
    masters, history = gpt(), []
    optimizer = torch.optim.AdamW(masters.parameters(), LR, BETAS)
    for rows in batches(steps):
        model = copy.deepcopy(masters).bfloat16()
        losses = [loss_of(model, part) for part in rows.chunk(4)]
        grads = [torch.autograd.grad(loss, model.parameters()) for loss in losses]
        for p, *parts in zip(masters.parameters(), *grads, strict=True):
            p.grad = torch.stack(parts).float().mean(0)
        norm = torch.nn.utils.clip_grad_norm_(masters.parameters(), 1.0)
        optimizer.step()
        history.append((torch.stack(losses).mean().item(), norm.item()))
    return history


def assert_follows_the_cpu(history):
    ours, theirs = torch.tensor(history), torch.tensor(train_on_the_cpu(len(history)))
    gap = (ours - theirs)[:, 0].abs().max()
    print(f"the loss went from {ours[0, 0]:.2f} to {ours[-1, 0]:.2f}, at most {gap:.4f} from the CPU's")
    torch.testing.assert_close(ours[:, 0], theirs[:, 0], rtol=0, atol=TOLERANCE)
    assert theirs[:, 1].max() > 1  # so clipping took part
    assert ours[-1, 0] < ours[0, 0] - 50 * TOLERANCE


@pytest.mark.skipif(not simulator.HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize("steps", support.cases([3], [3, 20]))
def test_it_follows_the_cpu_on_the_simulated_device_with_the_triton_kernels(sim, steps):
    (history, kernels, collectives), (other_history, other_kernels, _) = sim(
        2, train_on_ranks, steps, timeout=280
    )
    assert history == other_history
    for ran in (kernels, other_kernels):
        assert (ran["derive"], ran["add_chunks"], ran["sweep"]) == (steps, steps, 2 * steps)
    assert min(collectives["all_gather"], collectives["reduce_scatter"]) > 2 * steps
    assert_follows_the_cpu(history)


@pytest.mark.gpu
def test_it_follows_the_cpu_on_a_gpu(shared_gpu):
    assert_follows_the_cpu(shared_gpu(2, train_on_ranks, 5)[0][0])
