"""Real steps, counted and weighed, to hold predictions against."""

import dataclasses

import torch
from torch import nn

import fzero as fz
from fzero.comm.collectives import traffic
from fzero.state.train_state import store_of
from tests import reference as ref


def layers(count=16, width=64):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))


def counted(tx, params, loss_fn, batch):
    """The traffic of a third step, and the store that took it."""
    state, step = fz.init(tx, params, device="cpu"), fz.make_step(tx, loss_fn)
    for _ in range(3):
        before = dataclasses.astuple(traffic)
        state, _ = step(state, batch)
    after = dataclasses.astuple(traffic)
    return tuple(new - old for new, old in zip(after, before, strict=True)), store_of(state)


def predicted(forecast):
    return sum(each.calls for each in forecast.collectives), forecast.sent_bytes, forecast.votes


def language_model(**options):
    params, apply = fz.from_module(ref.LM(**options))
    return params, lambda params, batch: ref.next_token_loss(lambda x: apply(params, x), batch)


def meta(**shapes):
    return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
