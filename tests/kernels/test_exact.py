"""Exact sums do not depend on where tensors are cut, and are the sums of their terms."""

import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fzero_kernels as kernels
from fzero_kernels.exact import RUN, by_owner
from fzero_kernels.lists import ShardList


@settings(max_examples=60)
@given(st.lists(st.floats(1e-290, 1e300) | st.just(0.0), min_size=1, max_size=20))
def test_limbs_hold_the_sum_without_rounding(terms):
    limbs = by_owner(torch.tensor(terms, dtype=torch.float64)[:, None], torch.zeros(len(terms)), 1)
    assert sum(map(Fraction, limbs.view(-1).tolist())) == sum(map(Fraction, terms))


def test_what_is_not_finite_stays_so():
    terms = torch.tensor([[1.0], [math.inf], [math.nan], [1.7e308]], dtype=torch.float64)
    sums = by_owner(terms, torch.tensor([0, 0, 1, 2]), 3).sum(-1).view(-1).tolist()
    assert sums[0] == math.inf and math.isnan(sums[1]) and sums[2] == 1.7e308


def test_zeros_stay_zeros_when_denormals_are_flushed():
    torch.set_flush_denormal(True)
    try:
        limbs = by_owner(torch.tensor([[0.0], [4.0]], dtype=torch.float64), torch.zeros(2), 1)
    finally:
        torch.set_flush_denormal(False)
    assert limbs.sum() == 4


def check_cuts(backend, device):
    generator = torch.Generator().manual_seed(0)
    whole = (torch.randn(9 * RUN + 77, generator=generator) * 10 ** torch.linspace(-9, 9, 9 * RUN + 77)).to(
        device
    )

    def limbs(parts):
        return kernels.sum_squares(ShardList(parts, exact=True), backend=backend).sum(0)

    expected = limbs([whole])
    assert expected.sum().item() == pytest.approx(whole.double().square().sum().item(), rel=1e-12)
    for sizes in (RUN, 4 * RUN, [0, 2 * RUN, 7 * RUN + 77]):
        assert torch.equal(limbs(whole.split(sizes)[::-1]), expected)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_parts_add_up_to_the_bits_of_the_whole(backend):
    check_cuts(backend, "cpu")


@pytest.mark.gpu
def test_they_do_so_on_a_gpu():
    check_cuts("triton", "cuda")
