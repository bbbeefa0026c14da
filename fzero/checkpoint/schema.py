"""What the fields of a manifest may hold. A checksum shows that a file is whole, not that it makes sense.

Each check raises a ValueError that names the field.
"""

import math
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from fzero.checkpoint.contents import label
from fzero.checkpoint.files import DTYPES
from fzero.checkpoint.piece_lists import PieceList

_MOST = 2**62  # leaves an int64 room to count on
_MOST_BLOCK_BYTES = 2**30
_MOST_DIMENSIONS = 64
_SAMPLE = 8
_JSON_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "text"}


def check_manifest(body: dict[str, Any]) -> None:
    """All but the pieces."""
    check_origin(body.get("origin", {"folder": "", "inherited": []}))
    _whole(body["world_size"], "world_size", low=1)
    _whole(body["block_bytes"], "block_bytes", low=1, high=_MOST_BLOCK_BYTES)
    counters = _typed(body["counters"], dict, "counters")
    scaler = {"loss_scale", "clean", "grace"}
    wanted = {"step", "calls", "seed", "streak"} | (scaler if scaler & counters.keys() else set())
    if missing := wanted - counters.keys():
        raise ValueError(f"counters lacks {min(missing)}")
    check_counters(counters)
    for path, name in _typed(body["optimizers"], dict, "optimizers").items():
        _typed(name, str, f"the optimizer of {path!r}")
    for key, value in _typed(body.get("hyperparams", {}), dict, "hyperparams").items():
        if not _is_finite(value):
            raise _wrong(f"the hyperparam {key!r}", "a finite number", value)
    for orders in _typed(body["schedules"], dict, "schedules").values():
        for order in _typed(orders, list, "each of schedules"):
            for code in _typed(order, list, "each order in schedules"):
                _whole(code, "each task in schedules")
    for name, record in _typed(body["files"], dict, "files").items():
        _typed(record, dict, f"the record of {_typed(name, str, 'a file')!r}")
        size = _whole(record["bytes"], f"bytes of {name!r}")
        _whole(record["header_bytes"], f"header_bytes of {name!r}", low=8, high=size)
        _whole(record["header_crc32"], f"header_crc32 of {name!r}", high=2**32 - 1)
    for record in _typed(body["tensors"], list, "tensors"):
        _check_tensor(_typed(record, dict, "each of tensors"))
    names = Counter((t["slot"], name) for t in body["tensors"] for name in (t["path"], *t["aliases"]))
    for (slot, path), count in names.items():
        if count > 1:
            raise ValueError(f"{label(slot, path)} is listed twice")


def check_origin(record: Any) -> None:
    _typed(_typed(record, dict, "origin")["folder"], str, "origin.folder")
    for name in _typed(record["inherited"], list, "origin.inherited"):
        _typed(name, str, "each of origin.inherited")


def check_counters(counters: Mapping[str, Any]) -> None:
    """Of any format. Counters that this release does not know are ignored."""
    for name, value in counters.items():
        where = f"the counter {_typed(name, str, 'a counter')}"
        if name in ("step", "calls", "streak", "clean", "grace"):
            _whole(value, where)
        elif name == "seed" and not (type(value) is int and value >= 0):
            raise _wrong(where, "a whole number of at least 0", value)
        elif name == "loss_scale" and not (_is_finite(value) and value > 0):
            raise _wrong(where, "a finite number above 0", value)


def _check_tensor(record: dict[str, Any]) -> None:
    name = label(_typed(record["slot"], str, "a slot"), _typed(record["path"], str, "a path"))
    kinds = ("trained", "frozen", "buffer") if record["slot"] == "param" else ("optimizer",)
    if record["kind"] not in kinds:
        raise _wrong(f"the kind of {name}", " or ".join(kinds), record["kind"])
    _typed(record["dtype"], str, f"the dtype of {name}")
    _whole(record.get("birth", 0), f"the birth of {name}", low=-_MOST)
    for alias in _typed(record["aliases"], list, f"the aliases of {name}"):
        _typed(alias, str, f"each alias of {name}")
    shape = _typed(record["shape"], list, f"the shape of {name}")
    for size in shape:
        _whole(size, f"each size of {name}")
    if len(shape) > _MOST_DIMENSIONS or math.prod(size or 1 for size in shape) > _MOST:
        raise _wrong(f"the shape of {name}", "that of a tensor", shape)
    numel, pieces = math.prod(shape), record["pieces"]
    if not isinstance(pieces, PieceList):
        _typed(pieces, list, f"the pieces of {name}")
    if "sample" in record:
        sample = _typed(record["sample"], list, f"the sample of {name}")
        if pieces or record["kind"] != "frozen":
            raise ValueError(f"{name} has a sample, but is not a frozen leaf that was left out")
        if len(sample) != min(_SAMPLE, numel) or not all(map(_is_finite, sample)):
            raise _wrong(f"the sample of {name}", f"{min(_SAMPLE, numel)} finite numbers", sample)


def check_pieces(body: dict[str, Any], tensor: dict[str, Any], pieces: list[Any]) -> None:
    """Some or all of a tensor's pieces, each of which must lie inside its file."""
    name, numel = label(tensor["slot"], tensor["path"]), math.prod(tensor["shape"])
    try:
        for piece in pieces:
            _whole(_typed(piece, dict, "it")["rank"], "rank", high=body["world_size"] - 1)
            _whole(piece["stop"], "stop", low=_whole(piece["start"], "start") + 1, high=numel)
            _whole(piece["offset"], "offset")
            _typed(piece["file"], str, "file")
            for checksum in _typed(piece["crc32"], list, "crc32"):
                _whole(checksum, "each crc32", high=2**32 - 1)
    except ValueError as error:
        raise ValueError(f"in a piece of {name}, {error}") from None
    for piece in pieces:
        file, size = body["files"].get(piece["file"]), piece_bytes(tensor, piece)
        if file is None or not file["header_bytes"] <= piece["offset"] <= file["bytes"] - size:
            raise ValueError(f"a piece of {name} lies outside the files")
        if len(piece["crc32"]) != -(-size // body["block_bytes"]):
            raise ValueError(f"a piece of {name} does not have one checksum for each block")


def piece_bytes(tensor: dict[str, Any], piece: dict[str, Any]) -> int:
    return (piece["stop"] - piece["start"]) * DTYPES[tensor["dtype"]].itemsize


def check_filled(files: dict[str, Any], filled: Iterable[int]) -> None:
    """The pieces must fill their files. `filled` is their bytes in each."""
    for (name, record), size in zip(files.items(), filled, strict=True):
        if (total := record["header_bytes"] + size) != record["bytes"]:
            raise ValueError(f"it accounts for {total} of the {record['bytes']} bytes of {name}")


def _typed(value: Any, kind: type, where: str) -> Any:
    if type(value) is not kind:
        raise _wrong(where, _JSON_NAMES[kind], value)
    if isinstance(value, str):
        value.encode()  # JSON can spell half of a surrogate pair, which nothing can print or open.
    return value


def _whole(value: Any, where: str, *, low: int = 0, high: int = _MOST) -> int:
    if type(value) is not int or not low <= value <= high:
        raise _wrong(where, f"a whole number from {low} to {high}", value)
    return value


def _is_finite(value: Any) -> bool:
    return math.isfinite(value) if type(value) is float else type(value) is int and abs(value) <= _MOST


def _wrong(where: str, wanted: str, value: Any) -> ValueError:
    return ValueError(f"{where} must be {wanted}, not {reprlib.repr(value)}")
