"""Allocation, and the reuse of short-lived buffers."""

import torch
from torch import Tensor

from fzero._torch import memory_users
from fzero.storage.arena import Arena
from fzero.storage.swap import aligned_empty

_MAPPED = 1 << 20  # host tensors from this size on get pages of their own, which direct I/O needs


def allocate(numel: int, dtype: torch.dtype, device: torch.device, *, pin: bool = False) -> Tensor:
    """A flat tensor of zeros that may be written to outside inference mode."""
    nbytes = numel * dtype.itemsize
    with torch.inference_mode(False):
        if device.type == "cpu" and nbytes and (nbytes >= _MAPPED or pin):
            return aligned_empty(nbytes, pin).view(dtype)
        return torch.zeros(numel, dtype=dtype, device=device)


class Pool:
    """Lends flat buffers of arbitrary contents, and counts the bytes on loan.

    Fresh host memory costs a page fault for each page, so those buffers are kept. A device's allocator does
    that by itself.
    """

    def __init__(self, device: torch.device, arena: Arena | None = None) -> None:
        self.device, self._arena = device, arena
        self.keeps = device.type == "cpu"
        self.lent_bytes = self.peak_bytes = 0
        self._free: list[Tensor] = []
        self._lent: dict[int, tuple[Tensor, Tensor]] = {}  # by id: each buffer, and the bytes behind it

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self.take(numel, dtype)
        nbytes = numel * dtype.itemsize
        if self.keeps and nbytes:
            raw = self._reuse(nbytes)
            buffer = raw[:nbytes].view(dtype)
        else:
            buffer = raw = torch.empty(numel, dtype=dtype, device=self.device)
        self._lent[id(buffer)] = (buffer, raw)
        self.lent_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.lent_bytes)
        return buffer

    def owns(self, buffer: Tensor) -> bool:
        return id(buffer) in self._lent

    def give(self, *buffers: Tensor) -> None:
        """Takes buffers back once nothing reads or writes them. Other tensors are passed over."""
        for buffer in buffers:
            if id(buffer) in self._lent:
                _, raw = self._lent.pop(id(buffer))
                self.lent_bytes -= buffer.nbytes
                if self.keeps and raw.numel():
                    self._free.append(raw)

    def disown_if_viewed(self, buffer: Tensor) -> None:
        """Comes before `give`, for a buffer of which others may still hold views: it is then not reused."""
        if self.keeps and self.owns(buffer) and memory_users(buffer) > 2:  # itself, and its raw bytes
            self._lent[id(buffer)] = (buffer, buffer[:0])

    def clear(self) -> None:
        """Frees what is kept, and forgets what is on loan."""
        self._free, self._lent, self.lent_bytes = [], {}, 0

    def _reuse(self, nbytes: int) -> Tensor:
        self._free.sort(key=Tensor.numel)
        for index, raw in enumerate(self._free):
            if nbytes <= raw.nbytes <= 4 * nbytes:
                return self._free.pop(index)
        # The new buffer can serve whatever a slightly smaller one served.
        if smaller := [index for index, raw in enumerate(self._free) if nbytes / 4 <= raw.nbytes < nbytes]:
            del self._free[smaller[-1]]
        if self._arena:
            return self._arena.allocate(nbytes, torch.uint8)
        return allocate(nbytes, torch.uint8, self.device)
