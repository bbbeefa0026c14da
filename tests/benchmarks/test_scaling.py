"""benchmarks/scaling.py, at a size where the timings mean nothing."""

import pytest
import scaling
import torch


def test_it_grows_each_dimension_alone_and_reports_ratios_of_medians():
    arguments = (
        f"--leaves 40 --params 1e5 --stages 3 --rounds 1 --device cpu --threads {torch.get_num_threads()}"
    )
    results = scaling.main(arguments.split())
    assert [row["form"] for row in results["small"]] == ["module", "pytree"]
    for row in results["small"]:
        assert row["ratio"] == row["ms"]["torch"][1] / row["ms"]["fzero"][1]
    leaves = [(row["what"], *(size["leaves"] for size in row["sizes"])) for row in results["growth"]]
    assert leaves == [("init", 20, 20), ("step", 20, 20), ("init", 4, 40), ("step", 4, 40)]
    for row in results["growth"]:
        assert row["target"] == pytest.approx(10, rel=0.02)
        assert row["factor"] == row["ms"][1][1] / row["ms"][0][1]


def test_a_step_that_computes_something_else_fails_the_run(monkeypatch):
    monkeypatch.setattr(scaling.fz, "adamw", lambda **options: scaling.fz.sgd(0.0))
    with pytest.raises(AssertionError, match="not close"):
        list(scaling.small_tensors(4, torch.device("cpu"), 1))
