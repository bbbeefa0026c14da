from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import fzero as fz

ROWS = torch.arange(4.0)


def seen_by_the_loss(batch, *args, k=2):
    seen = []

    def loss_fn(params, *given):
        seen.append(given if args else given[0])
        return params["w"].sum()

    tx = fz.chain(fz.accumulate(k), fz.sgd(0.1))
    fz.make_step(tx, loss_fn)(fz.init(tx, {"w": torch.ones(1)}, device="cpu"), batch, *args)
    return seen


@pytest.mark.parametrize(
    "ids",
    [
        [0, 1, 2, 3],
        (0, 1, 2, 3),
        ["a", "b", None, "d"],
        [[1], [2, 3], [], [4]],
        [{"id": n} for n in range(4)],
        list(torch.arange(4)),
    ],
)
def test_a_list_is_split_with_the_rows_of_the_tensors(ids):
    parts = seen_by_the_loss({"x": ROWS, "meta": {"ids": ids}})
    assert [(part["x"].tolist(), part["meta"]["ids"]) for part in parts] == [
        ([0, 1], ids[:2]),
        ([2, 3], ids[2:]),
    ]


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize(
    "sample",
    [
        lambda n: {"x": n, "name": str(n)},
        lambda n: (n, str(n)),
        lambda n: (n, (str(n), f"not {n}")),
        lambda n: {"x": n, "names": [str(n), f"not {n}"]},
    ],
    ids=["dict", "tuple", "nested tuple", "list of strings"],
)
def test_splitting_a_collated_batch_equals_collating_its_halves(sample, count):
    samples = [sample(n) for n in range(count)]
    halves = [default_collate(samples[: count // 2]), default_collate(samples[count // 2 :])]
    assert repr(seen_by_the_loss(default_collate(samples))) == repr(halves)


@pytest.mark.parametrize("shape", [[3, 8], (3, 8, 8)])
def test_a_list_of_another_length_is_refused_with_the_ways_to_pass_a_constant(shape):
    with pytest.raises(
        fz.FzeroError, match=rf'batch\["shape"\].* 4 rows, but finds {len(shape)}.*torch\.Size'
    ):
        seen_by_the_loss({"x": ROWS, "shape": shape})


def test_constants_arrive_whole_even_if_they_are_as_long_as_the_batch():
    shape, window = [1, 3, 8, 8], namedtuple("Window", "a b c d")(1, 2, 3, 4)
    constants = {"shape": torch.Size(shape), "window": window, "name": "abcd", "none": [], "rate": 0.5}
    parts = seen_by_the_loss({"x": ROWS, **constants}, shape)
    assert [({key: part[key] for key in constants}, arg) for part, arg in parts] == [(constants, shape)] * 2
    batch = {"x": ROWS, "shape": [3, 8]}
    assert seen_by_the_loss(fz.Microbatches([batch]))[0] is seen_by_the_loss(batch, k=1)[0] is batch


def test_tensors_in_a_list_are_each_split_and_may_differ_in_rows():
    parts = seen_by_the_loss([torch.arange(2), np.arange(4)])
    assert [[each.tolist() for each in part] for part in parts] == [[[0], [0, 1]], [[1], [2, 3]]]


def test_a_mapping_keeps_its_type():
    parts = seen_by_the_loss(UserDict(x=ROWS))
    assert [(type(part), part["x"].tolist()) for part in parts] == [(UserDict, [0, 1]), (UserDict, [2, 3])]
