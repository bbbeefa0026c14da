"""Streams the weights of a checkpoint into one safetensors file."""

import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import torch

from fzero._torch import without_wrappers
from fzero.checkpoint import archives, files, manifest
from fzero.checkpoint.contents import Checkpoint, Stored
from fzero.checkpoint.formats import PathLike, as_path, open_checkpoint
from fzero.errors import FzeroError


def export(
    dir: PathLike | Checkpoint,
    out: PathLike,
    dtype: torch.dtype | None = None,
    *,
    tag: str | int | None = None,
    ties_once: bool = False,
) -> Path:
    """Streams a checkpoint's weights to `out`, or to `out/model.safetensors`, and returns that path.

    It runs in one process, and reads fzero's, DeepSpeed's and ORTTrainer's checkpoints. Weights are in fp32
    or `dtype`, and their names lack the wrappers of `torch.compile` and of activation checkpointing. A tied
    weight is written under each of its names, as a strict `load_state_dict` wants, unless `ties_once`.

    >>> _ = fz.save("run", fz.init(fz.adam(0.1), {"w": torch.ones(2)}))
    >>> fz.export("run", "out", torch.bfloat16).name
    'model.safetensors'
    """
    checkpoint = dir if isinstance(dir, Checkpoint) else open_checkpoint(as_path("export", dir), tag)
    out = as_path("export", out)
    target = out if out.suffix == ".safetensors" else out / "model.safetensors"
    if manifest.is_own_name(target.name) and manifest.is_ours(target.parent):
        raise FzeroError(f"{target} is a name that a checkpoint itself uses; export to another path")
    archives.check(checkpoint.archives)
    streams = [
        files.Stream(name, leaf.shape, leaf.dtype_as(dtype), _cast(leaf, leaf.dtype_as(dtype)))
        for leaf in checkpoint.leaves()
        for name in dict.fromkeys(map(without_wrappers, (leaf.path, *(() if ties_once else leaf.aliases))))
    ]
    write_whole(target, streams)
    return target


def write_whole(target: Path, streams: Sequence[files.Stream], metadata: Mapping[str, str] = {}) -> None:
    """Writes a safetensors file that appears whole or not at all."""
    partial = target.with_name(f".{target.name}.fzero-{uuid.uuid4().hex[:12]}.partial")
    with files.naming("write", target):
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_leftovers(target)
        try:
            with open(partial, "xb") as held:
                _lock(held)
                files.write(partial, streams, metadata)
                partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        files.sync_directory(target.parent)


def _remove_leftovers(target: Path) -> None:
    """Frees the space that killed exports took. An export that still runs holds a lock on its file."""
    # The second form is that of earlier releases, which put their process's id there.
    names = re.compile(rf"\.(.+\.fzero-[0-9a-f]{{12}}|{re.escape(target.name)}\.[0-9]+)\.partial")
    for path in target.parent.iterdir():
        if names.fullmatch(path.name) and not path.is_symlink():
            with suppress(OSError), open(path, "r+b") as file:
                if _lock(file):
                    path.unlink()


def _lock(file: IO[bytes]) -> bool:
    """Locks the file until it is closed. False if another holds it; a file system may have no locks."""
    import fcntl  # Windows lacks it, and the other commands run there.

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _cast(leaf: Stored, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    for chunk in leaf.chunks(0, leaf.numel):
        values = chunk.read()
        cast = values.to(dtype)
        if dtype != leaf.dtype and cast.isinf().any() and (lost := cast.isinf() & values.isfinite()).any():
            raise FzeroError(
                f"{leaf.path!r} holds {values[lost][0]:g}, which overflows {dtype}; export to a wider dtype"
            )
        yield cast
