"""Stand-ins for a model: its shapes from a count or a config, and a loss that only uses its weights."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fzero.errors import FzeroError, check_count
from fzero.layout.tree import Tree
from fzero.nn.module import from_module
from fzero.planner import hugging_face
from fzero.planner.meter import META

_MOST = 10**15


def from_count(count: float) -> dict[str, Tensor]:
    """The matrices of a transformer with exactly `count` parameters, about 128 times as wide as deep."""
    count = check_count("plan", "a parameter count", count)
    if count > _MOST:
        raise FzeroError(f"plan: a parameter count must be at most {_MOST:.0e}, not {count:.3g}")
    layers = max(1, round((count / 12 / 128**2) ** (1 / 3)))
    width = math.isqrt(count // (12 * layers))
    block = {
        "qkv": (3 * width, width),
        "out": (width, width),
        "up": (4 * width, width),
        "down": (width, 4 * width),
    }
    shapes: dict[str, tuple[int, ...]] = {"rest": (count - 12 * layers * width**2,)}
    shapes |= {f"blocks.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    return {path: torch.empty(shape, device=META) for path, shape in shapes.items() if all(shape)}


def from_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The leaves of the model that a Hugging Face `config.json`, or a directory with one, describes."""
    file = Path(os.path.expanduser(path))
    file = file / "config.json" if os.path.isdir(file) else file
    if not os.path.isfile(file):
        raise FzeroError(
            f"there is no file {str(file)!r}; give a model's config.json, or a count such as 7e9"
        )
    return from_module(hugging_face.build(file))[0]


class _Use(torch.autograd.Function):
    """Reads a weight, and makes its gradient, as a layer does. `x` chains the layers together."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, rereads: bool, tied: bool) -> Tensor:
        # Backward reads a weight only to make the gradient of the layer's input.
        ctx.save_for_backward(*[weight] * (ctx.needs_input_grad[0] and rereads))
        ctx.shape, ctx.dtype, ctx.tied = weight.shape, weight.dtype, tied
        _read(weight)
        return torch.empty((), device=META)

    @staticmethod
    def backward(ctx: Any, x_grad: Tensor) -> Any:  # type: ignore[override]
        for weight in ctx.saved_tensors:
            _read(weight)
        grad = torch.zeros(ctx.shape, dtype=ctx.dtype, device=META) if ctx.needs_input_grad[1] else None
        # Autograd adds a second gradient to the first in place, though not on the meta device.
        return x_grad, None if ctx.tied else grad, None, None


def _read(weight: Tensor) -> None:
    weight.new_zeros(())  # the cheapest operation that makes a lazy tensor gather


def layer_by_layer(tree: Tree, autocast: torch.dtype | None) -> Callable[[Any, Any], Tensor]:
    """A loss with no activations. It uses each weight in the tree's order, and tied ones again at the end."""
    weights = [leaf for leaf in tree.leaves if leaf.kind != "buffer"]
    matrices = {leaf.path.removesuffix("weight") for leaf in weights if len(leaf.shape) > 1}
    # A table is looked up, and a matrix's bias is added: backward needs neither again.
    once = {leaf.path for leaf in weights if leaf.origin.embedding} | {f"{layer}bias" for layer in matrices}
    uses = [(leaf, leaf.path not in once, bool(leaf.aliases)) for leaf in weights]
    uses += [(leaf, True, False) for leaf in weights if leaf.aliases]

    def loss_fn(params: Any, batch: Any) -> Tensor:
        tensors = tree.by_path(params)
        x = torch.empty((), device=META)
        for leaf, rereads, tied in uses:
            weight = tensors[leaf.path]
            if autocast and weight.ndim > 1 and weight.is_floating_point() and rereads:
                weight = weight.to(autocast)
            x = _Use.apply(x, weight, rereads, tied)
        return x

    return loss_fn
