"""Simulated time on one GPU: a compute stream, and lanes of transfers that share its links.

The rules are NCCL's. A transfer starts after the compute that was queued before it, and after the transfer
before it in its lane. A wait for it holds up the compute stream. The host queues work in no time.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

COMPUTE, STALLS = "compute", "stalls"  # the two lanes of the compute stream
_INSTANT = 1e-12  # seconds; less than this is a rounding error


class Span(NamedTuple):
    """A stretch of one lane, in seconds."""

    lane: str
    name: str
    start: float
    seconds: float


@dataclass(eq=False)
class Transfer:
    name: str
    left: float  # the seconds that it still needs at full speed
    usage: Mapping[str, float]  # the fraction of each link that it takes at full speed
    after: "Transfer | None"  # one in another lane, which must end first
    start: float | None = None
    done: bool = False


class Clock:
    """`now` is the end of all that is queued on the compute stream. The transfers have got as far."""

    def __init__(self) -> None:
        self.now = 0.0
        self.spans: list[Span] = []
        self.totals: Counter[tuple[str, str]] = Counter()  # seconds, by COMPUTE and kind or STALLS and cause
        self._lanes: dict[str, deque[Transfer]] = defaultdict(deque)

    def compute(self, kind: str, name: str, seconds: float) -> None:
        self._occupy(COMPUTE, kind, name, seconds)

    def idle(self, cause: str, name: str, seconds: float) -> None:
        """The device waits for work that runs elsewhere."""
        self._occupy(STALLS, cause, name, seconds)

    def start(
        self,
        lane: str,
        name: str,
        busy: Mapping[str, float],
        latency: float = 0.0,
        after: Transfer | None = None,
    ) -> Transfer:
        """Queues a transfer that would keep each link `busy` for so many seconds, if it had them alone."""
        seconds = latency + max(busy.values())
        usage = {link: each / seconds for link, each in busy.items() if each}
        self._lanes[lane].append(transfer := Transfer(name, seconds, usage, after))
        return transfer

    def wait(self, transfer: Transfer) -> None:
        start = self.now
        while not transfer.done:
            self._advance(float("inf"))
        self._note(STALLS, transfer.name, transfer.name, start)

    def _occupy(self, lane: str, kind: str, name: str, seconds: float) -> None:
        start = self.now
        while seconds > 0:
            seconds -= self._advance(seconds)
        self._note(lane, kind, name, start)

    def _note(self, lane: str, kind: str, name: str, start: float) -> None:
        if self.now > start:
            self.totals[lane, kind] += self.now - start  # type: ignore[assignment]
            self.spans.append(Span(lane, name, start, self.now - start))

    def _advance(self, most: float) -> float:
        """Moves on by `most` seconds, or until the next transfer ends. Returns how far that was."""
        heads = {lane: queue[0] for lane, queue in self._lanes.items() if queue}
        if not heads:
            self.now += most
            return most
        running = {lane: each for lane, each in heads.items() if each.after is None or each.after.done}
        speeds = fair_speeds(list(running.values()))
        seconds = min([most, *(each.left / speed for each, speed in speeds.items())])
        for lane, each in running.items():
            each.start = self.now if each.start is None else each.start
            each.left -= seconds * speeds[each]
            if each.left < _INSTANT:
                each.done, each.after = True, None
                self._lanes[lane].popleft()
                self.spans.append(Span(lane, each.name, each.start, self.now + seconds - each.start))
        self.now += seconds
        return seconds


def fair_speeds(transfers: Sequence[Transfer]) -> dict[Transfer, float]:
    """Each one's fraction of its full speed. All speed up alike, until a link that they use is full."""
    speeds: dict[Transfer, float] = {}
    while rising := [each for each in transfers if each not in speeds]:
        limits = {}
        for link in {link for each in rising for link in each.usage}:
            taken = sum(speed * each.usage.get(link, 0.0) for each, speed in speeds.items())
            limits[link] = (1 - taken) / sum(each.usage.get(link, 0.0) for each in rising)
        lowest = min([1.0, *limits.values()])
        full = {link for link, limit in limits.items() if limit == lowest}
        speeds |= {each: lowest for each in rising if lowest == 1 or full & each.usage.keys()}
    return speeds
