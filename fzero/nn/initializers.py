"""Runs a model's own initialisation for one tensor at a time."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fzero._torch import own_buffers, own_parameters


def initialize(skeleton: Callable[[], nn.Module], name: str, tensor: Tensor) -> Tensor:
    """Fills `tensor` as the module's tensor `name`. The rest of the skeleton stays on the meta device."""
    *steps, attribute = name.split(".")
    path = [skeleton().get_submodule(".".join(steps[:depth])) for depth in range(len(steps) + 1)]
    buffer = attribute in own_buffers(path[-1])
    table = own_buffers(path[-1]) if buffer else own_parameters(path[-1])
    meta, table[attribute] = table[attribute], tensor if buffer else nn.Parameter(tensor, False)
    try:
        _reset(path)
        return table[attribute].detach()
    finally:
        table[attribute] = meta


def _reset(path: list[Any]) -> None:
    """As in construction: layers reset themselves, inner ones first, and then the model has its say."""
    for module in reversed(path):
        if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
            reset()
    for depth in reversed(range(len(path))):
        if model := next((each for each in path[depth::-1] if hasattr(each, "_init_weights")), None):
            model._init_weights(path[depth])
    # For layers of peft that no config describes: an adapter must start as no change at all.
    for layer in path:
        if hasattr(layer, "reset_lora_parameters"):
            for adapter in layer.r:
                layer.reset_lora_parameters(adapter, True)
