import warnings

import pytest
import torch

import fzero as fz
from fzero.comm import job


@pytest.fixture
def warnings_under(monkeypatch):
    def run(**environment):
        for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"):
            monkeypatch.delenv(name, raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        job._warn_of_lone_copies.cache_clear()  # as in a new process
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                fz.init(fz.sgd(0.1), {"w": torch.ones(2)}, device="cpu")
        return [str(each.message) for each in caught if "fzero" in str(each.message)]

    return run


@pytest.mark.parametrize("name", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"])
def test_lone_copies_under_srun_or_mpirun_warn_once_with_the_fix(warnings_under, name):
    (message,) = warnings_under(**{name: "8"})
    assert f"{name} is 8" in message and "torchrun" in message


@pytest.mark.parametrize(
    "environment",
    [
        {"SLURM_NTASKS": "8"},  # a batch script's own process
        {"SLURM_STEP_NUM_TASKS": "1"},
        {"SLURM_STEP_NUM_TASKS": ""},
        {"SLURM_STEP_NUM_TASKS": "8", "WORLD_SIZE": "1"},
    ],
)
def test_a_process_that_is_meant_to_be_alone_does_not_warn(warnings_under, environment):
    assert not warnings_under(**environment)
