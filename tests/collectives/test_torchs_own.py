"""Losses that call torch.distributed themselves: exact gradients, and no wait for the timeout."""

import time
import warnings
from datetime import timedelta
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_reduce

import fzero as fz
from tests import reference as ref
from tests.support import chain

X, C = (1.0, 10.0), (3.0, 1.0)
PRECISIONS = {
    "fp32": {},
    "fp16": {"dtype": torch.float16, "loss_scale": 64},
    "fp16 sums": {"dtype": torch.float16, "loss_scale": 64, "grad_dtype": torch.float16},
}


def start(total, precision="fp32"):
    warnings.filterwarnings("ignore", category=FutureWarning)
    options = PRECISIONS[precision]
    tx = fz.chain(
        *[fz.mixed_precision(**options)] if options else (), chain(3, fz.sgd(1.0), replicate_below=0)
    )

    def loss_fn(params, count):
        if count is None:
            raise ValueError("the first error")
        return fz.Loss(C[fz.rank()] * total(params["w"] * X[fz.rank()]), count)

    return fz.init(tx, {"w": torch.ones(())}, device="cpu"), fz.make_step(tx, loss_fn)


def check_gradient(own, precision, counts):
    state, step = start(
        fz.collectives.psum if own else partial(all_reduce, group=dist.group.WORLD), precision
    )
    state, metrics = step(state, counts[fz.rank()])
    expected = sum(c for c, count in zip(C, counts, strict=True) if count) * sum(X) / sum(counts)
    tolerance = 1e-6 if precision == "fp32" else 2 * torch.finfo(torch.float16).eps
    assert float(metrics.grad_norm) == pytest.approx(expected, rel=tolerance)
    assert float(fz.full_params(state)["w"]) == pytest.approx(1 - expected, rel=tolerance)


@pytest.mark.parametrize("counts", [(1, 9), (0, 9), (8000, 1)])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("own", [False, True])
def test_a_gradient_that_crosses_ranks_is_weighted_by_the_total_count(ranks, own, precision, counts):
    ranks(2, check_gradient, own, precision, counts)


def check_unjoined(how):
    group = dist.new_group()
    state, step = start(lambda x: all_reduce(x, group=group))
    state, _ = step(state, 1)
    before, started = fz.full_params(state), time.monotonic()
    batch, text = (
        (None, "the first error") if how == "raises" else (fz.Microbatches([]), "rank 1 has not joined")
    )
    with pytest.MonkeyPatch.context() as patch, pytest.raises((ValueError, fz.FzeroError), match=text):
        patch.setenv("FZERO_WARN_AFTER", "1")  # the watchdog then looks four times a second
        step(state, batch if fz.rank() == 1 else 1)
    assert time.monotonic() - started < 15
    ref.assert_same_bits(fz.full_params(state), before)


@pytest.mark.parametrize("how", ["raises", "has no batch"])
def test_a_rank_that_never_joins_torchs_collective_ends_the_step_with_the_true_cause(ranks, how):
    ranks(2, check_unjoined, how)


WAITS = {
    "barrier": dist.barrier,
    "receive": lambda group: dist.recv(torch.ones(1), 1, group=group),
    "handle": lambda group: dist.all_reduce(torch.ones(1), group=group, async_op=True).wait(),
}


def check_failing_loader(wait):
    bystander, group = dist.new_group(), dist.new_group()
    # Rank 0 is now ahead in a group in which it is not going to wait.
    early = dist.all_reduce(torch.ones(1), group=bystander, async_op=True) if fz.rank() == 0 else None

    def batches():
        with np.errstate(all="ignore"):  # a generator may hold a context variable across its yields
            yield 1
        if fz.rank() == 1:
            raise OSError("the first error")
        WAITS[wait](group)

    with (
        mock.patch.dict("os.environ", FZERO_WARN_AFTER="1"),
        mock.patch("fzero.comm.watchdog.log") as log,
        pytest.raises(OSError, match="the first error"),
    ):
        list(fz.lockstep(batches()))
    assert list(fz.lockstep([1, 2])) == [1, 2]
    assert log.error.call_count == 1 and "the first error" in str(log.error.call_args)
    if wait != "handle":  # which does not tell its group
        (early or dist.all_reduce(torch.ones(1), group=bystander, async_op=True)).wait()


@pytest.mark.parametrize("wait", WAITS)
def test_a_loader_that_fails_while_another_is_in_torchs_collective_shows_its_error(ranks, wait):
    ranks(2, check_failing_loader, wait)


def check_endless_wait():
    group, started = dist.new_group(timeout=timedelta(seconds=8)), time.monotonic()

    def batches():
        yield 1
        if fz.rank() == 1:
            raise OSError("the first error")
        dist.recv(torch.ones(1), group=group)

    with mock.patch.dict("os.environ", FZERO_WARN_AFTER="1"), pytest.raises(OSError, match="the first error"):
        list(fz.lockstep(batches()))
    seconds = time.monotonic() - started
    assert list(fz.lockstep([1, 2])) == [1, 2]
    return seconds


@pytest.mark.slow
def test_a_receive_from_any_rank_which_gloo_cannot_end_does_not_hold_up_the_first_error(ranks):
    assert ranks(2, check_endless_wait)[1] < 8


def check_uneven_sends():
    def total(x):
        if fz.rank() == 0:
            for peer in (1, 2):
                dist.send(torch.ones(1), peer)
            time.sleep(2.5)
        else:
            dist.recv(torch.ones(1), 0)
        return x

    tx = fz.sgd(1.0)
    step, state = (
        fz.make_step(tx, lambda p, _: total(p["w"] * 3)),
        fz.init(tx, {"w": torch.ones(())}, device="cpu"),
    )
    with mock.patch.dict("os.environ", FZERO_WARN_AFTER="0.5"):
        assert step(state, None)[0].params["w"] == -2


def test_a_slow_rank_that_has_sent_more_than_the_others_is_no_deadlock(ranks):
    ranks(3, check_uneven_sends)


def check_queued_collective(how):
    """As on NCCL, the collective does not block the host, so the ranks do reach their vote."""
    group, aborted = dist.new_group(), []
    state, step = start(lambda x: (dist.all_reduce(torch.ones(1), group=group, async_op=True), x)[1])
    # In a first step, the vote for a gather would carry the error before rank 0 had got to its collective.
    state, _ = step(state, 1)
    batch, text = (
        (None, "the first error") if how == "raises" else (fz.Microbatches([]), "numbers of microbatches")
    )
    with (
        mock.patch("fzero.comm.job.queues", return_value=True),
        mock.patch("fzero.comm.control.abort_group", aborted.append),
        pytest.raises(fz.FzeroError, match=text),
    ):
        step(state, batch if fz.rank() == 1 else 1)
    assert aborted == [group]
    if fz.rank() == 1:
        dist.all_reduce(torch.ones(1), group=group)


@pytest.mark.parametrize("how", ["raises", "has no batch"])
def test_a_queued_collective_that_a_rank_never_joined_is_aborted_on_all(ranks, how):
    ranks(2, check_queued_collective, how)


class AddAuxiliaryLoss(torch.autograd.Function):
    """As in mixture-of-experts code: it trains `extra` as if that had been added to the mean loss."""

    @staticmethod
    def forward(ctx, x, extra):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones(())


def check_no_differentiable_collective():
    def injecting(params, count):
        return fz.Loss(AddAuxiliaryLoss.apply(0 * params["w"], 2 * params["w"]), count)

    def logging(params, count):
        dist.all_reduce(torch.ones(1))
        return fz.Loss(params["w"] * count * 2 / count * count, count)  # NaN where nothing counts

    tx = fz.sgd(1.0)
    for loss_fn, counts in ((injecting, (10, 90)), (logging, (0, 90))):
        state, _ = fz.make_step(tx, loss_fn)(
            fz.init(tx, {"w": torch.ones(())}, device="cpu"), counts[fz.rank()]
        )
        assert state.params["w"] == pytest.approx(-1)


def test_injected_gradients_and_collectives_for_logging_leave_the_weights_of_microbatches_alone(ranks):
    ranks(2, check_no_differentiable_collective)
