import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.ranks import Ranks

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
settings.register_profile(
    "fzero", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("fzero")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would the programs that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.pop("PYTEST_ADDOPTS", None)  # it has been read, and some tests start a pytest of their own
    # The other tests expect CPU tensors, and start more ranks than a machine may have GPUs.
    if "gpu" not in config.option.markexpr.replace("not gpu", ""):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks()
    yield pool
    pool.close()


@pytest.fixture(params=["pairwise", "shared"])
def transport(request, monkeypatch):
    """Runs a test over gloo, and over shared memory, which by default leaves tensors this small to gloo."""
    monkeypatch.setenv("FZERO_COLLECTIVES", request.param)
    return request.param


@pytest.fixture(autouse=True)
def _doctest_setting(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        import fzero

        doctest_namespace.update(fz=fzero, torch=torch)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and `-m gpu`")
