"""Flat tensors that look the same whether they lie on the device, in host memory or on disk."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeVar

import torch
from torch import Tensor

from fzero.layout.spec import Disk, Host, Memory
from fzero.layout.units import cut, round_up
from fzero.storage.arena import Arena
from fzero.storage.device import HOST, copy_aside, copy_threads, is_accelerator, pinned_like, record_event
from fzero.storage.pool import allocate
from fzero.storage.swap import PAGE_BYTES, SwapFile
from fzero_kernels.lists import Encoded

Wait = Callable[[], object]  # returns once a transfer is over
Stored = Tensor | Encoded  # elements as they lie in memory
Key = TypeVar("Key", bound=Hashable)
CHUNK = 1 << 22  # elements that a copy into a slab holds at once


@dataclass(frozen=True)
class SlabSpec:
    """A slab before it has memory."""

    span: range  # the elements that it holds, of some larger flat tensor
    dtype: torch.dtype
    memory: Memory
    travels: bool = False  # other ranks read it in collectives

    @property
    def nbytes(self) -> int:
        return len(self.span) * self.dtype.itemsize


def no_wait() -> None:
    """The `Wait` of a transfer that is already over."""


class Slab:
    """`read` and `write` start a transfer of the elements `part`; `get` and `put` also wait for it.

    Keep what they return, and leave the tensor alone, until you have called it. A slab's transfers to and
    from a GPU take effect in the order of the calls. A wait may only order the GPU's stream, so whoever keeps
    a view of a slab calls `settle` before using it again.
    """

    tensor: Tensor | None = None
    damage: str | None = None  # why its values can no longer be trusted, by any state that shares it
    arrival: Wait | None = None  # for a collective that is still filling it
    block = 1  # how many elements must be written together

    def __init__(self, spec: SlabSpec) -> None:
        self.span, self.dtype = spec.span, spec.dtype

    def read(self, part: range, out: Tensor) -> Wait:
        raise NotImplementedError

    def write(self, part: range, src: Tensor) -> Wait:
        raise NotImplementedError

    def settle(self) -> None:
        """Makes the elements safe to use where they lie."""
        if self.arrival is not None:
            self.arrival()
            self.arrival = None

    def view(self, part: range, device: torch.device) -> Tensor | None:
        """The elements themselves, if they lie on `device`."""
        if self.tensor is None or self.tensor.device != device:
            return None
        return self.get(part)

    def layers(self, part: range) -> list[tuple["Slab", range]]:
        """Where the elements lie: here, unless the slab is encoded. They take at most its dtype's bytes."""
        return [(self, part)]

    def join(self, tensors: Sequence[Tensor]) -> Stored:
        """The elements, from a tensor for each of their layers."""
        return tensors[0]

    def stored(self, part: range, device: torch.device) -> Stored | None:
        """As `view`, but perhaps encoded."""
        layers = self.layers(part)
        views = [view for slab, each in layers if (view := slab.view(each, device)) is not None]
        return self.join(views) if len(views) == len(layers) else None

    def get(self, part: range) -> Tensor:
        """The elements, as a view where that is possible."""
        if self.tensor is not None:
            self.settle()
            return cut(self.tensor, self.span, part)
        out = allocate(len(part), self.dtype, HOST)
        if part:
            self.read(part, out)()
        return out

    def put(self, part: range, values: Tensor) -> None:
        if part:
            self.write(part, values.detach().reshape(-1).to(self.dtype).contiguous())()

    def copy_from(self, other: "Slab", part: range) -> None:
        for start in range(part.start, part.stop, CHUNK):
            chunk = range(start, min(start + CHUNK, part.stop))
            self.put(chunk, other.get(chunk))


class RamSlab(Slab):
    """A slab on the device or in host memory. Copies between the two run beside the compute stream."""

    tensor: Tensor

    def __init__(self, spec: SlabSpec, device: torch.device, arena: Arena | None = None) -> None:
        super().__init__(spec)
        pin = is_accelerator(device) and isinstance(spec.memory, Host) and spec.memory.pin
        self._last: list[torch.Event] = []  # the end of the latest copy between host and device
        if arena and spec.travels:
            self.tensor = arena.allocate(len(spec.span), spec.dtype, spec.span.start)
        else:
            home = device if spec.memory is None else HOST
            self.tensor = allocate(len(spec.span), spec.dtype, home, pin=pin)

    def __del__(self) -> None:
        with suppress(Exception):  # the device may have failed, or be gone at exit
            self._await_copies()

    def read(self, part: range, out: Tensor) -> Wait:
        return self._copy(out, self._elements(part, out))

    def write(self, part: range, src: Tensor) -> Wait:
        return self._copy(self._elements(part, src), src)

    def settle(self) -> None:
        super().settle()
        self._await_copies()

    def _await_copies(self) -> None:
        if self._last and self.tensor.is_cpu:
            self._last.pop().synchronize()

    def _elements(self, part: range, other: Tensor) -> Tensor:
        queued = self.tensor.is_cpu and is_accelerator(other.device)  # behind the slab's earlier copies
        return cut(self.tensor, self.span, part) if queued else self.get(part)

    def _copy(self, dst: Tensor, src: Tensor) -> Wait:
        if is_accelerator(dst.device) == is_accelerator(src.device):
            dst.copy_(src)
            return no_wait
        # Queued kernels may still write the device's tensor, or use a freed tensor that had its memory.
        queued = record_event(src.device if dst.is_cpu else dst.device)
        copied = copy_aside(dst, src, queued, *self._last)
        self._last = [copied]
        # If the caller's tensor is the one on the device, only its stream has to wait.
        finish = copied.wait if self.tensor.is_cpu else copied.synchronize
        return lambda kept=(dst, src): finish()  # type: ignore[misc]


class DiskSlab(Slab):
    """A slab at `offset` in a swap file. Data to and from an accelerator passes through pinned memory."""

    def __init__(self, spec: SlabSpec, file: SwapFile, offset: int) -> None:
        super().__init__(spec)
        self._file, self._offset = file, offset
        self._last: list[Future[None]] = []

    def read(self, part: range, out: Tensor) -> Wait:
        if out.is_cpu:
            return self._file.read(self._at(part), out).result
        if not is_accelerator(out.device):
            return lambda: out.copy_(self.get(part))
        staged, free = pinned_like(out), record_event(out.device)

        def bring() -> None:
            self._file.read(self._at(part), staged).result()
            copy_aside(out, staged, free).synchronize()

        return self._relay(bring, out)

    def write(self, part: range, src: Tensor) -> Wait:
        if not is_accelerator(src.device):
            return self._file.write(self._at(part), src.cpu()).result
        staged = pinned_like(src)
        copied = copy_aside(staged, src, record_event(src.device))

        def send() -> None:
            copied.synchronize()
            self._file.write(self._at(part), staged).result()

        return self._relay(send, src)

    def _relay(self, errand: Callable[[], None], tensor: Tensor) -> Wait:
        def run(earlier: list[Future[None]], kept: Tensor) -> None:
            wait(earlier)  # The pool is first in, first out, so these have started.
            errand()

        self._last = [copy_threads(tensor.device).submit(run, self._last, tensor)]
        return self._last[0].result

    def _at(self, part: range) -> int:
        return self._offset + (part.start - self.span.start) * self.dtype.itemsize


def spend_caches(specs: Mapping[Key, SlabSpec]) -> dict[Key, SlabSpec]:
    """Moves the first slabs of each disk to host memory, as far as its `cache_bytes` goes."""
    used: dict[Disk, int] = defaultdict(int)
    placed = dict(specs)
    for key, spec in specs.items():
        if isinstance(spec.memory, Disk) and used[spec.memory] + spec.nbytes <= spec.memory.cache_bytes:
            used[spec.memory] += spec.nbytes
            placed[key] = replace(spec, memory=Host())
    return placed


def create(
    specs: Mapping[Key, SlabSpec], device: torch.device, arena: Arena | None = None
) -> dict[Key, Slab]:
    """Slabs of zeros. Those on one disk share a file, so that a lack of space shows at once and in full."""
    on_disk: dict[Key, Slab] = {}
    for disk in dict.fromkeys(spec.memory for spec in specs.values() if isinstance(spec.memory, Disk)):
        keys = [key for key, spec in specs.items() if spec.memory == disk]
        *offsets, size = accumulate((round_up(specs[key].nbytes, PAGE_BYTES) for key in keys), initial=0)
        file = SwapFile(disk, size)
        on_disk |= {key: DiskSlab(specs[key], file, at) for key, at in zip(keys, offsets, strict=True)}
    return {key: on_disk.get(key) or RamSlab(spec, device, arena) for key, spec in specs.items()}
