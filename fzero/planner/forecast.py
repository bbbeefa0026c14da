"""What the planner found, as plain data and as tables."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

from fzero.errors import check_number
from fzero.planner.timing import Timing


@dataclass(frozen=True)
class Bytes:
    """Of one rank. A job on CPUs has all its RAM under `device`."""

    device: int = 0
    host: int = 0
    disk: int = 0


def within(used: Bytes, limits: Mapping[str, float | None]) -> bool:
    """`limits` are by field, and None is no limit."""
    given = {name: check_number("fits", name, limit) for name, limit in limits.items() if limit is not None}
    return all(getattr(used, name) <= limit for name, limit in given.items())


@dataclass(frozen=True)
class Collective:
    """`calls` equal collectives among `ranks` ranks. Sizes are those of one call."""

    name: str
    ranks: int
    dtype: str
    nbytes: int  # of the whole tensor
    sent_bytes: int
    calls: int


@dataclass(frozen=True)
class Kernel:
    """`calls` runs of a fused kernel on the "device" or the "host", over `elements` in all."""

    name: str
    on: str
    calls: int
    elements: int


@dataclass(frozen=True)
class Forecast:
    """One rank's memory, and what it does in a steady step. It prints as tables.

    >>> forecast = fz.plan(fz.adam(1e-3), {"w": torch.empty(1000, device="meta")}, world_size=2)
    >>> forecast.state["optimizer"]
    Bytes(device=8000, host=0, disk=0)
    """

    parameters: int
    world_size: int
    device: str
    state: Mapping[str, Bytes]  # "params", "grads" and "optimizer", which has the masters
    peak: Bytes
    collectives: tuple[Collective, ...]
    kernels: tuple[Kernel, ...]
    votes: int
    timing: Timing | None = None  # if `plan` was given rates

    @property
    def state_bytes(self) -> int:
        """Parameters, gradients and optimizer state, wherever they lie."""
        return sum(sum(astuple(part)) for part in self.state.values())

    @property
    def peak_bytes(self) -> int:
        """The most that is on the device during a step."""
        return self.peak.device

    @property
    def sent_bytes(self) -> int:
        """What a ring sends from this rank in a step."""
        return sum(each.calls * each.sent_bytes for each in self.collectives)

    def fits(
        self, device: float | None = None, *, host: float | None = None, disk: float | None = None
    ) -> bool:
        """Whether the peak is within these bytes a rank. None is no limit. A CPU is its own host."""
        used = replace(self.peak, host=self.peak.device) if self.device == "cpu" else self.peak
        return within(used, {"device": device, "host": host, "disk": disk})

    def as_dict(self) -> dict[str, Any]:
        """All the figures, ready for JSON."""
        totals = ("state_bytes", "peak_bytes", "sent_bytes")
        figures = {name: getattr(self, name) for name in totals} | asdict(replace(self, timing=None))
        return figures | {"timing": self.timing and self.timing.as_dict()}

    def __str__(self) -> str:
        memory = [
            (name, *map(size, astuple(part))) for name, part in (*self.state.items(), ("peak", self.peak))
        ]
        sends = [
            (f"{c.name} {c.dtype}", c.ranks, size(c.nbytes), c.calls, size(c.calls * c.sent_bytes))
            for c in self.collectives
        ]
        total = ("all", "", "", sum(each.calls for each in self.collectives), size(self.sent_bytes))
        parts = [
            f"{self.parameters:,} parameters; world size {self.world_size:,}; {self.device}",
            table([("memory a rank", "device", "host", "disk"), *memory]),
            table([("collectives a step", "ranks", "size", "calls", "sent"), *sends, total]),
            f"votes a step: {self.votes}",
            table([("kernels a step", "on", "calls", "elements"), *map(astuple, self.kernels)]),
        ]
        if self.timing:
            parts.append(_timing_table(self.timing))
        return "\n\n".join(parts)


def _timing_table(timing: Timing) -> str:
    times = {f"compute: {kind}": seconds for kind, seconds in timing.compute.items()}
    times |= {f"stall: {cause}": seconds for cause, seconds in timing.stalls.items()}
    times["all"] = timing.step_seconds
    text = table([("simulated step", "ms"), *((name, milliseconds(each)) for name, each in times.items())])
    speed = timing.tokens_per_second
    return text if speed is None else f"{text}\n\nsimulated tokens a second, of all ranks: {speed:,.0f}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f}"


def size(nbytes: int) -> str:
    """In powers of 1,000."""
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "kB")):
        if round(nbytes / 10**power, 4) >= 1:
            return f"{nbytes / 10**power:.1f} {unit}"
    return f"{nbytes} B" if nbytes else "-"


def table(rows: Sequence[Sequence[str | int]]) -> str:
    """Columns that never wrap. The first is set to the left, and the others to the right."""
    cells = [[cell if isinstance(cell, str) else f"{cell:,}" for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in cells
    )
