"""Errors say which collective each rank is in, and how to mend a call."""

import re

import pytest
import torch

import fzero as fz
from fzero.collectives import SyncBatchNorm, all_gather, all_to_all, pmean, psum
from tests.support import TIGHT, chain


def norm(x):
    return SyncBatchNorm(3)(x)


# What ranks 0 and 1 do, and what the error says of each. {0} and {1} stand for the lines of the two.
MISMATCHES = {
    "sum and mean": (
        lambda x: psum(x),
        lambda x: pmean(x),
        r"psum \(forward\) of shape \(2, 3\) and torch.float32 in microbatch 0, called from {0},",
        r"is in pmean \(forward\) .* called from {1}\.",
    ),
    "shapes": (
        lambda x: all_gather(x, dim=1),
        lambda x: all_gather(x[:1].double(), dim=1),
        r"all_gather \(forward\) of shape \(2, 3\) and torch.float32 .* {0},",
        r"is in all_gather \(forward\) of shape \(1, 3\) and torch.float64 .* {1}\.",
    ),
    "backward": (
        norm,
        lambda x: norm(x).detach() + x,
        r"SyncBatchNorm \(backward\) of shape \(2, 3\) and torch.float32 .*",
        "has finished",
    ),
}


def check_mismatch(name):
    *functions, first, second = MISMATCHES[name]
    lines = [re.escape(f"{__file__}:{each.__code__.co_firstlineno}") for each in functions]
    tx = chain(3, fz.sgd(1.0), **TIGHT)
    state = fz.init(tx, {"w": torch.ones(2, 3)}, device="cpu")
    step = fz.make_step(tx, lambda p, meet: meet(p["w"] * 2).sum())
    with pytest.raises(fz.FzeroError, match=f"rank 0 is in {first} but rank 1 {second}".format(*lines)):
        step(state, functions[fz.rank()])
    assert step(state, psum)[1].loss == 24


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_mismatch_names_what_each_rank_called_and_where(ranks, name):
    ranks(2, check_mismatch, name)


@pytest.mark.parametrize(("collective", "keyword"), [(all_gather, "dim"), (all_to_all, "split_dim")])
def test_a_dimension_in_the_place_of_the_axis_is_shown_its_keyword(collective, keyword):
    with pytest.raises(fz.FzeroError, match=rf"\(x, {keyword}=0\)"):
        collective(torch.ones(2), 0)
