"""Checksums of a state: one that is equal under every layout, and a check of replicas against each other.

CRC-32s of ranges combine into that of their tensor, wherever the ranges end. A manifest holds such checksums
already, so the digest of a checkpoint reads no tensor.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from zlib_ng.zlib_ng import crc32_combine

from fzero.api.call import control_of, open_call
from fzero.checkpoint import files, formats, live
from fzero.checkpoint.contents import Checkpoint, Checksum, Stored, label, listing, runs
from fzero.checkpoint.share import Share
from fzero.comm.calls import collective, on_all_ranks
from fzero.errors import FzeroError
from fzero.state.store import Store
from fzero.state.tensors import LogicalTensor
from fzero.state.train_state import TrainState, store_of


def digest(source: TrainState | formats.PathLike, *, tag: str | int | None = None) -> str:
    """Sixteen hex digits that are equal for equal weights, optimizer state, buffers and counters.

    They do not depend on the layout. `source` is a state, for which all ranks call this, or a directory of
    checkpoints, of which only a manifest is read. `fzero inspect` prints it too.

    >>> state = fz.init(fz.adam(0.1), {"w": torch.ones(2)})
    >>> fz.digest(state) == fz.digest(fz.save("run", state))
    True
    """
    if isinstance(source, TrainState):
        return _of_state(source)
    return of_checkpoint(formats.open_checkpoint(formats.as_path("digest", source), tag))


def of_checkpoint(checkpoint: Checkpoint) -> str:
    if not checkpoint.format.startswith("fzero"):
        raise FzeroError(f"a checkpoint of {checkpoint.format} has no digest; take that of the loaded state")
    if any(tensor.sample is not None for tensor in checkpoint.tensors):
        raise FzeroError(
            "a checkpoint without its frozen leaves has no digest; take that of the loaded state"
        )
    sums = [[each for piece in tensor.pieces for each in piece.checksums()] for tensor in checkpoint.tensors]
    births = [tensor.birth for tensor in checkpoint.tensors]
    return _join(checkpoint.tensors, sums, births, checkpoint.counters, checkpoint.hyperparams)


@collective("digest")
def _of_state(state: TrainState) -> str:
    control, store = control_of([state]), store_of(state)
    open_call(control, [store])
    own, joined = Share(store, None, frozen=True, snapshot=False).checksums(), ""
    control.vote()
    reports = control.collect(own)
    if control.rank == 0:
        tensors, head = live.saved_tensors(store), live.summary(store)
        ranges = (sorted(report[at] for report in reports if at in report) for at in range(len(tensors)))
        births = [store.history.births.get((held.path, held.slot), 0) for held in tensors]
        sums = [[checksum for _, checksum in each] for each in ranges]
        joined = _join(tensors, sums, births, head["counters"], head["hyperparams"])
    return control.first(joined)


def _join(
    tensors: Sequence[Stored | LogicalTensor],
    sums: Sequence[Iterable[Checksum]],
    births: Sequence[int],
    counters: Mapping[str, Any],
    hyperparams: Mapping[str, float],
) -> str:
    records = []
    for tensor, checksums, birth in zip(tensors, sums, births, strict=True):
        crc = 0
        for each in checksums:
            crc = crc32_combine(crc, each.crc, each.nbytes)
        records.append((tensor.path, tensor.slot, tensor.shape, str(tensor.dtype), birth, crc))
    text = json.dumps([sorted(records), dict(counters), dict(hyperparams)], sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


@collective("check_replicas")
def check_replicas(state: TrainState) -> None:
    """Raises on all ranks if copies of one value differ, and names the ranks that are in the minority.

    All ranks call it. It compares checksums of all that several ranks hold: weights, optimizer state, merged
    buffers and counters. They drift apart through faulty hardware, or a `replace` with unlike values.

    >>> fz.check_replicas(fz.init(fz.adam(0.1), {"w": torch.ones(2)}))
    """
    control, store = control_of([state]), store_of(state)
    open_call(control, [store])
    with control.together():
        own = dict(_copies(store))
    if problem := control.first(_drift(control.collect(own))):
        raise on_all_ranks(FzeroError(f"{problem}; load a checkpoint, and check that device"))


Copy = tuple[str, int, int]  # what it is, its block, and where in that it starts


def _copies(store: Store) -> Iterator[tuple[Copy, int]]:
    plan = store.plan
    yield ("the counters", 0, 0), files.checksum(x.view(1) for x in store.counters).crc
    for held in store.tensors.values():
        unit = plan.locations[held.path].unit if held.slot == "param" else held.divided
        unmerged = unit and unit.policy.kind == "buffer" and unit.policy.merge == "none"
        replicas = plan.grid(unit).replicas if unit else plan.world_size
        if replicas > 1 and held.start < held.stop and not unmerged:
            chunks = (held.read(*run) for run in runs(held.start, held.stop, held.dtype))
            yield (label(held.slot, held.path), held.block.index, held.start), files.checksum(chunks).crc
    for path, (unit, segment) in plan.locations.items():
        if not unit.lazy and (unit.divided or plan.has_master(unit)):
            weights = store.weights(unit).get(range(segment.start, segment.stop))
            chunks = (weights[start:stop] for start, stop in runs(0, len(weights), weights.dtype))
            yield (f"the weights of {path!r}", segment.block.index, 0), files.checksum(chunks).crc


def _drift(reports: Sequence[Mapping[Copy, int]]) -> str:
    by_copy: dict[Copy, dict[int, int]] = defaultdict(dict)
    for rank, report in enumerate(reports):
        for copy, crc in report.items():
            by_copy[copy][rank] = crc
    findings: dict[str, list[str]] = defaultdict(list)
    for (name, _, _), crcs in by_copy.items():
        (commonest, votes), *others = Counter(crcs.values()).most_common()
        if others and votes == others[0][1]:
            findings[f"the ranks {list(crcs)} differ, with no majority,"].append(name)
        elif others:
            for rank in (rank for rank, crc in crcs.items() if crc != commonest):
                findings[f"rank {rank} has drifted from its replicas"].append(name)
    return "; ".join(f"{who} in {listing(names, 3)}" for who, names in list(findings.items())[:8])
