"""A disk that is missing, full or failing gives an error on every rank, and never a wrong state."""

import errno
import gc
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fzero as fz
from tests import reference as ref
from tests.offload.cases import Meter, spec, swap_files

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def start(folder, placement="3 disk disk", rules=None):
    tx = fz.chain(rules or fz.adam(0.1), fz.shard_optimizer(spec(placement, folder)))
    return tx, fz.init(tx, {"w": torch.linspace(1, 2, 8192)}, device="cpu")


def square(params, x):
    return (params["w"] * x).square().mean()


@pytest.mark.parametrize("fault", ["missing", "a file", "unwritable", "full"])
def test_an_unusable_directory_is_reported_at_init_with_the_bytes_needed(tmp_path, monkeypatch, fault):
    folder = tmp_path / "swap"
    if fault == "a file":
        folder.touch()
    elif fault != "missing":
        folder.mkdir()
    if fault == "unwritable":  # permissions would not stop root

        def refuse(*args, **kwargs):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

        monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    if fault == "full":
        usage = shutil.disk_usage(folder)._replace(free=100_000)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(fz.FzeroError, match=f"{8192 * 16:,} bytes .* in {re.escape(str(folder))}"):
        start(folder)


@pytest.mark.parametrize("fault", [full_disk, lambda: "short"], ids=["full", "short"])
def test_a_half_updated_state_refuses_all_use(tmp_path, fault):
    tx, state = start(tmp_path, "1 disk")  # only the update writes
    step, writes = fz.make_step(tx, square), itertools.count()
    failing = Meter(lambda kind, offset: kind == "write" and next(writes) == 4 and fault())
    with failing, pytest.raises(fz.FzeroError, match=re.escape(str(tmp_path))):
        step(state, 1.0)
    for use in (
        lambda: step(state, 1.0),
        lambda: state.params,
        lambda: state.opt_state,
        lambda: state.replace(step=0),
        lambda: fz.evaluate(square, state, 1.0),
        lambda: fz.value_and_grad(tx, square)(state, 1.0),
        lambda: fz.full_params(state),
        lambda: fz.save(tmp_path / "run", state),
    ):
        with pytest.raises(fz.FzeroError, match="half-way"):
            use()


def test_a_short_read_in_forward_leaves_the_state_usable(tmp_path):
    (tx, state), (_, untouched) = start(tmp_path), start(tmp_path)
    step = fz.make_step(tx, square)
    with Meter(lambda kind, offset: "short"), pytest.raises(fz.FzeroError, match=re.escape(str(tmp_path))):
        step(state, 1.0)
    ref.assert_same_bits(ref.snapshot(step(state, 1.0)[0]), ref.snapshot(step(untouched, 1.0)[0]))


@linux
def test_a_swap_file_goes_with_its_state_without_the_garbage_collector(tmp_path):
    gc.disable()
    try:
        tx, state = start(tmp_path)
        for donate in (True, False, False):
            state, _ = fz.make_step(tx, square, donate=donate)(state, 1.0)
            assert swap_files(tmp_path) == [8192 * 16]
        del state
        assert swap_files(tmp_path) == []
    finally:
        gc.enable()


JOB = """
import sys, torch, fzero as fz
disk = fz.Disk(sys.argv[1])
for optimizer in (fz.adam(0.5), fz.lamb(0.5)):
    for memory in (fz.Host(), disk):
        spec = fz.zero(3, offload_optimizer=memory, offload_params=memory)
        tx = fz.chain(optimizer, fz.shard_optimizer(spec))
        state = fz.init(tx, {"w": torch.full((5000,), 4.0)}, device="cpu")
        state, _ = fz.make_step(tx, lambda params, _: params["w"].sum())(state, None)
        print(round(state.params["w"].mean().item(), 3), end=" ")
print(flush=True)
while input():
    print(round(state.params["w"].mean().item(), 3), flush=True)
"""


@linux
def test_a_job_needs_no_compiler_shares_its_directory_and_leaves_nothing_when_killed(tmp_path):
    command, root = [sys.executable, "-c", JOB, tmp_path], Path(fz.__file__).parents[1]
    bare = {"PATH": "", "HOME": str(tmp_path / "absent"), "PYTHONPATH": str(root)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=bare) as job:
        try:
            assert job.stdout.readline().split() == ["3.5", "3.5", "2.0", "2.0"]
            assert swap_files(tmp_path, job.pid)
            assert "libaio" not in Path(f"/proc/{job.pid}/maps").read_text()
            _, ours = start(tmp_path)
            print("again", file=job.stdin, flush=True)
            assert job.stdout.readline() == "2.0\n"
        finally:
            job.kill()
    assert job.returncode == -signal.SIGKILL and not list(tmp_path.iterdir())
    ref.assert_same_bits(ours.params["w"], torch.linspace(1, 2, 8192))


def check_bad_directory(folder):
    with (
        pytest.raises(fz.RankError, match=r"rank 1 .* cannot reserve"),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.chdir(folder / str(fz.rank()))
        start("swap")


def test_a_directory_that_one_rank_lacks_stops_all_at_init(ranks, tmp_path):
    (tmp_path / "0" / "swap").mkdir(parents=True)
    (tmp_path / "1").mkdir()
    ranks(2, check_bad_directory, tmp_path)


def fail_each_call_in_turn(folder, action, rules):
    """Fails rank 1's first disk call, then its second, and so on. Returns what became of each state."""
    rules = {
        "adam": fz.chain(fz.accumulate(2), fz.adam(0.1)),
        "lamb": fz.chain(fz.mixed_precision(torch.bfloat16), fz.lamb(0.1)),
        "ema": fz.chain(fz.sgd(0.1), fz.ema(0.5)),
    }[rules]
    disk = fz.Disk(folder)
    tx = fz.chain(rules, fz.shard_optimizer(fz.zero(3, offload_optimizer=disk, offload_params=disk)))
    params, x = {"w": torch.linspace(1, 2, 4096), "v": torch.ones(4096)}, torch.ones(2, 1)

    def loss(params, x):
        return (params["w"] * params["v"] * x).square().mean()

    act = {
        "init": lambda state: fz.init(tx, params, device="cpu"),
        "step": lambda state: fz.make_step(tx, loss)(state, x),
        "copying step": lambda state: fz.make_step(tx, loss, donate=False)(state, x),
        "value_and_grad": lambda state: fz.value_and_grad(tx, loss)(state, x),
        "apply_gradients": lambda state: fz.apply_gradients(tx, state, params),
        "evaluate": lambda state: fz.evaluate(loss, state, x),
        "gather_once": lambda state: fz.evaluate(loss, state, x, gather_once=True),
        "full_params": fz.full_params,
        "save": lambda state: fz.save(folder / "run", state),
    }[action]
    fates = []
    for doomed in itertools.count():
        state, calls = fz.init(tx, params, device="cpu"), itertools.count()
        try:
            with Meter(lambda kind, offset: fz.rank() == 1 and next(calls) == doomed and "short") as meter:  # noqa: B023
                act(state)
        except fz.RankError as error:
            assert error.rank == 1 and str(folder) in str(error)
        else:
            assert fz.rank() == 0 or len(meter.calls) <= doomed or meter.calls[doomed] == ("write", 4096)
            if doomed:  # the first write only asks whether direct I/O works
                return fates
        try:
            ref.assert_same_bits(fz.full_params(state), params)
            fates.append("intact")
        except fz.RankError:
            fates.append("refused")


@pytest.mark.parametrize(
    ("action", "rules"),
    [
        *itertools.product(["step"], ["adam", "lamb", "ema"]),
        *itertools.product(["init", "apply_gradients"], ["ema"]),
        *itertools.product(["value_and_grad", "evaluate", "gather_once", "full_params", "save"], ["adam"]),
        pytest.param("copying step", "adam", marks=pytest.mark.slow),
    ],
)
def test_any_disk_call_may_fail_on_one_rank_and_all_raise(ranks, tmp_path, action, rules):
    fates = ranks(2, fail_each_call_in_turn, tmp_path, action, rules)
    assert fates[0] == fates[1] and fates[0]
    if action in ("init", "evaluate", "gather_once", "full_params", "save"):
        assert set(fates[0]) == {"intact"}
