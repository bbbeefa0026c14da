"""fzero's own format: the manifest that docs/checkpoint-format.md describes."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fzero.checkpoint import piece_lists, schema
from fzero.checkpoint.contents import Checkpoint, Piece, Stored, label
from fzero.checkpoint.files import DTYPES, CheckedFile, Extent, crc32, damaged, naming
from fzero.errors import FzeroError

NAME = "manifest.json"
VERSION = 1
_SIGNATURE = b'{"format":"fzero",'
_RANK_FILE = re.compile(r"rank-[0-9]{5,}\.safetensors")
_UNREADABLE = (ValueError, KeyError, TypeError, RecursionError)


class Origin(NamedTuple):
    """Where a checkpoint was saved."""

    folder: str
    inherited: list[str]  # The checkpoints that fzero had saved beside it, and that have no such record.


class Portion(NamedTuple):
    """One rank's part in reading a manifest. It checks every `size`-th tensor, so that all check all."""

    rank: int
    size: int
    ranges: Mapping[tuple[str, str], range]  # The elements that it needs, by path or alias, and slot.

    def wanted(self, record: dict[str, Any]) -> range:
        keys = ((name, record["slot"]) for name in (record["path"], *record["aliases"]))
        ranges = [found for key in keys if (found := self.ranges.get(key))]
        return range(min(r.start for r in ranges), max(r.stop for r in ranges)) if ranges else range(0)


class Audit(NamedTuple):
    """What remains to be checked of a manifest after one rank's portion: that the pieces fill the files."""

    path: Path
    files: dict[str, Any]
    filled: list[int]  # For each file, the bytes of the pieces that this rank has checked.

    def finish(self, by_rank: list[list[int]]) -> None:
        with _as_damage(self.path):
            schema.check_filled(self.files, map(sum, zip(*by_rank, strict=True)))


def write(folder: Path, body: dict[str, Any]) -> None:
    """Writes the manifest durably, a key to a line. The first line holds the checksum of all that follows."""
    lines = (json.dumps({key: value}, separators=(",", ":"))[1:-1] for key, value in body.items())
    rest = ",\n".join(lines).encode() + b"}\n"
    first = _SIGNATURE + f'"version":{VERSION},"crc32":{crc32(rest)},\n'.encode()
    with naming("write", folder / NAME), open(folder / NAME, "wb") as file:
        file.write(first + rest)
        file.flush()
        os.fsync(file.fileno())


def is_own_name(name: str) -> bool:
    return name == NAME or bool(_RANK_FILE.fullmatch(name))


def is_ours(folder: Path) -> bool:
    """Whether the folder has a manifest that fzero wrote, rather than another tool's of that name."""
    return _head(folder)[0].startswith(_SIGNATURE)


def holds(folder: Path) -> bool:
    """Whether the folder is a checkpoint, whole or not. Raises an OSError if it cannot be listed."""
    return not folder.is_file() and (any(map(_RANK_FILE.fullmatch, os.listdir(folder))) or is_ours(folder))


def origin(folder: Path) -> Origin | None:
    """The record on the manifest's second line. The rest, which can be large, is read only for a copy."""
    try:
        record = json.loads(b"{" + _head(folder)[1].removesuffix(b",\n") + b"}")["origin"]
        schema.check_origin(record)
        if record["folder"] != folder.name:
            _verified(folder / NAME)  # A damaged name must not pass for that of a copy.
    except (*_UNREADABLE, FzeroError):
        return None
    return Origin(record["folder"], record["inherited"])


def _head(folder: Path) -> tuple[bytes, bytes]:
    """The manifest's first two lines, or nothing if they cannot be read."""
    try:
        with open(folder / NAME, "rb") as file:
            return file.readline(256), file.readline(1 << 20)
    except OSError:
        return b"", b""


def written(folder: Path) -> list[Path]:
    """The files that were saved in the folder, with the manifest last. Empty if it is too damaged to say."""
    try:
        names = [name for name in _verified(folder / NAME)["files"] if _RANK_FILE.fullmatch(name)]
    except (*_UNREADABLE, FzeroError):
        return []
    return [folder / name for name in (*names, NAME)]


def read(folder: Path) -> Checkpoint:
    checkpoint, audit = read_portion(folder, None)
    audit.finish([audit.filled])
    return checkpoint


def read_portion(folder: Path, portion: Portion | None) -> tuple[Checkpoint, Audit]:
    """A checkpoint with the pieces that `portion` needs, or with all."""
    with _as_damage(folder / NAME):
        return _checkpoint(folder, _verified(folder / NAME), portion)


@contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise damaged(path, f"it is not a manifest ({reason})") from error


def _verified(path: Path) -> dict[str, Any]:
    with naming("read", path):
        text = path.read_bytes()
    body = piece_lists.loads(text)
    if body["format"] != "fzero":
        raise damaged(path, f"its format is {body['format']!r:.80}, not 'fzero'")
    if type(body["version"]) is not int or body["version"] < 1:
        raise damaged(path, f"its version is {body['version']!r:.80}")
    if body["version"] > VERSION:
        raise FzeroError(
            f"{path} has format version {body['version']}, and this fzero reads versions up to "
            f"{VERSION}; upgrade fzero"
        )
    if body["crc32"] != crc32(memoryview(text)[text.find(b"\n") + 1 or len(text) :]):
        raise damaged(path, "it does not match its checksum")
    return body


def _checkpoint(folder: Path, body: dict[str, Any], portion: Portion | None) -> tuple[Checkpoint, Audit]:
    schema.check_manifest(body)
    for record in body["tensors"]:
        if record["dtype"] not in DTYPES:
            name = label(record["slot"], record["path"])
            raise FzeroError(f"{folder / NAME} holds {name} as {record['dtype']}; upgrade fzero to read it")
    files = {
        name: CheckedFile(inside(folder, name, folder / NAME), record, body["block_bytes"])
        for name, record in body["files"].items()
    }
    tensors, filled = [], dict.fromkeys(files, 0)
    for index, record in enumerate(body["tensors"]):
        if portion is None or index % portion.size == portion.rank:
            pieces = piece_lists.parsed(record["pieces"])
            (tensor := _tensor(body, record, pieces, files)).check_covered(str(folder))
            for piece in pieces:
                filled[piece["file"]] += schema.piece_bytes(record, piece)
        if portion is not None:
            tensor = _tensor(
                body, record, piece_lists.parsed(record["pieces"], portion.wanted(record)), files
            )
        tensors.append(tensor)
    checkpoint = Checkpoint(
        location=str(folder),
        format=f"fzero {body['version']}",
        world_size=body["world_size"],
        counters=body["counters"],
        tensors=tuple(tensors),
        optimizers=body["optimizers"],
        extra=body["extra"],
        schedules=body["schedules"],
        hyperparams=body.get("hyperparams", {}),
        partial=portion is not None,
    )
    return checkpoint, Audit(folder / NAME, body["files"], list(filled.values()))


def _tensor(
    body: dict[str, Any], record: dict[str, Any], listed: list[Any], files: dict[str, CheckedFile]
) -> Stored:
    schema.check_pieces(body, record, listed)
    path, slot, dtype = record["path"], record["slot"], DTYPES[record["dtype"]]
    name, key, shape = label(slot, path), f"{slot}/{path}", tuple(record["shape"])
    pieces = tuple(_piece(name, key, dtype, shape, p, files[p["file"]]) for p in listed)
    sample = tuple(record["sample"]) if "sample" in record else None
    aliases, birth = tuple(record["aliases"]), record.get("birth", 0)
    return Stored(path, slot, record["kind"], shape, dtype, pieces, aliases, sample, birth)


def _piece(
    name: str,
    key: str,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    record: dict[str, Any],
    file: CheckedFile,
) -> Piece:
    start, stop = record["start"], record["stop"]
    stored = shape if stop - start == math.prod(shape) else (stop - start,)
    extent = Extent(key, dtype, stored, record["offset"], record["crc32"])
    read, fill = partial(file.read, name, extent), partial(file.fill, name, extent)
    return Piece(record["rank"], start, stop, read, fill, partial(file.checksums, extent))


def inside(folder: Path, name: str, named_by: Path) -> Path:
    """`folder / name`, for a name that a file supplied."""
    if name in ("", "..") or Path(name).name != name or "\0" in name:
        raise FzeroError(f"{named_by} names {name!r}, which is not inside {folder}; it will not be read")
    return folder / name
