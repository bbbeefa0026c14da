"""Cuts this rank's share of the leaves into pieces, and brings each to the device, wherever it lies."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fzero.layout.blocks import Block
from fzero.layout.spec import Disk, Host, disk_of, sharded_parts
from fzero.layout.units import PAGE_NUMEL, Segment, Unit, cut
from fzero.state.store import Store
from fzero.storage.device import is_accelerator
from fzero.storage.pool import allocate
from fzero.storage.slab import Slab, Stored
from fzero.storage.stream import Access, stream, tile_numel
from fzero.update.rounding import place_of, round_back, widened

CPU_WINDOW, DEVICE_WINDOW = 1 << 18, 1 << 23  # elements: one fits the cache, and the other is worth a launch
# torch runs operations of this size on one thread. Where threads meet, it may round as in a scalar tail.
_SERIAL_WINDOW = 1 << 14
Slabs = dict[str, Slab]  # of one unit: "master", "grad", perhaps "weights", and `slot_name` of each slot


class Piece(NamedTuple):
    """Elements of one leaf that lie within one window. A write to its tensors is a write to the state."""

    path: str
    start: int  # in this rank's flattened block of the leaf
    tensors: dict[str, Tensor]  # named like `Slabs`; those that the update rounds are in the dtype of rules


def slot_name(slot: str) -> str:
    return "master" if slot == "param" else f"slot {slot}"


def window_numel(store: Store) -> int:
    """Whole leaves are cut into windows from their start. Under every layout, random draws go by window."""
    if store.plan.device_type != "cpu":
        return DEVICE_WINDOW
    return _SERIAL_WINDOW if store.plan.reproducible and torch.get_num_threads() > 1 else CPU_WINDOW


def unit_slabs(store: Store, unit: Unit) -> Slabs:
    slabs = {"master": store.master(unit), "grad": store.grad(unit)}
    slabs |= {slot_name(slot): store.slot(unit, slot) for slot, _ in unit.policy.slots}
    if store.plan.has_master(unit):
        slabs["weights"] = store.weights(unit)
    return slabs


def views_on(device: torch.device, unit: Unit, slabs: Slabs) -> dict[str, Stored] | None:
    """This rank's part of each slab, if all of them lie on `device`."""
    views = {name: x for name, slab in slabs.items() if (x := slab.stored(unit.owned, device)) is not None}
    return views if len(views) == len(slabs) else None


def staging_buffers(units: Mapping[Unit, Slabs], device: torch.device, compute: torch.device) -> list[Tensor]:
    """Buffers on `device`: as `Disk` asks, but no larger and no more than these units can use."""
    specs = [unit.policy.spec for unit in units]
    disk = next(filter(None, map(disk_of, specs)), Disk(""))
    widths = {unit: sum(slab.dtype.itemsize for slab in slabs.values()) for unit, slabs in units.items()}
    useful = max((len(unit.owned) + PAGE_NUMEL) * width for unit, width in widths.items())
    nbytes = max(min(disk.buffer_bytes, useful), PAGE_NUMEL * max(widths.values()))
    tiles = sum(len(unit.owned) // tile_numel(nbytes, width) + 1 for unit, width in widths.items())
    unpinned = any(part.memory == Host(pin=False) for spec in specs for part in sharded_parts(spec))
    pin = is_accelerator(compute) and not unpinned
    return [allocate(nbytes, torch.uint8, device, pin=pin) for _ in range(min(disk.buffer_count, tiles + 1))]


def pieces(store: Store, paths: Collection[str], *, write: bool = False) -> Iterator[Piece]:
    """A leaf of which this rank holds nothing gives one empty piece. With `write`, weights follow masters."""
    for unit, span, tensors in _spans(store, {store.plan.locations[path].unit for path in paths}, write):
        for segment, part in unit.pieces(span):
            if segment.leaf.path in paths:
                offsets = range(part.start - segment.start, part.stop - segment.start)
                # A split leaf's windows may end inside a block of codes, which is decoded as one.
                for run in _by_window(Block(segment.block.shape), offsets, window_numel(store)):
                    elements = range(segment.start + run.start, segment.start + run.stop)
                    stored = {name: cut(tensor, span, elements) for name, tensor in tensors.items()}
                    yield from _decoded(store, unit, segment, run, stored, write)
        if write and "weights" in tensors:
            cast(Tensor, tensors["weights"]).copy_(cast(Tensor, tensors["master"]))
    for path in paths:
        if not store.plan.locations[path].share:
            yield empty_piece(store, path)


def _decoded(
    store: Store, unit: Unit, segment: Segment, run: range, stored: dict[str, Stored], write: bool
) -> Iterator[Piece]:
    wide = {
        name: widened(stored[name], unit.policy.work_dtype) for name in map(slot_name, unit.policy.rounded)
    }
    tensors = cast(dict[str, Tensor], stored | wide)
    for own in _by_window(segment.block, run, window_numel(store)):
        yield Piece(segment.leaf.path, own.start, {name: cut(x, run, own) for name, x in tensors.items()})
    if write and wide:
        round_back(wide, stored, place_of(store.history.seed, segment, run.start), store.counters.step)


def empty_piece(store: Store, path: str) -> Piece:
    dtypes = _dtypes(store, store.plan.locations[path].unit)
    return Piece(path, 0, {name: torch.empty(0, dtype=x, device=store.device) for name, x in dtypes.items()})


def first_piece(store: Store, path: str) -> Piece:
    """Only to be read."""
    unit, segment = location = store.plan.locations[path]
    if not (share := location.share):
        return empty_piece(store, path)
    own, dtypes = next(_by_window(segment.block, share, window_numel(store))), _dtypes(store, unit)
    elements = range(segment.start + own.start, segment.start + own.stop)
    tensors = {
        name: x.get(elements).to(store.device, dtypes[name]) for name, x in unit_slabs(store, unit).items()
    }
    return Piece(path, own.start, tensors)


def _dtypes(store: Store, unit: Unit) -> dict[str, torch.dtype]:
    """Of a piece's tensors."""
    dtypes = {name: slab.dtype for name, slab in unit_slabs(store, unit).items()}
    return dtypes | dict.fromkeys(map(slot_name, unit.policy.rounded), unit.policy.work_dtype)


def _by_window(block: Block, offsets: range, size: int) -> Iterator[range]:
    start = offsets.start
    while start < offsets.stop:
        stop = min(block.offset((block.position(start) // size + 1) * size), offsets.stop)
        yield range(start, stop)
        start = stop


def _spans(
    store: Store, units: Collection[Unit], write: bool
) -> Iterator[tuple[Unit, range, dict[str, Stored]]]:
    streamed = {}
    for unit in sorted(units, key=lambda unit: unit.index):
        slabs = unit_slabs(store, unit)
        if views := views_on(store.device, unit, slabs):
            yield unit, unit.owned, views
        else:
            streamed[unit] = slabs
    if streamed:
        jobs = ((unit, unit.owned, _accesses(slabs, write)) for unit, slabs in streamed.items())
        yield from stream(jobs, staging_buffers(streamed, store.device, store.device))


def _accesses(slabs: Slabs, write: bool) -> dict[str, Access]:
    return {name: Access(slab, name != "weights", write and name != "grad") for name, slab in slabs.items()}
