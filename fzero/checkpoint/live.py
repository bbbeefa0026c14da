"""A live state in a checkpoint's terms, and `aggregate`, which gives the same views of both."""

import json
from typing import Any

import torch

from fzero.checkpoint import archives, formats
from fzero.checkpoint.contents import Checkpoint, Stored, joined
from fzero.comm.calls import collective
from fzero.state.redistribute import SHARES, WHOLE, redistribute
from fzero.state.store import Store
from fzero.state.tensors import LogicalTensor
from fzero.state.train_state import TrainState, store_of

SCALER = ("loss_scale", "clean", "grace")
_SAMPLE = 8


def saved_tensors(store: Store) -> list[LogicalTensor]:
    """What a checkpoint is made of. As in a state dict, that leaves out buffers that are not persistent."""
    return [held for held in store.tensors.values() if held.persistent]


def scales_dynamically(store: Store) -> bool:
    scaler = store.plan.precision.loss_scale
    return scaler.minimum < scaler.maximum


def optimizers(store: Store) -> dict[str, str]:
    return {path: g.optimizer.name for g in store.plan.groups if g.optimizer for path in g.paths}


def summary(store: Store) -> dict[str, Any]:
    """All but the tensors, as a copy in JSON's types. A static loss scale is configuration, not state."""
    dynamic = scales_dynamically(store)
    counters = {
        name: value.item()
        for name, value in store.counters._asdict().items()
        if dynamic or name not in SCALER
    }
    return {
        "world_size": store.plan.world_size,
        "counters": counters | {"calls": store.history.calls, "seed": store.history.seed},
        "optimizers": optimizers(store),
        "schedules": json.loads(json.dumps(store.history.rounds)),
        "hyperparams": dict(store.history.hyperparams),
    }


def sample(held: LogicalTensor) -> dict[int, float]:
    """Of a few evenly spaced values, those that this rank holds, by their number."""
    count = min(_SAMPLE, held.numel)
    places = {number: (2 * number + 1) * held.numel // (2 * count) for number in range(count)}
    offsets = {n: (held.block.offset(at), held.block.offset(at + 1)) for n, at in places.items()}
    return {
        number: held.read(start, stop).cpu().to(torch.complex128).real.nan_to_num().item()
        for number, (start, stop) in offsets.items()
        if held.start <= start < stop <= held.stop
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
    return _aggregate_live(source)


@collective("unshard")
def _aggregate_live(source: TrainState) -> Checkpoint:
    store = store_of(source)
    control, saved, tensors = store.topology.control, saved_tensors(store), []
    control.vote()
    ranges = control.exchange([_span(held, store.plan.rank) for held in saved])
    for held, spans in zip(saved, zip(*ranges, strict=True), strict=True):
        with store.disk_errors():
            share = held.share()
        whole = redistribute(store.topology, {held: share}, SHARES, WHOLE)[held].cpu().view(-1)
        ranks = sorted(range(len(spans)), key=spans.__getitem__)
        pieces = joined(((rank, whole[slice(*spans[rank])]) for rank in ranks), 0, held.numel)
        tensors.append(Stored(held.path, held.slot, held.kind, held.shape, held.dtype, pieces, held.aliases))
    return Checkpoint("a live state", "fzero", tensors=tuple(tensors), extra=source.extra, **summary(store))


def _span(held: LogicalTensor, rank: int) -> tuple[int, int]:
    """The flat range that counts as this rank's piece. Strided blocks make no ranges, so rank 0 has all."""
    if held.block.strided:
        return 0, held.numel * (rank == 0)
    return held.cover.start, held.cover.stop if held.primary else held.cover.start
