"""A live state in a checkpoint's terms, and `aggregate`, which gives the same views of both."""

import json
from typing import Any

import torch

from fzero.checkpoint import archives, formats
from fzero.checkpoint.contents import Checkpoint, Stored, joined, runs
from fzero.executor.entries import Entry
from fzero.executor.state import TrainState, store_of
from fzero.executor.store import Store

SCALER = ("loss_scale", "clean", "grace")
_SAMPLE = 8


def entries(store: Store) -> list[Entry]:
    """What a checkpoint is made of. As in a state dict, that leaves out buffers that are not persistent."""
    return [entry for entry in store.entries.values() if entry.persistent]


def scales_dynamically(store: Store) -> bool:
    scaler = store.plan.precision.loss_scale
    return scaler.minimum < scaler.maximum


def optimizers(store: Store) -> dict[str, str]:
    return {path: c.optimizer.name for c in store.plan.cohorts if c.optimizer for path in c.paths}


def summary(store: Store) -> dict[str, Any]:
    """All but the tensors, as a copy in JSON's types. A static loss scale is configuration, not state."""
    dynamic = scales_dynamically(store)
    counters = {name: value.item() for name, value in store.counters.items() if dynamic or name not in SCALER}
    return {
        "world_size": store.team.size,
        "counters": counters | {"calls": store.history.calls, "seed": store.history.seed},
        "optimizers": optimizers(store),
        "schedules": json.loads(json.dumps(store.history.schedules)),
    }


def sample(entry: Entry) -> dict[int, float]:
    """Of a few evenly spaced values, those that this rank holds, by their number."""
    count = min(_SAMPLE, entry.numel)
    places = {number: (2 * number + 1) * entry.numel // (2 * count) for number in range(count)}
    return {
        number: entry.read(at, at + 1).cpu().to(torch.complex128).real.nan_to_num().item()
        for number, at in places.items()
        if entry.start <= at < entry.stop
    }


def aggregate(source: formats.PathLike | TrainState, *, tag: str | int | None = None) -> Checkpoint:
    """The whole of a checkpoint of fzero, DeepSpeed or ORTTrainer, in one process with no process group.

    The result has `.weights(dtype=None)`, `.moments()`, `.partitions()`, `.step`, `.counters` and `.extra`.
    `source` may also be a live state. All ranks then call this, and each gets a copy in host memory.

    >>> _ = fz.save("run", fz.init(fz.adam(0.1), {"w": torch.ones(2)}))
    >>> whole = fz.aggregate("run")
    >>> whole.step, whole.weights(), whole.moments()["w"]["mu"]
    (0, {'w': tensor([1., 1.])}, tensor([0., 0.]))
    >>> whole.partitions()["w"]["mu"].pieces
    (Piece(rank=0, start=0, stop=2),)
    """
    if not isinstance(source, TrainState):
        checkpoint = formats.open_checkpoint(formats.as_path("aggregate", source), tag)
        archives.check(checkpoint.archives)
        return checkpoint
    store = store_of(source)
    with store.team.together("unshard"):
        held = entries(store)
        wholes = [_own_part(entry) for entry in held]
    ranges = store.team.exchange(
        [(entry.start, entry.stop if entry.primary else entry.start) for entry in held]
    )
    tensors = []
    for entry, whole, spans in zip(held, wholes, zip(*ranges, strict=True), strict=True):
        _add_up(store, whole)
        ranks = sorted(range(len(spans)), key=spans.__getitem__)
        pieces = joined(((rank, whole[slice(*spans[rank])]) for rank in ranks), 0, entry.numel)
        tensors.append(
            Stored(entry.path, entry.slot, entry.kind, entry.shape, entry.dtype, pieces, entry.aliases)
        )
    return Checkpoint("a live state", "fzero", tensors=tuple(tensors), extra=source.extra, **summary(store))


def _own_part(entry: Entry) -> torch.Tensor:
    """The whole tensor, with zeros where another rank is primary."""
    whole = torch.zeros(entry.numel, dtype=entry.dtype, device="cpu")
    for start, stop in runs(entry.start, entry.stop, entry.dtype) if entry.primary else ():
        whole[start:stop] = entry.read(start, stop)
    return whole


def _add_up(store: Store, whole: torch.Tensor) -> None:
    """One rank has each byte and the others have 0, so a sum of bytes is exact for every dtype."""
    for start, stop in runs(0, len(whole), whole.dtype):
        part = whole[start:stop].view(torch.uint8)
        total = part.to(store.device)
        store.site.everyone.all_reduce(total)()
        part.copy_(total)
