"""Recognises batches whose samples are joined end to end, which an even cut would go through.

Columns of different lengths are fine by themselves, as with labelled and unlabelled rows. But samples of
different sizes need a column of integers that says where they end, and that gives them away.
"""

import re
from typing import Any

import numpy as np
from torch import Tensor

from fzero.grads.rows import Part, Splitter

_BOUNDARIES = re.compile(r"(cu_\w*(seq|len)\w*|\boffsets|\bptr|\bedge_index)\W*$")
_SIZES = re.compile(r"(len|size|count|grid|num_)\w*\W*$")
_IMAGES = re.compile(r"pixel_values\w*\W*$")


def check_not_packed(splitter: Splitter, columns: list[Part]) -> None:
    """The lengths of all `columns` are multiples of k."""
    by_length = {column.rows: column.name for column in columns}
    if len(by_length) == 1:
        return
    explained = set()  # the lengths of columns that are packed, but evenly
    for column in columns:
        values = _integers(column.value)
        others = {rows: name for rows, name in by_length.items() if rows != column.rows}
        ascends = (
            values.ndim == 1 and len(values) > 1 and values[0] == 0 and (values[1:] >= values[:-1]).all()
        )
        if _BOUNDARIES.search(column.name) or (ascends and values[-1] in others):
            raise splitter.refuse(f"cannot cut a packed batch, whose boundaries are in {column.name}")
        if ascends and values[-1] + 1 in others and values[-1] < len(values):  # each row's sample
            sizes, packed = np.bincount(values), column.name
        elif (sizes := values if values.ndim == 1 else values.prod(1)).sum() in others:  # sizes, or grids
            packed = others[sizes.sum()]
        else:
            continue
        if len(set(sizes.reshape(splitter.k, -1).sum(1))) == 1:
            if len(sizes) == min(by_length):  # one size for each sample
                explained.add(sizes.sum())
        elif _SIZES.search(column.name):
            raise splitter.refuse(f"cannot cut {packed}, which packs samples of the sizes in {column.name}")
        else:  # labels may add up to a length by chance
            splitter.warn(f"cuts {packed} evenly, but by {column.name} it packs samples of unequal sizes")
    for column in columns:
        if _IMAGES.search(column.name) and column.rows not in explained:
            splitter.warn(f"cuts {column.name} evenly, which is wrong unless all samples have equally many")


def _integers(column: Any) -> np.ndarray:
    """The values of a column that could hold sizes, or else none. Those on a device would cost a wait."""
    if type(column) is Tensor and column.is_cpu and not (column.is_floating_point() or column.is_sparse):
        column = column.detach().numpy()
    elif type(column) in (list, tuple) and all(type(item) is int for item in column):
        column = np.array(column)
    fits = isinstance(column, np.ndarray) and column.dtype.kind in "iu" and column.ndim <= 2
    return column.astype(np.int64, copy=False) if fits else np.zeros(0, np.int64)
