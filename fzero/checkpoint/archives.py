"""Opens the `torch.save` files of other tools without running any code that they name."""

import json
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from fzero.checkpoint.contents import CHUNK_BYTES, listing
from fzero.checkpoint.files import damaged, naming
from fzero.errors import FzeroError


class _Fields:
    """Stands in for an object of which only the attributes matter."""


def _value(value: Any) -> Any:
    """Stands in for an enum."""
    return value


# What may be unpickled besides tensors and plain containers. None of these names is imported.
_ALLOWED: list[Any] = [
    (_Fields, "deepspeed.runtime.fp16.loss_scaler.LossScaler"),
    (_Fields, "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler"),
    (_Fields, "deepspeed.utils.tensor_fragment.fragment_address"),
    (_value, "deepspeed.runtime.zero.config.ZeroStageEnum"),
    (_Fields, "argparse.Namespace"),
]


def load(path: Path) -> Any:
    """The file's contents. Tensors are mapped into memory, so only the ranges that are used get read."""
    with naming("read", path), open(path, "rb") as file:
        mapped = file.read(2) == b"PK"
    with torch.serialization.safe_globals(_ALLOWED):
        try:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        except Exception as error:  # Damage surfaces as nearly any type of error.
            if isinstance(error, pickle.UnpicklingError) and (refused := _refused(path)):
                raise FzeroError(
                    f"{path} holds pickled {listing(refused)}, which could run code and is not loaded; if "
                    "you trust the file, allow that with torch.serialization.add_safe_globals"
                ) from None
            raise damaged(path, "torch.load cannot read it") from error


def _refused(path: Path) -> list[str]:
    try:
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    except Exception:
        return []


def check(paths: Iterable[Path]) -> None:
    """Reads files through, against the checksums that their zip container keeps."""
    for path in filter(zipfile.is_zipfile, paths):
        try:
            with naming("read", path), zipfile.ZipFile(path) as archive:
                for member in archive.infolist():
                    if member.CRC:  # torch can be told to write none.
                        with archive.open(member) as file:
                            while file.read(CHUNK_BYTES):
                                pass
        except zipfile.BadZipFile as error:
            raise damaged(path, str(error)) from error


def json_part(values: Mapping[Any, Any]) -> dict[str, Any] | None:
    """The items that JSON can hold, which a later `save` can therefore take as `extra`."""
    kept = {}
    for key, value in values.items():
        try:
            kept[str(key)] = json.loads(json.dumps(value))
        except (TypeError, ValueError, RecursionError):
            continue
    return kept or None
