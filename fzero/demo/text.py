"""Text as bytes, and random windows of it."""

import os
import re
from pathlib import Path

import torch
from torch import Tensor

from fzero.errors import FzeroError


def read_text(path: str | os.PathLike[str] | None = None, at_least: int = 2) -> Tensor:
    """The bytes of a file, or by default of the prose in Python's own help topics."""
    if path is None:
        from pydoc_data.topics import topics

        paragraphs = (each for topic in topics.values() for each in topic.split("\n\n"))
        prose = (" ".join(each.split()) for each in paragraphs if re.match(r"[A-Z][a-z]* ", each))
        data = "\n".join(dict.fromkeys(prose)).encode()
    else:
        try:
            data = Path(os.path.expanduser(path)).read_bytes()
        except OSError as error:
            raise FzeroError(f"cannot read the text {path}: {error.strerror}") from error
    if len(data) < at_least:
        raise FzeroError(f"{path} has {len(data)} bytes, but training needs at least {at_least}")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def windows(text: Tensor, count: int, length: int, seed: int) -> Tensor:
    """`count` rows of `length` tokens, which depend on `seed` alone."""
    starts = torch.randint(len(text) - length + 1, (count, 1), generator=torch.Generator().manual_seed(seed))
    return text[starts + torch.arange(length)].long()
