"""A nameless file of fixed size that tensors are written to and read from in the background."""

import ctypes
import errno
import itertools
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch

from fzero.errors import FzeroError
from fzero.layout.spec import Disk
from fzero.layout.units import round_up
from fzero.storage import device

PAGE_BYTES = mmap.PAGESIZE
_LARGEST_CALL = 1 << 30  # Linux cuts a read or write short at 2 GiB.


def aligned_empty(nbytes: int, pin: bool = False) -> torch.Tensor:
    """A uint8 tensor that starts on a page boundary. `pin` page-locks it, if there is an accelerator.

    >>> aligned_empty(100).data_ptr() % PAGE_BYTES
    0
    """
    try:
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise FzeroError(f"cannot allocate {nbytes:,} bytes of host memory: {error.strerror}") from error
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)  # Fewer page faults, and fewer segments in a disk request.
    owner = np.frombuffer(pages, dtype=np.uint8)
    tensor = torch.from_numpy(owner)
    if pin and device.accelerator():
        # A fork, as for a DataLoader, would copy these pages at once, or on old kernels leave the GPU with
        # the child's copy.
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_DONTFORK)
        device.pin(tensor, owner, pages)
    return tensor


@dataclass(eq=False)
class _Request:
    """One read or write. Threads claim its pieces, each a start and a stop in the file, one at a time."""

    write: bool
    tensor: torch.Tensor | None  # Keeps the memory alive until the last piece has moved.
    base: int  # The file's byte i pairs with the address `base + i`.
    pages: range
    unclaimed: deque[tuple[int, int]]
    pieces_left: int
    after: list[Future[None]] = field(default_factory=list)
    error: Exception | None = None
    future: Future[None] = field(default_factory=Future)

    def conflicts(self, other: "_Request") -> bool:
        """Conflicts are by page, because a partial page is read, changed and written back whole."""
        overlap = other.pages.start < self.pages.stop and self.pages.start < other.pages.stop
        return overlap and (self.write or other.write)


class SwapFile:
    """`nbytes` of zeros on disk, reserved at once. The file has no name, so it ends with this object.

    `read` and `write` never block. They take effect in the order of the calls wherever they overlap, and
    the tensor must be left alone until the future is done. `direct` says whether the page cache is bypassed;
    if so, data moves without a copy when its address and offset are multiples of `PAGE_BYTES`.

    >>> swap, out = SwapFile(Disk("."), 1 << 20), torch.empty(3)
    >>> _ = swap.write(10, torch.tensor([1.0, 2.0]))
    >>> swap.read(10, out).result()
    >>> out
    tensor([1., 2., 0.])
    """

    def __init__(self, disk: Disk, nbytes: int) -> None:
        self.nbytes, self._name = nbytes, f"swap file in {disk.path}"
        self._call_size = min(round_up(disk.block_bytes, PAGE_BYTES) * disk.queue_depth, _LARGEST_CALL)
        self._pool = ThreadPoolExecutor(disk.threads, "fzero-swap")
        self._fd = _reserve(disk.path, nbytes)
        weakref.finalize(self, os.close, self._fd)
        self.direct = _bypass_cache(self._fd)
        self._lock = threading.Lock()
        self._pending: set[_Request] = set()
        self._local = threading.local()
        self._failed_write: Exception | None = None

    def read(self, offset: int, out: torch.Tensor) -> Future[None]:
        """Fills `out` from the bytes at `offset`."""
        return self._submit(False, offset, out)

    def write(self, offset: int, src: torch.Tensor) -> Future[None]:
        """Stores `src` at `offset`. If that fails, so does every later request: the contents are unknown."""
        return self._submit(True, offset, src)

    def _submit(self, write: bool, start: int, tensor: torch.Tensor) -> Future[None]:
        if not _is_plain(tensor):
            raise FzeroError(f"{self._name}: a tensor of shape {tuple(tensor.shape)} is not one run of RAM")
        stop = start + tensor.nbytes
        if start < 0 or stop > self.nbytes:
            raise FzeroError(f"{self._name}: bytes {start:,} to {stop:,} lie outside its {self.nbytes:,}")
        # Partial pages at the ends are pieces of their own, so that the rest needs no copy.
        head, tail = round_up(start, PAGE_BYTES), max(start, stop - stop % PAGE_BYTES)
        cuts = sorted({start, *range(head, stop, self._call_size), tail, stop})
        pieces = deque(itertools.pairwise(cuts)) or deque([(start, stop)])
        pages = range(start // PAGE_BYTES, round_up(stop, PAGE_BYTES) // PAGE_BYTES)
        request = _Request(write, tensor, tensor.data_ptr() - start, pages, pieces, len(pieces))
        request.future.set_running_or_notify_cancel()  # Others will wait for it, so it cannot be cancelled.
        try:
            with self._lock:
                request.after = [other.future for other in self._pending if request.conflicts(other)]
                self._pending.add(request)
                # The pool is first in, first out, so what a piece waits for has started: no deadlock.
                for _ in range(request.pieces_left):
                    self._pool.submit(self._run, request)
        except BaseException as error:
            # Later requests would wait for this one for ever, so it is finished here.
            while request in self._pending and request.unclaimed:
                self._run(request)
            if not isinstance(error, RuntimeError):  # The pool refuses work at exit.
                raise
        return request.future

    def _run(self, request: _Request) -> None:
        try:
            start, stop = request.unclaimed.popleft()
        except IndexError:
            return
        wait(request.after)
        try:
            if self._failed_write is not None:
                raise FzeroError(f"{self._failed_write}; the file cannot be used after that")
            if start < stop:
                self._move(request.write, request.base + start, start, stop)
        except Exception as error:
            with self._lock:
                request.error = request.error or error
                if request.write:
                    self._failed_write = self._failed_write or error
        with self._lock:
            request.pieces_left -= 1
            if request.pieces_left:
                return
            self._pending.remove(request)
        request.tensor = None
        if request.error is None:
            request.future.set_result(None)
        else:
            request.future.set_exception(request.error)

    def _move(self, write: bool, address: int, start: int, stop: int) -> None:
        if not self.direct or address % PAGE_BYTES == start % PAGE_BYTES == stop % PAGE_BYTES == 0:
            self._call(write, address, start, stop)
            return
        low, high = start - start % PAGE_BYTES, round_up(stop, PAGE_BYTES)
        if len(getattr(self._local, "bounce", ())) < high - low:
            self._local.bounce = aligned_empty(high - low)
        bounce = self._local.bounce.data_ptr()
        if not write or (low, high) != (start, stop):
            self._call(False, bounce, low, high)
        if write:
            ctypes.memmove(bounce + start - low, address, stop - start)
            self._call(True, bounce, low, high)
        else:
            ctypes.memmove(address, bounce + start - low, stop - start)

    def _call(self, write: bool, address: int, start: int, stop: int) -> None:
        # Not `tensor.numpy()`, which would leave the caller's storage unable to resize.
        memory = (ctypes.c_char * (stop - start)).from_address(address)
        what = f"{self._name}: {'write' if write else 'read'} of {len(memory):,} bytes"
        try:
            moved = os.pwrite(self._fd, memory, start) if write else os.preadv(self._fd, [memory], start)
        except OSError as error:
            raise FzeroError(f"{what} at offset {start:,} failed: {error.strerror}") from error
        if moved != len(memory):
            raise FzeroError(f"{what} at offset {start:,} stopped after {moved:,}; check the disk")


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are just the host bytes at its address."""
    dense = tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())
    return dense and tensor.is_contiguous() and tensor.untyped_storage().nbytes() >= tensor.nbytes


def _reserve(directory: str | os.PathLike[str], nbytes: int) -> int:
    """Opens a nameless file of whole pages, with its space allocated."""
    size = round_up(max(nbytes, 1), PAGE_BYTES)
    try:
        with tempfile.TemporaryFile(dir=directory, prefix="fzero-swap-", buffering=0) as file:
            # Asked first, because an allocation that fails fills the disk for everyone on the way.
            if (free := shutil.disk_usage(directory).free) < size:
                raise OSError(errno.ENOSPC, f"only {free:,} bytes are free")
            file.truncate(size)
            try:
                if hasattr(os, "posix_fallocate"):  # macOS lacks it.
                    os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):  # Some file systems cannot reserve.
                    raise
            return os.dup(file.fileno())
    except OSError as error:
        raise FzeroError(
            f"cannot reserve {nbytes:,} bytes for a swap file in {directory}: {error.strerror}; "
            "give a directory that exists, is writable and has that much room"
        ) from error


def _bypass_cache(fd: int) -> bool:
    """Turns direct I/O on, if the file system takes it."""
    import fcntl

    flags, page = fcntl.fcntl(fd, fcntl.F_GETFL), mmap.mmap(-1, PAGE_BYTES)
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT)
        os.pwrite(fd, page, 0)  # Some file systems take the flag, and refuse only the transfer.
    except (AttributeError, OSError):
        fcntl.fcntl(fd, fcntl.F_SETFL, flags)
        return False
    return True
