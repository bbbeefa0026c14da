"""Losses that call torch.distributed themselves: exact gradients, and no wait for the timeout."""

import time
import warnings
from functools import partial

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
