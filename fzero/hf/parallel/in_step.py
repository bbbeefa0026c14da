"""Keeps ranks that compute together on the same inputs outside a step, where nothing else compares them."""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fzero._torch import untraced
from fzero.collectives.functions import all_gather, axis_size
from fzero.errors import FzeroError
from fzero.hf.parallel.forwards import surround
from fzero.hf.parallel.tiled import GIVEN
from fzero.nn.libraries import is_pretrained
from fzero.params.context import current_context
from fzero.storage.device import seeded_torch


def sample_alike(model: nn.Module, axes: Sequence[str]) -> None:
    """Has `generate` draw the same tokens on all ranks along `axes`, however their generators stand."""
    for each in filter(is_pretrained, model.modules()):
        if axes and hasattr(each, "generate"):
            surround(each, partial(_generate, tuple(axes)), "generate")


def _generate(axes: tuple[str, ...], own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    seed = torch.randint(2**62, (1,), device="cpu")
    for axis in axes:
        seed = all_gather(seed, axis)[:1]
    with seeded_torch(seed.device, (int(seed),)):
        return own(*args, **kwargs)


def compare_inputs(model: nn.Module, axis: str) -> None:
    """Inner models get the hook too: callers run them alone, and peft calls the outer one's bare forward."""
    for each in filter(is_pretrained, model.modules()):
        each.register_forward_pre_hook(partial(_compare, axis), with_kwargs=True, prepend=True)


@untraced
def _compare(axis: str, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    context = current_context()
    if context is None or context.views[0].bindings.training or axis_size(axis) == 1:
        return
    if GIVEN in kwargs:  # one tile of a tiled loss, which is this rank's own
        return
    inputs = [x for x in (*args, *map(kwargs.get, sorted(kwargs))) if isinstance(x, Tensor) and not x.is_meta]
    digests = all_gather(torch.tensor([_digest(inputs)], device="cpu"), axis)
    # A vision tower's kernels may round differently from run to run, so floats need only be close.
    floats = (all_gather(x.detach()[None], axis) for x in inputs if x.is_floating_point())
    if digests.is_meta or (len(digests.unique()) == 1 and all(map(_are_close, floats))):
        return
    raise FzeroError(
        f"the ranks along {axis!r} passed different inputs to {type(model).__name__}, but they compute one "
        "batch together. Deal the data by fz.data_shard(tx), as Loader(..., layout=tx) does; if you sample "
        "tokens yourself, seed all these ranks alike"
    )


def _digest(inputs: list[Tensor]) -> int:
    digest = zlib.crc32(repr([(x.shape, x.dtype) for x in inputs]).encode())
    for x in inputs:
        if not x.is_floating_point():
            digest = zlib.crc32(x.cpu().numpy().tobytes(), digest)
    return digest


def _are_close(rows: Tensor) -> bool:
    values = rows.float().nan_to_num().clamp(-1e9, 1e9)  # a mask holds the lowest float
    return bool((values - values[0]).norm() <= 8 * torch.finfo(rows.dtype).eps * values.norm())
