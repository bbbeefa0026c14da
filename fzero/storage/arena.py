"""Host memory that the other ranks of a host can read, and only its owner can write.

Each process has one arena: a sparse file in memory that has no name in any folder. So it is not limited by
the size of /dev/shm, and it is gone when the last process that uses it ends, however that happens. A peer
opens it through /proc, which Linux allows only to those who may read all of the owner's memory anyway.
"""

import ctypes
import mmap
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.layout.units import round_up
from fzero.storage.swap import PAGE_BYTES

_SIZE = 1 << 62  # No offset is ever used twice, so what a peer has mapped cannot come to mean something else.
READ_WRITE = 0b11  # PROT_READ and PROT_WRITE, which Windows' mmap lacks


@cache
def libc() -> ctypes.CDLL:
    """Python's mmap cannot choose an address, and it holds a descriptor for each mapping."""
    library, pointer, size = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t
    library.mmap.argtypes = (pointer, size, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    library.mmap.restype = ctypes.c_ssize_t
    library.munmap.argtypes, library.madvise.argtypes = (pointer, size), (pointer, size, ctypes.c_int)
    return library


def map_pages(nbytes: int, access: int, flags: int, fd: int = -1, offset: int = 0, address: int = 0) -> int:
    if (found := libc().mmap(address, nbytes, access, flags, fd, offset)) == -1:
        raise FzeroError(
            f"cannot map {nbytes:,} bytes of shared memory: {os.strerror(ctypes.get_errno())}; "
            "raise `ulimit -v`, or set FZERO_COLLECTIVES=pairwise"
        )
    return found


def adopt(address: int, nbytes: int, before_unmapping: Callable[[], None] = lambda: None) -> Tensor:
    """The mapping at `address` as bytes. It is unmapped when the last view of them is gone."""

    def unmap() -> None:
        before_unmapping()
        libc().munmap(address, nbytes)

    pages = (ctypes.c_ubyte * nbytes).from_address(address)
    weakref.finalize(pages, unmap).atexit = False
    with torch.inference_mode(False):
        return torch.frombuffer(pages, dtype=torch.uint8)


class Address(NamedTuple):
    """How a peer finds an arena."""

    pid: int
    fd: int
    token: int  # tells it from whatever has these numbers on another host, or in another container

    @property
    def name(self) -> str:
        return f"fzero-{self.token:x}"


class Arena:
    """This process's arena. Making one raises OSError where the system has none to offer."""

    def __init__(self) -> None:
        address = Address(os.getpid(), -1, secrets.randbits(63))
        self.address = address._replace(fd=os.memfd_create(address.name))
        weakref.finalize(self, os.close, self.address.fd).atexit = False
        os.ftruncate(self.address.fd, _SIZE)
        os.fchmod(self.address.fd, 0o400)
        self._end, self._lock = 0, threading.Lock()
        self._offsets: dict[int, int] = {}  # of each allocation, by its address
        self._windows: dict[int, dict[Hashable, _Windows]] = {}  # likewise: those that were read beside it

    @property
    def inherited(self) -> bool:
        """Whether this process is a forked child of the owner, such as a loader's worker."""
        return os.getpid() != self.address.pid

    def allocate(self, numel: int, dtype: torch.dtype, start: int = 0) -> Tensor:
        """Flat zeros, which begin as far into a page as element `start` of a larger tensor would."""
        lead, nbytes = start * dtype.itemsize % PAGE_BYTES, numel * dtype.itemsize
        size = round_up(max(lead + nbytes, 1), PAGE_BYTES)
        with self._lock:
            offset, self._end = self._end, self._end + size
        address = map_pages(size, READ_WRITE, mmap.MAP_SHARED, self.address.fd, offset)
        libc().madvise(address, size, mmap.MADV_HUGEPAGE)  # where the system allows that for shared memory
        self._offsets[address] = offset
        with torch.inference_mode(False):
            return adopt(address, size, partial(self._free, address, size))[lead : lead + nbytes].view(dtype)

    def offset_of(self, tensor: Tensor) -> int | None:
        """Where in the arena a contiguous tensor begins, if it lies in it."""
        base = tensor.untyped_storage().data_ptr()
        return self._offsets[base] + tensor.data_ptr() - base if base in self._offsets else None

    def counterparts(self, tensor: Tensor, places: Sequence["PeerOffset"]) -> list[Tensor]:
        """The peers' tensors of the same size as a flat `tensor` of this arena.

        A new mapping costs page faults, and steps read the same buffers again and again. So they stay
        mapped for as long as this rank has its own.
        """
        kept = self._windows.setdefault(tensor.untyped_storage().data_ptr(), {})
        form = (tensor.numel(), tensor.dtype)
        key = (tensor.data_ptr(), *form, *(place.arena for place in places))
        if key not in kept or kept[key].places != places:
            kept[key] = _Windows(places, [arena.window(offset, *form) for arena, offset in places])
        return kept[key].tensors

    def _free(self, address: int, size: int) -> None:
        del self._offsets[address]
        self._windows.pop(address, None)
        if not self.inherited:
            libc().madvise(address, size, mmap.MADV_REMOVE)


@cache
def _arena_of(pid: int) -> Arena:
    return Arena()


def own_arena() -> Arena:
    return _arena_of(os.getpid())


class PeerArena:
    """Some rank's arena, open for reading. Opening raises OSError if this process cannot reach it."""

    def __init__(self, address: Address) -> None:
        path = f"/proc/{address.pid}/fd/{address.fd}"
        if not os.readlink(path).startswith(f"/memfd:{address.name} "):
            raise FileNotFoundError(f"{path} is not that rank's memory")
        self.fd = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.fd).atexit = False

    def window(self, offset: int, numel: int, dtype: torch.dtype) -> Tensor:
        """Some of its elements. A write to them would end the process."""
        lead = offset % PAGE_BYTES
        size = lead + numel * dtype.itemsize
        address = map_pages(size, mmap.PROT_READ, mmap.MAP_SHARED, self.fd, offset - lead)
        return adopt(address, size)[lead:].view(dtype)


class PeerOffset(NamedTuple):
    """Where a tensor of some rank begins."""

    arena: PeerArena
    offset: int


class _Windows(NamedTuple):
    places: Sequence[PeerOffset]
    tensors: list[Tensor]


_peers: weakref.WeakValueDictionary[Address, PeerArena] = weakref.WeakValueDictionary()


def open_peer(address: Address) -> PeerArena:
    return _peers.get(address) or _peers.setdefault(address, PeerArena(address))
