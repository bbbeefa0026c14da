"""A directory of numbered checkpoints, each of which is complete or invisible.

A checkpoint is written under a hidden name and appears by one rename. It leaves the same way. Numbers give
the order of saving, which is not the order of steps once a run has gone back to an older checkpoint.
"""

import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fzero.checkpoint.files import naming, sync_directory
from fzero.errors import FzeroError

_NAME = re.compile(r"ckpt-(\d+)-(.+)")
_HIDDEN = ".fzero-partial-"


class Saved(NamedTuple):
    number: int
    tag: str
    path: Path


def check_tag(tag: object) -> str:
    text = str(tag)
    if not isinstance(tag, str | int) or not re.fullmatch(r"[\w.=+-]{1,200}", text):
        raise FzeroError(f"tag must be made of letters, digits and . _ = + -, not {tag!r}")
    return text


def saved(root: Path) -> list[Saved]:
    """The checkpoints in `root`, oldest first."""
    with naming("list", root):
        matches = [(_NAME.fullmatch(path.name), path) for path in root.iterdir()]
        return sorted(
            Saved(int(match[1]), match[2], path) for match, path in matches if match and path.is_dir()
        )


def begin(root: Path) -> Path:
    """Makes a hidden folder to write into, and frees the space that interrupted saves took."""
    with naming("write to", root):
        created = [path for path in (root, *root.parents) if not path.exists()]
        root.mkdir(parents=True, exist_ok=True)
        for path in created:
            sync_directory(path.parent)
        for leftover in list(root.glob(f"{_HIDDEN}*")):
            with suppress(OSError):  # Renamed first: a job that still writes there must not commit the rest.
                discard(leftover.rename(_hidden(root)))
        staging = _hidden(root)
        staging.mkdir()
    return staging


def commit(staging: Path, tag: str) -> Path:
    """Makes a folder of durable files the newest checkpoint."""
    root = staging.parent
    final = root / f"ckpt-{max((old.number for old in saved(root)), default=0) + 1:06d}-{tag}"
    with naming("write", final):
        sync_directory(staging)
        staging.rename(final)
        sync_directory(root)
    return final


def prune(root: Path, keep: int | None) -> None:
    """Removes what the newest checkpoint replaces: an older one with its tag, and all but the last `keep`."""
    *older, newest = saved(root)
    kept = [old for old in older if old.tag != newest.tag]
    if keep is not None:
        kept = kept[max(0, len(kept) + 1 - keep) :]
    for old in older:
        if old not in kept:
            with naming("remove", old.path):
                hidden = old.path.rename(_hidden(root))
                sync_directory(root)
            discard(hidden)


def discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # What stays is invisible, and the next save tries again.


def _hidden(root: Path) -> Path:
    return root / f"{_HIDDEN}{uuid.uuid4().hex}"
