"""The fused kernels' operands: all that lies in one place at once, and what is offloaded tile by tile."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fzero.layout.spec import memory_of
from fzero.layout.units import Unit, cut
from fzero.lowering.rules import BoundRule, ParamGroup
from fzero.state.store import Store
from fzero.storage.device import HOST
from fzero.storage.slab import Stored
from fzero.storage.stream import Access, stream
from fzero.transforms.protocol import FusedRule, Operands
from fzero.update.pieces import Slabs, slot_name, staging_buffers, unit_slabs, views_on
from fzero.update.rounding import place_of
from fzero_kernels.lists import Place, ShardList


class Launch(NamedTuple):
    """One rule's kernel, for the leaves that can share its keywords."""

    group: ParamGroup
    bound: BoundRule
    birth: int  # of the rule's state

    @property
    def rule(self) -> FusedRule:
        return cast(FusedRule, self.bound.rule)


class KernelCall(NamedTuple):
    """A launch on lists of tensors."""

    launch: Launch
    operands: Operands
    state: Any
    leaf_index: Tensor  # `leaf_index[i]` is the leaf that tensor i of each list belongs to


class FusedUpdate:
    """The kernel calls that update a store's fused groups in place."""

    def __init__(self, store: Store) -> None:
        self._topology, self._forms = store.topology, store.plan.rule_forms
        self._seed = store.history.seed
        self._launches = {
            path: tuple(Launch(group, bound, store.birth(bound, path)) for bound in group.rules)
            for group in store.plan.groups
            if group.fused
            for path in group.paths
        }
        self.launches = list(dict.fromkeys(launch for each in self._launches.values() for launch in each))
        # By the device on which their kernels run: the units of which some slab lies elsewhere.
        self._streamed: dict[torch.device, dict[Unit, Slabs]] = defaultdict(dict)
        resident = []
        for unit in store.plan.trained:
            if unit.policy.fused:
                slabs = unit_slabs(store, unit)
                # The host's kernels round differently from an accelerator's.
                on_host = memory_of(unit.master_placement) is not None and not store.plan.reproducible
                device = HOST if on_host else store.device
                if views := views_on(device, unit, slabs):
                    resident.append((unit, unit.owned, views))
                else:
                    self._streamed[device][unit] = slabs
        self._resident = list(self._join(resident))
        self._buffers = {on: staging_buffers(units, on, store.device) for on, units in self._streamed.items()}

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
        reads: set[str] = set()
        writes: set[str] = set()
        for path in (segment.leaf.path for segment in unit.segments):
            for launch in self._launches[path]:
                slots = {slot_name(field.slot) for field in self._forms[launch.bound][path].fields}
                if measuring and not launch.rule.layerwise:
                    continue
                reads |= {"master", *slots}
                # A layerwise rule uses the gradient and writes its moments in the first pass.
                if measuring == launch.rule.layerwise:
                    reads |= set() if launch.rule.watches else {"grad"}
                    writes |= slots
        writes |= set() if measuring else {"master", "weights"}
        return {n: Access(slab, n in reads, n in writes) for n, slab in slabs.items() if n in reads | writes}

    def _join(self, tiles: Iterable[tuple[Unit, range, dict[str, Stored]]]) -> Iterator[KernelCall]:
        """Cuts tiles into their leaves, and joins all that share their launches, dtypes and a device."""
        pieces: dict[tuple[tuple[Launch, ...], object], dict[str, dict[str, Stored]]] = defaultdict(dict)
        places: dict[str, Place] = {}
        for unit, span, tensors in tiles:
            form = tuple((name, type(x), x.dtype, x.device) for name, x in tensors.items())
            for segment, part in unit.pieces(span):
                parts = {name: cut(tensor, span, part) for name, tensor in tensors.items()}
                pieces[self._launches[segment.leaf.path], form][segment.leaf.path] = parts
                if unit.policy.rounded:
                    places[segment.leaf.path] = place_of(self._seed, segment, part.start - segment.start)
        for (launches, _), by_path in pieces.items():
            path, names = next(iter(by_path.items()))
            exact = self._topology.plan.reproducible and any(launch.rule.layerwise for launch in launches)
            placed = [places[each] for each in by_path] if path in places else None
            lists = {
                name: ShardList((x[name] for x in by_path.values()), places=placed, exact=exact)
                for name in names
            }
            leaf_index = self._topology.leaf_indices(by_path, lists["master"].device)
            for launch in launches:
                treespec, fields = self._forms[launch.bound][path]
                state = treespec.unflatten([lists.get(slot_name(field.slot)) for field in fields])
                yield KernelCall(launch, lists, state, leaf_index)
