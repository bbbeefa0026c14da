"""What the executor meets in a dry run: ranks, kernels and storage that take notes and do no work."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fzero.comm import transports
from fzero.comm.calls import Call
from fzero.comm.channel import Channel
from fzero.comm.collectives import Group
from fzero.comm.control import ControlGroup, Extremes
from fzero.comm.meetings import Request, Wish
from fzero.layout.units import cut
from fzero.lowering.plan import Plan, SlabKey
from fzero.planner.clock import Transfer
from fzero.planner.costs import Costs
from fzero.planner.meter import META, Meter
from fzero.storage.device import HOST
from fzero.storage.slab import Slab, SlabSpec, Wait, no_wait
from fzero.storage.swap import aligned_empty
from fzero_kernels.lists import shape_of_sums


@dataclass(frozen=True)
class Notes:
    """`events` counts ("vote",), ("collective", *what), ("kernel", *which) and ("elements", *which).

    With `costs`, all work also goes on their clock.
    """

    meter: Meter = field(default_factory=Meter)
    costs: Costs | None = None
    events: Counter[tuple[Any, ...]] = field(default_factory=Counter)

    def collective(self, name: str, tensor: Tensor, ranks: int, sent_bytes: int) -> None:
        dtype = str(tensor.dtype).removeprefix("torch.")
        self.events["collective", name, ranks, dtype, tensor.nbytes, sent_bytes] += 1


class DryControl(ControlGroup):
    """One rank, with whom all the others always agree. Its groups use the real transports, on no wire."""

    def __init__(self, plan: Plan, notes: Notes) -> None:
        super().__init__(alone=True)
        self.rank, self.size, self.alone = plan.rank, plan.world_size, plan.world_size == 1
        self._device_type, self._mesh, self._notes = plan.device_type, plan.mesh, notes
        self._last: Sequence[int] = ()  # what it gathered

    def group(
        self, rows: list[list[int]], device_type: str, purpose: str = "tensors", largest: int = 0
    ) -> Group:
        row = next(row for row in rows if self.rank in row)
        if len(row) == 1:
            return Group()
        kind = transports.choose(self._device_type, len(row))
        wire = cast(ProcessGroup, _Wire(row.index(self.rank), len(row), self._notes.meter))
        channel = _DryChannel(row, self.rank, purpose, self._notes)
        return _DenseGroup(kind(cast(Channel, channel), *[wire] * kind.connections), channel.record)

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
        last, self._last = self._last, numbers
        if isinstance(numbers, Request):
            # Only the ranks that it meets ask too, as a meeting takes time for each that does.
            table = [list(Request(Wish.DONE, numbers.microbatch))] * self.size
            for rank in self._partners(numbers):
                table[rank] = list(numbers)
            return table
        table = [list(numbers)] * self.size
        if isinstance(last, Request) and last.wish == Wish.RAGGED:
            # These are its sizes. Each rank sends back as many rows as it gets, so that round trips add up.
            for rank, rows in zip(self._partners(last), numbers, strict=True):
                table[rank] = [rows] * len(numbers)
        return table

    def _partners(self, request: Request) -> list[int]:
        rows = self._mesh.rows(self._mesh.names[request.axis - 1] if request.axis else None)
        return rows[(rows == self.rank).any(1)][0].tolist()


class _DryChannel:
    """One communicator, and so one lane of the clock. A group records a collective, then starts it."""

    def __init__(self, ranks: list[int], rank: int, purpose: str, notes: Notes) -> None:
        self._ranks, self._rank, self._notes = ranks, rank, notes
        shown = ranks if len(ranks) <= 3 else [*ranks[:2], "...", ranks[-1]]
        self._lane = f"{purpose} among ranks {', '.join(map(str, shown))}"
        self._latest: Transfer | None = None

    def record(self, name: str, tensor: Tensor, ranks: int, sent_bytes: int) -> None:
        self._notes.collective(name, tensor, ranks, sent_bytes)
        if costs := self._notes.costs:
            self._latest = costs.collective(self._lane, name, self._ranks, self._rank, sent_bytes)

    def start(self, group: ProcessGroup, action: Callable[[], object]) -> Transfer | None:
        action()
        return self._latest

    def wait(self, work: Transfer | None) -> None:
        if work and (costs := self._notes.costs):
            costs.clock.wait(work)

    def detach(self, work: Transfer | None) -> Wait:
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
        passes = {name: 1 if name in ("grads", "copies") else 2 for name in lists}  # the rest is also written
        nbytes = sum(passes[name] * each.numel * each.dtype.itemsize for name, each in lists.items())
        self._note(kernel.formula.__name__, first.device, first.numel, nbytes)
        self.notes.meter.touch(*map(tuple, lists.values()))
        return torch.zeros(shape_of_sums(first, kernel.sums), dtype=torch.float64, device=first.device)

    def scale_into(self, dst: Tensor, src: Tensor, weight: Any, add: bool) -> None:
        self._note("scale_into", dst.device, dst.numel(), src.nbytes + (1 + add) * dst.nbytes)
        self.notes.meter.touch(dst, src)

    def _note(self, name: str, device: torch.device, elements: int, nbytes: int) -> None:
        where = "device" if device == META else "host"
        self.notes.events["kernel", name, where] += 1
        self.notes.events["elements", name, where] += elements
        if self.notes.costs:
            self.notes.costs.kernel(name, nbytes, on_host=where == "host")


class _DrySlab(Slab):
    """`homes` has a tensor for each device on which the real slab can be viewed."""

    def __init__(self, spec: SlabSpec, tier: str, homes: dict[torch.device, Tensor], notes: Notes) -> None:
        super().__init__(spec)
        self._tier, self._homes, self._notes = tier, homes, notes
        self._latest: Transfer | None = None
        self.tensor = next(iter(homes.values()), None)

    def view(self, part: range, device: torch.device) -> Tensor | None:
        return cut(self._homes[device], self.span, part) if device in self._homes else None

    def read(self, part: range, out: Tensor) -> Wait:
        return self._copy(out, inbound=False)

    def write(self, part: range, src: Tensor) -> Wait:
        return self._copy(src, inbound=True)

    def _copy(self, tensor: Tensor, inbound: bool) -> Wait:
        self._notes.meter.touch(tensor)
        costs, place = self._notes.costs, "device" if tensor.is_meta else "host"
        if costs is None:
            return no_wait
        if place == self._tier:
            costs.kernel("copy", 2 * tensor.nbytes, on_host=place == "host")
            return no_wait
        source, target = (place, self._tier) if inbound else (self._tier, place)
        self._latest = costs.copy(source, target, tensor.nbytes, after=self._latest)
        return partial(costs.clock.wait, self._latest)


def dry_slabs(plan: Plan, notes: Notes) -> dict[SlabKey, Slab]:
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
            notes.meter.ignore(tensor)
        slabs[key] = _DrySlab(spec, places[key], homes, notes)
    return slabs
