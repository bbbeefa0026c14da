"""Llama-8B at 8,192 tokens a rank, on simulated H100 nodes."""

import pytest
from stalls import CASES, simulate


@pytest.mark.parametrize(
    "name", [name if name == "stage 3" else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_stalls_are_under_three_hundredths_of_the_compute(name):
    timing = simulate(CASES[name]).timing
    # Six operations for each token and weight, but for the table, which is only looked up.
    assert timing.compute["matmul"] == pytest.approx(6 * 8192 * 7.5e9 / 650e12, rel=0.01)
    assert 0 < timing.stall_seconds < 0.03 * timing.compute_seconds
    # One clone of each weight would take 12 ms.
    assert sum(span.seconds for span in timing.spans if span.name == "clone") < 0.004
