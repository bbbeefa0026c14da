"""Reproducible runs and splits on an accelerator."""

import math

import pytest
import torch

import fzero as fz
from fzero.collectives import psum
from tests import reference as ref
from tests.accelerator.simulator import record
from tests.accelerator.support import TOLERANCE, advance, start, stay_one_step_behind
from tests.offload.cases import wide


def reproducible(spec, optimizer):
    layout = fz.shard_optimizer(spec, bucket_size=500)
    return fz.chain(fz.reproducible(), fz.accumulate(3), fz.clip(0.1), getattr(fz, optimizer)(0.01), layout)


def dealt(step):
    parts = [ref.rows(3 * step + number, count=4) for number in range(3)]
    return fz.Microbatches(parts[fz.rank() :: fz.world_size()])


def outcomes(optimizer, folder):
    specs = [fz.zero(0), fz.zero(2, offload_optimizer=fz.Host())]
    specs.append(fz.zero(3, offload_optimizer=fz.Disk(folder), offload_params=fz.Host()))
    found = set()
    for spec in specs[: None if fz.world_size() > 1 else 1]:
        state, history = advance(*start(reproducible(spec, optimizer), wide(), ref.mse), map(dealt, range(2)))
        assert all(math.isfinite(norm) and norm > 0.1 for _, norm in history)
        found.add((fz.digest(state), tuple(history)))
    return found


@pytest.mark.parametrize("optimizer", ["lamb", pytest.param("adamw", marks=pytest.mark.slow)])
def test_offload_and_ranks_change_no_bit(device_ranks, optimizer, tmp_path):
    assert (
        device_ranks(2, outcomes, optimizer, tmp_path) == device_ranks(1, outcomes, optimizer, tmp_path) * 2
    )


def split_mlp(forward, batch):
    return ref.mse(lambda x: psum(forward(x), "tensor"), batch)


def bare_mlp():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(7, 12), torch.nn.Tanh(), torch.nn.Linear(12, 5, bias=False))


def tensor_parallel():
    split = {"0.*": fz.Split("tensor", 0), "2.weight": fz.Split("tensor", 1)}
    return fz.chain(fz.adamw(0.01), fz.shard_optimizer(fz.zero(3, split=split), mesh={"tensor": 2}))


def train_split(folder):
    batches, adamw = [ref.rows(step) for step in range(2)], lambda m: torch.optim.AdamW(m.parameters(), 0.01)
    state, history = advance(*start(tensor_parallel(), bare_mlp(), split_mlp), batches)
    model, expected = ref.train_reference(bare_mlp(), adamw, ref.mse, batches)
    ref.assert_same_history(history, expected, TOLERANCE)
    ref.assert_same_weights(fz.load(fz.save(folder, state), state), model, TOLERANCE)


def test_a_split_run_matches_the_cpu(device_ranks, tmp_path):
    device_ranks(2, train_split, tmp_path)


def count_syncs():
    for run, batches in [
        (start(tensor_parallel(), bare_mlp(), split_mlp), ref.rows),
        (start(reproducible(fz.zero(2), "lamb"), ref.mlp(), ref.mse), dealt),
    ]:
        (state, step), ends = run, []
        for number in range(3):
            stay_one_step_behind(ends)
            record.clear()
            state, _ = step(state, batches(number))
        assert not record.syncs


def test_steady_steps_do_not_wait_for_the_device(sim):
    sim(2, count_syncs)
