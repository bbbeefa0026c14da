"""Pools of ranks whose default device is an accelerator. No other test's process ever sees the simulator."""

from functools import partial

import pytest

from tests.accelerator import pools, simulator


def _pool(setup):
    pool = pools.DeviceRanks(setup)
    yield pool
    pool.close()


def _simulated(**options):
    if reason := simulator.obstacle():
        pytest.skip(reason)
    yield from _pool(partial(pools.simulate, **options))


@pytest.fixture(scope="package")
def sim():
    """Like `ranks`, on the simulated accelerator."""
    yield from _simulated(triton=simulator.HAS_TRITON)


@pytest.fixture(scope="package")
def basic_sim():
    """A simulated accelerator with neither float64 nor Triton."""
    yield from _simulated(float64=False)


@pytest.fixture(scope="package")
def shared_gpu():
    """Ranks that share one real GPU over gloo."""
    yield from _pool(pools.share_one_gpu)


@pytest.fixture(params=["sim", pytest.param("shared_gpu", marks=pytest.mark.gpu)])
def device_ranks(request):
    return request.getfixturevalue(request.param)
