"""Ranks with an accelerator: the simulated one, or one real GPU that they share."""

import os
import warnings

import torch

from tests.accelerator import simulator
from tests.ranks import Ranks


def simulate(rank, **options):
    simulator.install(**options)
    if not options.get("triton"):
        import fzero_kernels

        with warnings.catch_warnings(action="ignore"):  # the first call warns that Triton has no driver
            fzero_kernels.sum_squares([torch.ones(1, device="sim")])


def share_one_gpu(rank):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.update(FZERO_BACKEND="gloo", CUDA_VISIBLE_DEVICES=first, LOCAL_RANK=str(rank))


def _run_to_the_end(function, *args, **kwargs):
    """Work that nothing waited for runs too, so that its errors fail the test that queued it."""
    simulator.record.clear()
    result = function(*args, **kwargs)
    torch.accelerator.synchronize()
    return result


class DeviceRanks(Ranks):
    def __call__(self, world, function, *args, **kwargs):
        try:
            return super().__call__(world, _run_to_the_end, function, *args, **kwargs)
        except AssertionError:
            self.close()  # their streams may hold work that can never finish
            raise
