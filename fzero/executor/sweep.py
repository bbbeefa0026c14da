"""Feeds the fused kernels: all that lies in one place at once, and what is offloaded tile by tile."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fzero_kernels as kernels
from fzero.executor.stages import Cohort
from fzero.executor.store import Store
from fzero.layout.spec import Disk, Host, memory_of
from fzero.layout.units import PAGE_NUMEL, Unit, cut
from fzero.storage.device import is_accelerator
from fzero.storage.pool import allocate
from fzero.storage.slab import HOST
from fzero.storage.stream import Access, stream
from fzero.transforms.optimizers import Operands, Optimizer


@dataclass(frozen=True)
class Batch:
    """The operands of one kernel call. Each is a piece of the leaf whose number stands at its place."""

    cohort: Cohort
    on: Operands
    numbers: Tensor


def leaf_numbers(store: Store, paths: Iterable[str], device: torch.device) -> Tensor:
    numbers = torch.tensor([store.plan.numbers[path] for path in paths], dtype=torch.int64, device=HOST)
    return numbers.to(device, non_blocking=True)


def resident_squares(store: Store, squares: Tensor) -> Tensor:
    """Enters in `squares` the sums of the gradients on the device for which this rank speaks."""
    if "squares" not in store.cache:
        pieces = defaultdict(dict)  # type: ignore[var-annotated]
        for unit in filter(store.site.primary, store.plan.trained):
            if (flat := store.slab(unit, "grad").view(unit.owned, store.device)) is not None:
                pieces[flat.dtype] |= {
                    s.leaf.path: cut(flat, unit.owned, part) for s, part in unit.pieces(unit.owned)
                }
        store.cache["squares"] = [
            (leaf_numbers(store, each, store.device), kernels.TensorList(each.values()))
            for each in pieces.values()
            if each  # a rank may hold padding alone
        ]
    for numbers, tensors in store.cache["squares"]:
        squares.index_copy_(0, numbers, kernels.sum_squares(tensors))
    return squares


def optimize(
    store: Store,
    call: str,
    batches: Callable[[bool], Iterable[Batch]],
    hypers: Mapping[Cohort, dict[str, Any]],
) -> None:
    """Runs the optimizers of the cohorts in `hypers`. `batches(True)` serves the first of two passes."""
    # A table for each device on which kernels run, so that no tile waits for a copy.
    squares: dict[torch.device, Tensor] = {}
    if any(_optimizer(cohort).layerwise for cohort in hypers):
        for device in {store.device, HOST} if store.plan.offloads else {store.device}:
            squares[device] = torch.zeros(len(store.plan.numbers), 2, dtype=torch.float64, device=device)
        with store.reading(call):
            for batch in batches(True):
                if (optimizer := _optimizer(batch.cohort)).layerwise:
                    rows = optimizer.measure(batch.on, **hypers[batch.cohort])
                    squares[batch.numbers.device][batch.numbers] += rows
        total = _speaks_for(store) * sum(table.to(store.device) for table in squares.values())
        store.site.everyone.all_reduce(total)()
        squares = {device: total.to(device) for device in squares}
    with store.reading(call):
        for batch in batches(False):
            totals = squares[batch.numbers.device][batch.numbers] if squares else None
            _optimizer(batch.cohort).apply(batch.on, totals, **hypers[batch.cohort])


def _optimizer(cohort: Cohort) -> Optimizer:
    assert cohort.optimizer is not None
    return cohort.optimizer


def _speaks_for(store: Store) -> Tensor:
    """A column that is 1 for the leaves of which this rank holds the first replica."""
    if "primary" not in store.cache:
        flags = [[store.site.primary(store.plan.places[path][0])] for path in store.plan.numbers]
        store.cache["primary"] = torch.tensor(flags, dtype=torch.float64, device=HOST).to(
            store.device, non_blocking=True
        )
    return store.cache["primary"]


class Sweep:
    """The batches of a store's fused cohorts. It holds no reference to the store, which keeps it."""

    def __init__(self, store: Store) -> None:
        self._numbers = store.plan.numbers
        self._cohorts = {
            path: cohort for cohort in store.plan.cohorts if cohort.fused for path in cohort.paths
        }
        self._streamed: dict[torch.device, dict[Unit, dict[str, Any]]] = defaultdict(dict)
        resident = []
        for unit in store.plan.trained:
            if not any(segment.leaf.path in self._cohorts for segment in unit.segments):
                continue
            names = ["master", "grad", *dict(unit.style.slots), *["weights"] * store.has_master(unit)]
            slabs = {name: store.slab(unit, name) for name in names}
            device = store.device if memory_of(unit.home) is None else HOST
            views: dict[str, Any] = {name: slab.view(unit.owned, device) for name, slab in slabs.items()}
            if any(view is None for view in views.values()):
                self._streamed[device][unit] = slabs
            else:
                resident.append((unit, unit.owned, views))
        self._resident = list(self._group(resident))
        self._buffers = {
            device: _buffers(units, device, store.device) for device, units in self._streamed.items()
        }

    def batches(self, first_pass: bool) -> Iterator[Batch]:
        yield from self._resident
        for device, units in self._streamed.items():
            jobs = (
                (unit, unit.owned, self._accesses(unit, slabs, first_pass)) for unit, slabs in units.items()
            )
            for tile in stream((job for job in jobs if job[2]), self._buffers[device]):
                yield from self._group([tile])

    def _accesses(self, unit: Unit, slabs: dict[str, Any], first_pass: bool) -> dict[str, Access]:
        """What a pass reads and writes of a unit. Nothing moves that the pass does not need."""
        cohorts = {self._cohorts.get(segment.leaf.path) for segment in unit.segments}
        layerwise = [_optimizer(cohort).layerwise for cohort in cohorts if cohort]
        slots = dict(unit.style.slots)
        if first_pass:
            names = ["master", "grad", *slots] if any(layerwise) else []
            return {name: Access(slabs[name], True, name in slots) for name in names}
        unneeded = ["grad"] if all(layerwise) else []
        return {
            name: Access(slab, name != "weights", not (name == "grad" or (name in slots and unneeded)))
            for name, slab in slabs.items()
            if name not in unneeded
        }

    def _group(self, tiles: Iterable[tuple[Unit, range, dict[str, Tensor]]]) -> Iterator[Batch]:
        groups: dict[tuple[Any, ...], tuple[list[int], dict[str, list[Tensor]]]] = {}
        for unit, span, tensors in tiles:
            form = tuple((name, tensor.dtype, tensor.device) for name, tensor in tensors.items())
            for segment, part in unit.pieces(span):
                if cohort := self._cohorts.get(segment.leaf.path):
                    numbers, lists = groups.setdefault((cohort, form), ([], defaultdict(list)))
                    numbers.append(self._numbers[segment.leaf.path])
                    for name, tensor in tensors.items():
                        lists[name].append(cut(tensor, span, part))
        for (cohort, form), (numbers, lists) in groups.items():
            on = {name: kernels.TensorList(tensors) for name, tensors in lists.items()}
            yield Batch(cohort, on, torch.tensor(numbers, device=HOST).to(form[0][2], non_blocking=True))


def _buffers(
    units: Mapping[Unit, dict[str, Any]], device: torch.device, compute: torch.device
) -> list[Tensor]:
    specs = [unit.style.spec for unit in units]
    memories = [memory_of(part) for spec in specs for part in (spec.optimizer, spec.grads, spec.params)]
    disk = next((memory for memory in memories if isinstance(memory, Disk)), Disk(""))
    widths = {unit: sum(slab.dtype.itemsize for slab in slabs.values()) for unit, slabs in units.items()}
    useful = max((len(unit.owned) + PAGE_NUMEL) * width for unit, width in widths.items())
    nbytes = max(min(disk.buffer_bytes, useful), PAGE_NUMEL * max(widths.values()))
    tiles = sum(
        len(unit.owned) // (nbytes // width // PAGE_NUMEL * PAGE_NUMEL) + 1 for unit, width in widths.items()
    )
    count = min(disk.buffer_count, tiles + 1)
    pin = is_accelerator(compute) and Host(pin=False) not in memories
    return [allocate(nbytes, torch.uint8, device, pin=pin) for _ in range(count)]
