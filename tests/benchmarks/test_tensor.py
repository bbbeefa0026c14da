import pytest


@pytest.mark.slow
def test_the_benchmark_of_tensor_parallelism_times_both_at_the_same_loss(script):
    output, report = script("tensor.py", "--width 128 --layers 1 --vocab 64 --tokens 16 --rounds 2")
    assert report["fzero"]["losses"] == pytest.approx(report["DTensor"]["losses"], rel=1e-5)
    assert len(report["fzero"]["seconds"]) == 2 and "times DTensor's speed" in output
