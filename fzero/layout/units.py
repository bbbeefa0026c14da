"""Packs leaves into flat units, each of which is gathered or reduced by one collective."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import accumulate

import torch
from torch import Tensor

from fzero.layout.spec import Disk, Placement, Sharded, ShardSpec, memory_of
from fzero.layout.tree import Kind, Leaf, no_match

# A layer of this many elements is worth a collective of its own.
_LAYER_SIZE = 1 << 20
# Elements to a 4 KiB page at 16 bits: direct I/O moves whole pages.
PAGE_NUMEL = 2048


@dataclass(frozen=True)
class Style:
    """All that the leaves of one unit have in common."""

    kind: Kind
    spec: ShardSpec
    dtype: torch.dtype  # what the loss sees
    master_dtype: torch.dtype
    grad_dtype: torch.dtype
    slots: tuple[tuple[str, torch.dtype], ...] = ()  # a built-in optimizer's state
    persistent: bool = True
    sparse: bool = False


@dataclass(frozen=True)
class Segment:
    """A leaf's place in its unit."""

    leaf: Leaf
    start: int
    stop: int

    def view(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.stop].view(self.leaf.shape)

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
    style: Style
    segments: tuple[Segment, ...]
    numel: int
    shard: int
    shards: int

    def span(self, placement: Placement, shard: int | None = None) -> range:
        """The elements that a rank holds under `placement`."""
        if not isinstance(placement, Sharded):
            return range(self.numel)
        size, shard = self.numel // self.shards, self.shard if shard is None else shard
        return range(shard * size, (shard + 1) * size)

    @property
    def home(self) -> Placement:
        """The placement of the values that count: the masters if it is trained, or else the weights."""
        return self.style.spec.optimizer if self.style.kind == "trained" else self.style.spec.params

    @property
    def owned(self) -> range:
        return self.span(self.home)

    @property
    def lazy(self) -> bool:
        return isinstance(self.style.spec.params, Sharded)

    @property
    def nbytes(self) -> int:
        return self.numel * self.style.dtype.itemsize

    def pieces(self, span: range) -> Iterator[tuple[Segment, range]]:
        return ((segment, part) for segment in self.segments if (part := segment.within(span)))


def cut(flat: Tensor, span: range, part: range) -> Tensor:
    """The elements `part` of a unit, out of a tensor that holds its elements `span`."""
    return flat[part.start - span.start : part.stop - span.start] if part else flat[:0]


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
    styles: Mapping[str, Style],
    names: Mapping[str, str],
    capacity: Callable[[Style], int],
    position: Callable[[str | None], tuple[int, int]],
) -> tuple[Unit, ...]:
    """Fills units in the order of `leaves`. Those that share a name in `names` share a unit of any size."""
    groups: list[list[Leaf]] = []
    filling: dict[tuple[Style, str | None], tuple[list[Leaf], int]] = {}
    for leaf in leaves:
        style = styles[leaf.path]
        name = leaf.path if style.sparse else names.get(leaf.path)
        group, size = filling.get((style, name), ([], 0))
        full = size + leaf.numel > capacity(style)
        if not group or (
            name is None and (full or (size >= _LAYER_SIZE and layer_of(leaf) != layer_of(group[-1])))
        ):
            group, size = [], 0
            groups.append(group)
        group.append(leaf)
        filling[style, name] = (group, size + leaf.numel)
    return tuple(
        _lay_out(index, group, styles[group[0].path], position) for index, group in enumerate(groups)
    )


def layer_of(leaf: Leaf) -> str:
    """The path up to its first number, which in most models names a block."""
    numbered = re.match(r"\D*\d+", leaf.path)
    return numbered.group() if numbered else leaf.path.partition(".")[0]


def _lay_out(
    index: int, leaves: Sequence[Leaf], style: Style, position: Callable[[str | None], tuple[int, int]]
) -> Unit:
    segments, end = [], 0
    for leaf in leaves:
        start = round_up(end, _alignment(leaf.numel))
        end = start + leaf.numel
        segments.append(Segment(leaf, start, end))
    parts = (style.spec.params, style.spec.grads, style.spec.optimizer)
    shard, shards = position(style.spec.axis) if any(isinstance(part, Sharded) for part in parts) else (0, 1)
    on_disk = any(isinstance(memory_of(part), Disk) for part in parts)
    numel = round_up(max(end, 1), shards * (PAGE_NUMEL if on_disk else _alignment(end // shards)))
    return Unit(index, style, tuple(segments), numel, shard, shards)


def _alignment(numel: int) -> int:
    # Vector loads need 16 bytes; large tensors also start on a cache line.
    return 64 if numel >= 4096 else 8


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
