"""Flat tensors that look the same whether they lie on the device, in host memory or on disk."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from fzero.layout.spec import Disk, Host, Memory
from fzero.layout.units import cut, round_up
from fzero.storage.pool import allocate
from fzero.storage.swap import PAGE, SwapFile

Wait = Callable[[], Any]
Key = TypeVar("Key", bound=Hashable)
HOST = torch.device("cpu")
_CHUNK = 1 << 22  # elements that a copy between slabs holds at once


@dataclass(frozen=True)
class SlabSpec:
    span: range  # the elements that it holds, of some larger flat tensor
    dtype: torch.dtype
    memory: Memory

    @property
    def nbytes(self) -> int:
        return len(self.span) * self.dtype.itemsize


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def transfer(dst: Tensor, src: Tensor) -> Wait:
    """Starts a copy. Between host and GPU it runs beside the compute stream, after the work queued there."""
    if dst.is_cuda == src.is_cuda:
        dst.copy_(src)
        return lambda: None
    device = dst.device if dst.is_cuda else src.device
    side = _side_stream(device)
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):
        dst.copy_(src, non_blocking=True)
    copied = side.record_event()
    # Naming both tensors keeps their memory from being reused while the copy runs.
    return lambda: (copied.synchronize(), dst, src)


class Slab:
    """`read` and `write` start a transfer of the elements `part`; `get` and `put` also wait for it."""

    tensor: Tensor | None = None

    def __init__(self, spec: SlabSpec) -> None:
        self.span, self.dtype = spec.span, spec.dtype

    def read(self, part: range, out: Tensor) -> Wait:
        raise NotImplementedError

    def write(self, part: range, src: Tensor) -> Wait:
        raise NotImplementedError

    def view(self, part: range, device: torch.device) -> Tensor | None:
        """The elements themselves, if they lie on `device`."""
        return (
            cut(self.tensor, self.span, part)
            if self.tensor is not None and self.tensor.device == device
            else None
        )

    def get(self, part: range) -> Tensor:
        """The elements, as a view where that is possible."""
        if self.tensor is not None:
            return cut(self.tensor, self.span, part)
        out = allocate(len(part), self.dtype, HOST)
        if part:
            self.read(part, out)()
        return out

    def put(self, part: range, values: Tensor) -> None:
        if part:
            self.write(part, values.detach().reshape(-1).to(self.dtype).contiguous())()

    def copy_from(self, other: "Slab", part: range) -> None:
        for start in range(part.start, part.stop, _CHUNK):
            chunk = range(start, min(start + _CHUNK, part.stop))
            self.put(chunk, other.get(chunk))


class RamSlab(Slab):
    tensor: Tensor

    def __init__(self, spec: SlabSpec, device: torch.device) -> None:
        super().__init__(spec)
        pin = device.type == "cuda" and spec.memory is not None and getattr(spec.memory, "pin", True)
        self.tensor = allocate(len(spec.span), spec.dtype, device if spec.memory is None else HOST, pin=pin)

    def read(self, part: range, out: Tensor) -> Wait:
        return transfer(out, self.get(part))

    def write(self, part: range, src: Tensor) -> Wait:
        return transfer(self.get(part), src)


class DiskSlab(Slab):
    def __init__(self, spec: SlabSpec, file: SwapFile, offset: int) -> None:
        super().__init__(spec)
        self._file, self._offset = file, offset

    def read(self, part: range, out: Tensor) -> Wait:
        if out.is_cpu:
            return self._file.read(self._at(part), out).result
        staged = torch.empty(len(part), dtype=self.dtype, pin_memory=True)
        loaded = self._file.read(self._at(part), staged)
        return lambda: (loaded.result(), transfer(out, staged)())

    def write(self, part: range, src: Tensor) -> Wait:
        if not src.is_cpu:
            staged = torch.empty(len(part), dtype=self.dtype, pin_memory=True)
            transfer(staged, src)()
            src = staged
        return self._file.write(self._at(part), src).result

    def _at(self, part: range) -> int:
        return self._offset + (part.start - self.span.start) * self.dtype.itemsize


def spend_caches(specs: Mapping[Key, SlabSpec]) -> dict[Key, SlabSpec]:
    """Moves the first slabs of each disk to host memory, as far as its `cache_size` goes."""
    used: dict[Disk, int] = defaultdict(int)
    placed = dict(specs)
    for key, spec in specs.items():
        if isinstance(spec.memory, Disk) and used[spec.memory] + spec.nbytes <= spec.memory.cache_size:
            used[spec.memory] += spec.nbytes
            placed[key] = SlabSpec(spec.span, spec.dtype, Host())
    return placed


def create(specs: Mapping[Key, SlabSpec], device: torch.device) -> dict[Key, Slab]:
    """Slabs of zeros. Those on one disk share a file, so that a lack of space shows at once and in full."""
    sizes: dict[Disk, int] = defaultdict(int)
    offsets = {}
    for key, spec in specs.items():
        if isinstance(spec.memory, Disk):
            offsets[key] = sizes[spec.memory]
            sizes[spec.memory] += round_up(spec.nbytes, PAGE)
    files = {
        disk: SwapFile(
            disk.path, size, block_size=disk.block_size, queue_depth=disk.queue_depth, threads=disk.threads
        )
        for disk, size in sizes.items()
    }
    return {
        key: DiskSlab(spec, files[spec.memory], offsets[key])
        if isinstance(spec.memory, Disk)
        else RamSlab(spec, device)
        for key, spec in specs.items()
    }
