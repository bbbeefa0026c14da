"""A state as a table of logical tensors, which looks the same under every spec."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fzero.layout.blocks import Block
from fzero.layout.units import Unit
from fzero.lowering.plan import SlabKey
from fzero.state.topology import Topology
from fzero.storage.slab import Slab


@dataclass(frozen=True, eq=False)
class LogicalTensor:
    """A leaf or one slot of optimizer state. This rank holds the flat range `start` to `stop` of `block`."""

    path: str  # a leaf's, or a rule's name for state that belongs to no leaf
    slot: str  # "param", or the name of some optimizer state
    kind: str  # the leaf's kind for "param", and otherwise "optimizer"
    block: Block
    start: int
    stop: int
    primary: bool  # of the ranks that hold an element, exactly one is
    divided: Unit | None = field(repr=False)  # if ranks hold different ranges: among this unit's holders
    slab: Slab = field(repr=False)
    offset: int = 0  # where element 0 would lie in the slab
    aliases: tuple[str, ...] = ()
    persistent: bool = True

    @property
    def dtype(self) -> torch.dtype:
        return self.slab.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.block.whole

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def local_shape(self) -> tuple[int, ...]:
        whole_block = not self.divided or (self.block.cuts and not self.divided.divided)
        return self.block.shape if whole_block else (self.stop - self.start,)

    @property
    def cover(self) -> range:
        """The positions in the flattened whole tensor from this rank's first element to its last."""
        return self.block.cover(range(self.start, self.stop))

    def pick(self, whole: Tensor) -> Tensor:
        """This rank's flat share of a whole tensor."""
        cover = self.cover
        return self.block.pick(whole.reshape(-1)[cover.start : cover.stop], cover.start)

    def read(self, start: int, stop: int) -> Tensor:
        """Flat elements of this rank's range. They may be live memory, so copy what you keep."""
        return self.slab.get(range(self.offset + start, self.offset + stop))

    def write(self, start: int, values: Tensor) -> None:
        self.slab.put(range(self.offset + start, self.offset + start + values.numel()), values)

    def write_covered(self, runs: Iterable[tuple[int, Tensor]]) -> None:
        """Writes this rank's elements, from flat runs of the whole tensor that fill `cover` in order.

        Each run comes with its position. The start of one of the slab's blocks waits for the rest.
        """
        waiting = None
        for position, values in runs:
            own, start = self.block.pick(values, position), self.block.offset(position)
            if waiting is not None:
                own, start = torch.cat([waiting, own]), start - len(waiting)
            stop = start + len(own)
            ready = len(own) - (stop % self.slab.block if stop < self.stop else 0)
            if ready:
                self.write(start, own[:ready])
            waiting = own[ready:] if ready < len(own) else None

    def share(self) -> Tensor:
        return self.read(self.start, self.stop)


def logical_tensors(
    topology: Topology, slabs: Mapping[SlabKey, Slab], slot_of: Callable[[Unit, str], Slab]
) -> Iterator[LogicalTensor]:
    """Every tensor of a state, in the same order on all ranks."""
    plan = topology.plan
    for path, location in plan.locations.items():
        (unit, segment), leaf, share = location, location.segment.leaf, location.share
        param = LogicalTensor(
            path,
            "param",
            leaf.kind,
            segment.block,
            share.start,
            share.stop,
            primary=topology.primary(unit),
            divided=unit if unit.scattered else None,
            slab=slot_of(unit, "param"),
            offset=segment.start,
            aliases=leaf.aliases,
            persistent=leaf.persistent,
        )
        yield param
        for slot, _ in unit.policy.slots:
            yield replace(param, slot=slot, kind="optimizer", slab=slot_of(unit, slot))
    for f, span, divided, _ in plan.rule_state:
        primary, slab = topology.primary(divided), slabs[SlabKey(f.path, "slot", f.slot)]
        yield LogicalTensor(
            f.path, f.slot, "optimizer", Block(f.shape), span.start, span.stop, primary, divided, slab
        )
