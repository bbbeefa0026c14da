"""Runs an example in this process, as `python` would, and records what its steps saw."""

import contextlib
import io
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

import fzero as fz

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *arguments, interrupt_after=None):
    """The example's globals, with `output`, and `losses` and `batches` for each call of any step."""
    losses, batches, init, make_step = [], [], fz.init, fz.make_step

    def make_recording_step(*args, **kwargs):
        step = make_step(*args, **kwargs)

        def recording(state, batch, *rest):
            if len(losses) == interrupt_after:
                raise KeyboardInterrupt
            state, metrics = step(state, batch, *rest)
            losses.append(float(metrics.loss))
            batches.append(batch)
            return state, metrics

        return recording

    names = {}
    with (
        mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
        mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]),
        mock.patch.object(fz, "init", lambda *args, **kwargs: init(*args, **kwargs | {"device": "cpu"})),
        mock.patch.object(fz, "make_step", make_recording_step),
        torch.random.fork_rng(devices=[]),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.suppress(*[KeyboardInterrupt] * (interrupt_after is not None)),
    ):
        torch.manual_seed(0)
        names = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return SimpleNamespace(**names | {"output": output.getvalue(), "losses": losses, "batches": batches})


def everyones(batches):
    """For each step, the microbatches of all ranks."""
    by_rank = [[list(batch) if isinstance(batch, fz.Microbatches) else [batch] for batch in batches]]
    if fz.world_size() > 1:
        mine, by_rank = by_rank[0], [None] * fz.world_size()
        torch.distributed.all_gather_object(by_rank, mine)
    return [[micro for share in step for micro in share] for step in zip(*by_rank, strict=True)]


def descend(optimizers, loss, clip=None):
    """One step of plain PyTorch. Returns the loss."""
    weights = [weight for each in optimizers for group in each.param_groups for weight in group["params"]]
    for weight, grad in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.grad = grad
    if clip:
        torch.nn.utils.clip_grad_norm_(weights, clip)
    for optimizer in optimizers:
        optimizer.step()
    return loss.item()
