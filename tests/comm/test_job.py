"""What a rank takes from its machine: a GPU, of which it has one, and open files."""

import gc
import resource
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fzero as fz
from fzero.comm import job


@pytest.fixture
def second_rank(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setenv("LOCAL_RANK", "1")
    return monkeypatch


def test_two_ranks_do_not_share_the_only_gpu(second_rank):
    second_rank.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(fz.FzeroError, match="wants cuda:1, but sees 1 GPUs; start fewer ranks"):
        job.choose_device("cuda")


def test_a_rank_takes_the_one_gpu_that_its_launcher_shows_it(second_rank):
    second_rank.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert job.choose_device("cuda") == torch.device("cuda", 0)


def test_ranks_share_a_gpu_over_gloo(second_rank):
    second_rank.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    second_rank.setenv("FZERO_BACKEND", "gloo")
    assert job.choose_device(None) == torch.device("cuda", 0)
    assert job.default_backend() == "cpu:gloo,cuda:gloo"


@pytest.mark.parametrize(
    ("ranks", "hard", "soft"), [(8, 1 << 19, 1024), (1024, 1 << 19, 5120), (1024, 4096, 4096)]
)
def test_a_large_job_gets_enough_open_files_for_torchs_default_group(ranks, hard, soft):
    limits = [(1024, hard)]
    with (
        mock.patch.object(resource, "getrlimit", lambda kind: limits[-1]),
        mock.patch.object(resource, "setrlimit", lambda kind, new: limits.append(new)),
    ):
        job._allow_connections(ranks)
    assert limits[-1] == (soft, hard)


def check_an_ended_job_is_freed(folder):
    rank, groups = fz.rank(), []
    for attempt in range(2):
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{folder}/{attempt}", rank=rank, world_size=2)
        fz.init(fz.chain(fz.adam(), fz.shard_optimizer()), {"w": torch.ones(8)}, device="cpu")
        groups.append(weakref.ref(dist.group.WORLD))
    deadline = time.monotonic() + 10  # its watchdog notices within a second
    while groups[0]() is not None:
        assert time.monotonic() < deadline
        time.sleep(0.3)
        gc.collect()


def test_a_process_that_joins_another_job_frees_the_groups_of_the_last(ranks, tmp_path):
    ranks(2, check_an_ended_job_is_freed, tmp_path)
