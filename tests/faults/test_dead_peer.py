"""The ranks here have no launcher to end them, so each must notice by itself."""

import multiprocessing
import os
import time
import traceback

import pytest
import torch

from fzero.comm.calls import leave
from tests.faults import job
from tests.faults.support import free_port, trace

TIMEOUT = 4


def _rank(rank, transport, port, barrier, folder, options):
    os.environ.update(RANK=str(rank), WORLD_SIZE="3", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(FZERO_TIMEOUT=str(TIMEOUT), GLOO_SOCKET_IFNAME="lo", FZERO_COLLECTIVES=transport)
    torch.set_num_threads(1)
    barrier.wait()
    try:
        job.train(folder, **options)
    except RuntimeError:
        (folder / f"error-{rank}").write_text(traceback.format_exc())
    leave()  # as at exit, which a forked process skips


def survive(folder, transport, victim, name, stage):
    """Each survivor's error, and the seconds from the fault to the last error."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "fzero.checkpoint", "fzero.extras", "fzero_kernels.cpu"])
    shared = (free_port(), context.Barrier(3), folder, {"stage": stage, "faults": [(victim, 3, name)]})
    processes = [context.Process(target=_rank, args=(rank, transport, *shared)) for rank in range(3)]
    survivors = [rank for rank in range(3) if rank != victim]
    try:
        for process in processes:
            process.start()
        deadline = time.monotonic() + 60
        for rank in survivors:
            processes[rank].join(deadline - time.monotonic())
        assert [processes[rank].exitcode for rank in survivors] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.join()
    assert [trace(folder, rank) for rank in survivors] == [[1, 2], [1, 2]]
    errors = [folder / f"error-{rank}" for rank in survivors]
    seconds = max(error.stat().st_mtime for error in errors) - (folder / f"fault-{victim}").stat().st_mtime
    return [error.read_text() for error in errors], seconds


@pytest.mark.parametrize(("stage", "victim"), [pytest.param(0, 1, marks=pytest.mark.slow), (3, 0)])
def test_a_killed_peer_is_an_error_before_the_timeout(tmp_path, transport, stage, victim):
    errors, seconds = survive(tmp_path, transport, victim, "SIGKILL", stage)
    assert seconds < TIMEOUT
    assert all("lost a peer" in error for error in errors), errors


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "victim"), [(0, 1), (2, 2), (3, 0)])
def test_a_frozen_peer_is_an_error_after_one_timeout(tmp_path, transport, stage, victim):
    errors, seconds = survive(tmp_path, transport, victim, "SIGSTOP", stage)
    assert TIMEOUT / 2 < seconds < TIMEOUT * 1.5
    assert all("FZERO_TIMEOUT" in error for error in errors), errors
