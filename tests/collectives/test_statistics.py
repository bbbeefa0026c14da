"""Which running statistics a microbatch with a count of 0 leaves behind."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fzero as fz
from fzero.collectives import SyncBatchNorm
from tests.support import TIGHT, chain, noise


def build(frozen):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(2, 2).requires_grad_(not frozen), nn.BatchNorm1d(2), nn.Linear(2, 1)
    ).double()


def assert_same_buffers(state, twin):
    full, buffers = fz.full_params(state), dict(twin.named_buffers())
    torch.testing.assert_close({name: full[name] for name in buffers}, buffers)


def check_synchronised(stage, frozen):
    twin, x, rank = build(frozen), 10 + noise(0, 0, 2, 2, 3, 2), fz.rank()  # microbatch, rank, row
    params, apply = fz.from_module(SyncBatchNorm.convert(copy.deepcopy(twin)))
    tx = chain(stage, fz.accumulate(2), fz.sgd(0.1), **TIGHT)
    step = fz.make_step(tx, lambda p, b: fz.Loss(apply(p, b[0])[: b[1]].square().sum(), b[1]))
    batch = fz.Microbatches([(x[0, rank], 3 * rank), (x[1, rank], 3)])
    state, _ = step(fz.init(tx, params, device="cpu"), batch)
    for rows in x:
        twin(rows.flatten(0, 1))
    assert_same_buffers(state, twin)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("stage", [0, 3])
def test_synchronised_statistics_include_a_microbatch_that_counts_nothing(ranks, stage, frozen):
    ranks(2, check_synchronised, stage, frozen)


def check_logging():
    def loss_fn(params, batch):
        rows, count = batch
        dist.all_reduce(torch.tensor(count))
        return fz.Loss(apply(params, rows).square().sum(), count)

    twin, x, tx = build(True), noise(0, 0, 3, 2), fz.chain(fz.accumulate(2), fz.sgd(0.1))
    params, apply = fz.from_module(copy.deepcopy(twin))
    batch = fz.Microbatches([(x * torch.nan, 0), (x, 3)])
    state, _ = fz.make_step(tx, loss_fn)(fz.init(tx, params, device="cpu"), batch)
    twin(x)
    assert_same_buffers(state, twin)


def test_an_all_reduce_for_a_log_lets_no_nan_into_the_statistics(ranks):
    ranks(2, check_logging)
