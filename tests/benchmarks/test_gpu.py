"""The logic of benchmarks/gpu.py, on the CPU."""

from types import SimpleNamespace

import gpu
import pytest
import torch


def test_a_cpu_judges_the_losses_but_neither_speed_nor_waits(script):
    _, results = script("gpu.py", "--device cpu --tiny --only kernels step sync nccl")
    judged = {row["check"]: row["met"] for row in results["rows"] if row["met"] is not None}
    checks = ["bf16 GPT step", *(f"NCCL's path on gloo, stage {stage}" for stage in range(4))]
    assert judged == {f"{check}: the same loss": True for check in checks}
    assert sum("no host sync" in row["check"] for row in results["rows"]) == 8


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the gpu tests would run")
def test_skipped_gpu_tests_do_not_count_as_passed(script):
    (row,) = script("gpu.py", "--device cpu --tiny --only tests")[1]["rows"]
    assert row["met"] is None
    assert row["result"].startswith("0 passed, 0 failed")


def test_a_step_that_waits_for_the_device_misses_its_target(monkeypatch):
    modes = ["default"]

    def train(batch):
        if modes[-1] == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    monkeypatch.setattr(gpu.contenders, "fzero", lambda *args: train)
    work = SimpleNamespace(model=lambda device: None, batch=lambda *args: None)
    assert gpu.steady(torch.device("cuda"), work, 0, "alone")[1]["met"] is False
    assert modes == ["default", "error", "default"]


def test_a_part_that_crashes_is_reported_as_missed():
    def crash(*args):
        raise torch.multiprocessing.ProcessRaisedException("Traceback\nValueError: no kernel\n", 0, 0)

    (row,) = gpu.run(SimpleNamespace(run=crash), "step", gpu.TINY)
    assert (row["result"], row["met"]) == ("ValueError: no kernel", False)
