"""Lists of dicts, whose lengths may fit two readings, and batches with nothing in them."""

from collections import UserDict

import pytest
import torch

import fzero as fz
from fzero.grads.batch import split
from tests.grads.test_samples import describe, image, rows, target

COLLATE = {
    "stacked": lambda ids, boxes: {"x": rows(ids), "labels": [target(n, boxes) for n in ids]},
    "mappings": lambda ids, boxes: {"x": rows(ids), "labels": [UserDict(target(n, boxes)) for n in ids]},
    "zipped": lambda ids, boxes: (tuple(map(image, ids)), tuple(target(n, boxes) for n in ids)),
}


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("kind", COLLATE)
def test_targets_with_as_many_boxes_as_the_batch_has_rows_are_samples(kind, count):
    collate, ids = COLLATE[kind], range(count)
    with pytest.warns(UserWarning, match="for one sample.*in a dict, by name.*Microbatches"):
        parts = split(collate(ids, count), 2)
    assert describe(parts) == describe([collate(ids[: count // 2], count), collate(ids[count // 2 :], count)])


@pytest.mark.filterwarnings("error:fzero")
def test_views_in_a_dict_are_columns_without_a_warning():
    def collate(ids):
        return {"views": {"weak": {"x": rows(ids)}, "strong": {"x": rows(ids)}}, "y": rows(ids)}

    assert describe(split(collate([0, 1]), 2)) == describe([collate([0]), collate([1])])


@pytest.mark.filterwarnings("ignore:fzero")
@pytest.mark.parametrize(("kind", "count", "key"), [(list, 4, "x"), (tuple, 2, "x"), (list, 2, "other")])
def test_views_are_columns_in_a_tuple_or_with_another_length_or_other_keys(kind, count, key):
    def collate(ids):
        return {"views": kind([{"x": rows(ids)}, {key: rows(ids)}]), "y": rows(ids)}

    halves = [collate(range(count // 2)), collate(range(count // 2, count))]
    assert describe(split(collate(range(count)), 2)) == describe(halves)


@pytest.mark.parametrize("batch", [None, [], {}, torch.ones(0, 3), {"x": torch.ones(0), "text": []}])
def test_a_rank_with_no_data_is_told_what_to_pass(batch):
    with pytest.raises(fz.FzeroError, match=r"no data passes fz\.Microbatches\(\[\]\)"):
        split(batch, 2)
