"""Finds the checkpoint that a path means, and opens it with the reader for its format."""

import os
import warnings
from pathlib import Path

from fzero.checkpoint import archives, deepspeed, directory, manifest, ort, schema
from fzero.checkpoint.contents import Checkpoint, listing
from fzero.checkpoint.files import exists, naming
from fzero.errors import FzeroError

PathLike = str | os.PathLike[str]


def as_path(owner: str, value: object) -> Path:
    text = os.fsdecode(value) if isinstance(value, str | os.PathLike) else None
    if text is None or "://" in text or "\0" in text:
        raise FzeroError(f"{owner}: expected a path in the file system, not {value!r:.80}")
    return Path(os.path.expanduser(text)).absolute()


def find(root: Path, tag: str | int | None = None) -> Path | None:
    """The newest checkpoint in `root`, the one with `tag`, or `root` itself. None if there is none at all."""
    with naming("read", root):
        if not exists(root):
            return None
        if root.is_file():
            if not _is_checkpoint(root):
                raise FzeroError(f"{root} is a file; pass the directory of the checkpoint")
            return _single(root, tag)
        ours, copies = directory.survey(root)
        theirs = {path.name: path for path in sorted(root.iterdir()) if deepspeed.holds(path)}
        tags = theirs | {old.tag: old.path for old in (*copies, *ours)}
        if tag is not None and tags:
            if str(tag) not in tags:
                raise FzeroError(f"{root} has no checkpoint with the tag {tag!r}; it has {listing([*tags])}")
            return tags[str(tag)]
        if copies and (not ours or copies[-1].number > ours[-1].number):
            warnings.warn(
                f"{copies[-1].path} is passed over, as fzero did not save it under that name; to read it, "
                "pass its path or its tag",
                stacklevel=3,
            )
        if ours:  # A run that moved over from another tool may save beside that tool's files.
            return ours[-1].path
        if exists(latest := root / "latest") and latest.is_file():
            name = latest.read_text("utf-8-sig", "replace").strip()
            return manifest.inside(root, name if tag is None else str(tag), latest)
        if theirs:
            raise FzeroError(
                f"{root} has no file 'latest'; choose a checkpoint with tag, from {listing([*theirs])}"
            )
        return _single(root, tag) if _is_checkpoint(root) else None


def _single(checkpoint: Path, tag: str | int | None) -> Path:
    if tag is not None:
        raise FzeroError(f"{checkpoint} is a single checkpoint; leave out the tag {tag!r}")
    return checkpoint


def _is_checkpoint(path: Path) -> bool:
    if path.is_file():
        return path in ort.files(path.parent)
    return manifest.holds(path) or deepspeed.holds(path) or bool(ort.files(path))


def read(location: Path) -> Checkpoint:
    """Opens what `find` returned. No tensor is read yet."""
    with naming("read", location):
        if not exists(location):
            raise FzeroError(f"cannot read {location}: it does not exist")
        if manifest.holds(location):
            return manifest.read(location)  # whatever else has been put beside it
    try:
        if deepspeed.holds(location):
            checkpoint = deepspeed.read(location)
        elif paths := [location] if location.is_file() else ort.files(location):
            checkpoint = ort.read(paths)
        else:
            return manifest.read(location)
        schema.check_counters(checkpoint.counters)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise FzeroError(
            f"{location} is not laid out as DeepSpeed or ORTTrainer writes a checkpoint "
            f"({type(error).__name__}: {error})"
        ) from error
    return checkpoint


def read_portion(location: Path, portion: manifest.Portion) -> tuple[Checkpoint, manifest.Audit | None]:
    """Like `read`, for one of the ranks that load together. Those of other tools are read whole."""
    with naming("read", location):
        ours = exists(location) and manifest.holds(location)
    return manifest.read_portion(location, portion) if ours else (read(location), None)


def nothing_in(root: Path) -> str:
    return f"there is no checkpoint in {root}" + ("" if root.exists() else ", which does not exist")


def open_checkpoint(root: Path, tag: str | int | None = None) -> Checkpoint:
    location = find(root, tag)
    if location is None:
        raise FzeroError(nothing_in(root))
    return read(location)


def verify(checkpoint: Checkpoint) -> None:
    """Reads every tensor, against every checksum that the format has."""
    archives.check(checkpoint.archives)
    for tensor in checkpoint.tensors:
        for chunk in tensor.chunks(0, tensor.numel):
            chunk.read()
