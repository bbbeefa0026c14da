import os

import pytest
import torch

from tests.kernels.cases import Target

# Triton picks its interpreter at import, so test_gpu.py runs these tests again in a process that asks for it.
if os.environ.get("TRITON_INTERPRET") == "1":
    from triton.runtime import interpreter

    from tests.accelerator.simulator.triton_driver import patch_language_once

    patch_language_once(interpreter)
    TARGETS = [pytest.param(Target("triton", "cpu", examples=12), id="interpreter")]
else:
    TARGETS = [
        pytest.param(Target("cpu", "cpu", examples=40), id="cpu"),
        pytest.param(Target("torch", "cpu", examples=25), id="torch"),
        pytest.param(
            Target("triton", "cuda", examples=15),
            id="cuda",
            marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")],
        ),
    ]


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param


@pytest.fixture(autouse=True)
def threads():
    """One thread, unless a test asks for more: OpenMP is slow on small tensors when cores are shared."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch.set_num_threads
    torch.set_num_threads(before)
