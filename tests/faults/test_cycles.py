"""However a call fails, the error leaves no cycle that keeps a state's memory until the collector runs."""

import weakref
from unittest import mock

import pytest
import torch

import fzero as fz
from fzero.state.train_state import store_of
from tests.support import chain, without_collector


def loss_fn(params, failure):
    total = params["w"].sum()
    if failure == "the loss raises":
        raise ValueError("planted")
    if failure == "Ctrl-C":
        raise KeyboardInterrupt
    return fz.collectives.psum(total) if failure == "a lone collective" else total


def fail(step, state, failure):
    if failure == "another call":
        fz.full_params(state)
    elif failure == "a transfer raises":
        with mock.patch("fzero.comm.collectives.Group.reduce_scatter", side_effect=ValueError):
            step(state, fz.Microbatches([None]))
    elif failure == "a bad batch":
        step(state, torch.ones(1))
    else:
        step(state, fz.Microbatches([failure]))


def check_freed(failure):
    tx = fz.chain(fz.accumulate(2), chain(3, fz.sgd(1.0), replicate_below=0))
    step = fz.make_step(tx, loss_fn)
    with without_collector():
        state, _ = step(fz.init(tx, {"w": torch.ones(8)}, device="cpu"), fz.Microbatches([None]))
        store, raised = weakref.ref(store_of(state)), False
        try:
            fail(step, state, failure if fz.rank() == fz.world_size() - 1 else None)
        except BaseException:  # `pytest.raises` would keep the error
            raised = True
        del state
        assert raised and store() is None


@pytest.mark.parametrize("failure", ["the loss raises", "Ctrl-C", "a bad batch"])
def test_a_state_is_freed_after_an_error_of_the_only_rank(failure):
    check_freed(failure)


@pytest.mark.parametrize(
    "failure",
    ["the loss raises", "Ctrl-C", "a lone collective", "another call", "a transfer raises", "a bad batch"],
)
def test_a_state_is_freed_after_an_error_of_one_rank(ranks, transport, failure):
    ranks(2, check_freed, failure)


def test_the_frames_of_the_loss_keep_their_locals_for_a_debugger():
    tx = fz.sgd(1.0)
    with pytest.raises(ValueError, match="planted") as raised:
        fz.make_step(tx, loss_fn)(fz.init(tx, {"w": torch.ones(8)}, device="cpu"), "the loss raises")
    assert raised.traceback[-1].locals["total"] == 8
