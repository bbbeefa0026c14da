"""Formulas that several rules share. A hyperparameter in them is a float or a 0-d tensor."""

from typing import Any

import torch
from torch import Tensor

from fzero.storage.device import widest_dtype
from fzero.transforms.precision import check_dtype
from fzero.transforms.tile import Tile


def square(x: Tensor) -> Tensor:
    """|x|², which is real."""
    return x.abs().square() if x.is_complex() else x * x


def add_scaled(x: Tensor, y: Tensor, factor: Any) -> Tensor:
    return x.addcmul(y, factor) if isinstance(factor, Tensor) else x.add(y, alpha=factor)


def moving_average(old: Tensor, new: Tensor, decay: Any) -> Tensor:
    return old.to(new.dtype).lerp(new, 1 - decay)


def this_update(tile: Tile) -> Tensor:
    """Its number, counted from 1, as a float."""
    return tile.count.to(widest_dtype(tile.count.device)) + 1


def zeros(tile: Tile, dtype: torch.dtype | None = None) -> Tensor:
    """A complex leaf keeps its dtype, as under mixed precision."""
    return torch.zeros_like(tile.params, dtype=None if tile.params.is_complex() else dtype)


def filled(tile: Tile, value: float) -> Tensor:
    """A real number for each element."""
    return torch.full_like(tile.params.real, value)


def optional_dtype(owner: str, name: str, dtype: Any) -> torch.dtype | None:
    return None if dtype is None else check_dtype(owner, name, dtype)
