"""fzero's own format: the manifest that docs/checkpoint-format.md describes."""

import json
import os
import re
import zlib
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fzero.checkpoint import schema
from fzero.checkpoint.contents import Checkpoint, Piece, Stored, label
from fzero.checkpoint.files import DTYPES, CheckedFile, Extent, damaged, naming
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


def write(folder: Path, body: dict[str, Any]) -> None:
    """Writes the manifest durably, a key to a line. The first line holds the checksum of all that follows."""
    lines = (json.dumps({key: value}, separators=(",", ":"))[1:-1] for key, value in body.items())
    rest = ",\n".join(lines).encode() + b"}\n"
    first = _SIGNATURE + f'"version":{VERSION},"crc32":{zlib.crc32(rest)},\n'.encode()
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
    path = folder / NAME
    try:
        return _checkpoint(folder, _verified(path))
    except _UNREADABLE as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise damaged(path, f"it is not a manifest ({reason})") from error


def _verified(path: Path) -> dict[str, Any]:
    with naming("read", path):
        text = path.read_bytes()
    body = json.loads(text)
    if body["format"] != "fzero":
        raise damaged(path, f"its format is {body['format']!r:.80}, not 'fzero'")
    if type(body["version"]) is not int or body["version"] < 1:
        raise damaged(path, f"its version is {body['version']!r:.80}")
    if body["version"] > VERSION:
        raise FzeroError(
            f"{path} has format version {body['version']}, and this fzero reads versions up to "
            f"{VERSION}; upgrade fzero"
        )
    if body["crc32"] != zlib.crc32(text.partition(b"\n")[2]):
        raise damaged(path, "it does not match its checksum")
    return body


def _checkpoint(folder: Path, body: dict[str, Any]) -> Checkpoint:
    schema.check_manifest(body)
    for record in body["tensors"]:
        if record["dtype"] not in DTYPES:
            name = label(record["slot"], record["path"])
            raise FzeroError(f"{folder / NAME} holds {name} as {record['dtype']}; upgrade fzero to read it")
    files = {
        name: CheckedFile(inside(folder, name, folder / NAME), record, body["block_bytes"])
        for name, record in body["files"].items()
    }
    schema.check_extents(body)
    return Checkpoint(
        location=str(folder),
        format=f"fzero {body['version']}",
        world_size=body["world_size"],
        counters=body["counters"],
        tensors=tuple(_tensor(record, files) for record in body["tensors"]),
        optimizers=body["optimizers"],
        extra=body["extra"],
        schedules=body["schedules"],
        hyperparams=body.get("hyperparams", {}),
    )


def _tensor(record: dict[str, Any], files: dict[str, CheckedFile]) -> Stored:
    path, slot, dtype = record["path"], record["slot"], DTYPES[record["dtype"]]
    name, key, shape = label(slot, path), f"{slot}/{path}", tuple(record["shape"])
    whole = shape if len(record["pieces"]) == 1 else None
    pieces = tuple(_piece(name, key, dtype, whole, p, files[p["file"]]) for p in record["pieces"])
    sample = tuple(record["sample"]) if "sample" in record else None
    aliases, birth = tuple(record["aliases"]), record.get("birth", 0)
    return Stored(path, slot, record["kind"], shape, dtype, pieces, aliases, sample, birth)


def _piece(
    name: str,
    key: str,
    dtype: torch.dtype,
    whole: tuple[int, ...] | None,
    record: dict[str, Any],
    file: CheckedFile,
) -> Piece:
    start, stop = record["start"], record["stop"]
    extent = Extent(
        key, dtype, (stop - start,) if whole is None else whole, record["offset"], record["crc32"]
    )
    return Piece(
        record["rank"], start, stop, partial(file.read, name, extent), partial(file.fill, name, extent)
    )


def inside(folder: Path, name: str, named_by: Path) -> Path:
    """`folder / name`, for a name that a file supplied."""
    if name in ("", "..") or Path(name).name != name or "\0" in name:
        raise FzeroError(f"{named_by} names {name!r}, which is not inside {folder}; it will not be read")
    return folder / name
