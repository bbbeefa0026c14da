import pytest


@pytest.mark.slow
def test_the_benchmark_of_rules_times_every_chain_and_measures_memory(script):
    output, report = script("rules.py", "--width 96 --layers 2 --rounds 1 --memory Lion")
    assert len(report["seconds"]) == 6 and all(seconds > 0 for (seconds,) in report["seconds"].values())
    assert 8 < report["peak_bytes"]["Lion"] < 40 and "Lion runs at" in output
