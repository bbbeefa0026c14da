"""Threads, processes and sizes on the CPU."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fzero_kernels as fk
from fzero_kernels import cpu, lists
from tests.kernels.cases import DTYPES, assert_same


def lamb_results(backend="cpu"):
    generator = torch.Generator().manual_seed(0)
    p, g, mu, nu = (torch.rand(700_003, generator=generator).split([600_001, 0, 100_002]) for _ in range(4))
    fk.lamb_(p, g, mu, nu, step=2, lr=0.1, backend=backend)
    return [*p, *mu, *nu, fk.sum_squares(p, backend=backend)]


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_bits_do_not_depend_on_the_number_of_threads(threads, backend):
    threads(1)
    want = lamb_results(backend)
    for count in (2, 5):
        threads(count)
        assert_same(lamb_results(backend), want)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_kernels_run_on_the_threads_that_torch_already_has(threads, monkeypatch):
    teams, parallel = [], cpu._openmp()
    monkeypatch.setattr(cpu, "_openmp", lambda: lambda *args: teams.append(args[2]) or parallel(*args))
    for count in (1, 3):
        threads(count)
        ones, before = torch.ones(2_000_000), set(os.listdir("/proc/self/task"))
        fk.scale_into_(ones, ones, 1.0, add=True)
        assert fk.sum_squares([ones]).item() == 8_000_000
        assert set(os.listdir("/proc/self/task")) <= before
    assert teams == [3, 3]


def test_several_threads_may_call_at_once(threads):
    threads(2)
    with ThreadPoolExecutor(3) as pool:
        for got in [pool.submit(lamb_results) for _ in range(3)]:
            assert_same(got.result(), lamb_results())


@pytest.mark.parametrize("offset", [0, 1, 8])
@pytest.mark.parametrize("dtype", DTYPES)
def test_large_outputs_are_right_at_any_alignment(threads, dtype, offset):
    threads(2)
    size = cpu._LARGE + 19 * (offset != 8)
    values, out = torch.randn(size), torch.zeros(size + offset, dtype=dtype)[offset:]
    fk.scale_into_(out, values, 0.5, add=False)
    assert torch.equal(out, (values / 2).to(dtype))
    fk.sgd_([values], [torch.ones(size)], None, step=1, lr=1.0, copies=[out])
    assert torch.equal(out, values.to(dtype))


def test_a_prepared_list_is_not_walked_again(monkeypatch):
    p, g = (fk.TensorList(torch.ones(6000).split(3)) for _ in range(2))
    fk.sgd_(p, g, None, step=1, lr=1.0)
    monkeypatch.delattr(lists, "cut")
    for name in ("__iter__", "__getitem__"):
        monkeypatch.setattr(fk.TensorList, name, None)
    fk.sgd_(p, g, None, step=2, lr=2.0)
    assert fk.sum_squares(p).tolist() == [12] * 2000


def test_chunk_addresses_do_not_wrap_past_32_bits():
    base, size = 1 << 46, (1 << 33) + 5
    chunks = lists.cut([64, 0, base], [3, 0, size], 4, 1 << 16)
    assert (chunks.addresses[-1], chunks.counts[-1]) == (base + 4 * (size - 5), 5)
    assert chunks.counts.sum() == size + 3
    assert chunks.bounds.tolist() == [0, 1, 1, (1 << 17) + 2]


@pytest.mark.slow
def test_a_tensor_of_more_than_2_to_the_31_elements_is_covered():
    big = torch.ones((1 << 31) + 77, dtype=torch.bfloat16)
    big[-1] = 3
    fk.scale_into_(big, big, 2.0, add=False)
    assert fk.sum_squares([big]).item() == 4 * (len(big) + 8)


FRESH = """
import sys, torch, fzero_kernels as fk
assert not {"llvmlite", "triton"} & set(sys.modules)
assert fk.sum_squares([torch.ones(1_000_000)]).item() == 1e6
fk.adam_(*([torch.ones(3)] for _ in range(4)), step=1, lr=0.1)
from fzero_kernels import ops
assert ops._backend(None, torch.device("cpu"), True).__name__ == "fzero_kernels.cpu"
"""


def test_a_fresh_process_needs_no_compiler_and_writes_no_file(tmp_path):
    env = os.environ | {"PATH": "", "HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", FRESH], env=env, check=True, timeout=100)
    assert not list(tmp_path.iterdir())
