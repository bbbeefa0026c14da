import contextlib
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import fzero as fz
from tests import reference as ref
from tests.faults import job
from tests.faults.support import (
    ROOT,
    STANDALONE,
    assert_matches_plain_pytorch,
    launch,
    saved,
    torchrun,
    trace,
)

PAGE = (ROOT / "docs" / "launch.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("stage", [0, 3])
def test_all_ranks_save_at_the_step_in_which_the_first_got_a_signal(tmp_path, ranks, stage):
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    faults = [(1, 3, "SIGTERM"), (0, 6, "SIGUSR1")]
    for last in (3, 6, job.STEPS):
        assert ranks(2, job.train, broken, stage=stage, faults=faults) == [last < job.STEPS] * 2
        assert trace(broken, 0) == trace(broken, 1) == list(range(1, last + 1))
        assert_matches_plain_pytorch(broken, last)
    ranks(2, job.train, unbroken, stage=stage)
    ref.assert_same_bits(saved(broken), saved(unbroken))


def _run_the_manuals_script(folder, signal_in=None):
    """Its exit code. Rank 1 gets SIGUSR1 in step `signal_in`."""
    make_step = fz.make_step

    def make_signalled_step(*args):
        step = make_step(*args)

        def signalled(state, batch):
            if (fz.rank(), state.calls + 1) == (1, signal_in):
                signal.raise_signal(signal.SIGUSR1)
            return step(state, batch)

        return signalled

    folder.mkdir(exist_ok=True)
    with (
        contextlib.chdir(folder),
        mock.patch.object(fz, "make_step", make_signalled_step),
        mock.patch("torch.accelerator.is_available", lambda: False),
    ):
        try:
            exec(
                "import torch; torch.manual_seed(0)\n" + re.search(r"```python\n(.*?)```", PAGE, re.S)[1], {}
            )
        except SystemExit as stop:
            return stop.code
    return 0


def test_the_manuals_script_saves_and_fails_when_preempted_and_then_resumes(tmp_path, ranks):
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    assert ranks(2, _run_the_manuals_script, broken, signal_in=6) == ["preempted"] * 2
    assert saved(broken)["step"] == 6
    for folder in (broken, unbroken):
        assert ranks(2, _run_the_manuals_script, folder) == [0, 0]
    assert saved(broken)["step"] == 18
    ref.assert_same_bits(saved(broken), saved(unbroken))


def _signalled_after_the_last_vote():
    with fz.extras.Preemption() as preemption:
        preemption.requested()
        if fz.rank():
            signal.raise_signal(signal.SIGTERM)
    return [preemption.requested() for _ in range(1 + fz.rank())]


def test_after_the_block_each_rank_may_ask_alone_and_gets_the_agreed_answer(ranks):
    assert ranks(2, _signalled_after_the_last_vote) == [[False], [False, False]]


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
        assert run.finish() != 0
    assert_matches_plain_pytorch(tmp_path, 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM"])
def test_a_signal_to_every_process_saves_under_the_manuals_slurm_flags(tmp_path, name):
    from torch.distributed.run import get_args_parser

    flag, handled = re.search(r"(--signals-to-handle=(\S+))", PAGE).groups()
    assert set(handled.split(",")) > set(get_args_parser().get_default("signals_to_handle").split(","))
    with launch(*torchrun(tmp_path, *STANDALONE, "--nproc-per-node=2", flag, pause=3, workers=1)) as run:
        run.reaches(lambda: 3 in trace(tmp_path, 0))
        for process in run.alive():
            process.send_signal(signal.Signals[name])
        assert run.finish() != 0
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
