"""The fused kernels' operands: all that lies in one place at once, and what is offloaded tile by tile."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

import fzero_kernels as kernels
from fzero.layout.spec import Disk, Host, disk_of, memory_of, sharded_parts
from fzero.layout.units import PAGE_NUMEL, Unit, cut
from fzero.lowering.plan import SlabKey
from fzero.lowering.rules import ParamGroup
from fzero.state.store import Store
from fzero.storage.device import HOST, is_accelerator
from fzero.storage.pool import allocate
from fzero.storage.slab import Slab
from fzero.storage.stream import Access, stream, tile_numel
from fzero.transforms.optimizers import Operands, Optimizer

Slabs = dict[str, Slab]  # of one unit, under the names of `Operands`


class KernelCall(NamedTuple):
    """One launch of an optimizer's kernel, on lists of tensors."""

    group: ParamGroup
    optimizer: Optimizer
    operands: Operands
    leaf_index: Tensor  # `leaf_index[i]` is the leaf that tensor i of each list belongs to


class FusedUpdate:
    """The kernel calls that update a store's fused groups in place."""

    def __init__(self, store: Store) -> None:
        self._topology = store.topology
        self._groups = {path: group for group in store.plan.groups if group.fused for path in group.paths}
        # By the device on which their kernels run: the units of which some slab lies elsewhere.
        self._streamed: dict[torch.device, dict[Unit, Slabs]] = defaultdict(dict)
        resident = []
        for unit in store.plan.trained:
            if not any(segment.leaf.path in self._groups for segment in unit.segments):
                continue
            slabs = {"master": store.master(unit), "grad": store.grad(unit)}
            slabs |= {slot: store.slabs[SlabKey(unit.index, "slot", slot)] for slot, _ in unit.policy.slots}
            if store.plan.has_master(unit):
                slabs["weights"] = store.weights(unit)
            device = store.device if memory_of(unit.master_placement) is None else HOST
            views = {n: x for n, slab in slabs.items() if (x := slab.view(unit.owned, device)) is not None}
            if len(views) == len(slabs):
                resident.append((unit, unit.owned, views))
            else:
                self._streamed[device][unit] = slabs
        self._resident = list(self._join(resident))
        self._buffers = {on: _buffers(units, on, store.device) for on, units in self._streamed.items()}

    def calls(self, measuring: bool) -> Iterator[KernelCall]:
        """The calls of the pass that writes weights, or of the one before it that finds LAMB's norms."""
        yield from self._resident
        for device, units in self._streamed.items():
            accesses = {unit: self._accesses(unit, slabs, measuring) for unit, slabs in units.items()}
            jobs = ((unit, unit.owned, each) for unit, each in accesses.items() if each)
            for tile in stream(jobs, self._buffers[device]):
                yield from self._join([tile])

    def _accesses(self, unit: Unit, slabs: Slabs, measuring: bool) -> dict[str, Access]:
        """What a pass reads and writes of a unit. Nothing moves that the pass does not need."""
        groups = {self._groups.get(segment.leaf.path) for segment in unit.segments}
        layerwise = [group.optimizer.layerwise for group in groups if group and group.optimizer]
        slots = {slot for slot, _ in unit.policy.slots}
        if measuring:
            reads, writes = ({"master", "grad", *slots}, slots) if any(layerwise) else (set(), set())
        elif all(layerwise):  # the first pass has used the gradient and written the moments
            reads, writes = {"master", *slots}, {"master", "weights"}
        else:
            reads, writes = {"master", "grad", *slots}, {"master", "weights", *slots}
        return {n: Access(slab, n in reads, n in writes) for n, slab in slabs.items() if n in reads | writes}

    def _join(self, tiles: Iterable[tuple[Unit, range, dict[str, Tensor]]]) -> Iterator[KernelCall]:
        """Cuts tiles into their leaves, and makes one call of all that share a group, dtypes and a device."""
        pieces: dict[tuple[ParamGroup, object], dict[str, dict[str, Tensor]]] = defaultdict(dict)
        for unit, span, tensors in tiles:
            form = tuple((name, tensor.dtype, tensor.device) for name, tensor in tensors.items())
            for segment, part in unit.pieces(span):
                if group := self._groups.get(segment.leaf.path):
                    parts = {name: cut(tensor, span, part) for name, tensor in tensors.items()}
                    pieces[group, form][segment.leaf.path] = parts
        for (group, _), by_path in pieces.items():
            names = next(iter(by_path.values()))
            lists = {name: kernels.TensorList(each[name] for each in by_path.values()) for name in names}
            assert group.optimizer is not None
            leaf_index = self._topology.leaf_indices(by_path, lists["master"].device)
            yield KernelCall(group, group.optimizer, lists, leaf_index)


def _buffers(units: Mapping[Unit, Slabs], device: torch.device, compute: torch.device) -> list[Tensor]:
    """Staging buffers on `device`: as `Disk` asks, but no larger and no more than these units can use."""
    specs = [unit.policy.spec for unit in units]
    disk = next(filter(None, map(disk_of, specs)), Disk(""))
    widths = {unit: sum(slab.dtype.itemsize for slab in slabs.values()) for unit, slabs in units.items()}
    useful = max((len(unit.owned) + PAGE_NUMEL) * width for unit, width in widths.items())
    nbytes = max(min(disk.buffer_bytes, useful), PAGE_NUMEL * max(widths.values()))
    tiles = sum(len(unit.owned) // tile_numel(nbytes, width) + 1 for unit, width in widths.items())
    unpinned = any(part.memory == Host(pin=False) for spec in specs for part in sharded_parts(spec))
    pin = is_accelerator(compute) and not unpinned
    return [allocate(nbytes, torch.uint8, device, pin=pin) for _ in range(min(disk.buffer_count, tiles + 1))]
