"""Finds the samples of a batch, and cuts between them.

A column is what has an item for each sample: a tensor, a `PackedSequence`, or a list of samples. A list of
tensors may be that, or else a group of columns such as `[x, y]`. The lengths in the batch decide.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fzero.errors import FzeroError
from fzero.grads.containers import Opened, attributes, is_record, open_container, spell_key
from fzero.params.context import is_state

_SEARCH_DEPTH = 4  # for tensors in an object that cannot be opened
_CODE = (torch.nn.Module, type, ModuleType)  # their tensors are no samples


@dataclass(eq=False)
class Part:
    """A value in a batch: a column, a container of `children`, or else a constant."""

    name: str  # as the batch's owner would write it
    value: Any
    is_column: bool = False
    rows: int = 0
    holds_arrays: bool = False
    opened: Opened | None = None
    children: list["Part"] = field(default_factory=list)

    def walk(self, stop: Callable[["Part"], bool] = lambda part: False) -> Iterator["Part"]:
        """The parts that have no children, or at which to `stop`."""
        if not self.children or stop(self):
            yield self
        else:
            for child in self.children:
                yield from child.walk(stop)

    def columns(self) -> list["Part"]:
        return [part for part in self.walk() if part.is_column]

    def lengths(self) -> set[int]:
        return {part.rows for part in self.walk() if part.is_column}

    def arrays(self) -> list[Any]:
        return [part.value for part in self.walk() if is_array(part.value)]

    def make_column(self) -> None:
        """For a list that has an item for each sample."""
        self.is_column, self.rows, self.children = True, len(self.value), []

    def cut(self, piece: Callable[[int], slice]) -> Any:
        """The value with only the rows `piece(rows)` of each column."""
        if self.is_column:
            return _take(self.value, piece(self.rows))
        if self.opened is None or not self.children:
            return self.value
        return self.opened.build([child.cut(piece) for child in self.children])


def is_array(value: Any) -> bool:
    return isinstance(value, PackedSequence) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)


def _take(column: Any, rows: slice) -> Any:
    if not isinstance(column, PackedSequence):
        return column[rows]
    padded, lengths = pad_packed_sequence(column, batch_first=True)
    is_sorted = column.sorted_indices is None
    return pack_padded_sequence(padded[rows], lengths[rows], batch_first=True, enforce_sorted=is_sorted)


@dataclass(frozen=True)
class Splitter:
    """Reads batches that are to become `k` microbatches. `fix` ends each of its errors."""

    k: int
    fix: str
    samples: int | None = None  # how many there are, if the caller knows
    stacked: bool = False  # torch's `default_collate` made the batch, so no list holds samples of tensors

    def refuse(self, problem: str) -> FzeroError:
        return FzeroError(f"accumulate({self.k}) {problem}; {self.fix}")

    def warn(self, guess: str) -> None:
        """Of a reading that may be wrong. The warning points at the caller's own line."""
        frame, level = inspect.currentframe(), 1
        while frame and frame.f_globals.get("__name__", "").startswith("fzero."):
            frame, level = frame.f_back, level + 1
        warnings.warn(f"fzero: accumulate({self.k}) {guess}; to be sure, {self.fix}", stacklevel=level)

    def read(self, batch: Any) -> Part:
        root = _parse("batch", batch, ())
        if not self.stacked:
            self._close_constant_records(root)
            self._close_lists_of_samples(root)
        self._check_objects(root)
        return root

    def _close_constant_records(self, root: Part) -> None:
        """A record that shares no length with the rest of the batch holds no samples."""
        parts = list(root.walk(lambda part: is_record(part.value)))
        outside = [part for part in parts if not part.children and part.is_column]
        if not any(is_array(part.value) for part in outside):
            return
        known = {column.rows for column in outside}
        for part in (part for part in parts if part.children):
            inside = part.lengths() | {len(x.value) for x in part.walk(_is_list) if _is_list(x)}
            per_sample = (type(x.value) is list and x.rows in known for x in part.columns())
            if not inside & known:
                part.children = []
            elif not part.holds_arrays and not all(per_sample):  # a config, with a length that may be chance
                self.warn(f"gives each microbatch the whole of {part.name}, which is wrong if it has samples")
                part.children = []

    def _close_lists_of_samples(self, root: Part) -> None:
        parts = list(root.walk(lambda part: self._may_hold_samples(part, root)))
        lists = [part for part in parts if part.children]
        known = {part.rows for part in parts if part.is_column}
        if self.samples is not None:
            known = {self.samples}
        elif not known and len(root.lengths()) > 1:
            known = {len(part.children) for part in lists if not self._is_group(part)}
        certain: list[Part] = []
        doubtful: list[Part] = []
        for part in lists:
            count, lengths = len(part.children), part.lengths()
            if count in known and not (len(lengths) == 1 and lengths <= known):
                (certain if _are_alike(part.children) else doubtful).append(part)
            elif count in known or len(lengths) > 1 or (not known and count % self.k == 0):
                doubtful.append(part)
        if root in certain and self._has_other_reading(root):
            raise self.refuse(
                "cannot tell whether the list that is the batch holds samples or columns. Samples go in a "
                "dict, as {'samples': [...]}, and columns in a tuple"
            )
        for part in [part for part in doubtful if _are_targets(part, known, bool(certain))]:
            self.warn(
                f"takes each dict in {part.name} for one sample, which is wrong if each has rows of the "
                "whole batch, as a view has: put such dicts in a dict, by name"
            )
            doubtful.remove(part)
            part.make_column()
        # Strings come in this form from `default_collate`, and cannot be cut through.
        for part in (part for part in doubtful if part.holds_arrays):
            if certain:
                raise self.refuse(f"cannot tell whether {part.name} holds one item for each sample")
            self.warn(f"cuts each tensor in {part.name} into rows, which is wrong if its items are samples")
        for part in certain:
            part.make_column()

    def _may_hold_samples(self, part: Part, root: Part) -> bool:
        if not _is_list(part):
            return False
        uneven = len(part.lengths()) > 1
        if part is not root:
            return uneven or _are_alike(part.children)
        # `(x, y)` and `[x, y]` are the most common batches of all.
        plain = not uneven and all(is_array(x.value) or _is_list(x) for x in part.children)
        counted = len(part.children) == self.samples
        return type(part.value) is list and _are_alike(part.children) and (counted or not plain)

    def _is_group(self, part: Part) -> bool:
        """Whether it can be cut as a group of columns with the same rows."""
        return len(part.lengths()) == 1 and min(part.lengths()) % self.k == 0

    def _has_other_reading(self, root: Part) -> bool:
        """Whether a batch that is a list of samples could also be columns, of tensors or of lists."""
        if all(_is_list(x) and _are_alike(x.children) for x in root.children):
            return self.samples is None or all(len(x.children) == self.samples for x in root.children)
        return self.samples is None and all(rows % self.k == 0 for rows in root.lengths())

    def _check_objects(self, root: Part) -> None:
        """Constants go whole to each microbatch, which would repeat any samples in them."""
        lengths = root.lengths()
        for part in root.walk():
            if not part.is_column and (held := set(_lengths_within(part.value, _SEARCH_DEPTH))):
                what = f"{part.name}, a {type(part.value).__name__} that holds tensors"
                if held & lengths or not lengths:
                    raise self.refuse(
                        f"cannot cut {what}. Make it a dict or a dataclass, or if it is a constant, a "
                        "further argument of the step"
                    )
                self.warn(f"gives each microbatch the whole of {what}, which is wrong if they are samples")


def _parse(name: str, value: Any, above: tuple[int, ...]) -> Part:
    """The reading in which each tensor is a column."""
    if is_array(value):
        rows = int(value.batch_sizes[0]) if isinstance(value, PackedSequence) else len(value)
        return Part(name, value, is_column=True, rows=rows, holds_arrays=True)
    if id(value) in above:  # a reference back, such as to a parent
        return Part(name, value)
    part = Part(name, value, opened=open_container(value))
    if part.opened:
        items = zip(part.opened.keys, part.opened.values, strict=True)
        part.children = [_parse(name + spell_key(key), item, (*above, id(value))) for key, item in items]
        part.holds_arrays = any(child.holds_arrays for child in part.children)
    if type(value) in (list, tuple) and value and _is_column(part, is_root=not above):
        part.make_column()
    return part


def _is_column(part: Part, is_root: bool) -> bool:
    """Whether a list has an item for each sample, whatever the lengths are."""
    items = part.value
    # Of samples that are tuples, torch's default_collate makes a list of tensors and of tuples of strings.
    if all(type(item) is tuple and all(isinstance(x, str | bytes) for x in item) for item in items):
        return False
    records = len(set(map(type, items))) == 1 and is_record(items[0])
    return not part.holds_arrays or (records and not (is_root and type(items) is tuple))


def _are_targets(part: Part, known: set[int], beside_samples: bool) -> bool:
    """Whether it has a dict for each row of the batch, whose tensors have that many rows as well.

    Detection targets do, whenever each image happens to have so many boxes. A tuple is more often a group.
    """
    items = part.value
    if not (part.holds_arrays and len(items) in known and part.lengths() == {len(items)}):
        return False
    same_keys = all(isinstance(item, Mapping) and set(item) == set(items[0]) for item in items)
    return same_keys and (type(items) is list or beside_samples)


def _is_list(part: Part) -> bool:
    return type(part.value) in (list, tuple) and bool(part.children)


def _are_alike(items: list[Part]) -> bool:
    """Whether they could be samples of one data set: of one type, and with tensors of a common kind."""
    items = [item for item in items if item.value is not None]
    kinds = [{_kind(x) for x in item.arrays() if isinstance(x, PackedSequence) or len(x)} for item in items]
    kinds = [kind for kind in kinds if kind]  # an empty tensor often has the default dtype and one axis
    return len({type(item.value) for item in items}) == 1 and (not kinds or bool(set.intersection(*kinds)))


def _kind(array: Any) -> tuple[torch.dtype | np.dtype, int]:
    data = array.data if isinstance(array, PackedSequence) else array
    return data.dtype, data.ndim


def _lengths_within(value: Any, depth: int) -> Iterator[int]:
    """The lengths of the tensors that an object holds, and of the lists that hold those."""
    if isinstance(value, Tensor | np.ndarray):
        yield from value.shape[:1]
    elif depth and not (isinstance(value, _CODE) or is_state(value)):
        listed = isinstance(value, list | tuple | set)
        items = value if listed else value.values() if isinstance(value, dict) else attributes(value).values()
        found = [length for item in items for length in _lengths_within(item, depth - 1)]
        yield from found
        if found and listed:
            yield len(value)
