"""Writes safetensors files as a stream, and reads ranges of them back against checksums.

The safetensors library wants all tensors in memory at once, and knows no checksums.
"""

import errno
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from zlib_ng.zlib_ng import crc32  # zlib's checksum, several times as fast

from fzero.checkpoint.contents import Checksum
from fzero.errors import FzeroError

BLOCK_BYTES = 1 << 20
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C128": torch.complex128,  # which safetensors lacks, so a file has it as pairs of F64
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Stream:
    """A tensor to write. Each chunk but the last is a whole number of blocks."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: Iterable[torch.Tensor]


class Extent(NamedTuple):
    """A tensor in a file, as a manifest describes it."""

    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    crc32: list[int]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@contextmanager
def naming(verb: str, path: Path) -> Iterator[None]:
    """Turns the system's errors into errors that name the file."""
    try:
        yield
    except OSError as error:
        raise FzeroError(f"cannot {verb} {path}: {error.strerror or error}") from error


def exists(path: Path) -> bool:
    """False only if nothing is there. Raises an OSError if something may be, as behind a dangling link."""
    try:
        path.stat()
    except FileNotFoundError:
        for link in (path, *path.parents):
            if link.is_symlink() and not link.exists():
                reason = (
                    f"{link} is a link to {link.readlink()}, which is missing; restore it, or remove the link"
                )
                raise OSError(errno.ENOENT, reason) from None
        return False
    return True


def write(
    path: Path, streams: Sequence[Stream], metadata: Mapping[str, str] = {}
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Writes a durable file. Returns its record for a manifest, and each tensor's offset and checksums."""
    streams = sorted(streams, key=lambda stream: -stream.dtype.itemsize)  # This aligns every tensor.
    header = _header(streams, metadata)
    places = {}
    with naming("write", path), open(path, "wb") as file:
        file.write(header)
        flushed = 0
        for stream in streams:
            sums: list[int] = []
            places[stream.name] = {"offset": file.tell(), "crc32": sums}
            for chunk in stream.chunks:
                data = _bytes(chunk)
                sums += _checksums(data, BLOCK_BYTES)
                file.write(data)
                if file.tell() - flushed >= 16 * BLOCK_BYTES and hasattr(os, "posix_fadvise"):
                    # Starts the disk on these pages now, so that fsync finds little left to wait for.
                    os.posix_fadvise(file.fileno(), flushed, file.tell() - flushed, os.POSIX_FADV_DONTNEED)
                    flushed = file.tell()
        file.flush()
        os.fsync(file.fileno())
        return {"bytes": file.tell(), "header_bytes": len(header), "header_crc32": crc32(header)}, places


def _header(streams: Sequence[Stream], metadata: Mapping[str, str]) -> bytes:
    table: dict[str, Any] = {"__metadata__": {**metadata, "format": "pt"}}
    offset = 0
    for stream in streams:
        if stream.name in table:
            raise FzeroError(f"the name {stream.name!r} would be in one file twice; rename that leaf or rule")
        end = offset + math.prod(stream.shape) * stream.dtype.itemsize
        dtype = dtype_name(stream.name, stream.dtype)
        table[stream.name] = _header_entry(dtype, stream.shape, offset, end)
        offset = end
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _header_entry(dtype: str, shape: tuple[int, ...], begin: int, end: int) -> dict[str, Any]:
    if dtype == "C128":
        dtype, shape = "F64", (*shape, 2)
    return {"dtype": dtype, "shape": list(shape), "data_offsets": [begin, end]}


def dtype_name(name: str, dtype: torch.dtype) -> str:
    if dtype not in DTYPE_NAMES:
        raise FzeroError(f"{name!r} is {dtype}, which safetensors cannot hold; give it another dtype")
    return DTYPE_NAMES[dtype]


def _bytes(flat: torch.Tensor) -> memoryview:
    return flat.detach().cpu().contiguous().view(torch.uint8).numpy().data


def checksum(chunks: Iterable[torch.Tensor]) -> Checksum:
    crc = nbytes = 0
    for chunk in chunks:
        crc, nbytes = crc32(_bytes(chunk), crc), nbytes + chunk.nbytes
    return Checksum(crc, nbytes)


def _checksums(data: memoryview, block: int) -> list[int]:
    return [crc32(data[at : at + block]) for at in range(0, len(data), block)]


class CheckedFile:
    """A file that a manifest describes. It is not touched until something is read from it."""

    def __init__(self, path: Path, record: dict[str, Any], block: int) -> None:
        self.path, self._record, self._block = path, record, block
        self._table: dict[str, Any] | None = None

    def checksums(self, extent: Extent) -> list[Checksum]:
        sizes = (min(self._block, extent.nbytes - at) for at in range(0, extent.nbytes, self._block))
        return list(map(Checksum, extent.crc32, sizes))

    def _header(self) -> dict[str, Any]:
        """The file's own table of its tensors. The first call checks it, and the file's size."""
        if self._table is None:
            with naming("read", self.path):
                size = self.path.stat().st_size
            if size != self._record["bytes"]:
                raise self._damaged(f"it has {size} bytes, but {self._record['bytes']} were written")
            header = bytearray(self._record["header_bytes"])
            self._fetch(0, memoryview(header))
            if crc32(header) != self._record["header_crc32"]:
                raise self._damaged("its header does not match its checksum")
            try:
                self._table = dict(json.loads(header[8:]))
            except (ValueError, TypeError, RecursionError) as error:
                raise self._damaged("its header is not that of a safetensors file") from error
        return self._table

    def _check(self, name: str, extent: Extent) -> None:
        """Checksums cannot show that bytes are read as another tensor, or as another type."""
        begin = extent.offset - self._record["header_bytes"]
        expected = _header_entry(DTYPE_NAMES[extent.dtype], extent.shape, begin, begin + extent.nbytes)
        if self._header().get(extent.key) != expected:
            raise damaged(self.path.parent, f"its manifest and {self.path.name} disagree about {name}")

    def read(self, name: str, extent: Extent, start: int, stop: int) -> torch.Tensor:
        """Elements [start, stop) of a tensor in the file."""
        out = torch.empty(stop - start, dtype=extent.dtype, device="cpu")
        self.fill(name, extent, start, out)
        return out

    def fill(self, name: str, extent: Extent, start: int, out: torch.Tensor) -> None:
        """Reads a tensor from element `start` on into `out`. Only the blocks that hold the range are read."""
        self._check(name, extent)
        target, begin = _bytes(out), start * out.itemsize
        first, last = begin // self._block, -(-(begin + len(target)) // self._block)
        low, high = first * self._block, min(last * self._block, extent.nbytes)
        data = target if high - low == len(target) else memoryview(bytearray(high - low))
        self._fetch(extent.offset + low, data)
        if _checksums(data, self._block) != extent.crc32[first:last]:
            raise self._damaged(f"{name} does not match its checksum")
        if data is not target:
            target[:] = data[begin - low : begin - low + len(target)]

    def _fetch(self, offset: int, out: memoryview) -> None:
        with naming("read", self.path), open(self.path, "rb") as file:
            file.seek(offset)
            if file.readinto(out) != len(out):
                raise self._damaged("it ends early")

    def _damaged(self, how: str) -> FzeroError:
        return damaged(self.path, how)


def damaged(path: Path, how: str) -> FzeroError:
    return FzeroError(f"{path} is damaged: {how}; restore the file, or load an older checkpoint")


def sync_directory(path: Path) -> None:
    """Makes the names in a directory durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
