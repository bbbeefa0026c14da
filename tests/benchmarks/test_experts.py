import pytest


@pytest.mark.slow
def test_expert_parallelism_sends_a_quarter_of_the_bytes_for_the_same_loss(script):
    output, report = script("experts.py", "--width 64 --tokens 32 --rounds 2")
    assert report["share_of_bytes"] < 0.25 and report["loss_difference"] < 1e-5 and "its speed" in output
