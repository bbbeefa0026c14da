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

from fzero.errors import FzeroError, check_count
from fzero.layout.units import round_up
from fzero.storage import device

PAGE_BYTES = mmap.PAGESIZE
_LARGEST_CALL = 1 << 30  # Linux cuts a read or write short at 2 GiB.


def aligned_empty(nbytes: int, pin: bool = False) -> torch.Tensor:
    """A uint8 tensor that starts on a page boundary. `pin` page-locks it, if there is an accelerator.

    >>> aligned_empty(100).data_ptr() % PAGE_BYTES
    0
    """
    nbytes = check_count("aligned_empty", "nbytes", nbytes, low=0)
    if nbytes == 0:
        return torch.empty(0, dtype=torch.uint8)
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
    write: bool
    offset: int
    tensor: torch.Tensor | None  # Keeps the memory alive until the last piece has moved.
    address: int
    pages: range
    unclaimed: deque[tuple[int, int]]
    pieces_left: int
    after: list[Future[None]] = field(default_factory=list)
    error: Exception | None = None
    future: Future[None] = field(default_factory=Future)


class SwapFile:
    """`nbytes` of zeros on disk, reserved at once. The file has no name, so it ends with the process.

    `read` and `write` never block. They take effect in the order of the calls wherever they overlap, and
    the tensor must be left alone until the future is done. Each of `threads` threads hands the kernel up
    to `queue_depth` blocks of `block_bytes` at a time. `direct` says whether the page cache is
    bypassed; if so, data moves without a copy when its address and offset are multiples of `PAGE_BYTES`.

    >>> swap, out = SwapFile(".", 1 << 20), torch.empty(3)
    >>> _ = swap.write(10, torch.tensor([1.0, 2.0]))
    >>> swap.read(10, out).result()
    >>> out
    tensor([1., 2., 0.])
    >>> swap.close()
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        nbytes: int,
        *,
        block_bytes: int = 1 << 20,
        queue_depth: int = 4,
        threads: int = 4,
    ) -> None:
        self.directory = os.fspath(directory)
        self.nbytes = check_count("SwapFile", "nbytes", nbytes, low=0)
        block = round_up(check_count("SwapFile", "block_bytes", block_bytes), PAGE_BYTES)
        self._call_size = min(block * check_count("SwapFile", "queue_depth", queue_depth), _LARGEST_CALL)
        self._pool = ThreadPoolExecutor(check_count("SwapFile", "threads", threads), "fzero-swap")
        self._fd = _reserve(self.directory, self.nbytes)
        self._close_file = weakref.finalize(self, os.close, self._fd)
        self.direct = _bypass_cache(self._fd)
        self._lock = threading.Lock()
        self._pending: set[_Request] = set()
        self._local = threading.local()
        self._failed_write: Exception | None = None
        self._closed = False

    def read(self, offset: int, out: torch.Tensor) -> Future[None]:
        """Fills `out` from the bytes at `offset`."""
        return self._submit(False, offset, out)

    def write(self, offset: int, src: torch.Tensor) -> Future[None]:
        """Stores `src` at `offset`. If that fails, so does every later request: the contents are unknown."""
        return self._submit(True, offset, src)

    def close(self) -> None:
        """Waits for the requests under way and gives the space back."""
        with self._lock:
            self._closed = True
        self._pool.shutdown()
        self._close_file()

    def _submit(self, write: bool, offset: int, tensor: torch.Tensor) -> Future[None]:
        owner = f"swap file in {self.directory}"
        start = check_count(owner, "offset", offset, low=0)
        address = _address(owner, tensor)
        stop = start + tensor.nbytes
        if stop > self.nbytes:
            raise FzeroError(f"{owner}: bytes {start:,} to {stop:,} go past its size, {self.nbytes:,}")
        # Partial pages at the ends are pieces of their own, so that the rest needs no copy.
        cuts = {
            start,
            *range(round_up(start, PAGE_BYTES), stop, self._call_size),
            max(start, stop - stop % PAGE_BYTES),
            stop,
        }
        pieces = list(itertools.pairwise(sorted(cuts))) or [(start, stop)]
        pages = range(start // PAGE_BYTES, round_up(stop, PAGE_BYTES) // PAGE_BYTES)
        request = _Request(write, start, tensor, address, pages, deque(pieces), len(pieces))
        request.future.set_running_or_notify_cancel()  # Others will wait for it, so it cannot be cancelled.
        try:
            self._enqueue(request)
        except BaseException as error:
            # Later requests would wait for this one for ever, so it is finished here.
            while request in self._pending and request.unclaimed:
                self._run(request)
            if self._closed or not isinstance(error, RuntimeError):  # The pool refuses work at exit.
                raise
        return request.future

    def _enqueue(self, request: _Request) -> None:
        with self._lock:
            if self._closed:
                raise FzeroError(f"swap file in {self.directory} is closed")
            # Conflicts are by page, because a partial page is read, changed and written back whole.
            request.after = [
                other.future
                for other in self._pending
                if (request.write or other.write)
                and other.pages.start < request.pages.stop
                and request.pages.start < other.pages.stop
            ]
            self._pending.add(request)
            # The pool is first in, first out, so what a piece waits for has started: no deadlock.
            for _ in range(request.pieces_left):
                self._pool.submit(self._run, request)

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
                self._move(request.write, request.address + start - request.offset, start, stop)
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
        what = f"swap file in {self.directory}: {'write' if write else 'read'} of {len(memory):,} bytes"
        try:
            moved = os.pwrite(self._fd, memory, start) if write else os.preadv(self._fd, [memory], start)
        except OSError as error:
            raise FzeroError(f"{what} at offset {start:,} failed: {error.strerror}") from error
        if moved != len(memory):
            raise FzeroError(f"{what} at offset {start:,} stopped after {moved:,}; check the disk")


def _address(owner: str, tensor: torch.Tensor) -> int:
    if not isinstance(tensor, torch.Tensor):
        raise FzeroError(f"{owner}: expected a tensor, not {type(tensor).__name__}")
    plain = tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())
    if not (plain and tensor.is_contiguous() and tensor.untyped_storage().nbytes() >= tensor.nbytes):
        raise FzeroError(
            f"{owner}: the tensor of shape {tuple(tensor.shape)} on {tensor.device} is not one run of host "
            "memory; pass a contiguous CPU tensor"
        )
    return tensor.data_ptr()


def _reserve(directory: str, nbytes: int) -> int:
    """Opens a nameless file of whole pages, with its space allocated."""
    size = round_up(max(nbytes, 1), PAGE_BYTES)
    try:
        with tempfile.TemporaryFile(dir=directory, prefix="fzero-swap-", buffering=0) as file:
            # Asked first, because an allocation that fails fills the disk for everyone on the way.
            if (free := shutil.disk_usage(directory).free) < size:
                raise OSError(errno.ENOSPC, f"only {free:,} bytes are free")
            file.truncate(size)
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except AttributeError:  # macOS
                pass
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
