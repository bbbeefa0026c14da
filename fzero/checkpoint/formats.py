"""Finds the checkpoint that a path means, and opens it with the reader for its format."""

import os
from pathlib import Path

from fzero.checkpoint import archives, deepspeed, directory, manifest, ort
from fzero.checkpoint.contents import Checkpoint, listing
from fzero.checkpoint.files import naming
from fzero.errors import FzeroError

PathLike = str | os.PathLike[str]


def as_path(owner: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or "://" in str(value):
        raise FzeroError(f"{owner}: the first argument must be a path in the file system, not {value!r:.80}")
    return Path(value).absolute()


def find(root: Path, tag: str | int | None = None) -> Path | None:
    """The newest checkpoint in `root`, the one with `tag`, or `root` itself. None if there is none at all."""
    with naming("read", root):
        if not root.exists():
            return None
        if root.is_file():
            if root in ort.files(root.parent):
                return root
            raise FzeroError(f"{root} is a file; pass the directory of the checkpoint")
        ours = directory.saved(root)
        theirs = sorted(path for path in root.iterdir() if deepspeed.holds(path))
        if tag is not None:
            tags = {path.name: path for path in theirs} | {old.tag: old.path for old in ours}
            if tags and str(tag) not in tags:
                raise FzeroError(f"{root} has no checkpoint with the tag {tag!r}; it has {listing([*tags])}")
            return tags.get(str(tag))
        if ours:  # A run that moved over from another tool may save beside that tool's files.
            return ours[-1].path
        if (root / "latest").is_file():
            return manifest.inside(
                root, (root / "latest").read_text(errors="replace").strip(), root / "latest"
            )
        if theirs:
            names = listing([path.name for path in theirs])
            raise FzeroError(f"{root} has no file 'latest'; choose a checkpoint with tag, from {names}")
        return root if _is_ours(root) or deepspeed.holds(root) or ort.files(root) else None


def _is_ours(folder: Path) -> bool:
    return any(folder.glob("rank-*.safetensors")) or (folder / manifest.NAME).exists()


def read(location: Path) -> Checkpoint:
    """Opens what `find` returned. No tensor is read yet."""
    if not location.exists():
        raise FzeroError(f"cannot read {location}: it does not exist")
    try:
        if deepspeed.holds(location):
            return deepspeed.read(location)
        if paths := [location] if location.is_file() else ort.files(location):
            return ort.read(paths)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise FzeroError(
            f"{location} is not laid out as DeepSpeed or ORTTrainer writes a checkpoint "
            f"({type(error).__name__}: {error})"
        ) from error
    return manifest.read(location)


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
        for _ in tensor.chunks():
            pass
