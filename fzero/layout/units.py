"""Packs leaves into flat units, each of which is gathered or reduced by one collective."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from fzero.layout.blocks import Block
from fzero.layout.mesh import Axes
from fzero.layout.spec import Placement, Sharded, ShardSpec, disk_of, sharded_parts
from fzero.layout.tree import Kind, Leaf, Merge, no_match
from fzero_kernels.lists import Encoded

Flat = TypeVar("Flat", bound=Tensor | Encoded)

# A layer of this many elements is worth a collective of its own.
_LAYER_SIZE = 1 << 20
# Elements to a 4 KiB page at 16 bits: direct I/O moves whole pages.
PAGE_NUMEL = 2048


@dataclass(frozen=True)
class UnitPolicy:
    """How a leaf is stored and sent. Only leaves with equal policies share a unit."""

    kind: Kind
    spec: ShardSpec
    dtype: torch.dtype  # what the loss sees
    master_dtype: torch.dtype
    grad_dtype: torch.dtype
    slots: tuple[tuple[str, torch.dtype], ...] = ()  # the rules' state that has a value for each element
    persistent: bool = True
    sparse: bool = False  # its gradient travels as non-zero rows
    merge: Merge = "none"  # how a step joins the ranks' values of a buffer
    fused: bool = False  # kernels update it
    split: tuple[str, ...] = ()  # the axes along which it is cut into blocks
    # Slots, and "param" for the master. The update rounds `rounded` stochastically. Those in `encoded` have a
    # second slab: the scales of 8-bit codes, or the byte that makes the weights their own masters.
    rounded: tuple[str, ...] = ()
    encoded: tuple[str, ...] = ()
    grain: int = 1  # a power of two: shards are cut only at its multiples from each leaf's start

    @cached_property
    def axes(self) -> Axes:
        return Axes(self.split, bool(sharded_parts(self.spec)), self.spec.axis)

    @property
    def work_dtype(self) -> torch.dtype:
        """What rules compute in."""
        return torch.promote_types(self.master_dtype, torch.float32)


@dataclass(frozen=True)
class Segment:
    """The place in its unit of this rank's block of a leaf, which is all of the leaf unless that is split."""

    leaf: Leaf
    start: int
    stop: int
    block: Block

    def view(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.stop].view(self.block.shape)

    def within(self, span: range) -> range:
        """The part of `span` that is this leaf's. If there is none, it is empty and lies inside the leaf."""
        start, stop = (min(max(edge, self.start), self.stop) for edge in (span.start, span.stop))
        return range(start, stop)


@dataclass(frozen=True, eq=False)
class Unit:
    """A flat tensor of `numel` elements in `shards` equal shards, of which this rank has number `shard`.

    The gaps between segments hold no values: they travel with the unit, and nothing else reads them.
    """

    index: int
    policy: UnitPolicy
    segments: tuple[Segment, ...]
    numel: int
    shard: int
    shards: int

    def span(self, placement: Placement) -> range:
        """The elements that this rank holds under `placement`."""
        if not isinstance(placement, Sharded):
            return range(self.numel)
        size = self.numel // self.shards
        return range(self.shard * size, (self.shard + 1) * size)

    @property
    def master_placement(self) -> Placement:
        """Where the values that count lie: the masters if it is trained, or else the weights."""
        return self.policy.spec.optimizer if self.policy.kind == "trained" else self.policy.spec.params

    @cached_property
    def owned(self) -> range:
        """The elements whose masters this rank holds."""
        return self.span(self.master_placement)

    @property
    def divided(self) -> bool:
        return len(self.owned) < self.numel

    @property
    def scattered(self) -> bool:
        """Whether it takes several ranks to make its leaves whole."""
        return self.divided or bool(self.policy.split)

    @cached_property
    def lazy(self) -> bool:
        """Whether its weights are sharded, and so reach the loss as lazy tensors."""
        return isinstance(self.policy.spec.params, Sharded)

    @cached_property
    def nbytes(self) -> int:
        return self.numel * self.policy.dtype.itemsize

    def pieces(self, span: range) -> Iterator[tuple[Segment, range]]:
        """The segments that overlap `span`, each with the overlap."""
        return ((segment, part) for segment in self.segments if (part := segment.within(span)))


class Location(NamedTuple):
    """Where a leaf lies."""

    unit: Unit
    segment: Segment

    @property
    def share(self) -> range:
        """The flat elements of the leaf's block whose masters this rank holds."""
        part = self.segment.within(self.unit.owned)
        return range(part.start - self.segment.start, part.stop - self.segment.start)


def cut(flat: Flat, span: range, part: range) -> Flat:
    """The elements `part` of a unit, out of a tensor that holds its elements `span`."""
    return cast(Flat, flat[part.start - span.start : part.stop - span.start] if part else flat[:0])


def named_units(patterns: Iterable[str], leaves: Sequence[Leaf]) -> dict[str, str]:
    """Maps paths to their shortest dotted prefix that matches a pattern: 'blocks.*' gives 'blocks.3'."""
    names: dict[str, str] = {}
    for pattern in patterns:
        matched = False
        for leaf in leaves:
            prefixes = accumulate(leaf.path.split("."), lambda head, tail: f"{head}.{tail}")
            if name := next((prefix for prefix in prefixes if fnmatchcase(prefix, pattern)), None):
                names.setdefault(leaf.path, name)
                matched = True
        if not matched:
            raise no_match("shard_optimizer(units=...)", pattern, [leaf.path for leaf in leaves])
    return names


def pack(
    leaves: Sequence[Leaf],
    policies: Mapping[str, UnitPolicy],
    names: Mapping[str, str],
    capacity: Callable[[UnitPolicy], int],
    position: Callable[[Axes], tuple[int, int]],
    blocks: Mapping[str, str] = {},
    split: Mapping[str, Block] = {},
    parts: int = 1,
) -> tuple[Unit, ...]:
    """Fills units in the order of `leaves`. Those that share a name in `names` share a unit of any size.

    Those that share a name in `blocks` are packed as if they were one leaf. Of those in `split`, only this
    rank's block is packed. Each unit divides into `parts` equal parts, as well as into its shards.
    """
    held = {leaf.path: split.get(leaf.path) or Block(leaf.shape) for leaf in leaves}
    block_numel: Counter[tuple[UnitPolicy, str]] = Counter()
    for leaf in leaves:
        if leaf.path in blocks:
            block_numel[policies[leaf.path], blocks[leaf.path]] += held[leaf.path].numel
    groups: list[list[Leaf]] = []
    filling: dict[tuple[UnitPolicy, str | None], tuple[list[Leaf], int]] = {}
    for leaf in leaves:
        policy, block = policies[leaf.path], blocks.get(leaf.path)
        name = leaf.path if policy.sparse else names.get(leaf.path)
        group, size = filling.get((policy, name), ([], 0))
        full = size + (block_numel[policy, block] if block else held[leaf.path].numel) > capacity(policy)
        new_layer = size >= _LAYER_SIZE and layer_of(leaf) != layer_of(group[-1])
        mid_block = block and group and blocks.get(group[-1].path) == block
        if not group or (name is None and not mid_block and (full or new_layer)):
            group, size = [], 0
            groups.append(group)
        group.append(leaf)
        filling[policy, name] = (group, size + held[leaf.path].numel)
    return tuple(
        _lay_out(i, group, held, policies[group[0].path], position, parts) for i, group in enumerate(groups)
    )


def layer_of(leaf: Leaf) -> str:
    """The path up to its first number, which in most models names a block."""
    numbered = re.match(r"\D*\d+", leaf.path)
    return numbered.group() if numbered else leaf.path.partition(".")[0]


def _lay_out(
    index: int,
    leaves: Sequence[Leaf],
    held: Mapping[str, Block],
    policy: UnitPolicy,
    position: Callable[[Axes], tuple[int, int]],
    parts: int,
) -> Unit:
    segments, end = [], 0
    for leaf in leaves:
        block = held[leaf.path]
        start = round_up(end, max(_alignment(block.numel), policy.grain))
        end = start + block.numel
        segments.append(Segment(leaf, start, end, block))
    shard, shards = position(policy.axes) if policy.axes.sharded else (0, 1)
    alignment = max(PAGE_NUMEL if disk_of(policy.spec) else _alignment(end // shards), policy.grain)
    return Unit(
        index,
        policy,
        tuple(segments),
        round_up(max(end, 1), math.lcm(shards * alignment, parts)),
        shard,
        shards,
    )


def _alignment(numel: int) -> int:
    # Vector loads need 16 bytes; large tensors also start on a cache line.
    return 64 if numel >= 4096 else 8


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
