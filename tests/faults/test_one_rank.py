"""What one rank does alone, such as failing, coming late or leaving, reaches the others by name."""

import logging
import re
import socket
import sys
import threading
import time
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fzero as fz
from fzero.state.train_state import store_of
from tests.faults.support import free_port, launch
from tests.support import chain


def start(stage=3, lr=0.5):
    """Each step subtracts `lr` times the mean of the ranks' batches from every weight."""
    tx = chain(stage, fz.sgd(lr), replicate_below=0)
    params = {"w": torch.zeros(64), "seen": fz.Buffer(torch.zeros(1))}
    return fz.init(tx, params, device="cpu"), fz.make_step(tx, lambda p, x: (p["w"] * x).sum())


def assert_goes_on(state, step):
    state, _ = step(state, 2.0 * fz.rank())
    assert fz.full_params(state)["w"].eq(-0.5 * (fz.world_size() - 1)).all() and state.calls == 1


def check_schedule(stage):
    broken = [fz.rank() == 1]

    def schedule(count):
        if broken[0]:
            raise ZeroDivisionError("no rate")
        return 0.5

    state, step = start(stage, schedule)
    with pytest.raises(ZeroDivisionError, match="rank 1 raised ZeroDivisionError: no rate"):
        step(state, 1.0)
    broken[0] = False
    assert_goes_on(state, step)


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_a_schedule_that_raises_on_one_rank_leaves_every_state_as_it_was(ranks, transport, stage):
    ranks(3, check_schedule, stage)


ALLOCATIONS = {
    "full_params": ("fzero.state.redistribute._gather", lambda state, step: fz.full_params(state)),
    "gather_once": ("fzero.storage.pool.Pool.take", lambda s, step: fz.evaluate(len, s, gather_once=True)),
    "lending": ("fzero.params.buffers.Buffers.lend", lambda state, step: step(state, 1.0)),
    "merging buffers": ("fzero.params.buffers.Buffers.merge", lambda state, step: step(state, 1.0)),
}


def check_consumed_save(folder):
    state, step = start()
    kept, interrupted = state.replace(), mock.Mock(side_effect=KeyboardInterrupt)
    step(state, 1.0)
    if fz.rank() == 0:  # it is one step ahead when Ctrl-C comes
        time.sleep(0.2)
        with mock.patch("fzero.api.step.split", interrupted), pytest.raises(KeyboardInterrupt):
            step(kept, 1.0)
    with pytest.raises(fz.FzeroError, match="consumed"):
        fz.save(folder, state if fz.rank() else kept, timeout=5)
    assert_goes_on(kept, step)


def test_a_save_of_a_consumed_state_fails_on_a_rank_that_was_still_in_the_step(ranks, tmp_path):
    ranks(2, check_consumed_save, tmp_path)


def check_allocation(name, transport):
    (target, call), (state, step) = ALLOCATIONS[name], start()
    if (name, transport) == ("gather_once", "shared"):  # it maps the units, and takes no buffers
        target = "fzero.comm.shared_memory.Mosaic"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(torch.OutOfMemoryError, match="full"):
        if fz.rank() == 1:
            patch.setattr(target, mock.Mock(side_effect=torch.OutOfMemoryError("full")))
        call(state, step)
    assert_goes_on(state, step)


@pytest.mark.parametrize("name", ALLOCATIONS)
def test_an_allocation_that_fails_on_one_rank_raises_on_all(ranks, transport, name):
    ranks(3, check_allocation, name, transport)


def check_consumed():
    old, step = start()
    state = old.replace(donate=True)
    for call in (
        lambda s: fz.evaluate(len, s),
        lambda s: fz.mean_loss(len, s, []),
        lambda s: fz.aggregate(s),
    ):
        with pytest.raises(fz.FzeroError, match="consumed"):
            call(old if fz.rank() == 1 else state)
    assert_goes_on(state, step)


def test_a_consumed_state_on_one_rank_raises_on_all(ranks):
    ranks(3, check_consumed)


def check_inner_call(stage):
    (state, step), (other, _) = start(stage), start(0)

    def loss_fn(params, validates):
        inner = fz.mean_loss(lambda p, x: x, other, [float(fz.rank())])[0] if validates else 0
        return (params["w"] * inner).sum()

    tx = chain(stage, fz.sgd(0.5), replicate_below=0)
    with pytest.raises(fz.FzeroError, match="rank 1 calls fzero inside its loss"):
        fz.make_step(tx, loss_fn)(state, fz.rank() == 1)
    assert fz.value_and_grad(tx, loss_fn)(state, True)[1]["w"].eq(1).all()
    assert_goes_on(state, step)


@pytest.mark.parametrize("stage", [0, 3])
def test_mean_loss_inside_a_loss_works_on_all_ranks_and_raises_on_all_if_one_calls_it(
    ranks, transport, stage
):
    ranks(3, check_inner_call, stage)


def check_late_save(root, then):
    state, step = start()
    if fz.rank() == 1:
        dist.barrier()  # until the others have given up
    with pytest.raises(fz.FzeroError, match="rank 1 has not reached save"):
        fz.save(root, state, timeout=0.3)
    if fz.rank() != 1:
        dist.barrier()
    if then == "save":
        fz.save(root, state)
        state = fz.load(root, state)
    assert_goes_on(state, step)


@pytest.mark.parametrize("then", ["save", "step"])
def test_after_a_late_save_has_failed_on_all_ranks_they_go_on_together(ranks, transport, tmp_path, then):
    ranks(3, check_late_save, tmp_path, then)


def check_solitary_error():
    state, step = start(stage=0)
    if fz.rank() == 0:
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                fz.evaluate(lambda params: 1 / 0, state)
    assert_goes_on(state, step)


def test_an_error_in_a_call_that_one_rank_may_make_alone_stays_its_own(ranks):
    ranks(3, check_solitary_error)


def check_third_thread():
    (one, _), (two, _), inside, errors = start(), start(), threading.Barrier(2), []

    def crowd():
        with pytest.raises(fz.FzeroError, match="third thread") as caught:
            fz.full_params(two)
        errors.append(caught.value)

    def start_another(params):
        (thread := threading.Thread(target=crowd)).start()
        thread.join()
        inside.wait()

    (thread := threading.Thread(target=fz.evaluate, args=(start_another, one))).start()
    inside.wait(20)
    thread.join()
    assert len(errors) == 1 and store_of(two).fault is None


def test_a_third_thread_that_would_communicate_is_refused(ranks):
    ranks(2, check_third_thread)


def check_report():
    (state, step), lines = start(), []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("fzero").addHandler(handler)
    with mock.patch.dict("os.environ", FZERO_WARN_AFTER="1"):
        if fz.rank() == 2:
            time.sleep(3.5)
        assert_goes_on(state, step)
    logging.getLogger("fzero").removeHandler(handler)
    return lines


def test_ranks_that_wait_say_for_whom_where_and_in_which_call(ranks):
    *waiting, sleeper = ranks(3, check_report)
    assert not sleeper
    for lines in waiting:
        assert f"in step: rank 2 has not reached step (on {socket.gethostname()}, at {__file__}:" in lines[-1]
        assert "; rank" not in lines[-1]


SCRIPT = """
import os, signal, sys, threading, time, torch, fzero as fz
event, folder = sys.argv[1:]
tx = fz.chain(fz.adam(0.1), fz.shard_optimizer(fz.zero(3), replicate_below=0))
state = fz.init(tx, [torch.ones(64) for _ in range(8)])
step = fz.make_step(tx, lambda ws, leaves: sys.exit(3) if leaves else sum(w.square().sum() for w in ws))
state, _ = step(state, False)
if event == "interrupt":
    for trial in range(12):
        start = state.replace()
        delay = 0.05 + 0.007 * trial + 0.003 * fz.rank() * (trial % 3)
        timer = threading.Timer(delay, os.kill, (os.getpid(), 2))
        try:
            timer.start()
            while True:
                state, _ = step(state, False)
        except KeyboardInterrupt as error:
            if isinstance(error, fz.RankError):  # this rank's own signal is still to come
                try:
                    timer.join(), time.sleep(0.1)
                except KeyboardInterrupt:
                    pass
        try:
            fz.save(folder, state, keep=1)
            assert all(map(torch.equal, fz.full_params(fz.load(folder, start)), fz.full_params(state)))
            print("outcome: saved")
        except fz.FzeroError as error:
            print("outcome: refused:", str(error).splitlines()[0])
        state = start
elif fz.rank() == 1 and event == "exit":
    sys.exit(3)
elif fz.rank() == 1 and event == "stop":
    os.kill(os.getpid(), signal.SIGSTOP)
else:
    step(state, fz.rank() == 1)
"""


def two_processes(stack, event, folder, **environment):
    """They have no launcher to end them, so each must notice by itself."""
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), **environment}
    command = (sys.executable, "-c", SCRIPT, event, folder)
    return [stack.enter_context(launch(*command, RANK=str(rank), **job)) for rank in range(2)]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        ("exit", "rank 1 has exited"),
        pytest.param("exit in the loss", "rank 1 raised SystemExit: 3", marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_exits_does_exit_and_the_other_says_why_it_fails(
    stack, transport, tmp_path, event, cause
):
    first, second = two_processes(stack, event, tmp_path)
    assert (second.finish(), first.finish()) == (3, 1)
    assert cause in first.output.splitlines()[-1]


@pytest.mark.slow
def test_ctrl_c_on_all_ranks_and_then_a_save_is_saved_or_refused_alike(stack, tmp_path):
    first, second = two_processes(stack, "interrupt", tmp_path)
    assert (first.finish(), second.finish()) == (0, 0), first.output + second.output
    outcomes = [re.findall(r"outcome: (\w+)", each.output) for each in (first, second)]
    assert outcomes[0] == outcomes[1] and len(outcomes[0]) == 12 and "saved" in outcomes[0]


@pytest.mark.slow
def test_a_stopped_rank_is_named_while_the_other_waits_and_in_its_timeout(stack, tmp_path):
    first, _ = two_processes(stack, "stop", tmp_path, FZERO_TIMEOUT="12", FZERO_WARN_AFTER="2")
    assert first.finish() == 1
    assert "rank 0 has waited 2 s in step: rank 1 has not reached step" in first.output.replace("3 s", "2 s")
    assert "rank 1 has not reached step" in first.output.splitlines()[-1]
