import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import fzero as fz
from tests import reference as ref
from tests.faults import job
from tests.faults.support import STANDALONE, assert_matches_plain_pytorch, launch, saved, torchrun, trace


@pytest.mark.parametrize("stage", [0, 3])
def test_all_ranks_save_at_the_step_in_which_the_first_got_sigterm(tmp_path, ranks, stage):
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    faults = [(1, 3, "SIGTERM"), (0, 6, "SIGTERM")]
    for last in (3, 6, job.STEPS):
        ranks(2, job.train, broken, stage=stage, faults=faults)
        assert trace(broken, 0) == trace(broken, 1) == list(range(1, last + 1))
        assert_matches_plain_pytorch(broken, last)
    ranks(2, job.train, unbroken, stage=stage)
    ref.assert_same_bits(saved(broken), saved(unbroken))


def test_preemption_catches_the_given_signals_and_puts_the_old_handlers_back():
    before = [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGUSR1)]
    with fz.extras.Preemption(signal.SIGUSR1) as preemption:
        assert signal.getsignal(signal.SIGTERM) == before[0]
        assert not preemption.requested()
        signal.raise_signal(signal.SIGUSR1)
        assert [preemption.requested(), preemption.requested()] == [True, True]
    assert signal.getsignal(signal.SIGUSR1) == before[1]


def test_misuse_of_preemption_is_named():
    for bad in (signal.SIGKILL, "SIGTERM", [signal.SIGTERM], 1000):
        with pytest.raises(fz.FzeroError, match="cannot catch"):
            fz.extras.Preemption(bad)
    with pytest.raises(fz.FzeroError, match="outside `with"):
        fz.extras.Preemption().requested()
    with ThreadPoolExecutor(1) as pool, pytest.raises(fz.FzeroError, match="main thread"):
        pool.submit(fz.extras.Preemption().__enter__).result()
    with fz.extras.Preemption() as preemption, pytest.raises(fz.FzeroError, match="once"):
        preemption.__enter__()


@pytest.mark.slow
def test_sigterm_to_torchrun_saves_although_the_loader_has_workers(tmp_path):
    with launch(*torchrun(tmp_path, *STANDALONE, "--nproc-per-node=2", pause=3, workers=1)) as run:
        run.reaches(lambda: 3 in trace(tmp_path, 0))
        run.process.terminate()
        run.finish()
    assert_matches_plain_pytorch(tmp_path, 3)


@pytest.mark.slow
def test_sigusr1_to_every_process_of_the_job_saves(tmp_path):
    flags = (*STANDALONE, "--nproc-per-node=2", "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1")
    with launch(*torchrun(tmp_path, *flags, pause=3, workers=1, catch="SIGUSR1")) as run:
        run.reaches(lambda: 3 in trace(tmp_path, 0))
        for process in run.alive():
            process.send_signal(signal.SIGUSR1)
        run.finish()
    assert_matches_plain_pytorch(tmp_path, 3)


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_of_torchrun(tmp_path):
    with launch(*torchrun(tmp_path, *STANDALONE, "--nproc-per-node=2", pause=5, workers=1, disk=True)) as run:
        run.reaches(lambda: 5 in trace(tmp_path, 0))
        assert len(run.alive()) >= 5
        os.killpg(run.process.pid, signal.SIGINT)  # as a terminal does
        assert run.finish() != 0
        assert "forcefully" not in run.output
    assert_matches_plain_pytorch(tmp_path, 4)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["starting", "training"])
def test_ctrl_c_ends_the_demo_and_leaves_no_process(moment):
    with launch(sys.executable, "-m", "fzero", "demo", "--steps", 100000) as run:
        run.reaches(lambda: len(run.alive()) >= 4 if moment == "starting" else "loss" in run.output)
        os.killpg(run.process.pid, signal.SIGINT)
        assert run.finish() == 130, run.output
        assert moment == "starting" or "Traceback" not in run.output, run.output
