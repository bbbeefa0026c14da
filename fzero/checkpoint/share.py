"""What one rank writes of a state, and the manifest that the ranks' reports add up to."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from fzero.checkpoint import files, live
from fzero.checkpoint.contents import CHUNK_BYTES, Checksum, runs
from fzero.checkpoint.joining import Joiner
from fzero.state.store import Store
from fzero.state.tensors import LogicalTensor
from fzero.storage.pool import allocate


class Share:
    """The ranges for which this rank is primary. With `snapshot` it no longer depends on the state."""

    def __init__(self, store: Store, extra: Any, *, frozen: bool, snapshot: bool) -> None:
        self._rank = store.plan.rank
        self._head = {**live.summary(store), "extra": extra, "block_bytes": files.BLOCK_BYTES}
        self._tensors: list[dict[str, Any]] = []
        # These three are keyed by the tensor's place in the list above.
        self._streams: dict[int, files.Stream] = {}
        self._ranges: dict[int, dict[str, int]] = {}
        self._samples: dict[int, dict[int, float]] = {}
        strided: dict[int, LogicalTensor] = {}
        for index, held in enumerate(live.saved_tensors(store)):
            record = {name: getattr(held, name) for name in ("path", "slot", "kind", "shape", "aliases")}
            if birth := store.history.births.get((held.path, held.slot)):
                record["birth"] = birth
            self._tensors.append(record | {"dtype": files.dtype_name(held.path, held.dtype)})
            if held.kind == "frozen" and not frozen:
                self._samples[index] = live.sample(held) if held.primary else {}
            elif held.block.strided:
                strided[index] = held
            elif held.primary and held.start < held.stop:
                self._add(index, held, held.cover, _snapshot(held) if snapshot else _chunks(held))
        self._joiner, self._snapshot = Joiner(store.topology, strided.values()), snapshot
        self.communicates = bool(strided) and not snapshot  # whether `write` does, on any rank
        places = {held: index for index, held in strided.items()}
        for held in self._joiner.own:
            self._add(places[held], held, range(held.numel), self._joiner.chunks(held))

    def _add(self, index: int, held: LogicalTensor, span: range, chunks: Iterable[torch.Tensor]) -> None:
        shape = held.shape if len(span) == held.numel else (len(span),)
        self._streams[index] = files.Stream(f"{held.slot}/{held.path}", shape, held.dtype, chunks)
        self._ranges[index] = {"rank": self._rank, "start": span.start, "stop": span.stop}

    def join_ahead(self) -> None:
        """Completes a snapshot, which takes collectives if leaves are split. All ranks call it."""
        if self._snapshot:
            self._joiner.finish()

    def write(self, folder: Path) -> dict[str, Any]:
        """Writes this rank's file, if it has anything to write, and reports on it."""
        name = f"rank-{self._rank:05d}.safetensors"
        streams, self._streams = self._streams, {}  # A snapshot is freed as soon as it is written.
        written = files.write(folder / name, list(streams.values())) if streams else None
        self._joiner.finish()
        if written is None:
            return {"files": {}, "pieces": {}, "samples": self._samples}
        record, places = written
        pieces = {
            index: {**self._ranges[index], "file": name, **places[s.name]} for index, s in streams.items()
        }
        return {"files": {name: record}, "pieces": pieces, "samples": self._samples}

    def checksums(self) -> dict[int, tuple[int, Checksum]]:
        """By the tensor's place: the start of the range that `write` would write, and its checksum."""
        sums = {i: (self._ranges[i]["start"], files.checksum(x.chunks)) for i, x in self._streams.items()}
        self._joiner.finish()
        return sums

    def manifest(self, reports: list[dict[str, Any]]) -> dict[str, Any]:
        tensors = []
        for index, record in enumerate(self._tensors):
            pieces = [report["pieces"][index] for report in reports if index in report["pieces"]]
            tensors.append(record | {"pieces": sorted(pieces, key=lambda piece: piece["start"])})
            if index in self._samples:
                values = sorted(item for report in reports for item in report["samples"][index].items())
                tensors[-1]["sample"] = [value for _, value in values]
        written = {name: record for report in reports for name, record in report["files"].items()}
        return {**self._head, "files": written, "tensors": tensors}


def _chunks(held: LogicalTensor) -> Iterator[torch.Tensor]:
    for start, stop in runs(0, held.stop - held.start, held.dtype):
        yield held.read(held.start + start, held.start + stop)


def _snapshot(held: LogicalTensor) -> Iterable[torch.Tensor]:
    copy = allocate(held.stop - held.start, held.dtype, torch.device("cpu"))
    chunks = copy.split(CHUNK_BYTES // held.dtype.itemsize)
    for chunk, values in zip(chunks, _chunks(held), strict=True):
        chunk.copy_(values)
    return chunks
