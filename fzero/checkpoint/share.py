"""What one rank writes of a state, and the manifest that the ranks' reports add up to."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from fzero.checkpoint import files, live
from fzero.checkpoint.contents import CHUNK_BYTES, runs
from fzero.executor.entries import Entry
from fzero.executor.store import Store
from fzero.storage.pool import allocate


class Share:
    """The ranges for which this rank is primary. With `snapshot` it no longer depends on the state."""

    def __init__(self, store: Store, extra: Any, *, frozen: bool, snapshot: bool) -> None:
        self._rank = store.team.rank
        self._head = {**live.summary(store), "extra": extra, "block_bytes": files.BLOCK_BYTES}
        self._tensors: list[dict[str, Any]] = []
        # These three are keyed by the tensor's place in the list above.
        self._streams: dict[int, files.Stream] = {}
        self._ranges: dict[int, dict[str, int]] = {}
        self._samples: dict[int, dict[int, float]] = {}
        for index, entry in enumerate(live.entries(store)):
            record = {name: getattr(entry, name) for name in ("path", "slot", "kind", "shape", "aliases")}
            self._tensors.append(record | {"dtype": files.dtype_name(entry.path, entry.dtype)})
            if entry.kind == "frozen" and not frozen:
                self._samples[index] = live.sample(entry) if entry.primary else {}
            elif entry.primary and entry.start < entry.stop:
                shape = entry.shape if entry.stop - entry.start == entry.numel else entry.local_shape
                chunks = _snapshot(entry) if snapshot else _chunks(entry)
                self._streams[index] = files.Stream(f"{entry.slot}/{entry.path}", shape, entry.dtype, chunks)
                self._ranges[index] = {"rank": self._rank, "start": entry.start, "stop": entry.stop}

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


def _chunks(entry: Entry) -> Iterator[torch.Tensor]:
    for start, stop in runs(0, entry.stop - entry.start, entry.dtype):
        yield entry.read(entry.start + start, entry.start + stop)


def _snapshot(entry: Entry) -> Iterable[torch.Tensor]:
    copy = allocate(entry.stop - entry.start, entry.dtype, torch.device("cpu"))
    chunks = copy.split(CHUNK_BYTES // entry.dtype.itemsize)
    for chunk, values in zip(chunks, _chunks(entry), strict=True):
        chunk.copy_(values)
    return chunks
