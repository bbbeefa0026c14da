"""The tensors of one safetensors file, as deferred tensors that read only what is needed."""

import json
import math
import mmap
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fzero.errors import FzeroError
from fzero.layout.deferred import Deferred
from fzero.layout.formulas import Formula


class Entry(NamedTuple):
    """Where a tensor lies. The library parses the whole header for each read, which is slow for experts."""

    file: Path
    stamp: tuple[int, int]  # the file's size and time when it was first opened
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self, start: int, stop: int) -> Tensor:
        """Flat elements. They are mapped anew each time, so pages that were read do not stay resident."""
        if not self.file.exists() or _stamp(self.file) != self.stamp:
            raise FzeroError(f"{self.file} has changed since it was opened; load the model again")
        if start == stop:
            return torch.empty(0, dtype=self.dtype, device="cpu")
        first = self.offset + start * self.dtype.itemsize
        skipped, size = first % mmap.ALLOCATIONGRANULARITY, (stop - start) * self.dtype.itemsize
        with open(self.file, "rb") as file:
            mapped = mmap.mmap(file.fileno(), skipped + size, access=mmap.ACCESS_COPY, offset=first - skipped)
        data = torch.frombuffer(mapped, dtype=torch.uint8, offset=skipped)
        # Kernels may count on aligned elements, which the format does not promise.
        return (data.clone() if first % self.dtype.itemsize else data).view(self.dtype)

    def whole(self) -> Tensor:
        return self.read(0, math.prod(self.shape)).view(self.shape)


def entries_of(file: Path) -> dict[str, Entry]:
    try:
        stamp = _stamp(file)
        with safe_open(file, "pt") as opened, open(file, "rb") as raw:  # the library checks the header
            size = int.from_bytes(raw.read(8), "little")
            header = json.loads(raw.read(size))
            header.pop("__metadata__", None)
            examples = {fields["dtype"]: name for name, fields in header.items()}
            dtypes = {kind: _dtype(opened, name) for kind, name in examples.items()}
    except (OSError, SafetensorError) as error:
        raise FzeroError(f"cannot read the weights in {file}: {error}") from error
    entries = {}
    for name, fields in sorted(header.items()):
        (begin, end), shape, dtype = fields["data_offsets"], tuple(fields["shape"]), dtypes[fields["dtype"]]
        if end - begin != math.prod(shape) * dtype.itemsize:
            raise FzeroError(f"{name!r} in {file} is {fields['dtype']}, which is packed; use plain weights")
        entries[name] = Entry(file, stamp, 8 + size + begin, shape, dtype)
    return entries


def deferred(entries: dict[str, Entry]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    scaled = any("scale" in name for name in entries)
    for name, entry in entries.items():
        layout = torch.empty(entry.shape, dtype=entry.dtype, device="meta")
        codes = name if are_codes(entry.dtype, scaled) else None
        tensors[name] = Deferred.of(Formula(layout, entry.whole, read=entry.read, codes=codes))
    return tensors


def are_codes(dtype: torch.dtype, scaled: bool) -> bool:
    """8-bit floats are plain weights in a file that has no scales."""
    return dtype in (torch.int8, torch.uint8) or (dtype.is_floating_point and dtype.itemsize == 1 and scaled)


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _dtype(opened: Any, name: str) -> torch.dtype:
    """The library names dtypes in its own way, and an empty slice tells torch's."""
    part = opened.get_slice(name)
    return (part[:0] if part.get_shape() and part.get_shape()[0] else opened.get_tensor(name)).dtype
