"""How fast a device computes, and how fast its links carry bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

from fzero.errors import FzeroError, check_count, check_number


@dataclass(frozen=True)
class Rates:
    """What one GPU sustains: operations or bytes a second, and for a link in each direction."""

    matmul: float  # on 16-bit numbers
    matmul_fp32: float
    attention: float
    memory: float
    link: float  # to the other GPUs of its node
    network: float  # its share of the node's adapters
    bus: float  # to and from the host's memory
    host_memory: float  # its share of it
    disk: float  # its share, for reads and writes together
    latency: float  # seconds for each hop of a ring
    node_size: int

    def ring_seconds(self, ranks: Sequence[int], rank: int, sent_bytes: int) -> dict[str, float]:
        """How long a collective among `ranks` would keep each link of `rank` busy, if it had them alone."""
        local = sum(other // self.node_size == rank // self.node_size for other in ranks)
        # NCCL runs a ring for each local rank, and each ring leaves the node through another adapter.
        leaving = 0.0 if local == len(ranks) else sent_bytes / local
        return {"link": (sent_bytes - leaving) / self.link, "network": leaving / self.network}

    def all_to_all_seconds(self, ranks: Sequence[int], rank: int, sent_bytes: int) -> dict[str, float]:
        """The same if each rank gets an equal part. No neighbour relays any, so more leaves a node."""
        remote = sum(other // self.node_size != rank // self.node_size for other in ranks)
        leaving = sent_bytes * remote / (len(ranks) - 1)
        return {"link": (sent_bytes - leaving) / self.link, "network": leaving / self.network}


_H100 = Rates(
    matmul=650e12,
    matmul_fp32=50e12,
    attention=400e12,
    memory=2.6e12,
    link=360e9,
    network=45e9,
    bus=50e9,
    host_memory=40e9,
    disk=3e9,
    latency=3e-6,
    node_size=8,
)
# Assumed, not measured: a usual share of the makers' peak figures, for nodes of eight with an adapter each.
PRESETS = {
    "a100": replace(
        _H100,
        matmul=240e12,
        matmul_fp32=18e12,
        attention=190e12,
        memory=1.7e12,
        link=230e9,
        network=23e9,
        bus=24e9,
        host_memory=30e9,
    ),
    "h100": _H100,
    "h200": replace(_H100, memory=4e12),
}


def read_rates(given: str | Mapping[str, str | float]) -> Rates:
    """From a preset's name, or from some rates by name. The others are those of "preset", or of an H100."""
    if not isinstance(given, str | Mapping):
        raise FzeroError(f"plan: rates must be one of {list(PRESETS)} or a dict of numbers, not {given!r}")
    own = {"preset": given} if isinstance(given, str) else dict(given)
    preset = own.pop("preset", "h100")
    if not isinstance(preset, str) or preset.lower() not in PRESETS:
        raise FzeroError(
            f"plan: there are no rates for {preset!r}; take one of {list(PRESETS)}, or give numbers"
        )
    rates, names = PRESETS[preset.lower()], [field.name for field in fields(Rates)]
    for name, value in own.items():
        if name not in names:
            raise FzeroError(f"plan: {name!r} is not a rate; the rates are {', '.join(names)}")
        if name == "node_size":
            rates = replace(rates, node_size=check_count("plan", name, value))
        elif name == "latency":
            rates = replace(rates, latency=check_number("plan", "the latency, in seconds,", value, high=1))
        else:  # the bound catches a rate that was given in GB/s or TFLOPS
            number = check_number(
                "plan", f"the rate {name!r}, in bytes or operations a second,", value, low=1e5
            )
            rates = replace(rates, **{name: number})  # type: ignore[arg-type]
    return rates
