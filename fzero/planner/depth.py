"""Shallow copies of a deep model. What a step takes grows with the layers as it does between two of them."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from fzero.nn.module import from_module

_FEWEST = 2  # so that a layer has a neighbour, whose collectives run beside it


def shallow_copies(module: Any) -> list[tuple[Any, int]]:
    """Models, each with its factor in a sum that gives the figures of `module`. The deepest is last."""
    config = module.config.get_text_config()
    depth = getattr(config, "num_hidden_layers", None)
    stacks = [name for name, x in module.named_modules() if isinstance(x, nn.ModuleList) and len(x) == depth]
    if len(stacks) != 1:
        return [(module, 1)]
    layers = module.get_submodule(stacks[0])
    attention = getattr(config, "layer_types", None) or [None] * len(layers)
    kinds = [
        (own, [x.shape for x in each.parameters()]) for own, each in zip(attention, layers, strict=False)
    ]
    first, period = _repetition(kinds)
    repeats = (len(layers) - max(first + period, _FEWEST)) // period
    least = len(layers) - repeats * period
    if 2 * least + period >= len(layers):
        return [(module, 1)]
    apply, copies = from_module(module)[1], []
    for kept, factor in [(least, 1 - repeats), (least + period, repeats)]:
        copy: Any = apply.meta_copy()
        del copy.get_submodule(stacks[0])[kept:]
        copies.append((copy, factor))
    return copies


def _repetition(kinds: Sequence[object]) -> tuple[int, int]:
    """How many layers come before the part that repeats, and its length, with the least sum."""
    for total in range(1, len(kinds)):
        for period in range(1, total + 1):
            if kinds[total - period : -period] == kinds[total:]:
                return total - period, period
    return 0, len(kinds)
