"""Reads the per-rank checkpoints of ONNX Runtime's ORTTrainer, in their flat and their HDF5 form.

A rank holds whole tensors, and flat slices of those that crossed a boundary between ranks. Slices join in
the order of ranks. A tensor that several ranks hold whole must be the same on all of them.
"""

import io
import math
import pickle
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from fzero.checkpoint import archives
from fzero.checkpoint.contents import Checkpoint, Piece, Stored, joined, label
from fzero.checkpoint.files import damaged, naming
from fzero.errors import FzeroError

_SLOTS = {"Moment_1": "mu", "Moment_2": "nu"}
_HDF5 = b"\x89HDF"


@dataclass
class _Rank:
    """One rank's file, in the terms that both forms share. Tensors are keyed by (slot, path)."""

    file: Path
    rank: int
    options: dict[str, Any]  # Must agree among ranks.
    whole: dict[tuple[str, str], Stored] = field(default_factory=dict)
    slices: dict[tuple[str, str], Stored] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    extra: Any = None


def files(folder: Path) -> list[Path]:
    return sorted(path for end in ("*.ort.pt", "*.ortcp", "*.h5", "*.hdf5") for path in folder.glob(end))


def read(paths: list[Path]) -> Checkpoint:
    ranks = sorted((_nested(p) if _is_hdf5(p) else _flat(p) for p in paths), key=lambda rank: rank.rank)
    _check_ranks(ranks)
    shapes = {path: shape for rank in ranks for path, shape in rank.shapes.items()}
    keys = dict.fromkeys(key for rank in ranks for key in (*rank.whole, *rank.slices))
    trained = {path for slot, path in keys if slot != "param"}
    tensors = []
    for slot, path in keys:
        kind = "optimizer" if slot != "param" else "trained" if path in trained or not trained else "frozen"
        tensors.append(_join(ranks, slot, path, kind, shapes))

    counts = {name: count for rank in ranks for name, count in rank.counts.items()}
    for rank in ranks:
        if rank.counts.get("Step") != counts.get("Step") and "Step" in rank.counts:
            raise FzeroError(f"{rank.file} was saved at another step than the other ranks' files")
    step = max(counts.values(), default=1) - 1  # ORT counts from 1.
    name = "lamb" if "Step" in counts else "adam" if counts else None
    return Checkpoint(
        location=str(paths[0].parent),
        format="ORTTrainer",
        world_size=len(ranks),
        counters={"step": step, "calls": step},
        tensors=tuple(tensors),
        optimizers=dict.fromkeys(trained, name) if name else {},
        extra=ranks[0].extra,
        archives=tuple(path for path in paths if not _is_hdf5(path)),
    )


def _check_ranks(ranks: list[_Rank]) -> None:
    first = ranks[0]
    for rank in ranks:
        if rank.options != first.options:
            raise FzeroError(
                f"{rank.file} was saved with {rank.options}, but {first.file.name} with {first.options}; "
                "give each checkpoint a directory of its own"
            )
    world, found = first.options["world_size"], [rank.rank for rank in ranks]
    if found != list(range(world)) and (first.options["zero_stage"] or len(set(found)) < len(found)):
        raise FzeroError(
            f"{first.file.parent} must hold one file for each of {world} ranks, like {first.file.name}, but "
            f"holds files of the ranks {found}"
        )


def _join(ranks: list[_Rank], slot: str, path: str, kind: str, shapes: dict[str, tuple[int, ...]]) -> Stored:
    key = slot, path
    if copies := [(rank.file, rank.whole[key]) for rank in ranks if key in rank.whole]:
        (first_file, first), *others = copies
        read = partial(_read_copies, first_file, first, others)
        pieces = tuple(Piece(piece.rank, 0, piece.stop, read) for piece in first.pieces)
        return Stored(path, slot, kind, first.shape, first.dtype, pieces)
    parts = [rank.slices[key] for rank in ranks if key in rank.slices]
    if path not in shapes:
        raise FzeroError(f"{ranks[0].file.parent} holds slices of {path!r}, but no file gives its shape")
    position, placed = 0, []
    for piece in (piece for part in parts for piece in part.pieces):
        placed.append(Piece(piece.rank, position, position + piece.stop, piece.read))
        position += piece.stop
    return Stored(path, slot, kind, shapes[path], parts[0].dtype, tuple(placed))


def _read_copies(
    file: Path, first: Stored, others: list[tuple[Path, Stored]], a: int, b: int
) -> torch.Tensor:
    values = first.pieces[0].read(a, b)
    for other_file, other in others:
        same = other.shape == first.shape and other.dtype == first.dtype
        if not (same and torch.equal(other.pieces[0].read(a, b).view(torch.uint8), values.view(torch.uint8))):
            raise FzeroError(f"{label(first.slot, first.path)} differs between {file} and {other_file.name}")
    return values


def _is_hdf5(path: Path) -> bool:
    with naming("read", path), open(path, "rb") as file:
        return file.read(len(_HDF5)) == _HDF5


def _flat(file: Path) -> _Rank:
    contents = archives.load(file)
    zero = re.fullmatch(r"(.*)\.ZeRO\.(\d+)\.(\d+)\.ort\.pt", file.name)
    prefix, rank, last = zero.groups() if zero else (file.name, 0, 0)
    out = _Rank(
        file, int(rank), {"prefix": prefix, "world_size": int(last) + 1, "zero_stage": int(bool(zero))}
    )
    out.extra = archives.json_part({key: value for key, value in contents.items() if key != "model"})
    for name, value in contents["model"].items():
        if name.lower() == "step" or name.startswith("Update_Count_"):
            out.counts["Step" if name.lower() == "step" else name] = int(value)
            continue
        parts = re.fullmatch(r"(?:(Moment_[12])_)?(.*?)(_view_\d+)?(_fp16)?", name)
        moment, path, view, half = parts.groups() if parts else (None, name, None, None)
        if not view:
            out.shapes[path] = tuple(value.shape)
        if half and not moment:  # Only the shape of a 16-bit copy matters: it is the rounded master.
            continue
        slot, pieces = _SLOTS.get(moment or "", "param"), joined([(out.rank, value)], 0, value.numel())
        held = out.slices if view else out.whole
        held[slot, path] = Stored(path, slot, "", tuple(value.shape), value.dtype, pieces)
    return out


def _nested(file: Path) -> _Rank:
    try:
        import h5py
    except ImportError as error:
        raise FzeroError(f"{file} is an HDF5 file; run `pip install h5py` to read it") from error
    with naming("read", file):
        root = h5py.File(file, "r")  # It stays open for as long as a piece refers to it.
        options = {name: _plain(value[()]) for name, value in root["trainer_options"].items()}
        if options.get("horizontal_parallel_size", 1) > 1:
            raise FzeroError(f"{file} comes from a run with tensor parallelism, which fzero cannot read")
        out = _Rank(file, options.pop("world_rank"), options)
        for name, value in _datasets(root.get("partition_info", {})):
            if name.endswith("/original_dim"):
                out.shapes[name.rpartition("/")[0]] = tuple(value[()].tolist())
        model = root.get("model", {})
        for path, value in _datasets(model.get("full_precision", model.get("fp32", {}))):
            held = out.slices if path in out.shapes and options["mixed_precision"] else out.whole
            held["param", path] = _dataset(out, "param", path, value)
        for name, value in _datasets(root.get("optimizer", {})):
            path, _, key = name.rpartition("/")
            if key in _SLOTS:
                held = out.slices if path in out.shapes else out.whole
                held[_SLOTS[key], path] = _dataset(out, _SLOTS[key], path, value)
            elif key.lower() in ("step", "update_count"):
                out.counts["Step" if key.lower() == "step" else name] = int(value[...].item())
        if "user_dict" in root:
            out.extra = _user_dict(file, _plain(root["user_dict"][()]))
    return out


def _datasets(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Walks a group. HDF5 makes nested groups of a name with slashes, which ONNX allows."""
    for name, child in group.items():
        if hasattr(child, "items"):
            yield from _datasets(child, f"{prefix}{name}/")
        else:
            yield prefix + name, child


def _dataset(owner: _Rank, slot: str, path: str, dataset: Any) -> Stored:
    import numpy as np

    row = math.prod(dataset.shape[1:])

    def read(start: int, stop: int) -> torch.Tensor:
        first = start // row
        with naming("read", owner.file):
            rows = dataset[first : -(-stop // row)] if dataset.shape else dataset[...]
        return torch.from_numpy(rows).reshape(-1)[start - first * row : stop - first * row]

    pieces = (Piece(owner.rank, 0, int(dataset.size), read),) if dataset.size else ()
    return Stored(path, slot, "", dataset.shape, torch.from_numpy(np.empty(0, dataset.dtype)).dtype, pieces)


def _plain(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value.item()


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise ImportError(f"{module}.{name}")


def _user_dict(file: Path, text: str) -> Any:
    try:
        return archives.json_part(_PlainData(io.BytesIO(bytes.fromhex(text))).load())
    except ImportError as error:
        warnings.warn(f"{file}: user_dict holds a pickled {error}, so it is left out", stacklevel=2)
        return None
    except (pickle.UnpicklingError, EOFError) as error:
        raise damaged(file, "its user_dict cannot be read") from error
