"""A steady step without offload never makes the host wait for the device."""

import contextlib
import csv
from itertools import product

import pytest
import torch

import fzero as fz
from fzero.extras import Monitor
from tests import reference as ref
from tests.accelerator import support
from tests.accelerator.simulator import record
from tests.accelerator.support import cases, check_no_syncs, end_of_queue
from tests.support import TIGHT


@pytest.mark.parametrize(
    ("world", "stage", "optimizer"),
    cases(
        [(2, 1, "lamb"), (2, 3, "adamw"), (2, 3, "optim")],
        product([1, 2], range(4), ["adamw", "lamb", "sgd", "muon", "rule", "optim"]),
    ),
)
def test_a_step_never_waits_for_the_device_even_to_skip(sim, world, stage, optimizer):
    sim(world, check_no_syncs, stage, optimizer)


def check_offloaded_syncs():
    host, counts = fz.Host(), []
    for layers in (1, 3):
        layout = fz.shard_optimizer(fz.zero(3, offload_optimizer=host, offload_params=host), **TIGHT)
        tx = fz.chain(fz.accumulate(2), fz.sgd(0.1), layout)
        params, apply = fz.from_module(ref.LM(layers=layers))

        def loss_fn(params, tokens, apply=apply):
            counts.append(len(record.syncs))
            return ref.next_token_loss(lambda x: apply(params, x), tokens)

        state, step = fz.init(tx, params), fz.make_step(tx, loss_fn)
        for _ in range(2):
            state, _ = step(state, ref.mine(ref.tokens(0)))
        assert counts[-1] == counts[-2], record.syncs[counts[-2] :]


@pytest.mark.parametrize("world", cases([1], [1, 2]))
def test_a_microbatch_never_waits_for_copies_to_and_from_host_memory(sim, world):
    sim(world, check_offloaded_syncs)


def check_run_ahead():
    tx = fz.sgd(0.1)
    state, step, ends = fz.init(tx, {"w": torch.ones(())}), fz.make_step(tx, lambda p, x: p["w"] * x), []
    for _ in range(5):
        state, _ = step(state, torch.ones(()))
        ends.append(end_of_queue())
    assert [end.done for end in ends] == [True, True, False, False, False]


def test_the_host_waits_only_to_stay_within_three_steps_of_a_stalled_device(sim):
    sim(1, check_run_ahead)


def logged(folder, name):
    with open(folder / f"Train_Samples_{name}.csv", newline="") as file:
        _, *rows = csv.reader(file)
    return [float(value) for _, value in rows]


def check_monitor(folder):
    batches = [ref.rows(step) for step in range(6)]
    state, step = support.start(fz.chain(fz.sgd(0.1), fz.shard_optimizer(fz.zero(3))), ref.mlp(), ref.mse)
    waited_at, ends = [], []
    with Monitor(steps_per_print=3, wall_clock_breakdown=True, memory_breakdown=True, csv=folder) as monitor:
        for batch in batches:
            support.stay_one_step_behind(ends)
            record.clear()
            state, _ = monitor.watch(step)(state, ref.mine(batch))
            waited_at += [state.calls] if record.syncs else []
    assert waited_at == ([3, 6] if fz.rank() == 0 else [])
    if fz.rank() == 0:
        _, history = ref.train_reference(
            ref.mlp(), lambda m: torch.optim.SGD(m.parameters(), 0.1), ref.mse, batches
        )
        assert logged(folder, "train_loss") == pytest.approx([loss for loss, _ in history], rel=1e-6)
        assert min(logged(folder, "elapsed_time_ms_forward")) > 0
        assert 0 < logged(folder, "memory_mib_forward")[-1] <= logged(folder, "memory_mib_device_peak")[-1]


@pytest.mark.parametrize("world", cases([1], [1, 2]))
def test_a_monitor_waits_only_at_the_steps_that_it_prints(sim, world, tmp_path):
    sim(world, check_monitor, tmp_path)


def check_exit(folder, condition):
    state, step = support.start(fz.sgd(0.1), ref.mlp(), ref.mse)
    with contextlib.ExitStack() as stack, pytest.raises(ZeroDivisionError), Monitor(csv=folder) as monitor:
        monitor.watch(step)(state, ref.rows(0))
        if condition == "stuck":
            stack.enter_context(support.stalled())
        if condition == "faulted":
            torch.ones(1, device="sim")[torch.full((1,), 9, device="sim")]
        raise ZeroDivisionError
    assert (folder / "Train_Samples_lr.csv").exists() == (condition == "busy")


@pytest.mark.parametrize("condition", cases(["busy", "faulted"], ["busy", "faulted", "stuck"]))
def test_an_exception_reads_metrics_only_from_a_device_that_falls_idle(sim, tmp_path, condition):
    sim(1, check_exit, tmp_path, condition)
