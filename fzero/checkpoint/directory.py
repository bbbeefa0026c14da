"""A directory of numbered checkpoints, each of which is complete or invisible.

A checkpoint is written under a hidden name and appears by one rename. It leaves the same way. Numbers give
the order of saving, which is not the order of steps once a run has gone back to an older checkpoint.

The directory may hold anything else. A manifest names the folder that it was saved as, which tells a
checkpoint from a copy of it, and lists the files that were written, which are all that is ever deleted.
"""

import os
import re
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fzero.checkpoint import manifest
from fzero.checkpoint.files import exists, naming, sync_directory
from fzero.errors import FzeroError

_NAME = re.compile(r"ckpt-([0-9]+)-(.+)")
_TAG = re.compile(r"[\w.=+-]{1,200}")
_DEFAULT_TAG = re.compile(r"step[0-9]+")
_BACKUP_TAG = re.compile(r".+[._-](bak|backup|copy|keep|old|orig)[0-9]*", re.IGNORECASE)
_HIDDEN = re.compile(r"\.fzero-partial-[0-9a-f]{32}")


class Saved(NamedTuple):
    number: int
    tag: str
    path: Path
    origin: manifest.Origin | None  # None if the manifest is damaged, or older than this record


def check_tag(tag: object) -> str:
    text = str(tag)
    if not isinstance(tag, str | int) or not _TAG.fullmatch(text):
        raise FzeroError(f"tag must be made of letters, digits and . _ = + -, not {tag!r}")
    return text


def saved(root: Path) -> list[Saved]:
    """The checkpoints that fzero saved in `root`, oldest first."""
    return survey(root)[0]


def survey(root: Path) -> tuple[list[Saved], list[Saved]]:
    """The checkpoints that fzero saved in `root`, and the copied or renamed ones. Both are oldest first."""
    found = []
    with naming("list", root):
        for path in sorted(root.iterdir()):
            if (match := _NAME.fullmatch(path.name)) and _holds_checkpoint(path, int(match[1]), match[2]):
                found.append(Saved(int(match[1]), match[2], path, manifest.origin(path)))
    found.sort(key=lambda each: each.number)
    named = [each for each in found if each.origin and each.origin.folder == each.path.name]
    own = [each for each in found if each in named or (not each.origin and _is_original(each, found, named))]
    return own, [each for each in found if each not in own]


def _holds_checkpoint(path: Path, number: int, tag: str) -> bool:
    try:
        return manifest.holds(path)
    except OSError:  # It may be the newest checkpoint, so `load` must fail on it rather than pass over it.
        return _could_be_saved_as(path, number, tag)


def _could_be_saved_as(path: Path, number: int, tag: str) -> bool:
    return path.name == _name(number, tag) and bool(_TAG.fullmatch(tag))


def _is_original(unnamed: Saved, found: list[Saved], named: list[Saved]) -> bool:
    """Judges a checkpoint whose manifest does not name its folder by the names around it."""
    if named and named[-1].origin and unnamed.number <= named[-1].number:
        # The original of a copy may have been pruned since, so the verdict of that time stands.
        return unnamed.path.name in named[-1].origin.inherited
    # Saving never repeats a number, so of two that share one, one is a copy.
    twins = [other.tag for other in found if other.number == unnamed.number and other is not unnamed]
    return (
        _could_be_saved_as(unnamed.path, unnamed.number, unnamed.tag)
        and not _BACKUP_TAG.fullmatch(unnamed.tag)
        and (
            bool(_DEFAULT_TAG.fullmatch(unnamed.tag))
            or not any(unnamed.tag.startswith(tag) or _DEFAULT_TAG.fullmatch(tag) for tag in twins)
        )
    )


def begin(root: Path) -> Path:
    """Makes a hidden folder to write into, and frees the space that interrupted saves took."""
    with naming("write to", root):
        created = [path for path in (root, *root.parents) if not exists(path)]
        root.mkdir(parents=True, exist_ok=True)
        for path in created:
            sync_directory(path.parent)
        for path in list(root.iterdir()):
            with suppress(OSError):
                if _is_leftover(path):
                    # Renamed first: a job that still writes there must not commit the rest.
                    discard(path.rename(_hidden(root)))
        staging = _hidden(root)
        staging.mkdir()
    return staging


def _is_leftover(path: Path) -> bool:
    if not _HIDDEN.fullmatch(path.name) or path.is_symlink():
        return False
    return all(manifest.is_own_name(name) for name in os.listdir(path))


def commit(staging: Path, tag: str, body: dict[str, Any]) -> Path:
    """Adds the manifest to a folder of durable files, and makes that the newest checkpoint."""
    root = staging.parent
    own, copies = survey(root)
    number = max((old.number for old in own + copies), default=0) + 1
    while os.path.lexists(final := root / _name(number, tag)):  # A rename would replace an empty folder.
        number += 1
    origin = manifest.Origin(final.name, [old.path.name for old in own if not old.origin])
    manifest.write(staging, {"origin": origin._asdict(), **body})
    with naming("write", final):
        sync_directory(staging)
        staging.rename(final)
        sync_directory(root)
    return final


def prune(root: Path, keep: int | None) -> None:
    """Removes what the newest checkpoint replaces: an older one with its tag, and all but the last `keep`."""
    *older, newest = saved(root)
    uses = Counter(old.number for old in older)  # Where nothing tells a copy from its original, both stay.
    older = [
        old
        for old in older
        if (old.origin or uses[old.number] == 1) and not old.path.is_symlink() and manifest.is_ours(old.path)
    ]
    kept = [old for old in older if old.tag != newest.tag]
    if keep is not None:
        kept = kept[max(0, len(kept) + 1 - keep) :]
    for old in older:
        if old not in kept:
            with naming("remove", old.path):
                _remove(old.path)


def _remove(folder: Path) -> None:
    written = [path for path in manifest.written(folder) if not path.is_symlink()]
    if set(folder.iterdir()) <= set(written):
        hidden = folder.rename(_hidden(folder.parent))
        sync_directory(hidden.parent)
        discard(hidden)
        return
    # The other files stay where they are. The manifest goes last, so the next save can finish after a crash.
    for path in written:
        path.unlink(missing_ok=True)


def discard(hidden: Path) -> None:
    with suppress(OSError):  # What stays is invisible, and the next save tries again.
        for name in filter(manifest.is_own_name, os.listdir(hidden)):
            (hidden / name).unlink()
        hidden.rmdir()


def _name(number: int, tag: str) -> str:
    return f"ckpt-{number:06d}-{tag}"


def _hidden(root: Path) -> Path:
    return root / f".fzero-partial-{uuid.uuid4().hex}"
