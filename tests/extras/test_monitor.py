import contextlib
import csv
import io
import math
import shutil
import subprocess
import sys
import time
import types

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fzero as fz
from fzero.extras import Monitor, breakdown
from fzero.grads import phases

TX = fz.sgd(0.25)


def square(params, x):
    loss = (params["w"] * x).square().sum()
    return fz.Loss(loss, aux={"by/part": {"twice": 2 * loss, "row": torch.ones(2)}})


def fresh(device="cpu"):
    return fz.init(TX, {"w": torch.ones(1)}, device=device)


def run(monitor, inputs, state=None, loss_fn=square):
    state, step = state or fresh(), monitor.watch(fz.make_step(TX, loss_fn))
    for x in inputs:
        state, _ = step(state, torch.tensor(x))
    return state


def table(directory, name):
    with open(directory / f"Train_Samples_{name}.csv", newline="") as file:
        _, *rows = csv.reader(file)
    return [(int(samples), float(value)) for samples, value in rows]


def test_every_nth_step_is_printed_with_the_skips_so_far(capsys):
    with Monitor(steps_per_print=2) as monitor:
        run(monitor, [1.0, 1.0, math.inf, 1.0, 1.0])
    assert capsys.readouterr().out.splitlines() == [
        "step 2: loss 0.25, grad_norm 1, lr 0.25, loss_scale 1, aux.by/part.twice 0.5, skipped 0",
        "step 4: loss 0.0625, grad_norm 0.5, lr 0.25, loss_scale 1, aux.by/part.twice 0.125, skipped 1",
    ]


def test_csv_has_every_step_against_samples_and_a_later_run_continues_it(tmp_path):
    state = None
    for _ in range(2):
        with Monitor(csv=tmp_path / "job", batch_size=8) as monitor:
            state = run(monitor, [1.0, 1.0], state)
    assert table(tmp_path / "job", "train_loss") == [(8, 1), (16, 1 / 4), (24, 1 / 16), (32, 1 / 64)]
    assert table(tmp_path / "job", "aux.by_part.twice")[0] == (8, 2)
    assert (tmp_path / "job/Train_Samples_lr.csv").read_text().startswith("step,lr\n8,0.25\n")


def test_tensorboard_reads_back_what_was_logged(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with Monitor(tensorboard=tmp_path, batch_size=8) as monitor:
        run(monitor, [1.0, 1.0])
    logged = events.EventAccumulator(str(tmp_path)).Reload().Scalars("Train/Samples/train_loss")
    assert [(event.step, event.value) for event in logged] == [(8, 1), (16, 0.25)]


def after(steps):
    """A state as a checkpoint of that step would give it."""
    return run(Monitor(), [1.0] * steps)


def steps_in(directory, name="train_loss"):
    return [samples for samples, _ in table(directory, name)]


def board(directory, tag="Train/Samples/train_loss"):
    events = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    points = events.EventAccumulator(str(directory)).Reload().Tensors(tag)
    return [point.step for point in points]


def test_own_scalars_are_logged_and_printed_at_the_step_of_the_state(tmp_path, capsys):
    with Monitor(steps_per_print=9, csv=tmp_path, batch_size=8) as monitor:
        monitor.log(state := fresh(), {"validation_loss": 3})
        state = run(monitor, [1.0, 1.0], state)
        monitor.log(state, {"validation_loss": torch.tensor(0.5, requires_grad=True), "top/1": 0.25})
    assert table(tmp_path, "validation_loss") == [(0, 3), (16, 0.5)]
    assert table(tmp_path, "top_1") == [(16, 0.25)]
    assert capsys.readouterr().out == "step 0: validation_loss 3\nstep 2: validation_loss 0.5, top/1 0.25\n"


@pytest.mark.parametrize("scalars", [0.5, {"a": "high"}, {"a": torch.ones(2)}, {"a": (0.5, None)}, {1: 0.5}])
def test_what_is_not_a_named_number_is_refused(scalars):
    with pytest.raises(fz.FzeroError, match=r"Monitor\.log"):
        Monitor().log(fresh(), scalars)


def test_logging_a_score_for_an_old_checkpoint_cuts_nothing(tmp_path):
    with Monitor(csv=tmp_path) as monitor:
        run(monitor, [1.0] * 4)
    with Monitor(csv=tmp_path) as monitor:
        monitor.log(after(2), {"score": 1.0})
    assert steps_in(tmp_path) == [1, 2, 3, 4] and steps_in(tmp_path, "score") == [2]


@pytest.mark.parametrize("same_monitor", [False, True])
def test_a_resumed_run_replaces_the_rows_after_its_checkpoint(tmp_path, same_monitor):
    with Monitor(csv=tmp_path, batch_size=8) as first:
        first.log(state := run(first, [1.0] * 2), {"score": 1.0})
        first.log(run(first, [3.0] * 3, state), {"score": 2.0})
        if not same_monitor:
            first.close()
        with first if same_monitor else Monitor(csv=tmp_path, batch_size=8) as second:
            run(second, [1.0] * 2, after(2))
    assert table(tmp_path, "train_loss") == [(8, 1), (16, 1 / 4), (24, 1 / 16), (32, 1 / 64)]
    assert table(tmp_path, "score") == [(16, 1)]
    assert steps_in(tmp_path / "earlier-1") == [24, 32, 40]


def test_a_row_that_a_crash_tore_is_cut(tmp_path):
    (tmp_path / "Train_Samples_lr.csv").write_bytes(b"step,lr\r\n1,0.25\r\n2,0.")
    with Monitor(csv=tmp_path) as monitor:
        run(monitor, [1.0], after(2))
    assert table(tmp_path, "lr") == [(1, 0.25), (3, 0.25)]


def test_a_full_disk_at_a_resume_loses_no_row(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    with Monitor(csv=tmp_path) as monitor:
        run(monitor, [1.0] * 3)
    monkeypatch.setattr("pathlib.Path.write_bytes", full)
    with pytest.warns(UserWarning, match="No space"), Monitor(csv=tmp_path) as monitor:
        run(monitor, [1.0], after(1))
    assert steps_in(tmp_path) == [1, 2, 3, 2]


def test_a_new_run_moves_an_earlier_log_aside_and_leaves_other_files(tmp_path):
    (tmp_path / "mine.csv").write_text("step,mine\n9,1\n")
    for steps, state in [(5, None), (4, None), (3, None), (1, after(3))]:
        with Monitor(csv=tmp_path) as monitor:
            run(monitor, [1.0] * steps, state)
    assert [len(steps_in(tmp_path / name)) for name in ("earlier-1", "earlier-2")] == [5, 4]
    assert steps_in(tmp_path) == [1, 2, 3, 4] and not (tmp_path / "earlier-3").exists()
    assert (tmp_path / "mine.csv").read_text() == "step,mine\n9,1\n"


def test_tensorboard_shows_one_curve_after_a_resume_and_an_earlier_run_apart(tmp_path):
    pytest.importorskip("tensorboard")
    for steps in (7, 5):
        with Monitor(tensorboard=tmp_path) as monitor:
            monitor.log(run(monitor, [1.0] * steps), {"score": 1.0})
    time.sleep(1)  # Event files are read in the order of their names, which start with the second.
    with Monitor(tensorboard=tmp_path) as monitor:
        monitor.log(run(monitor, [1.0] * 2, after(2)), {"score": 1.0})
    assert board(tmp_path) == [1, 2, 3, 4] and board(tmp_path, "score") == [4]
    assert board(tmp_path / "earlier-1") == [1, 2, 3, 4, 5, 6, 7]


def test_samples_a_second_cover_the_steps_since_the_last_print(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr("fzero.extras.throughput.time", types.SimpleNamespace(monotonic=lambda: clock[0]))

    def takes(params, seconds):
        clock[0] += float(seconds)
        return params["w"].sum()

    with Monitor(steps_per_print=2, batch_size=8) as monitor:
        run(monitor, [4.0, 0.25, 0.75], after(1), takes)
    rates = [line.rpartition(", ")[2] for line in capsys.readouterr().out.splitlines()]
    assert rates == ["samples/s 2.0", "samples/s 16.0"]


def test_tensors_are_read_only_at_printed_steps(tmp_path):
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._local_scalar_dense.default:
                read_at.add(state.calls)
            return func(*args, **(kwargs or {}))

    results, read_at, state = [], set(), fresh()
    for _ in range(7):
        results.append(fz.make_step(TX, square, donate=False)(results[-1][0] if results else state, 1.0))
    options = {"wall_clock_breakdown": True, "memory_breakdown": True, "csv": tmp_path}
    with Monitor(steps_per_print=3, **options) as monitor, Reads():
        for state, metrics in results:
            monitor.watch(lambda state, metrics: (state, metrics))(state, metrics)
    assert read_at == {3, 6}


def test_logs_are_written_along_the_way_without_prints(tmp_path, monkeypatch):
    monkeypatch.setattr("fzero.extras.monitor._MOST_STEPS", 2)
    with Monitor(csv=tmp_path) as monitor:
        run(monitor, [1.0] * 5)
        assert len(table(tmp_path, "lr")) == 4


def test_time_goes_to_the_innermost_phase_and_not_to_the_gaps_between_steps(tmp_path, monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(breakdown, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))

    def spend(milliseconds):
        clock[0] += milliseconds / 1000

    def slow(params, x):
        spend(3)
        with phases.phase("reduce"):
            spend(2)
        product = params["w"] * x
        product.register_hook(lambda grad: spend(5))
        return product.sum()

    with Monitor(steps_per_print=2, wall_clock_breakdown=True, csv=tmp_path) as monitor:
        state = run(monitor, [1.0], loss_fn=slow)
        spend(1000)
        run(monitor, [1.0], state, slow)
    assert "forward 3.0, backward 5.0, reduce 2.0, update 0.0, other 0.0" in capsys.readouterr().out
    assert table(tmp_path, "elapsed_time_ms_backward") == [(2, pytest.approx(5))]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere only the peak is known")
def test_memory_that_forward_keeps_for_backward_shows(tmp_path):
    with Monitor(memory_breakdown=True, csv=tmp_path) as monitor:
        state = run(Monitor(), [1.0])
        run(monitor, [1.0], state, lambda params, x: (params["w"] * torch.ones(16 << 20)).mean())
    forward, update, peak = (
        table(tmp_path, f"memory_mib_{n}")[0][1] for n in ("forward", "update", "host_peak")
    )
    assert forward - update == pytest.approx(64, abs=8) and peak >= forward


def test_the_set_up_is_dumped_once(capsys):
    with Monitor(dump_state=True, config={"train_batch_size": 8}) as monitor:
        run(monitor, [1.0, 1.0])
    out = capsys.readouterr().out
    assert out.count("'train_batch_size': 8") == out.count("sgd(") == out.count("1 leaves") == 1


def on_ranks(directory):
    monitor = Monitor(steps_per_print=1, dump_state=True, csv=directory / str(fz.rank()))
    with contextlib.redirect_stdout(io.StringIO()) as out, monitor:
        monitor.log(run(monitor, [float(fz.rank())]), {"rank": fz.rank()})
    return out.getvalue()


def test_rank_zero_alone_reports_the_global_loss(ranks, tmp_path):
    first, *others = ranks(3, on_ranks, tmp_path)
    assert "step 1: loss 1.6667" in first and "step 1: rank 0" in first and others == ["", ""]
    assert [path.name for path in tmp_path.iterdir()] == ["0"]


def test_a_step_over_several_models_is_reported_by_its_first(capsys):
    step = fz.make_step((TX, TX), lambda params, x: square(params[0], x).total + params[1]["w"].sum())
    with Monitor(steps_per_print=1) as monitor:
        monitor.watch(step)((fresh(), fresh()), 1.0)
    assert "loss 2, grad_norm 2," in capsys.readouterr().out


def test_a_bad_directory_or_step_leaves_the_state_usable_and_no_observer_behind(tmp_path):
    (tmp_path / "file").touch()
    state = fresh()
    with pytest.raises(fz.FzeroError, match="file/logs"):
        run(Monitor(csv=tmp_path / "file/logs"), [1.0], state)
    with pytest.raises(ZeroDivisionError), Monitor(wall_clock_breakdown=True) as monitor:
        run(monitor, [1.0], state, lambda params, x: 1 / 0)
    assert phases.observers == [] and run(Monitor(), [1.0], state).calls == 1


def test_a_log_that_fails_later_warns_and_training_goes_on(tmp_path):
    with Monitor(steps_per_print=1, csv=tmp_path / "logs") as monitor:
        state = run(monitor, [1.0])
        shutil.rmtree(tmp_path / "logs")
        with pytest.warns(UserWarning, match="could not log"):
            assert run(monitor, [1.0], state).calls == 2


@pytest.mark.slow
def test_a_monitor_that_is_never_closed_writes_at_exit(tmp_path):
    script = f"from {__name__} import *; run(Monitor(csv=sys.argv[1], tensorboard=sys.argv[1]), [1.0])"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=100)
    assert table(tmp_path, "train_loss") == [(1, 1)]


@pytest.mark.gpu
def test_cuda_steps_are_timed_by_events_and_never_waited_for(tmp_path):
    state, x = run(Monitor(), [1.0], fresh("cuda")), torch.ones((), device="cuda")
    with Monitor(wall_clock_breakdown=True, memory_breakdown=True, csv=tmp_path) as monitor:
        torch.cuda.set_sync_debug_mode("error")
        try:
            monitor.watch(fz.make_step(TX, square))(state, x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert table(tmp_path, "elapsed_time_ms_forward")[0][1] > 0
    assert table(tmp_path, "memory_mib_device_peak")[0][1] > 0


def test_a_score_logged_right_after_a_resume_stays_in_the_log(tmp_path):
    with Monitor(csv=tmp_path) as monitor:
        for calls in (1, 3):
            monitor.log(run(Monitor(), [1.0] * calls), {"score": calls})
    with Monitor(csv=tmp_path) as monitor:
        monitor.log(state := run(Monitor(), [1.0] * 2), {"score": 2})
        run(monitor, [1.0], state)
    assert (table(tmp_path, "score"), table(tmp_path / "earlier-1", "score")) == ([(1, 1), (2, 2)], [(3, 3)])


def test_a_second_model_is_refused_before_it_clears_the_logs(tmp_path):
    with Monitor(csv=tmp_path) as monitor:
        run(monitor, [1.0])
        with pytest.raises(fz.FzeroError, match="follow one state"):
            run(monitor, [1.0], fz.init(TX, {"w": torch.ones(2)}))
    assert table(tmp_path, "train_loss") == [(1, 1.0)]
