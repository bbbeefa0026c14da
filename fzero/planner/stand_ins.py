"""What the executor meets in a dry run: ranks, kernels and storage that take notes and do no work."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fzero.comm import transports
from fzero.comm.calls import Call
from fzero.comm.channel import Channel
from fzero.comm.collectives import Group
from fzero.comm.control import ControlGroup, Extremes
from fzero.layout.units import cut
from fzero.lowering.plan import Plan, SlabKey
from fzero.planner.meter import META, Meter
from fzero.storage.device import HOST
from fzero.storage.slab import Slab, SlabSpec, Wait
from fzero.storage.swap import aligned_empty


@dataclass(frozen=True)
class Notes:
    """`events` counts ("vote",), ("collective", *what), ("kernel", *which) and ("elements", *which)."""

    meter: Meter = field(default_factory=Meter)
    events: Counter[tuple[Any, ...]] = field(default_factory=Counter)

    def collective(self, name: str, tensor: Tensor, ranks: int, sent_bytes: int) -> None:
        dtype = str(tensor.dtype).removeprefix("torch.")
        self.events["collective", name, ranks, dtype, tensor.nbytes, sent_bytes] += 1


class DryControl(ControlGroup):
    """One rank, with whom all the others always agree. Its groups use the real transports, on no wire."""

    def __init__(self, rank: int, size: int, device_type: str, notes: Notes) -> None:
        super().__init__(alone=True)
        self.rank, self.size, self.alone = rank, size, size == 1
        self._device_type, self._notes = device_type, notes

    def group(self, rows: list[list[int]], device_type: str, purpose: str = "tensors") -> Group:
        row = next(row for row in rows if self.rank in row)
        if len(row) == 1:
            return Group()
        kind = transports.choose(self._device_type, len(row))
        wire = cast(ProcessGroup, _Wire(row.index(self.rank), len(row), self._notes.meter))
        return _DenseGroup(
            kind(cast(Channel, _DryChannel()), *[wire] * kind.connections), self._notes.collective
        )

    def vote(
        self, *, error: Exception | None = None, timeout: float | None = None, **values: int
    ) -> dict[str, Extremes]:
        if error is not None:
            raise error
        self._notes.events["vote",] += not self.alone
        Call.current().close = self.vote
        return {name: Extremes(value, value) for name, value in values.items()}

    def gather(self, numbers: Sequence[int]) -> list[list[int]]:
        self._notes.events["vote",] += 1
        return [list(numbers)] * self.size


class _DryChannel:
    def start(self, group: ProcessGroup, action: Callable[[], object]) -> object:
        return action()

    def wait(self, work: object) -> None:
        pass

    def detach(self, work: object) -> Wait:
        return lambda: self.wait(work)


class _Wire:
    """A process group on which every operation is over at once. It is its own handle to wait on."""

    def __init__(self, rank: int, size: int, meter: Meter) -> None:
        self.rank, self.size, self._meter = lambda: rank, lambda: size, meter

    def __getattr__(self, name: str) -> Any:
        return self._start

    def _start(self, *args: Any, **options: Any) -> "_Wire":
        self._meter.touch(args)
        return self


class _DenseGroup(Group):
    def all_reduce_rows(self, matrix: Tensor) -> Wait:
        """Which rows hold something depends on the data, so this is the case in which all do."""
        self.all_gather(matrix.new_empty(self.size, dtype=torch.int64))()
        return self.all_reduce(matrix)


@dataclass(frozen=True)
class DryKernels:
    """A backend of `fzero_kernels`. Like the fused ones, it needs no memory besides its operands."""

    notes: Notes

    def run(self, kernel: Any, lists: Mapping[str, Any], hyper: Any, ratios: Any) -> Tensor | None:
        first = next(iter(lists.values()))
        self._note(kernel.formula.__name__, first.device, first.numel)
        self.notes.meter.touch(*map(tuple, lists.values()))
        return torch.zeros(len(first), kernel.sums, dtype=torch.float64, device=first.device)

    def scale_into(self, dst: Tensor, src: Tensor, weight: Any, add: bool) -> None:
        self._note("scale_into", dst.device, dst.numel())
        self.notes.meter.touch(dst, src)

    def _note(self, name: str, device: torch.device, elements: int) -> None:
        where = "device" if device == META else "host"
        self.notes.events["kernel", name, where] += 1
        self.notes.events["elements", name, where] += elements


class _DrySlab(Slab):
    """`homes` has a tensor for each device on which the real slab can be viewed."""

    def __init__(self, spec: SlabSpec, homes: dict[torch.device, Tensor], meter: Meter) -> None:
        super().__init__(spec)
        self._homes, self._meter = homes, meter
        self.tensor = next(iter(homes.values()), None)

    def view(self, part: range, device: torch.device) -> Tensor | None:
        return cut(self._homes[device], self.span, part) if device in self._homes else None

    def read(self, part: range, out: Tensor) -> Wait:
        self._meter.touch(out)
        return lambda: None

    def write(self, part: range, src: Tensor) -> Wait:
        return self.read(part, src)


def dry_slabs(plan: Plan, meter: Meter) -> dict[SlabKey, Slab]:
    """The meter is not to count these, as their sizes are in the plan."""
    in_ram = ("device" if plan.device_type == "cpu" else "host") if plan.offloads else None
    places = {key: plan.tier(spec) for key, spec in plan.slabs.items()}
    # The slabs in RAM share one mapping, whose pages are never touched and so never exist.
    pages = aligned_empty(max([8, *(plan.slabs[key].nbytes for key in places if places[key] == in_ram)]))
    slabs: dict[SlabKey, Slab] = {}
    for key, spec in plan.slabs.items():
        homes = {}
        if places[key] == "device":
            homes[META] = torch.empty(len(spec.span), dtype=spec.dtype, device=META)
        if places[key] == in_ram:
            homes[HOST] = pages[: spec.nbytes].view(spec.dtype)
        for tensor in homes.values():
            meter.ignore(tensor)
        slabs[key] = _DrySlab(spec, homes, meter)
    return slabs
