"""Ranks die by SIGKILL at every point of a save."""

import itertools
import multiprocessing
import os
import shutil
import signal
import sys
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

import fzero as fz
from fzero.checkpoint import directory, formats
from tests.checkpoint.runs import chain

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and watches the system's calls")
# The calls that change the disk or wait for it.
CALLS = {"open", "write", "flush", "fsync", "mkdir", "rename", "unlink", "rmdir"}


def state_of(step):
    """Every value shows the step, so a mixture of two saves cannot pass for one."""
    state = fz.init(chain(3), {"w": torch.full((40,), float(step))}, device="cpu")
    return state.replace(
        step=step, opt_state={"w": dict.fromkeys(["mu", "nu"], torch.full((40,), float(step)))}
    )


def save_and_die(rank, root, victim, countdown):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{root}.rendezvous", rank=rank, world_size=2)
    state, calls = state_of(2), itertools.count()

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in CALLS and next(calls) == countdown:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch if rank == victim else None)
    try:
        fz.save(root, state, keep=1)
    except RuntimeError:  # The peer died.
        os._exit(1)
    os._exit(0)


def crash(context, root, victim, countdown):
    """Says whether the victim died. As under a launcher, its peer is then killed too."""
    processes = [
        context.Process(target=save_and_die, args=(rank, root, victim, countdown)) for rank in (0, 1)
    ]
    for process in processes:
        process.start()
    wait([processes[victim].sentinel], 60)
    for process in processes:
        process.kill()
        process.join()
    assert processes[victim].exitcode in (0, -signal.SIGKILL)
    return processes[victim].exitcode != 0


@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=pytest.mark.slow)])
def test_a_killed_save_resumes_from_a_complete_checkpoint(tmp_path, stride):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fzero.checkpoint", "pytest"])
    fz.save(tmp_path / "first", state_of(1))
    like, resumed = state_of(0), {0: [], 1: []}
    for victim, steps in resumed.items():
        for countdown in itertools.count(0, stride):
            root = shutil.copytree(tmp_path / "first", tmp_path / f"{victim}-{countdown}")
            died = crash(context, root, victim, countdown)
            state = fz.load(root, like)
            steps.append(int(state.step))
            assert all(t.eq(steps[-1]).all() for t in (state.params["w"], *state.opt_state["w"].values()))
            for visible in directory.saved(root):
                formats.verify(fz.aggregate(visible.path))
            fz.save(root, state, keep=1)
            assert len(list(root.iterdir())) == 1
            if not died:
                break
        assert steps == sorted(steps) and (steps[0], steps[-1]) == (1, 2)
    assert len(resumed[0]) * stride > 15 and resumed[0].count(2) > 1, resumed
