"""What one rank writes of a state, and the manifest that the ranks' reports add up to."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from fzero.checkpoint import files, live
from fzero.checkpoint.contents import CHUNK_BYTES, runs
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
        for index, held in enumerate(live.saved_tensors(store)):
            record = {name: getattr(held, name) for name in ("path", "slot", "kind", "shape", "aliases")}
            if birth := store.history.births.get((held.path, held.slot)):
                record["birth"] = birth
            self._tensors.append(record | {"dtype": files.dtype_name(held.path, held.dtype)})
            if held.kind == "frozen" and not frozen:
                self._samples[index] = live.sample(held) if held.primary else {}
            elif held.primary and held.start < held.stop:
                shape = held.shape if held.stop - held.start == held.numel else held.local_shape
                chunks = _snapshot(held) if snapshot else _chunks(held)
                self._streams[index] = files.Stream(f"{held.slot}/{held.path}", shape, held.dtype, chunks)
                self._ranges[index] = {"rank": self._rank, "start": held.start, "stop": held.stop}

    def write(self, folder: Path) -> dict[str, Any]:
        """Writes this rank's file, if it has anything to write, and reports on it."""
        name = f"rank-{self._rank:05d}.safetensors"
        streams, self._streams = self._streams, {}  # A snapshot is freed as soon as it is written.
        if not streams:
            return {"files": {}, "pieces": {}, "samples": self._samples}
        record, places = files.write(folder / name, list(streams.values()))
        pieces = {
            index: {**self._ranges[index], "file": name, **places[s.name]} for index, s in streams.items()
        }
        return {"files": {name: record}, "pieces": pieces, "samples": self._samples}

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
