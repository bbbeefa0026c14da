import pytest


@pytest.mark.slow
def test_sequence_parallelism_and_the_tiled_loss_halve_the_peak_at_the_same_loss(script):
    output, report = script("sequence.py", "--tokens 4096 --vocabulary 4096 --width 64 --layers 2")
    whole = report["neither"][0]
    for rank in (rank for ranks in report.values() for rank in ranks):
        assert (rank["loss"], rank["norm"]) == pytest.approx((whole["loss"], whole["norm"]), rel=1e-5)
    assert max(rank["bytes"] for rank in report["both"]) < whole["bytes"] / 2 and "| both |" in output
