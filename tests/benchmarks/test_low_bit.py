"""The logic of the low-bit benchmarks, at sizes where their figures mean nothing."""

import dataclasses
import json
import sys

import low_bit
import low_bit_losses
import pytest
import update

SMALL = ["--params", "8192", "--tensors", "2", "--rounds", "1", "--device", "cpu"]


def test_the_update_is_timed_and_held_to_fp32_state(monkeypatch, capsys):
    for module in ("bitsandbytes.optim", "torchao.optim"):
        monkeypatch.setitem(sys.modules, module, None)
    low_bit.main(SMALL)
    out = capsys.readouterr().out
    assert "torchao is skipped" in out and "1.3x: " in out
    monkeypatch.setitem(low_bit.CONTENDERS, "idle", (lambda weights, _: update.Contender(list, weights), 1.0))
    with pytest.raises(AssertionError, match="idle moves the weights 100% away"):
        low_bit.main(SMALL)


def test_losses_are_compared_kept_and_drawn(monkeypatch, tmp_path):
    task = dataclasses.replace(low_bit_losses.TASKS["demo"], seeds=1, steps=3, rows=2, validation_rows=4)
    monkeypatch.setitem(low_bit_losses.TASKS, "demo", task)
    arguments = f"--models demo --json {tmp_path}/curves --svg {tmp_path}/curves.svg".split()
    assert low_bit_losses.main(arguments) == 0
    curves = json.loads((tmp_path / "curves").read_text())
    curve = curves["demo"]["0"]["7 bytes"]
    assert curve[-1][1] < curve[0][1] and "7 bytes" in (tmp_path / "curves.svg").read_text()
    curve[-1][1] *= 1.02
    (tmp_path / "curves").write_text(json.dumps(curves))
    assert low_bit_losses.main(arguments) == 1
